"""Making a sweep's folder agree with a journal that has lost its end, as after a power cut."""

import re

from orchestrator.checkpoint.model_folder import fold_name
from orchestrator.runs import layout
from orchestrator.runs.set_aside import SetAside
from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.storage import Folder


def discard_unrecorded_work(state: JobState, run: Folder) -> list[str]:
    """Returns the trials that start again, so that the scheduler judges each validation.

    The folder of a trial that the journal does not know might be taken for another draw's.
    Their folders move to `set-aside/`.
    """
    if state.kind != "sweep":
        return []
    unknown = [key for key in (run / layout.TRIALS).names() if key not in state.trials]
    keys = [key for key in unknown if re.fullmatch(r"\d+(-seed\d+)?", key)]
    keys += [key for key, trial in state.unfinished.items() if _is_ahead(trial, run)]
    SetAside(run).move(f"{layout.TRIALS}/{key}" for key in keys)
    return keys


def _is_ahead(trial: TrialState, run: Folder) -> bool:
    folder, before = layout.trial_folder(run, "sweep", trial.key), 0
    count = len((folder / layout.FOLDS).names())
    for place in [folder / layout.FOLDS / fold_name(i) for i in range(count)] or [folder]:
        try:
            entries = place.read_json("history.json")["history"]
        except (FileNotFoundError, ValueError, KeyError):
            return False
        validated = [before + entry["step"] for entry in entries if "val/rows" in entry]
        if any(step not in trial.verdicts for step in validated):
            return True
        before = max(validated, default=before)
    return False
