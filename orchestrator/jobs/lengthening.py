"""`resume DIR train.epochs=N`: whether a run can go on for longer, and what then happens."""

from orchestrator.config.experiment import Experiment
from orchestrator.errors import InputError
from orchestrator.runs import layout
from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.storage import Folder
from orchestrator.training.plan import Plan

LENGTHS = ("train.epochs", "train.max_steps")
_START_ANEW = "Start a new run, with train.init_from to keep the weights."


def lengthening(state: JobState, after: Experiment, run: Folder) -> str | None:
    """Return a notice if the settings lengthen a run that has begun. Refuse other changes."""
    trial = next(iter(state.searched), None)
    if state.kind != "train" or after.run or not (trial and trial.total_steps):
        return None
    before = Experiment._checked(state.settings).train
    keys = []
    for key in LENGTHS:
        name = key.removeprefix("train.")
        if getattr(before, name) != getattr(after.train, name):
            keys.append(key)
    if not keys:
        return None
    rows = next(iter(state.data.values()))["rows"]["train"]
    old, new = Plan.of(before, rows), Plan.of(after.train, rows)
    if problem := _obstacle(trial, after, run, old.total, new.total):
        raise InputError(f"{keys[0]} cannot change for this run. {problem}")
    schedule = _describe_schedule(after, old, new)
    return f"The run now has {new.total:,} updates in place of {old.total:,}. {schedule}"


def _sample_of_updates(start: int, end: int) -> range:
    """Return at most 1,000 evenly spaced updates."""
    return range(start, end, (end - start) // 1000 + 1)


def _obstacle(trial: TrialState, after: Experiment, run: Folder, old: int, new: int) -> str | None:
    """Return why the run cannot have `new` updates in place of `old`, or None if it can."""
    if after.data.folds:
        return "Each fold has its place in the run's steps. Start a new run."
    if new <= old:
        return (
            f"It would have {new:,} updates, and has {old:,}: a resume can only add to them, and "
            "the lower of train.epochs and train.max_steps counts."
        )
    if trial.reason and trial.status != "pending":
        return f"It has ended early. {trial.reason} {_START_ANEW}"
    if trial.status == "completed" and not (run / layout.CHECKPOINTS).names():
        return f"It has no checkpoint to go on from. {_START_ANEW}"
    return None


def _describe_schedule(experiment: Experiment, old: Plan, new: Plan) -> str:
    from orchestrator.training.schedules import Schedule

    config, rate = experiment.schedule, experiment.optimizer.lr
    if config.name == "constant":
        return "The schedule is constant, so the rate stays as it is."
    before = Schedule(config, rate, old.total, old.epoch).build()
    after = Schedule(config, rate, new.total, new.epoch).build()
    done = _sample_of_updates(0, old.total)
    added = _sample_of_updates(old.total, new.total)
    if all(after(update) == 0 for update in added):
        raise InputError(
            "This run cannot be made longer: its schedule has come down to a rate of 0 and stays "
            f"there, so further updates would change no weight. {_START_ANEW}"
        )
    if all(before(update) == after(update) for update in done):
        return "The schedule does not depend on the run's length, and goes on from where it is."
    return (
        f"The schedule is stretched: from here the rate is that of a run of {new.total:,} "
        "updates, so one that had decayed rises again."
    )
