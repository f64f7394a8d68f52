"""What preparation and prediction need from each kind of data."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import TypeAdapter

from orchestrator.config.data import DataConfig
from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.io.options import FORMAT
from orchestrator.data.timeline import Timeline
from orchestrator.datainfo import DataInfo


class Part(Protocol):
    """A stretch of a source that one task reads, as `Chunk`s or `ArrayChunk`s. It is pickled."""

    def read(self) -> Iterator[Any]: ...


class Summary(Protocol):
    """Statistics of some rows, of a bounded size, that can be merged with those of others."""

    def merge(self, other: Self) -> Self: ...


S = TypeVar("S", bound=Summary)


def merged(first: S | None, second: S | None) -> S | None:
    if first is None or second is None:
        return second if first is None else first
    return first.merge(second)


@dataclass(frozen=True)
class Loaded:
    """A part that is in memory."""

    chunk: Any

    def read(self) -> Iterator[Any]:
        yield self.chunk


@dataclass(frozen=True)
class Source:
    """An opened file, folder or object."""

    parts: Sequence[Part]
    content: Callable[[], Iterable[bytes]]
    """Returns the bytes of a fingerprint, which change with the rows but not with their place."""
    notes: Sequence[str] = ()
    summary: Summary | None = None
    """What is known without reading the parts. It is merged with their surveys."""
    timeline: Timeline | None = None
    """The order of the rows, if they are a series for a trained model."""
    predicted_for: pa.Table | None = None
    """Columns that say what each row of the predictions is for."""

    def chunks(self) -> Iterator[Any]:
        return chunks_of(self.parts)


def chunks_of(parts: Iterable[Part]) -> Iterator[Any]:
    """Yield the chunks that have rows, in order."""
    for part in parts:
        for chunk in part.read():
            if len(chunk):
                yield chunk


@dataclass(frozen=True)
class Encoder:
    """Converts raw rows to arrays, and a model's values to the user's units.

    A subclass's fields are stored with a model, under their names.
    """

    @property
    def info(self) -> DataInfo:
        raise NotImplementedError

    @property
    def input_bytes(self) -> int:
        """The size of one value of the stored `inputs`."""
        return 4

    def encode(self, chunk: Any, labelled: bool) -> Block:
        """Return the rows as they are stored: `inputs`, and `labels` if `labelled`."""
        raise NotImplementedError

    def finding(self, chunk: Any, block: Block) -> Summary | None:
        """Summarise anything odd about how these rows were encoded. Its `str` becomes a note."""
        return None

    def decode(self, values: Array) -> dict[str, pa.Array] | None:
        """Return a prediction's columns, from regressed values or from the indices of classes.

        None means that the labels in `info.classes` are the prediction.
        """
        return None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return TypeAdapter(cls).validate_python(stored)


@dataclass(frozen=True)
class Fitted:
    """An encoder, with the notes and the descriptions of columns that `check` shows."""

    encoder: Encoder
    notes: Sequence[str] = ()
    columns: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class Kind:
    """Reads one kind of data. All but `open` and `sample` may run in tasks, without torch."""

    config: DataConfig
    sample_rows: int | None = None
    """If set, only about so many rows are to be read."""
    format: int = FORMAT

    def open(self, source: Any, train: Source | None) -> Source:
        """Find a source's parts, without reading much. A held-out source is given `train`."""
        raise NotImplementedError

    def open_unseen(self, source: Any, encoder: Any, labelled: bool) -> Source:
        """Open a source for a model that is already trained."""
        raise NotImplementedError

    def sample(self, source: Source, rows: int) -> tuple[Sequence[Part], bool]:
        """Read at least `rows` from all over a source, and tell whether that was all of it."""
        count = len(source.parts)
        picked = sorted(set(np.linspace(0, count - 1, min(count, 4), dtype=int).tolist()))
        parts: list[Loaded] = []
        is_whole = len(picked) == count
        for index in picked:
            chunks = source.parts[index].read()
            parts += first_rows(chunks, math.ceil(rows / len(picked)))
            is_whole = is_whole and next(chunks, None) is None
        if not is_whole:
            parts += self._rows_of_another_class(source, parts)
        return parts, is_whole

    def _rows_of_another_class(self, source: Source, sample: Sequence[Loaded]) -> list[Loaded]:
        """Find a second class, since a sample of a file that is sorted by label may have one."""
        labels = [self.labels(part.chunk) for part in sample]
        if any(of_part is None for of_part in labels):
            return []
        seen = pa.chunked_array(labels).drop_null().unique()
        if len(seen) >= 2:
            return []
        for chunk in source.chunks():
            is_seen = pc.is_in(self.labels(chunk), seen).to_numpy(zero_copy_only=False)
            is_new = self.usable(chunk) & ~is_seen
            if is_new.any():
                return [Loaded(chunk.filter(is_new))]
        return []

    def survey(self, chunk: Any) -> Summary | None:
        """Summarise what depends on the rows of every split, such as types and sizes."""
        return None

    def usable(self, chunk: Any) -> Array:
        """Mark the rows that have a target, or all rows if none is needed."""
        return np.ones(len(chunk), bool)

    def labels(self, chunk: Any) -> pa.Array | None:
        """Return each row's label as text, if it has just one."""
        return None

    def groups(self, chunk: Any) -> pa.Array | None:
        """Return each row's group as text, if rows of a group must stay in one split."""
        return None

    def stratifies(self, whole: Any) -> bool:
        """Tell whether the labels are classes, given the survey of all rows."""
        return False

    def measure(self, chunk: Any, whole: Any) -> Summary | None:
        """Summarise what may depend only on training rows, such as means and categories."""
        return None

    def stored_rows(self, rows: int, whole: Any) -> int:
        """Estimate how many stored rows the encoder makes of `rows` raw ones."""
        return rows

    def fit(self, whole: Any, train: Any) -> Fitted:
        """Make the encoder, from the merged surveys (`whole`) and measurements (`train`)."""
        raise NotImplementedError

    def weights(self, chunk: Any) -> Array | None:
        """Return each row's weight in the loss, if the data gives one."""
        return None

    def soft_logits(self, chunk: Any, info: DataInfo) -> Array | None:
        """Return a teacher's logits as [rows, classes], if the rows hold its probabilities."""
        return None


def first_rows(chunks: Iterator[Any], rows: int) -> list[Loaded]:
    """Take whole chunks from the iterator, until they have at least `rows`."""
    parts = []
    while rows > 0:
        chunk = next(chunks, None)
        if chunk is None:
            break
        parts.append(Loaded(chunk))
        rows -= len(chunk)
    return parts
