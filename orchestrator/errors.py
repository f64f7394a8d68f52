"""Errors whose message is all that a user needs: the command line shows no traceback for them."""

import difflib
import errno
from collections.abc import Iterable, Mapping
from typing import Any


class OrchestratorError(Exception):
    """This is the base class of the package's errors."""


class InputError(OrchestratorError, ValueError):
    """A setting, file or argument is wrong. The command line exits with 2."""


class DataSettingError(InputError):
    """A key of `data` is wrong, and the message begins with that key."""


class RunError(OrchestratorError, RuntimeError):
    """The input was good but the work could not be done. The command line exits with 1."""

    result: Any = None
    """The `Result` of the job that failed, where one was started."""


class StorageError(RunError):
    """A disk or an object store has failed. The job is interrupted, and can be resumed."""

    @classmethod
    def of(cls, error: OSError, doing: str) -> "StorageError":
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return cls(
            f"{doing}: {' '.join(str(error.strerror or error).split()).rstrip('.')}. What was "
            f"written before is intact: {'free some space' if full else 'put that right'}, then "
            "resume the run."
        )


class Interrupted(KeyboardInterrupt):
    """A signal ended a job, which can be resumed."""

    def __init__(self, signal: int, result: Any) -> None:
        super().__init__(f"Interrupted. Resume the job in {result.folder}.")
        self.signal, self.result = signal, result


def check_format(document: Mapping[str, Any], source: str, newest: int) -> None:
    if document["format"] > newest:
        raise InputError(
            f"{source} was written by a newer orchestrator: it has format {document['format']}, "
            f"and this version reads up to {newest}. Upgrade experiment-orchestrator."
        )


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known spelling, or else lists them."""
    names = list(known)
    by_lower = {name.lower(): name for name in names}
    if close := difflib.get_close_matches(wrong.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[close[0]]!r}?"
    return f"Choose from: {some(names, 30)}." if names else "There are none to choose from."


def some(names: Iterable[str], most: int = 12) -> str:
    """The first names, and how many more there are."""
    listed = list(names)
    return ", ".join(listed[:most]) + f" and {len(listed) - most} more" * (len(listed) > most)
