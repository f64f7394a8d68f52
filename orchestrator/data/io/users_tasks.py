"""When the user's own Ray tasks may be running. Unlike ours they reserve CPUs, which slots hold."""

import contextlib
import time
from collections.abc import Iterator

_PATIENCE_SECONDS = 3
_since: list[float] = []


@contextlib.contextmanager
def may_run() -> Iterator[None]:
    began = time.monotonic()
    _since.append(began)
    try:
        yield
    finally:
        _since.remove(began)


def may_be_starved() -> bool:
    """Tell whether the user's tasks have taken so long that they may be waiting for a CPU."""
    return time.monotonic() - min(_since, default=float("inf")) > _PATIENCE_SECONDS
