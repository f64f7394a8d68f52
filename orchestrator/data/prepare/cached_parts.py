"""Keeping a text file's parsed rows in memory, so that the passes over it parse it only once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from orchestrator.data import io
from orchestrator.data.io import Chunk
from orchestrator.data.kinds.base import Source

MAX_FILE_BYTES = 256 << 20
"""Larger files are parsed again in each pass, in bounded memory."""
MAX_CACHED_BYTES = 640 << 20
"""This stops a file that is small only because it is compressed, or because its cells are short."""


@dataclass
class _Budget:
    """The memory that the parts of one source may still take."""

    free_bytes: int


class CachedPart:
    """A part that remembers its chunks, once it has been read to its end."""

    def __init__(self, part: io.Part, budget: _Budget) -> None:
        self._part = part
        self._budget = budget
        self._chunks: list[Chunk] | None = None

    def read(self) -> Iterator[Chunk]:
        if self._chunks is not None:
            yield from self._chunks
            return
        chunks: list[Chunk] = []
        size = 0
        for chunk in self._part.read():
            # Each cell may also come to be kept as a float64, in `Chunk.parsed_numbers`.
            size += chunk.table.nbytes + 8 * len(chunk) * chunk.table.num_columns
            if size <= self._budget.free_bytes:
                chunks.append(chunk)
            else:
                chunks.clear()
                self._budget.free_bytes = 0
            yield chunk
        if size <= self._budget.free_bytes:
            self._budget.free_bytes -= size
            self._chunks = chunks


def with_cached_parts(source: Source) -> Source:
    """Return the source with parts that cache their chunks, if it is text and not too large."""
    budget = _Budget(MAX_CACHED_BYTES)
    cached = []
    file_bytes = 0
    for part in source.parts:
        if not isinstance(part, io.Part) or part.text_bytes is None:
            return source
        cached.append(CachedPart(part, budget))
        file_bytes += part.text_bytes
    return replace(source, parts=cached) if file_bytes <= MAX_FILE_BYTES else source
