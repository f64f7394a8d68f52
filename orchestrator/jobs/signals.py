"""SIGINT and SIGTERM: the first asks for checkpoints, the second does not wait for them."""

import os
import signal
import sys
import threading
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SHOW_CURSOR = b"\x1b[?25h\n"


class Signals:
    """Only the main thread can catch signals; on another one this does nothing."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}
        self._terminal: int | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.getsignal(number) for number in _SIGNALS}
        self._terminal = next((os.dup(fd) for fd in (2, 1) if os.isatty(fd)), None)
        self.claim()
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._terminal is not None:
            os.close(self._terminal)

    def claim(self) -> None:
        """Install the handlers, also after `ray.init` has put in its own."""
        for number in self._previous:
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received = number
            return
        if hasattr(sys, "ps1") or "IPython" in sys.modules:
            raise KeyboardInterrupt  # an interactive user keeps their process
        if self._terminal is not None:
            os.write(self._terminal, _SHOW_CURSOR)
        os._exit(128 + number)  # no worse than a kill, which a resume makes good
