"""What preparation and prediction need from each kind of data."""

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
    """Statistics of bounded size."""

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
    """Gives bytes that differ whenever the rows do, and that do not depend on where those lie."""
    notes: Sequence[str] = ()
    summary: Summary | None = None
    """What is known without reading the parts. It is merged with their surveys."""
    timeline: Timeline | None = None
    """Of a series that a trained model is given."""
    predicted_for: pa.Table | None = None
    """Columns that say what each row of the predictions is for."""

    def chunks(self) -> Iterator[Any]:
        return (chunk for part in self.parts for chunk in part.read() if len(chunk))


@dataclass(frozen=True)
class Encoder:
    """From raw rows to arrays, and from a model's values to the user's units.

    A subclass's fields are stored with a model, under their names.
    """

    @property
    def info(self) -> DataInfo:
        raise NotImplementedError

    @property
    def input_bytes(self) -> int:
        """Of one value of the stored `inputs`."""
        return 4

    def encode(self, chunk: Any, labelled: bool) -> Block:
        """The rows as they are stored: `inputs`, and `labels` if asked for."""
        raise NotImplementedError

    def finding(self, chunk: Any, block: Block) -> Summary | None:
        """What the user should hear about how these rows were encoded, as its `str`."""
        return None

    def decode(self, values: Array) -> dict[str, pa.Array] | None:
        """The columns of a prediction, from regressed values or from the indices of classes.

        None where `info.classes` says it all.
        """
        return None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return TypeAdapter(cls).validate_python(stored)


@dataclass(frozen=True)
class Fitted:
    encoder: Encoder
    notes: Sequence[str] = ()
    columns: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class Kind:
    """Reads one kind of data. All but `open` and `sample` may run in tasks, without torch."""

    config: DataConfig
    sample_rows: int | None = None
    """Set where only about so many rows are to be read."""
    format: int = FORMAT

    def open(self, source: Any, train: Source | None) -> Source:
        """Find a source's parts, without reading much. A held-out source is given `train`."""
        raise NotImplementedError

    def open_unseen(self, source: Any, encoder: Any, labelled: bool) -> Source:
        """As `open`, for a model that is already trained."""
        raise NotImplementedError

    def sample(self, source: Source, rows: int) -> tuple[Sequence[Part], bool]:
        """Parts with at least so many rows, from all over a source, and whether that is all."""
        count = len(source.parts)
        spread = sorted(set(np.linspace(0, count - 1, min(count, 4), dtype=int).tolist()))
        parts, whole = [], len(spread) == count
        for index in spread:
            chunks = source.parts[index].read()
            parts += first_rows(chunks, -(-rows // len(spread)))
            whole = whole and next(chunks, None) is None
        return parts if whole else [*parts, *self._another_class(source, parts)], whole

    def _another_class(self, source: Source, parts: Sequence[Loaded]) -> list[Loaded]:
        """A sample of a file that is sorted by label may have just one."""
        found = [self.labels(part.chunk) for part in parts]
        if any(labels is None for labels in found):
            return []
        seen = pa.chunked_array(found).drop_null().unique()
        for chunk in source.chunks() if len(seen) < 2 else ():
            known = pc.is_in(self.labels(chunk), seen).to_numpy(zero_copy_only=False)
            if (new := self.usable(chunk) & ~known).any():
                return [Loaded(chunk.filter(new))]
        return []

    def survey(self, chunk: Any) -> Summary | None:
        """What every row of every split has a say in, such as types and sizes."""
        return None

    def usable(self, chunk: Any) -> Array:
        """Which rows have a target, where they need one."""
        return np.ones(len(chunk), bool)

    def labels(self, chunk: Any) -> pa.Array | None:
        """Each row's label as text, if it has just one."""
        return None

    def groups(self, chunk: Any) -> pa.Array | None:
        return None

    def stratifies(self, whole: Any) -> bool:
        """Whether the labels are classes."""
        return False

    def measure(self, chunk: Any, whole: Any) -> Summary | None:
        """What only training rows have a say in, such as means and categories."""
        return None

    def stored_rows(self, rows: int, whole: Any) -> int:
        """About how many the encoder makes of so many."""
        return rows

    def fit(self, whole: Any, train: Any) -> Fitted:
        raise NotImplementedError

    def weights(self, chunk: Any) -> Array | None:
        """[rows], where the rows say how much each counts in the loss."""
        return None

    def soft_logits(self, chunk: Any, info: DataInfo) -> Array | None:
        """[rows, classes], where the rows hold a teacher's probabilities."""
        return None


def first_rows(chunks: Iterator[Any], rows: int) -> list[Loaded]:
    """Whole chunks, until there are so many rows."""
    parts = []
    while rows > 0 and (chunk := next(chunks, None)) is not None:
        parts.append(Loaded(chunk))
        rows -= len(chunk)
    return parts
