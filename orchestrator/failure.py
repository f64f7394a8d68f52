"""An exception as text that can cross processes and be read by the user."""

import errno
import re
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from orchestrator.environment import LIBRARY_FOLDERS
from orchestrator.errors import InputError, OrchestratorError, RunError, StorageError
from orchestrator.redact import without_secrets

_NOT_THE_USERS = (str(Path(__file__).parent), *LIBRARY_FOLDERS, "<")
_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE)
_CAUSES: Any = ((InputError, "input"), (StorageError, "storage"), (OrchestratorError, "machine"))


def printable(text: str) -> str:
    """Remove secrets, and escape the lone surrogates that no stream or file takes."""
    return without_secrets(text).encode(errors="backslashreplace").decode()


def without_command(error: str) -> str:
    """Strip the leading command and config, in which otherwise equal failures differ."""
    return re.sub(r"\ACommand: .*\n(Config: .*\n(  \| .*\n)*)?", "", error)


@dataclass(frozen=True)
class Failure:
    message: str
    frames: str = ""
    """The user's own stack frames, or all of them where none is the user's."""
    cause: Literal["input", "code", "machine", "storage"] = "code"
    of_every_trial: bool = False
    """Other settings are not likely to fare better."""
    ends_job: bool = False
    """No trial can go on until the user has fixed the cause."""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(described := vars(error).get("failure"), Failure):
            return described
        if isinstance(error, OSError) and error.errno in _STORAGE_ERRNOS:
            error = StorageError.of(error, f"Cannot use {error.filename or 'the disk'}")
        for kind, cause in _CAUSES:
            if isinstance(error, kind):
                return cls(
                    printable(str(error)),
                    cause=cause,
                    of_every_trial=hasattr(error, "of_every_trial"),
                    ends_job=hasattr(error, "ends_job"),
                )
        stack = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in stack if not frame.filename.startswith(_NOT_THE_USERS)]
        message = "".join(traceback.format_exception_only(error)).strip()
        if not own and not isinstance(error, SyntaxError):
            own = list(stack)
        return cls(printable(message), printable("".join(traceback.format_list(own))))

    def as_error(self, preface: str = "") -> OrchestratorError:
        if self.cause == "storage":
            return StorageError(self.message)
        if self.cause == "input":
            return InputError(f"{preface}{self}")
        return RunError(f"{preface}{self}")

    def __str__(self) -> str:
        return f"{self.frames}{self.message}"
