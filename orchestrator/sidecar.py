"""A process beside the job, for a library that is slow to import and would hold the driver's GIL.

Each is a loky executor with one worker. It outlives Ctrl-C, ends when the driver does, and waits
for the next job of the same Python process.
"""

import atexit
import contextlib
import gc
import importlib
import logging
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from orchestrator.environment import LIBRARY_FOLDERS, variables

T = TypeVar("T")

_IDLE_SECONDS = 600
_WATCH_SECONDS = 0.2
_BEFORE_QUEUES_CLOSE = 20
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # Or loky would replace a process whose state has grown.
}

_idle: dict[str, "Sidecar"] = {}


class Sidecar:
    """Carries out calls in turn. What one of them keeps in a module is there for the next.

    If the process has died, their futures raise `concurrent.futures.BrokenExecutor`.
    """

    def __init__(self, purpose: str, setup: object) -> None:
        import loky  # type: ignore[import-untyped]

        self._purpose, self._setup = purpose, setup
        self._idle_timer: threading.Timer | None = None
        # With a safe path, no file in the working directory is taken for a module of Python's.
        with variables(PYTHONSAFEPATH="1"):
            # The trackers remove loky's semaphores after a kill, and would warn that they do.
            # They ignore Ctrl-C by themselves, but not a hang-up.
            with variables(PYTHONWARNINGS="ignore"), _interrupts_blocked():
                multiprocessing.resource_tracker.ensure_running()
                self._executor = loky.ProcessPoolExecutor(
                    1, initializer=_initialize, initargs=(os.getpid(),), env=_VARIABLES
                )
            with _interrupts_blocked(), _as_no_daemon():
                self._executor.submit(os.getpid)  # which starts it
        # A job in a `multiprocessing.Process` would otherwise wait for it as that process ends.
        multiprocessing.util.Finalize(None, end_idle, exitpriority=_BEFORE_QUEUES_CLOSE)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        try:
            future: Future[T] = self._executor.submit(function, *arguments)
        except RuntimeError as error:  # It has died, or was killed.
            future = Future()
            future.set_exception(error)
        return future

    def release(self) -> None:
        """Keep the process for the next `take`. As Python exits, it waits for the pending calls."""
        _end(self._purpose)
        self._idle_timer = threading.Timer(_IDLE_SECONDS, _end, [self._purpose])
        self._idle_timer.daemon = True
        self._idle_timer.start()
        _idle[self._purpose] = self

    def kill(self) -> None:
        """End the process, from any thread. A call that is under way raises."""
        self._executor.shutdown(kill_workers=True)

    def _wake(self, setup: object) -> bool:
        """Cancel the idle timeout, and return whether the process can serve another job."""
        if self._idle_timer:
            self._idle_timer.cancel()
        probe = self.submit(os.getpid)
        has_died = probe.done() and probe.exception()
        return setup == self._setup and not has_died


def take(purpose: str, setup: object = None) -> Sidecar:
    """Return the idle process for a purpose, or a new one, with our directory, path and umask.

    `setup` is what its library reads once and keeps. A process that began with another is replaced.
    """
    process = _idle.pop(purpose, None)
    if process and not process._wake(setup):
        process.kill()
        process = None
    process = process or Sidecar(purpose, setup)
    umask = os.umask(0o077)
    os.umask(umask)
    process.submit(_enter, Path.cwd(), _libraries_first(sys.path), umask)
    return process


def end_idle() -> None:
    for purpose in list(_idle):
        _end(purpose)


def _end(purpose: str) -> None:
    if process := _idle.pop(purpose, None):
        process.kill()


def _libraries_first(path: list[str]) -> list[str]:
    """Sort libraries before projects, so that a project's random.py hides no module."""

    def is_project(folder: str) -> bool:
        return not (folder.startswith(LIBRARY_FOLDERS) or any(Path(folder).glob("*.dist-info")))

    return sorted(path, key=is_project)


@contextlib.contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """Block interrupts. A new process inherits that, and is safe until it ignores them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _as_no_daemon() -> Iterator[None]:
    """Clear the daemon flag, with which a `multiprocessing.Pool` worker may start no process."""
    current = multiprocessing.current_process()
    was_daemon, current.daemon = current.daemon, False
    try:
        yield
    finally:
        current.daemon = was_daemon


os.register_at_fork(after_in_child=_idle.clear)


# The rest runs in the sidecar.

_output: int | None = None
"""The descriptor of the file that stands in for its terminal."""


def printed() -> str:
    """Return what this sidecar has printed or logged since the last call."""
    if _output is None:
        return ""
    sys.stdout.flush()
    sys.stderr.flush()
    content = os.pread(_output, os.fstat(_output).st_size, 0)
    os.ftruncate(_output, 0)
    os.lseek(_output, 0, os.SEEK_SET)
    return content.decode(errors="replace")


def imported(name: str) -> ModuleType:
    """Import a module with garbage collection off, which saves a fifth of a large import."""
    if name in sys.modules:
        return sys.modules[name]
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _initialize(driver: int) -> None:
    global _output
    for number in _INTERRUPTS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _INTERRUPTS)
    with Path(os.devnull).open() as nothing, tempfile.TemporaryFile() as file:
        _output = os.dup(file.fileno())
        os.dup2(nothing.fileno(), 0)
        os.dup2(_output, 1)
        os.dup2(_output, 2)
    logging.disable(logging.INFO)
    gc.set_threshold(50_000)
    atexit.register(os._exit, 0)  # The driver would wait while the libraries are unloaded.
    threading.Thread(target=_exit_with_driver, args=[driver], daemon=True).start()


def _exit_with_driver(driver: int) -> None:
    while os.getppid() == driver:
        time.sleep(_WATCH_SECONDS)
    os._exit(0)


def _enter(directory: Path, path: list[str], umask: int) -> None:
    os.chdir(directory)
    sys.path[:] = path
    os.umask(umask)
