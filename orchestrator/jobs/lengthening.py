"""`resume DIR train.epochs=N`: whether a run can go on for longer, and what then happens."""

from orchestrator.config.experiment import Experiment
from orchestrator.errors import InputError
from orchestrator.runs import layout
from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.storage import Folder
from orchestrator.training.plan import Plan

LENGTHS = ("train.epochs", "train.max_steps")
_ANEW = "Start a new run, with train.init_from to keep the weights."


def lengthening(state: JobState, after: Experiment, run: Folder) -> str | None:
    """What to tell the user, if the settings make a run that has begun longer."""
    trial = next(iter(state.searched), None)
    if state.kind != "train" or after.run or not (trial and trial.total_steps):
        return None
    before = Experiment._checked(state.settings).train
    limits = zip(LENGTHS, ("epochs", "max_steps"), strict=True)
    keys = [key for key, name in limits if getattr(before, name) != getattr(after.train, name)]
    if not keys:
        return None
    rows = next(iter(state.data.values()))["rows"]["train"]
    plans = [Plan.of(train, rows) for train in (before, after.train)]
    old, new = (plan.total for plan in plans)
    if problem := _obstacle(trial, after, run, old, new):
        raise InputError(f"{keys[0]} cannot change for this run. {problem}")
    fate = _fate_of_schedule(after, *plans)
    return f"The run now has {new:,} updates in place of {old:,}. {fate}"


def _obstacle(trial: TrialState, after: Experiment, run: Folder, old: int, new: int) -> str | None:
    """Why the run cannot have `new` updates in place of `old`."""
    if after.data.folds:
        return "Each fold has its place in the run's steps. Start a new run."
    if new <= old:
        return (
            f"It would have {new:,} updates, and has {old:,}: a resume can only add to them, and "
            "the lower of train.epochs and train.max_steps counts."
        )
    if trial.reason and trial.status != "pending":
        return f"It has ended early. {trial.reason} {_ANEW}"
    if trial.status == "completed" and not (run / layout.CHECKPOINTS).names():
        return f"It has no checkpoint to go on from. {_ANEW}"
    return None


def _fate_of_schedule(experiment: Experiment, old: Plan, new: Plan) -> str:
    from orchestrator.training.schedules import Schedule

    config, rate = experiment.schedule, experiment.optimizer.lr
    if config.name == "constant":
        return "The schedule is constant, so the rate stays as it is."
    before, after = (Schedule(config, rate, plan.total, plan.epoch).build() for plan in (old, new))
    done, added = (
        range(a, b, (b - a) // 1000 + 1) for a, b in ((0, old.total), (old.total, new.total))
    )
    if not any(map(after, added)):
        raise InputError(
            "This run cannot be made longer: its schedule has come down to a rate of 0 and stays "
            f"there, so further updates would change no weight. {_ANEW}"
        )
    if all(before(update) == after(update) for update in done):
        return "The schedule does not depend on the run's length, and goes on from where it is."
    return (
        f"The schedule is stretched: from here the rate is that of a run of {new.total:,} "
        "updates, so one that had decayed rises again."
    )
