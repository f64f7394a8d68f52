"""Choosing one of our own schedulers. They need no Ray, and `tune/scheduler.py` adapts them."""

from typing import Protocol

from orchestrator.config.experiment import Experiment
from orchestrator.errors import InputError
from orchestrator.runs.state import JobState
from orchestrator.search.asha import Asha
from orchestrator.search.first_rung import asha_of
from orchestrator.search.messages import Announce, Decided, FromScheduler, Report, ToScheduler
from orchestrator.search.promotion import Promotion
from orchestrator.search.replay import Replay
from orchestrator.worker.runners import runner_for

_OUR_SEARCHERS = ("bayes", "random", "grid")


class Scheduler(Protocol):
    def answer(self, message: ToScheduler) -> list[FromScheduler]:
        """A `Report` gets a `Decided`, and so does an `Announce` that has earlier results."""


def open_scheduler(experiment: Experiment, state: JobState, replay: Replay) -> Scheduler:
    """It reads the job's state only here, so that another thread may then use it."""
    config = asha_of(experiment, state)
    if not config:
        return Stopping(None)
    if promotes(experiment):
        return Promotion(config, state, replay)
    return Stopping(Asha(config, state.objectives, replay.results))


def promotes(experiment: Experiment) -> bool:
    """Whether the sweep's ASHA pauses trials and promotes the best, in place of stopping them."""
    config = experiment.sweep.asha
    if not config:
        return False
    if config.promote != "auto":
        return config.promote
    return _obstacle_to_promotion(experiment) is None


def check_promotion(experiment: Experiment) -> None:
    if promotes(experiment) and (obstacle := _obstacle_to_promotion(experiment)):
        raise InputError(f"sweep.asha.promote: {obstacle}")


def _obstacle_to_promotion(experiment: Experiment) -> str | None:
    if not runner_for(experiment).can_pause:
        return (
            "it pauses trials, and code under `run` can only be stopped. If yours goes on from a "
            "checkpoint in trial.folder, set `resumable: true`."
        )
    if experiment.train.keep_checkpoints == 0:
        return "a paused trial needs a checkpoint, and train.keep_checkpoints is 0."
    if experiment.sweep.search not in _OUR_SEARCHERS:
        return (
            "Tune's searchers learn only from trials that have ended. Choose one of "
            f"{', '.join(_OUR_SEARCHERS)} for sweep.search."
        )
    return None


class Stopping:
    """Stops the trials that ASHA does not let continue. Without ASHA it stops none."""

    def __init__(self, asha: Asha | None) -> None:
        self._asha = asha

    def answer(self, message: ToScheduler) -> list[FromScheduler]:
        if isinstance(message, Announce) and message.earlier:
            return [Decided(message.trial, "continue", message.earlier[-1]["step"])]
        if not isinstance(message, Report):
            return []
        proceeds = not self._asha or self._asha.lets_continue(message.trial, message.result)
        return [Decided(message.trial, "continue" if proceeds else "stop", message.result["step"])]
