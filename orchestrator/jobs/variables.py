"""Noticing that a `${env:NAME}` has another value than when the job last ran."""

import hashlib
import os
import re
from collections.abc import Callable

from orchestrator.config import paths
from orchestrator.config.experiment import Experiment
from orchestrator.config.resolved import plain_variables
from orchestrator.errors import InputError
from orchestrator.redact import VARIABLE, names_a_secret, redact
from orchestrator.runs.state import JobState

_OF_THE_MACHINE = re.compile(
    r"^(SLURM|PBS|LSB|LSF)_|^(HOME|USER)$|(^|_)(TE?MP(DIR)?|SCRATCH|CACHE|HOST(NAME)?|ADDR)(_|$)"
)
"""Variables that say where a job runs. A scheduler changes them when it requeues the job."""


def check_digits(experiment: Experiment, salt: str) -> dict[str, str]:
    """Return a short hash of each variable whose value is neither stored nor a secret."""
    stored = plain_variables(experiment)
    return {
        name: _digits(redact(os.environ[name]), salt)
        for name, keys in _uses(experiment).items()
        if name not in stored and not all(names_a_secret(key, name) for key in keys)
    }


def refuse_changed_variables(
    state: JobState, experiment: Experiment, may_change: Callable[[str], bool]
) -> None:
    """Refuse a variable with another value, unless `may_change` holds for all its settings."""
    uses = _uses(experiment)
    for name, digits in check_digits(experiment, state.salt).items():
        before = state.check_digits.get(name, digits)
        # Jobs of format 2 have the digits of a URI with its password.
        if before in (digits, _digits(os.environ[name], state.salt)):
            continue
        keys = [key for key in uses[name] if not may_change(key)]
        if keys and not _OF_THE_MACHINE.search(name):
            raise InputError(
                f"The variable {name} has another value than when the job last ran, and a resumed "
                f"job cannot change {keys[0]}. Set it as it was, or start a new run. If it names "
                f"the same thing in another place, give `orchestrator resume` the override "
                f"'{keys[0]}=…' as the experiment has it."
            )


def _uses(experiment: Experiment) -> dict[str, list[str]]:
    """Map each variable to the settings that use it."""
    uses: dict[str, list[str]] = {}

    def note(key: str, text: str) -> None:
        for name in VARIABLE.findall(text):
            uses.setdefault(name, []).append(key)

    paths.map_texts("", experiment._json(), note)
    return uses


def _digits(value: str, salt: str) -> str:
    """Return enough of a hash to notice a change, and too little to find the value by."""
    return hashlib.sha256(os.fsencode(salt + value)).hexdigest()[:3]
