"""SIGINT, SIGTERM and SIGHUP: the first asks for checkpoints, the second does not wait for them."""

import contextlib
import os
import signal
import stat
import sys
import threading
from types import FrameType
from typing import Any, Self

_SHOW_CURSOR = b"\x1b[?25h\n"


class Signals:
    """Catches the signals while a job runs. Off the main thread it does nothing."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}
        self._terminal: int | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under `nohup`
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.getsignal(number) for number in numbers}
        self._terminal = next((os.dup(fd) for fd in (2, 1) if os.isatty(fd)), None)
        self.claim()
        return self

    def __exit__(self, *error: object) -> None:
        _leave_lost_terminal()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._terminal is not None:
            os.close(self._terminal)

    def claim(self) -> None:
        """Install the handlers, also after `ray.init` has put in its own."""
        for number in self._previous:
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGHUP:
            _leave_lost_terminal()
        if self.received is None:
            self.received = number
            return
        if number == signal.SIGHUP:
            return  # The shell and the system each send one, and nobody is there to be impatient.
        if hasattr(sys, "ps1") or "IPython" in sys.modules:
            raise KeyboardInterrupt  # an interactive user keeps their process
        if self._terminal is not None:
            with contextlib.suppress(OSError):
                os.write(self._terminal, _SHOW_CURSOR)
        os._exit(128 + number)  # no worse than a kill, which a resume makes good


def _leave_lost_terminal() -> None:
    """Send output to /dev/null if its terminal has hung up, since each write would fail."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if stat.S_ISCHR(os.fstat(descriptor).st_mode) and not os.isatty(descriptor):
                nothing = os.open(os.devnull, os.O_WRONLY)
                os.dup2(nothing, descriptor)
                os.close(nothing)
