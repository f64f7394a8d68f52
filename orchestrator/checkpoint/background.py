"""Writing files while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class BackgroundWriter:
    """Runs one write at a time. Its error is raised in the caller's thread, at a later call."""

    def __init__(self) -> None:
        self._pending: Future[None] | None = None

    def start(self, write: Callable[[], None]) -> None:
        self.wait()
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending = thread.submit(write)
        thread.shutdown(wait=False)

    def check(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
