"""Sending all that Ray, MLflow and the workers print to the run's log file."""

import contextlib
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO, cast

from orchestrator.environment import log_level
from orchestrator.errors import StorageError
from orchestrator.redact import without_secrets
from orchestrator.runs import layout
from orchestrator.storage import Folder

_CHATTY = ("orchestrator", "ray", "mlflow", "alembic", "optuna")
_PAUSE_SECONDS = 0.2


@contextlib.contextmanager
def quiet_terminal(run: Folder, confirm: Callable[[], None]) -> Iterator[tuple[TextIO, TextIO]]:
    """Yields streams that still lead where stdout and stderr did."""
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
        yield out, err


@contextlib.contextmanager
def open_terminal(run: Folder, confirm: Callable[[], None]) -> Iterator[tuple[TextIO, TextIO]]:
    """As `quiet_terminal`, but what the user's code prints is seen, and so is a debugger."""
    with _log_file(run, confirm) as log, contextlib.ExitStack() as stack:
        out, err = (stack.enter_context(lasting_stream(s)) for s in (sys.stdout, sys.stderr))
        _move_handlers((sys.stdout, sys.stderr), log)
        stack.callback(_move_handlers, (log,), sys.stderr)
        ours, handler = logging.getLogger("orchestrator"), logging.StreamHandler(log)
        ours.addHandler(handler)
        stack.callback(ours.removeHandler, handler)
        stack.enter_context(log_level("mlflow", logging.ERROR))
        yield out, err


@contextlib.contextmanager
def _log_file(run: Folder, confirm: Callable[[], None]) -> Iterator[TextIO]:
    """A file without a name, whose lines a thread passes on to the log without their secrets.

    Unlike a pipe it never makes a writer wait, and does not end one that outlives this process.
    """
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryFile("a+", 1, "utf-8", errors="backslashreplace") as raw,
    ):
        path, over = (run.local or Path(scratch)) / layout.LOG, threading.Event()
        if not run.local and run.exists(layout.LOG):
            path.write_bytes(run.read(layout.LOG))
        thread = threading.Thread(target=_pass_on, args=(raw.fileno(), path, over), daemon=True)
        thread.start()
        try:
            yield cast(TextIO, raw)
        finally:
            with contextlib.suppress(OSError):
                raw.flush()
            over.set()
            thread.join()
            with contextlib.suppress(OSError, StorageError):
                if not run.local:
                    confirm()
                    run.write(layout.LOG, path.read_bytes())


def _pass_on(descriptor: int, path: Path, over: threading.Event) -> None:
    done, last = 0, False
    while not last:
        last = over.wait(_PAUSE_SECONDS)
        new = os.pread(descriptor, os.fstat(descriptor).st_size - done, done)
        new = new if last else new[: new.rfind(b"\n") + 1]  # half a secret would not be known
        with contextlib.suppress(OSError), path.open("a", encoding="utf-8") as log:
            log.write(without_secrets(new.decode(errors="replace")))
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
    copy = os.fdopen(os.dup(descriptor), "w", 1, encoding=stream.encoding, errors="replace")
    try:
        yield copy
    finally:
        with contextlib.suppress(BrokenPipeError):
            copy.close()


def _move_handlers(old: tuple[TextIO, ...], new: TextIO) -> None:
    loggers = [
        logger
        for name, logger in list(logging.root.manager.loggerDict.items())
        if isinstance(logger, logging.Logger) and name.partition(".")[0] in _CHATTY
    ]
    for handler in {handler for logger in loggers for handler in logger.handlers}:
        stream = vars(handler).get("stream")
        if stream in old or getattr(stream, "closed", False):
            vars(handler)["stream"] = new
