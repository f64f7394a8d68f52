"""New rows on their way to a model: what to warn of, and cutting them up. It needs no torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from orchestrator.data.io import Chunk
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds.arrays import ArrayEncoder, check_lengths
from orchestrator.data.kinds.base import Encoder, Part
from orchestrator.data.kinds.numpy_files import ArrayChunk
from orchestrator.data.kinds.series import SeriesEncoder
from orchestrator.data.kinds.table import RowEncoder
from orchestrator.data.kinds.text_encoder import TextEncoder
from orchestrator.data.kinds.tokens import TokenEncoder
from orchestrator.data.prepare.preprocessor import Preprocessor
from orchestrator.errors import InputError

_OVERLONG = "a text is too long"


class Piece(NamedTuple):
    """Whole batches, so that a model sees the same ones whichever process gets the piece."""

    chunks: list[Any]
    first: int
    """How many rows come before it."""
    warnings: list[str]


def reported(
    parts: Sequence[Part], notes: Sequence[str], encoder: Encoder, warn: Callable[[str], None]
) -> Iterator[Any]:
    """The chunks. Warns, once each, of what was skipped or assumed, and of values that are new."""
    said: set[str] = set()
    for chunk in (chunk for part in parts for chunk in part.read() if len(chunk)):
        topics = {note: note for note in (*notes, *getattr(chunk, "notes", ()))}
        if isinstance(encoder, RowEncoder):
            topics |= encoder.columns.unknown_categories(chunk)
            topics |= encoder.columns.respelled_labels(chunk)
        if isinstance(encoder, RowEncoder | SeriesEncoder):
            topics |= _empty_columns(chunk, encoder.feature_columns)
        if isinstance(encoder, ArrayEncoder | TokenEncoder):
            _check_padding(chunk, encoder.padded)
        if isinstance(encoder, TextEncoder) and _OVERLONG not in said:
            found = encoder.finding(chunk, encoder.encode(chunk, labelled=False))
            cut = f"Texts over data.max_length are cut to {encoder.max_length} tokens"
            topics |= {_OVERLONG: f"{cut}, first at {found.first}."} if found else {}
        for topic, note in topics.items():
            if topic not in said:
                said.add(topic)
                warn(note)
        yield chunk


def read_pieces(
    preprocessing: Mapping[str, Any],
    parts: Sequence[Part],
    notes: Sequence[str],
    batch_size: int,
    labelled: bool,
) -> Iterator[Piece]:
    """If `labelled`, of the rows that have a target."""
    preprocessor = Preprocessor.from_json(preprocessing)
    warnings: list[str] = []
    chunks = reported(parts, notes, preprocessor.encoder, warnings.append)
    if labelled:
        chunks = (chunk.filter(preprocessor.kind.usable(chunk)) for chunk in chunks)
    first = 0
    for held in _whole_batches(chunks, batch_size):
        yield Piece(held, first, warnings.copy())
        first += sum(map(len, held))
        warnings.clear()


def _whole_batches(chunks: Iterable[Any], batch_size: int) -> Iterator[list[Any]]:
    """The last list holds what is left, which may be nothing."""
    held: list[Any] = []
    rows = 0
    try:
        for chunk in filter(len, chunks):
            rows += len(chunk)
            if rows < batch_size:
                held.append(chunk)
                continue
            rows %= batch_size
            spare = np.arange(len(chunk)) >= len(chunk) - rows
            yield [*held, chunk.filter(~spare)]
            held = [chunk.filter(spare)] if rows else []
    except InputError:
        yield held  # These rows may hold an earlier mistake.
        raise
    yield held


def _empty_columns(chunk: Chunk, names: list[str]) -> dict[str, str]:
    return {
        f"{column} is empty": f"{chunk.where(0)} and on: column {column!r} has no values."
        for column in pair_up(names, chunk.table.column_names).values()
        if chunk.table[column].null_count == len(chunk) > 1
    }


def _check_padding(chunk: ArrayChunk, padded: bool) -> None:
    """Padding must not count as data. Sequences that fill their rows need no `lengths`."""
    inputs, lengths = chunk.arrays["inputs"], chunk.arrays.get("lengths")
    if inputs.ndim < 2 or inputs.dtype.kind not in "biuf":
        return
    if padded and lengths is None:
        ends = np.nan_to_num(inputs[:, -1]).reshape(len(chunk), -1)
        chunk.refuse(
            np.count_nonzero(ends, axis=1) == 0,
            "it ends in zeros, which may be padding. Add `lengths`, as the training data had.",
        )
    elif not padded and lengths is not None:
        check_lengths(chunk)
        chunk.refuse(
            lengths < inputs.shape[1],
            "`lengths` marks padding, which a model that was trained without it takes for data.",
        )
