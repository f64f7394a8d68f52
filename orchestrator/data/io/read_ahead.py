"""Parsing the next chunk of a file while the last one is being used."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from orchestrator.data.io.chunk import Chunk


def read_ahead(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Yield the same chunks and errors, from a thread that stays one chunk ahead.

    Arrow parses without the GIL. The first chunk needs no thread, since many readers want no more.
    """
    chunk = next(chunks, None)
    if chunk is None:
        return
    yield chunk
    thread = ThreadPoolExecutor(max_workers=1)
    try:
        upcoming = thread.submit(next, chunks, None)
        while (chunk := upcoming.result()) is not None:
            upcoming = thread.submit(next, chunks, None)
            yield chunk
    finally:
        thread.shutdown(wait=False)
