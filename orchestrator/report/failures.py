"""The trials that went wrong."""

import re
from dataclasses import dataclass, field

from orchestrator.failure import without_command
from orchestrator.redact import redact
from orchestrator.report.job import JobView
from orchestrator.runs.trial_state import TrialState

_LONGEST_ERROR = 6000
_CAUSES = {
    "input": "bad input",
    "code": "an error in the code",
    "machine": "a fault of the machine",
}


@dataclass
class Trouble:
    """Trials whose messages differ in their numbers at most. `text` is that of the first."""

    what: str
    text: str
    trials: list[str] = field(default_factory=list)


def troubles(job: JobView) -> list[Trouble]:
    """Group the trials that went wrong by their message, the commonest first."""
    found: dict[tuple[str, str], Trouble] = {}
    for trial in job.state.trials.values():
        if trouble_of_trial := _trouble(trial):
            what, text = trouble_of_trial
            kind = (what, re.sub(r"\d+", "0", without_command(text)))
            found.setdefault(kind, Trouble(what, _shortened(text))).trials.append(trial.key)
    return sorted(found.values(), key=lambda trouble: -len(trouble.trials))


def _trouble(trial: TrialState) -> tuple[str, str] | None:
    if trial.status == "failed":
        return f"Failed through {_CAUSES[trial.cause or 'code']}", trial.error or ""
    if trial.status == "diverged":
        return "Diverged", trial.reason or "The loss was no longer finite."
    if trial.status == "pending" and trial.reason:
        return "Paused", trial.reason
    return None


def _shortened(text: str) -> str:
    text, half = redact(text), _LONGEST_ERROR // 2
    return text if len(text) <= _LONGEST_ERROR else f"{text[:half]}\n…\n{text[-half:]}"
