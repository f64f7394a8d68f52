"""Sending all that Ray, MLflow and the workers print to the run's log file."""

import codecs
import contextlib
import io
import logging
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO, cast

from orchestrator.environment import log_level
from orchestrator.errors import StorageError
from orchestrator.redact import without_secrets
from orchestrator.runs import layout
from orchestrator.storage import Folder

_CHATTY = ("orchestrator", "ray", "mlflow", "alembic", "optuna")
_PAUSE_SECONDS = 0.2
_UPLOAD_SECONDS = 5.0
_UPLOAD_BYTES_A_SECOND = 200_000
"""An object cannot grow, so a long log is uploaded less often."""


class Streams(NamedTuple):
    """`out` and `err` lead where stdout and stderr did before the job."""

    out: TextIO
    err: TextIO
    log: TextIO


@contextlib.contextmanager
def quiet_terminal(run: Folder, confirm: Callable[[], None]) -> Iterator[Streams]:
    """Whatever the process prints in the block goes to the log alone."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(_log_file(run, confirm))
        out, err = (
            stack.enter_context(lasting_stream(stream)) for stream in (sys.stdout, sys.stderr)
        )
        # The descriptors too, since Ray's C++ core and its child processes write to those.
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(log.fileno(), descriptor)
        # Log handlers hold on to the stream of the day they were made, so they are moved too.
        _move_handlers((sys.stdout, sys.stderr), log)
        stack.callback(_move_handlers, (log,), sys.stderr)
        stack.callback(sys.stderr.flush)
        stack.callback(sys.stdout.flush)
        stack.enter_context(contextlib.redirect_stdout(log))
        stack.enter_context(contextlib.redirect_stderr(log))
        yield Streams(out, err, stack.enter_context(_forgiving_copy(log)))


@contextlib.contextmanager
def open_terminal(run: Folder, confirm: Callable[[], None]) -> Iterator[Streams]:
    """Open the job's streams and its log, and leave the user's prints and debugger visible."""
    with _log_file(run, confirm) as log, contextlib.ExitStack() as stack:
        out, err = (stack.enter_context(lasting_stream(s)) for s in (sys.stdout, sys.stderr))
        _move_handlers((sys.stdout, sys.stderr), log)
        stack.callback(_move_handlers, (log,), sys.stderr)
        own = stack.enter_context(_forgiving_copy(log))
        stack.enter_context(_copying_prints(own.write))
        ours, handler = logging.getLogger("orchestrator"), logging.StreamHandler(log)
        ours.addHandler(handler)
        stack.callback(ours.removeHandler, handler)
        stack.enter_context(log_level("mlflow", logging.ERROR))
        yield Streams(out, err, own)


@contextlib.contextmanager
def keeping_prints(folder: Folder, name: str) -> Iterator[None]:
    """What Python code prints in the block also goes to a file, which is made only if need be."""
    with contextlib.closing(_Log(folder, name)) as log, _copying_prints(log.write):
        yield


class _Log:
    """A log in any folder, without secrets. A failure to write it never ends a job."""

    def __init__(
        self, folder: Folder, name: str, confirm: Callable[[], None] = lambda: None
    ) -> None:
        self._folder, self._name, self._confirm = folder, name, confirm
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        """Holds the log of a folder in an object store."""
        self._open_line = ""
        self._has_news = False
        self._upload_at = 0.0

    def write(self, text: str) -> None:
        # Only whole lines are written, since half a secret would not be recognised.
        lines, end, open_line = (self._open_line + text).rpartition("\n")
        self._open_line = open_line[open_line.rfind("\r", 0, -1) + 1 :]  # as a bar redraws itself
        with contextlib.suppress(OSError, StorageError):
            if end:
                self.append(lines + end)
            if time.monotonic() >= self._upload_at:
                self._upload()

    def append(self, text: str) -> None:
        with self._path().open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(without_secrets(text))
        self._has_news = True

    def close(self) -> None:
        self._upload_at = 0.0
        self.write("\n" if self._open_line else "")
        if self._scratch:
            self._scratch.cleanup()

    def _path(self) -> Path:
        if self._folder.local:
            self._folder.local.mkdir(parents=True, exist_ok=True)
            return self._folder.local / self._name
        if not self._scratch:
            earlier = self._folder.read(self._name) if self._folder.exists(self._name) else b""
            self._scratch = tempfile.TemporaryDirectory()
            Path(self._scratch.name, self._name).write_bytes(earlier)
        return Path(self._scratch.name, self._name)

    def _upload(self) -> None:
        if self._folder.local or not self._has_news:
            return
        content = self._path().read_bytes()
        pause = max(_UPLOAD_SECONDS, len(content) / _UPLOAD_BYTES_A_SECOND)
        self._upload_at = time.monotonic() + pause
        self._confirm()
        self._folder.write(self._name, content)
        self._has_news = False


class _Tee:
    """Stands for a stream, and passes a copy of what is written to a function."""

    def __init__(self, stream: TextIO, copy: Callable[[str], object]) -> None:
        self._stream, self._process = stream, os.getpid()
        self.copy: Callable[[str], object] | None = copy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):  # The terminal may have hung up.
            self._stream.write(text)
        if self.copy and os.getpid() == self._process:
            self.copy(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()


@contextlib.contextmanager
def _copying_prints(copy: Callable[[str], object]) -> Iterator[None]:
    out: Any = _Tee(sys.stdout, copy)
    err: Any = _Tee(sys.stderr, copy)
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield
    finally:
        out.copy = err.copy = None  # A log handler of the user's may hold on to them.


@contextlib.contextmanager
def _log_file(run: Folder, confirm: Callable[[], None]) -> Iterator[TextIO]:
    """A file without a name, whose lines a thread passes on to the log without their secrets.

    Unlike a pipe it never makes a writer wait, and does not end one that outlives this process.
    """
    with (
        contextlib.closing(_Log(run, layout.LOG, confirm)) as log,
        tempfile.TemporaryFile("a+", 1, "utf-8", errors="backslashreplace") as raw,
    ):
        with contextlib.suppress(OSError):
            log.append("")  # Runs are recognised by this file, so it is there even if empty.
        over = threading.Event()
        thread = threading.Thread(target=_pass_on, args=(raw.fileno(), log, over), daemon=True)
        thread.start()
        try:
            yield cast(TextIO, raw)
        finally:
            with contextlib.suppress(OSError):
                raw.flush()
            over.set()
            thread.join()


def _pass_on(descriptor: int, log: _Log, over: threading.Event) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    done, last = 0, False
    while not last:
        last = over.wait(_PAUSE_SECONDS)
        new = os.pread(descriptor, os.fstat(descriptor).st_size - done, done)
        log.write(decoder.decode(new, last))
        done += len(new)


@contextlib.contextmanager
def lasting_stream(stream: TextIO) -> Iterator[TextIO]:
    """One that leads where this one does now, whatever becomes of its descriptor."""
    stream.flush()
    try:
        descriptor = stream.fileno()
    except (OSError, ValueError):
        descriptor = -1
    if descriptor not in (1, 2):
        yield stream  # a notebook's, for example
        return
    with _forgiving_copy(stream) as copy:
        yield copy


class _ForgivingFile(io.FileIO):
    """A terminal that has hung up, or a pipe that nobody reads, must not cost a checkpoint."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)


def _forgiving_copy(stream: TextIO) -> TextIO:
    file = io.BufferedWriter(_ForgivingFile(os.dup(stream.fileno()), "w"))
    return io.TextIOWrapper(file, stream.encoding, errors="replace", line_buffering=True)


def _move_handlers(old: tuple[TextIO, ...], new: TextIO) -> None:
    loggers = [
        logger
        for name, logger in list(logging.root.manager.loggerDict.items())
        if isinstance(logger, logging.Logger) and name.partition(".")[0] in _CHATTY
    ]
    for handler in {handler for logger in loggers for handler in logger.handlers}:
        stream = vars(handler).get("stream")
        while isinstance(stream, _Tee):
            stream = stream._stream
        if stream in old or getattr(stream, "closed", False):
            vars(handler)["stream"] = new
