"""Making the events of a job, in memory."""

from collections.abc import Callable
from typing import Any

from orchestrator.redact import masked, without_secrets
from orchestrator.runs.state import Event, JobState

_PROSE = ("text", "error", "reason")
_NEVER_SECRET = (
    "metrics",
    "draw",
    "first_draws",
    "further_starts",
    "files",
    "check_digits",
    "code_digests",
    "python_arguments",
)
"""Fields that may have a secret's key, but not its value."""


class Recorder:
    """Each event loses its secrets, is folded into `state`, and is then passed to `keep`."""

    def __init__(
        self, state: JobState, clock: Callable[[], float], keep: Callable[[Event], None]
    ) -> None:
        self.state = state
        self._clock = clock
        self._keep = keep

    @property
    def seconds(self) -> float:
        """The time for which the job has run until now, over all its resumes."""
        if self.state.is_queued:
            return self.state.seconds
        return self.state.seconds + max(0.0, self._clock() - self.state.updated)

    def record(self, event: str, **fields: Any) -> None:
        entry = {"event": event, "time": round(self._clock(), 3)}
        for name, value in fields.items():
            if name in _PROSE:
                entry[name] = value and without_secrets(value)
            else:
                entry[name] = value if name in _NEVER_SECRET else masked(value)
        self.state.apply(entry)
        self._keep(entry)

    def notice(self, text: str) -> None:
        """Tell the user, once for the whole job."""
        if without_secrets(text) not in self.state.notices:
            self.record("notice", text=text)
