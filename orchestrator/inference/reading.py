"""Reading new rows for a model: warning of what is odd, and cutting pieces. It needs no torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from orchestrator.data.io import Chunk
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds.arrays import ArrayEncoder, check_lengths
from orchestrator.data.kinds.base import Encoder, Part, chunks_of
from orchestrator.data.kinds.numpy_files import ArrayChunk
from orchestrator.data.kinds.series import SeriesEncoder
from orchestrator.data.kinds.table import RowEncoder
from orchestrator.data.kinds.text_encoder import TextEncoder
from orchestrator.data.kinds.tokens import TokenEncoder
from orchestrator.data.prepare.preprocessor import Preprocessor
from orchestrator.errors import InputError

_OVERLONG = "a text is too long"


class Piece(NamedTuple):
    """A piece holds whole batches, so that a model sees the same ones in any process."""

    chunks: list[Any]
    first: int
    """The number of rows before the piece."""
    warnings: list[str]


def checked_chunks(
    parts: Sequence[Part], notes: Sequence[str], encoder: Encoder, warn: Callable[[str], None]
) -> Iterator[Any]:
    """Yield the parts' chunks. Warn once each of what was skipped or assumed, and of new values."""
    warned: set[str] = set()
    for chunk in chunks_of(parts):
        by_topic = {note: note for note in (*notes, *getattr(chunk, "notes", ()))}
        if isinstance(encoder, RowEncoder):
            by_topic |= encoder.columns.unknown_categories(chunk)
            by_topic |= encoder.columns.respelled_labels(chunk)
        if isinstance(encoder, RowEncoder | SeriesEncoder):
            by_topic |= _empty_columns(chunk, encoder.feature_columns)
        if isinstance(encoder, ArrayEncoder | TokenEncoder):
            _check_padding(chunk, encoder.padded)
        if isinstance(encoder, TextEncoder) and _OVERLONG not in warned:
            by_topic |= _overlong_texts(chunk, encoder)
        for topic, warning in by_topic.items():
            if topic not in warned:
                warned.add(topic)
                warn(warning)
        yield chunk


def read_pieces(
    preprocessing: Mapping[str, Any],
    parts: Sequence[Part],
    notes: Sequence[str],
    batch_size: int,
    labelled: bool,
) -> Iterator[Piece]:
    """Cut the parts' rows into pieces. If `labelled`, leave out those without a target."""
    preprocessor = Preprocessor.from_json(preprocessing)
    warnings: list[str] = []
    chunks = checked_chunks(parts, notes, preprocessor.encoder, warnings.append)
    if labelled:
        chunks = (chunk.filter(preprocessor.kind.usable(chunk)) for chunk in chunks)
    first = 0
    for group in _whole_batches(chunks, batch_size):
        yield Piece(group, first, warnings.copy())
        first += sum(len(chunk) for chunk in group)
        warnings.clear()


def _whole_batches(chunks: Iterable[Any], batch_size: int) -> Iterator[list[Any]]:
    """Group the chunks into whole batches. The last group holds the rest, and may be empty."""
    pending: list[Any] = []
    pending_rows = 0
    try:
        for chunk in chunks:
            if not len(chunk):
                continue
            pending_rows += len(chunk)
            if pending_rows < batch_size:
                pending.append(chunk)
                continue
            pending_rows %= batch_size
            is_left_over = np.arange(len(chunk)) >= len(chunk) - pending_rows
            yield [*pending, chunk.filter(~is_left_over)]
            pending = [chunk.filter(is_left_over)] if pending_rows else []
    except InputError:
        yield pending  # These rows may hold an earlier mistake.
        raise
    yield pending


def _overlong_texts(chunk: Chunk, encoder: TextEncoder) -> dict[str, str]:
    overlong = encoder.finding(chunk, encoder.encode(chunk, labelled=False))
    if not overlong:
        return {}
    warning = (
        f"Texts over data.max_length are cut to {encoder.max_length} tokens, "
        f"first at {overlong.first}."
    )
    return {_OVERLONG: warning}


def _empty_columns(chunk: Chunk, names: list[str]) -> dict[str, str]:
    return {
        f"{column} is empty": f"{chunk.where(0)} and on: column {column!r} has no values."
        for column in pair_up(names, chunk.table.column_names).values()
        if chunk.table[column].null_count == len(chunk) > 1
    }


def _check_padding(chunk: ArrayChunk, padded: bool) -> None:
    """Refuse padding that would count as data. Sequences that fill their rows need no `lengths`."""
    inputs, lengths = chunk.arrays["inputs"], chunk.arrays.get("lengths")
    if inputs.ndim < 2 or inputs.dtype.kind not in "biuf":
        return
    if padded and lengths is None:
        last_steps = np.nan_to_num(inputs[:, -1]).reshape(len(chunk), -1)
        chunk.refuse(
            np.count_nonzero(last_steps, axis=1) == 0,
            "it ends in zeros, which may be padding. Add `lengths`, as the training data had.",
        )
    elif not padded and lengths is not None:
        check_lengths(chunk)
        chunk.refuse(
            lengths < inputs.shape[1],
            "`lengths` marks padding, which a model that was trained without it takes for data.",
        )
