"""Making a sweep's folder agree with a journal that has lost its end, as after a power cut."""

import re

from orchestrator.checkpoint.model_folder import fold_name
from orchestrator.runs import layout
from orchestrator.runs.set_aside import SetAside
from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.storage import Folder


def discard_unrecorded_work(state: JobState, run: Folder) -> list[str]:
    """Set aside the trials whose folders are ahead of the journal, and return their keys.

    They start again, so that the scheduler judges each validation. The folder of a trial that the
    journal does not know goes too, since it might be taken for another draw's.
    """
    if state.kind != "sweep":
        return []
    unknown = [key for key in (run / layout.TRIALS).names() if key not in state.trials]
    keys = [key for key in unknown if re.fullmatch(r"\d+(-seed\d+)?", key)]
    keys += [key for key, trial in state.unfinished.items() if _is_ahead(trial, run)]
    SetAside(run).move(f"{layout.TRIALS}/{key}" for key in keys)
    return keys


def _is_ahead(trial: TrialState, run: Folder) -> bool:
    """Return whether the trial's folder has a validation that the journal lacks."""
    folder = layout.trial_folder(run, "sweep", trial.key)
    folds = folder / layout.FOLDS
    fold_folders = [folds / fold_name(index) for index in range(len(folds.names()))]
    steps_before = 0
    for place in fold_folders or [folder]:
        try:
            entries = place.read_json(layout.HISTORY)["history"]
        except (FileNotFoundError, ValueError, KeyError):
            return False
        validated = [steps_before + entry["step"] for entry in entries if "val/rows" in entry]
        if any(step not in trial.verdicts for step in validated):
            return True
        steps_before = max(validated, default=steps_before)
    return False
