"""Acting on promotion ASHA's decisions, and training the leaders to their end."""

import math
import statistics
from collections.abc import Callable

from orchestrator.config.experiment import Experiment
from orchestrator.control.commands import Command, DiscardFiles
from orchestrator.control.lifecycle import Lifecycle
from orchestrator.control.search import Search
from orchestrator.control.trials import Phase, Trial, Trials
from orchestrator.runs.recorder import Recorder
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.messages import Finish, NoMoreTrials, Retire
from orchestrator.search.planner import Planner
from orchestrator.search.promotion import LEADERS
from orchestrator.search.schedulers import promotes
from orchestrator.worker.runners import runner_for

_MARGIN = 1.25
_SPARE_SECONDS = 2
"""With `_MARGIN`, what is added to the time that a leader seems to need under a time budget."""
_FEWEST_TIMED = 3
"""Validations, before a trial's pace counts as known. The first includes its start."""


class Promotions:
    """A part of the controller. It does nothing in a sweep that does not promote."""

    def __init__(
        self,
        experiment: Experiment,
        trials: Trials,
        search: Search,
        lifecycle: Lifecycle,
        planner: Planner,
        log: Recorder,
        send: Callable[[Command], None],
    ) -> None:
        self._trials, self._search, self._lifecycle = trials, search, lifecycle
        self._planner, self._log, self._state, self._send = planner, log, log.state, send
        self._budget = experiment.sweep.time_budget
        self._deletes_checkpoints = _may_delete_checkpoints(experiment)
        self.is_open = search.is_open and promotes(experiment)
        """Whether a trial may yet be promoted, even one that has ended."""
        self._dismissed: set[str] = set()
        """Each ends as soon as it has left its slot."""
        self._unretired: set[str] = set()
        """The scheduler has dismissed these, and so is not told how they end."""
        self._promoted: list[str] = []
        """Each goes on as soon as it can."""
        self._leaders: list[str] | None = None
        """Once the search is over, the trials that have been chosen to train to their end."""
        self._all_drawn = False

    def on_promoted(self, key: str) -> None:
        if self.is_open:
            self._promoted.append(key)

    def on_dismissed(self, key: str) -> None:
        if trial := self._trials.get(key):
            trial.in_scheduler = False
            self._dismissed.add(key)
            self._unretired.add(key)

    def on_settled(self) -> None:
        if self._leaders is None:
            self._leaders = []

    def advance(self) -> None:
        self._end_dismissed()
        if not self.is_open:
            return
        if self._planner.out_of_time():
            self._close()
            return
        self._promoted = [key for key in self._promoted if not self._resume(key)]
        if self._leaders is not None:
            self._finish_leaders()
        elif not self._all_drawn and not self._has_trials_to_announce():
            self._all_drawn = True
            self._send(NoMoreTrials())

    def watch_budget(self) -> None:
        """End the search while there is still time to train a late leader whole."""
        if not self.is_open or self._budget is None or self._leaders is not None:
            return
        leaders = self._state.ranked()[:LEADERS]
        in_reach = [leader for leader in leaders if self._has_time_for(leader)]
        if not in_reach:
            return
        longest = max(self._whole_seconds(leader) or 0 for leader in in_reach)
        if not longest or self._seconds_left() > _MARGIN * longest + _SPARE_SECONDS:
            return
        self._log.record("drawing_ended")
        self._log.notice("The time budget is nearly spent: the leaders train to their end.")
        self._leaders = [leader.key for leader in in_reach if leader.status != "completed"][:1]
        self._send(Finish(tuple(self._leaders)))

    def _has_trials_to_announce(self) -> bool:
        return bool(self._planner.remaining_trials() or self._trials.count(Phase.BACKLOG))

    def _end_dismissed(self) -> None:
        for key in sorted(self._dismissed):
            trial = self._trials.get(key)
            if trial and trial.phase is Phase.PAUSED:
                self._dismiss(trial)
            if not self._trials.get(key):
                self._dismissed.remove(key)

    def _dismiss(self, trial: Trial) -> None:
        self._lifecycle.end_as_it_stands(trial)
        if self._deletes_checkpoints:
            self._send(DiscardFiles(trial.key, model_too=False))

    def _resume(self, key: str) -> bool:
        """Let a promoted trial go on. False if it has first to leave its slot, and end."""
        if key in self._dismissed:
            return False
        record, trial = self._state.trials[key], self._trials.get(key)
        if trial and trial.verdict != "stop":
            self._log.record("promoted", trial=key, retrains=False)
            trial.verdict = "continue"
            if trial.phase is Phase.PAUSED:
                self._lifecycle.route(trial)
        elif record.was_dismissed:
            self._log.record("promoted", trial=key, retrains=self._deletes_checkpoints)
            if self._deletes_checkpoints:
                self._send(DiscardFiles(key, model_too=True))
            self._trials.add(Trial(record))
        elif key in self._unretired:  # It came to its end, or failed, as it was leaving its slot.
            self._send(Retire(key, {}, failed=False))
        self._unretired.discard(key)
        return True

    def _finish_leaders(self) -> None:
        """One after the other: at most one is left over, unless a time budget ended the search."""
        assert self._leaders is not None
        for key in self._leaders:
            if self._is_waiting(self._state.trials[key]):
                self._resume(key)
        if len(self._trials) > self._trials.count(Phase.PAUSED, Phase.HELD):
            return
        for leader in self._state.ranked()[:LEADERS]:
            if self._is_waiting(leader) and self._has_time_for(leader):
                self._leaders.append(leader.key)
                self._send(Finish((leader.key,)))
                self._resume(leader.key)
                return
        self._close()

    def _is_waiting(self, record: TrialState) -> bool:
        trial = self._trials.get(record.key)
        return trial.phase is Phase.PAUSED if trial else record.was_dismissed

    def _close(self) -> None:
        """A trial that lost its worker between two rungs is not dismissed, but stopped as usual."""
        self.is_open = False
        for trial in self._trials.within(Phase.PAUSED):
            if trial.record.checkpointed or self._budget is None:
                self._dismiss(trial)
            else:
                trial.verdict = "stop"
                self._lifecycle.route(trial)

    # How long things take.

    def _seconds_left(self) -> float:
        return math.inf if self._budget is None else self._budget - self._log.seconds

    def _has_time_for(self, record: TrialState) -> bool:
        whole = self._whole_seconds(record) if self._budget is not None else None
        if whole is None or record.status == "completed":
            return True
        starts_over = record.was_dismissed and self._deletes_checkpoints
        done = 0 if starts_over else record.steps / self._total_steps(record)
        return whole * (1 - done) <= self._seconds_left()

    def _whole_seconds(self, record: TrialState) -> float | None:
        """Of the trial's whole training, at its own pace or else at that of the others."""
        results = self._search.results
        own = results.get(record.key, [])
        timed = own
        if len(own) < _FEWEST_TIMED:
            timed = [result for others in results.values() for result in others]
        if len(timed) < _FEWEST_TIMED or not own or not own[-1]["training_iteration"]:
            return None
        pace = statistics.median_low(result["time_this_iter_s"] for result in timed)
        validations = own[-1]["training_iteration"] * self._total_steps(record) / own[-1]["step"]
        if math.isinf(validations):  # Until a trial of unknown length has been seen to its end.
            return (self._budget or 0) / 2 / _MARGIN
        return float(pace * validations)

    def _total_steps(self, record: TrialState) -> float:
        completed = (trial.steps for trial in self._state.searched if trial.status == "completed")
        return record.total_steps or max(completed, default=0) or math.inf


def _may_delete_checkpoints(experiment: Experiment) -> bool:
    """Not the user's own, nor those that the settings ask for, nor those of finished folds."""
    train = experiment.train
    if train.save_every or train.keep_checkpoints == "all":
        return False
    return runner_for(experiment).has_data and not experiment.data.folds
