"""Putting the winner's model, or its files, in `best/`, without losing anything that is there."""

import contextlib
from pathlib import PurePosixPath
from typing import Any

from orchestrator.checkpoint.model_folder import DESCRIPTION, WEIGHTS, whole_description
from orchestrator.errors import RunError, some
from orchestrator.programs.best_versions import files_of_winner
from orchestrator.runs import layout
from orchestrator.runs.journal import Journal
from orchestrator.runs.set_aside import SetAside
from orchestrator.runs.state import ENDED, JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.storage import Folder


def fill_best(winner: TrialState, run: Folder, journal: Journal) -> None:
    """Put the winner's files, or its whole model, in `best/`. Raise if that is impossible."""
    if journal.state.runs_program:
        _copy_files(winner, run, journal)
    elif journal.state.kind == "sweep":
        _copy_model(winner, run, journal)
    elif whole_description(run / layout.BEST):  # A single run has written it there itself.
        (run / layout.BEST).sync()
    else:
        raise RunError(
            f"The model in {run / layout.BEST} is damaged or gone, and no checkpoint has it. "
            "Restore that folder from a copy, then resume."
        )


def is_being_replayed(trial: TrialState, run: Folder) -> bool:
    """Return whether a trial went back to a checkpoint, and has yet to regain its best model."""
    if trial.status in ENDED:
        return False
    own = whole_description(layout.trial_folder(run, "sweep", trial.key) / layout.BEST)
    return not own or own["step"] != trial.best_step


def needs_restoring(state: JobState, run: Folder) -> bool:
    """Return whether a completed single run has lost a model that its checkpoints can restore."""
    if state.kind != "train" or state.runs_program:
        return False
    if not any(trial.status == "completed" for trial in state.searched):
        return False
    has_copy = bool((run / (layout.FOLDS if state.folds else layout.CHECKPOINTS)).names())
    return has_copy and not whole_description(run / layout.BEST)


def set_damaged_model_aside(run: Folder) -> None:
    """Move a damaged model to `set-aside/`, since it may be weights that the user put there."""
    names = (run / layout.BEST).files()
    ours = [name for name in names if name.rpartition("/")[2] in (WEIGHTS, DESCRIPTION)]
    SetAside(run).move(f"{layout.BEST}/{name}" for name in ours)


def _copy_files(winner: TrialState, run: Folder, journal: Journal) -> None:
    copied = journal.state.best_copy
    if not (copied and copied.is_of(winner)):
        _replace(winner, run, journal)
        return
    source, target = _files_of_trial(winner.key, run, journal.state), run / layout.BEST
    _copy(source, [name for name in source if not target.has_entry(name)], target)


def _copy_model(winner: TrialState, run: Folder, journal: Journal) -> None:
    """Copy the winner's model, unless it is damaged or `best/` has a whole copy already."""
    state = journal.state
    source = layout.trial_folder(run, "sweep", winner.key) / layout.BEST
    original = whole_description(source)
    copy = whole_description(run / layout.BEST)
    if copy and _has_score_of(copy, winner, state.metric):
        if not original:
            journal.notice(f"The model in {source} is damaged. Its copy in best/ is whole.")
            return
        if state.best_copy and state.best_copy.is_of(winner):
            return
    if not original:
        raise RunError(
            f"Trial {winner.key} has won, but its model in {source} is damaged, so best/ is as it "
            "was. Restore that folder from a copy."
        )
    _replace(winner, run, journal)


def _has_score_of(model: dict[str, Any], trial: TrialState, metric: str) -> bool:
    return (model["step"], model["metrics"].get(metric)) == (trial.best_step, trial.score(metric))


def _files_of_trial(key: str, run: Folder, state: JobState) -> dict[str, Folder]:
    """Map each file that `best/` holds if this trial wins to the folder in which it lies."""
    trial = layout.trial_folder(run, state.kind, key)
    return files_of_winner(trial) if state.runs_program else _files_in(trial / layout.BEST)


def _files_in(folder: Folder) -> dict[str, Folder]:
    return dict.fromkeys(folder.files_and_links(), folder)


def _copy(files: dict[str, Folder], names: list[str], target: Folder) -> None:
    for folder in dict.fromkeys(files[name] for name in names):
        folder.copy_together([name for name in names if files[name] == folder], target)


def _replace(winner: TrialState, run: Folder, journal: Journal) -> None:
    """Replace an earlier winner's files. The user's own stay, unless their names are needed.

    A file that leaves is set aside, unless the earlier winner's folder has the very same.
    """
    earlier = journal.state.best_copy
    source, target = _files_of_trial(winner.key, run, journal.state), run / layout.BEST
    wanted = _checksums(source)
    present = _checksums(_files_in(target))
    copied_earlier = earlier.files if earlier else {}
    in_earlier_trial = (
        _checksums(_files_of_trial(earlier.trial, run, journal.state)) if earlier else {}
    )
    same_trial = earlier is not None and earlier.trial == winner.key

    last_copies, stale = [], []
    for name, checksum in present.items():
        users_own = (
            name not in wanted and name not in copied_earlier and name not in in_earlier_trial
        )
        if users_own or wanted.get(name) == checksum:
            continue
        # The trial has gone on since it was copied, and has a later version of this file.
        outdated = same_trial and name in wanted and copied_earlier.get(name) == checksum
        if not outdated and in_earlier_trial.get(name) != checksum:
            last_copies.append(name)
        elif name not in wanted:
            stale.append(name)

    if last_copies:
        aside = SetAside(run)
        aside.move(f"{layout.BEST}/{name}" for name in last_copies)
        journal.notice(f"{some(last_copies)} had no copy but in best/, and moved to {aside.name}/.")
    for name in stale:
        target.remove(name)
    _remove_emptied_folders(target, [*last_copies, *stale])
    if target.local:
        target.local.mkdir(exist_ok=True)
    _copy(source, [name for name in wanted if present.get(name) != wanted[name]], target)
    target.sync()
    journal.record("copied", trial=winner.key, files=list(wanted.items()))


def _checksums(files: dict[str, Folder]) -> dict[str, str]:
    return {name: folder.checksum(name) for name, folder in files.items()}


def _remove_emptied_folders(folder: Folder, removed: list[str]) -> None:
    if not folder.local:
        return
    for name in removed:
        for parent in PurePosixPath(name).parents[:-1]:
            with contextlib.suppress(OSError):  # It holds something else.
                (folder.local / parent).rmdir()
