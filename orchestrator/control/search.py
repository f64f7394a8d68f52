"""The controller's dealings with the searcher and the scheduler."""

from collections.abc import Callable

from orchestrator.config.experiment import Experiment
from orchestrator.control.commands import Command
from orchestrator.control.trials import Trial
from orchestrator.runs.state import Event, JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.asha import rungs_of
from orchestrator.search.first_rung import asha_of
from orchestrator.search.messages import Announce, EndSearch, Report, Retire
from orchestrator.search.planner import Planner, may_pause
from orchestrator.search.replay import Replay, Result, result_of
from orchestrator.search.searchers import open_searcher


class Search:
    """The searcher is called here. The scheduler lives in the backend, and is sent commands."""

    def __init__(
        self,
        experiment: Experiment,
        planner: Planner,
        replay: Replay,
        send: Callable[[Command], None],
    ) -> None:
        self._planner = planner
        self.results = {trial: list(results) for trial, results in replay.results.items()}
        """Each searched trial's results, including those from before a resume."""
        self._send = send
        self.is_open = planner.state.kind == "sweep" and planner.searching()
        self.may_pause = may_pause(experiment)
        self.has_scheduler = not experiment.sweep.pbt
        """PBT is a part of the controller, since it changes trials. It needs no backend."""
        self._has_tune_scheduler = experiment.sweep.tune_scheduler is not None
        self.rungs = _validations_to_wait_at(experiment, planner.state)
        self._concluded: set[str] = set()
        """The searcher gets no more results of these trials, even after a promotion."""
        self._searcher = open_searcher(experiment, planner, replay)

    def draw_trial(self) -> TrialState | None:
        """Return a new trial, or None if the search is over or the searcher has none for now."""
        if repeat := self._planner.add_repeat():  # A configuration's seeds come before the next.
            return repeat
        if not self._planner.remaining_trials():
            return None
        draw = self._planner.first_draw(len(self._planner.state.searched))
        if draw is None:
            draw = self._searcher.suggest()
        return None if draw is None else self._planner.add(draw)

    def admit(self, trial: Trial, slots: int) -> None:
        """Announce a trial to the searcher and the scheduler. Single runs and repeats skip both."""
        self.recall(trial)
        if trial.in_search and self.has_scheduler:
            trial.in_scheduler = True
            earlier = list(self.results.get(trial.key, []))
            self._send(Announce(trial.key, trial.record.params, earlier, slots))

    def recall(self, trial: Trial) -> None:
        """Tell the searcher of a trial's results from before a resume, so that it can conclude."""
        record = trial.record
        if not all(record.verdicts.values()):
            trial.verdict = "stop"  # It was killed on its way out, and the replay has told of it.
        if not self.is_open or record.repeat or trial.verdict == "stop" or trial.in_search:
            return
        for result in self.results.get(trial.key, []):
            if trial.key not in self._concluded:
                self._searcher.on_result(record, result)
            trial.last = result
        trial.in_search = True

    def report(self, trial: Trial, validation: Event) -> None:
        """Send the scheduler a validation at which the worker waits."""
        self._add_result(trial, validation)
        if trial.in_scheduler:
            self._send(Report(trial.key, trial.last))

    def report_to_searcher(self, trial: Trial, validation: Event) -> None:
        """Give a validation between rungs to the searcher alone.

        The scheduler could fall far behind on those.
        """
        self._add_result(trial, validation)
        self.update_searcher(trial, None)

    def _add_result(self, trial: Trial, validation: Event) -> None:
        trial.last = result_of(validation, trial.last)
        self.results.setdefault(trial.key, []).append(trial.last)

    def update_searcher(self, trial: Trial, judged: Result | None) -> None:
        """Tell the searcher of the result that was last reported."""
        if trial.in_search and trial.key not in self._concluded:
            self._searcher.on_result(trial.record, (judged or {}) | trial.last)

    def conclude(self, trial: Trial, *, failed: bool = False) -> None:
        """Retire a trial from the searcher and the scheduler. Only the first call counts."""
        if trial.in_search and trial.key not in self._concluded:
            self._concluded.add(trial.key)
            self._searcher.on_complete(trial.record, trial.last, failed)
        if trial.in_scheduler:
            self._send(Retire(trial.key, trial.last, failed))
        trial.in_search = trial.in_scheduler = False

    def call_hook(self, hook: str, trial: Trial) -> None:
        if trial.in_search:
            self._searcher.call_hook(hook, trial.record)

    def close(self) -> None:
        self.is_open = False
        trials = self._planner.state.searched
        if self._has_tune_scheduler and all(trial.status == "completed" for trial in trials):
            self._planner.notice("sweep.scheduler stopped no trial. Check its max_t or grace.")
        if self.has_scheduler:
            self._send(EndSearch())


def _validations_to_wait_at(experiment: Experiment, state: JobState) -> frozenset[int] | None:
    """Return the validations at which a worker waits, or None for all.

    A callback may act on any result, and so must not fall behind.
    """
    sweep = experiment.sweep
    if sweep.scheduler != "asha" or sweep.callbacks or sweep.time_budget is not None:
        return None
    asha = asha_of(experiment, state) if state.kind == "sweep" else None
    return rungs_of(asha) if asha else frozenset()
