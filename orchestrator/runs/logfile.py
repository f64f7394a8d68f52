"""Sending all that Ray, MLflow and the workers print to the run's log file."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from orchestrator.redact import redact
from orchestrator.runs import layout
from orchestrator.storage import Folder

_CHATTY = ("orchestrator", "ray", "mlflow", "alembic", "optuna")


@contextlib.contextmanager
def quiet_terminal(run: Folder) -> Iterator[tuple[TextIO, TextIO]]:
    """Yields streams that still lead where stdout and stderr did."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(_log_file(run))
        out, err = (stack.enter_context(_keep(stream)) for stream in (sys.stdout, sys.stderr))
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
def _log_file(run: Folder) -> Iterator[TextIO]:
    with tempfile.TemporaryDirectory() as scratch:
        path = (run.local or Path(scratch)) / layout.LOG
        if not run.local and run.exists(layout.LOG):
            path.write_bytes(run.read(layout.LOG))
        try:
            with path.open("a", buffering=1, encoding="utf-8", errors="replace") as log:
                yield log
        finally:
            with contextlib.suppress(OSError):
                run.write(layout.LOG, redact(path.read_text("utf-8", "replace")).encode())


@contextlib.contextmanager
def _keep(stream: TextIO) -> Iterator[TextIO]:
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
