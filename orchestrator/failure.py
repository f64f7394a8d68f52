"""An exception as text that can cross processes and be read by the user."""

import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from orchestrator.environment import LIBRARY_FOLDERS
from orchestrator.errors import InputError, OrchestratorError

_NOT_THE_USERS = (str(Path(__file__).parent), *LIBRARY_FOLDERS, "<")


@dataclass(frozen=True)
class Failure:
    message: str
    frames: str = ""
    """The user's own stack frames, or all of them where none is the user's."""
    cause: Literal["input", "code", "machine"] = "code"

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, OrchestratorError):
            return cls(str(error), cause="input" if isinstance(error, InputError) else "machine")
        stack = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in stack if not frame.filename.startswith(_NOT_THE_USERS)]
        message = "".join(traceback.format_exception_only(error)).strip()
        if not own and not isinstance(error, SyntaxError):
            own = list(stack)
        return cls(message, "".join(traceback.format_list(own)))

    def __str__(self) -> str:
        return f"{self.frames}{self.message}"
