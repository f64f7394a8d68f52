"""Acting on promotion ASHA's decisions, and training the leaders to their end."""

from collections.abc import Callable

from orchestrator.config.experiment import Experiment
from orchestrator.control.commands import Command, DiscardFiles
from orchestrator.control.forecast import Forecast, forecast
from orchestrator.control.lifecycle import Lifecycle
from orchestrator.control.search import Search
from orchestrator.control.slots import Slots
from orchestrator.control.trials import Phase, Trial, Trials
from orchestrator.runs.recorder import Recorder
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.messages import Finish, NoMoreTrials, Retire, Spare
from orchestrator.search.planner import Planner
from orchestrator.search.promotion import LEADERS
from orchestrator.search.schedulers import promotes
from orchestrator.worker.runners import runner_for

_MARGIN = 0.25
"""Under a time budget, the share that is added to the time that a leader seems to need."""
_MARGIN_SECONDS = 2
_LONGEST_CHECK_INTERVAL = 1.0
_CHECKS_IN_TIME_LEFT = 100
"""The budget is checked more often as it runs out."""
_SPARE_AFTER = 0.25
"""After this share of the budget the leader trains on, if no trial has shown how long they are."""
_UNKNOWN_LENGTH = 0.2
"""The share of the budget that a training is taken to need, until one has ended."""


class Promotions:
    """The part of the controller that promotes trials. It does nothing in other sweeps."""

    def __init__(
        self,
        experiment: Experiment,
        trials: Trials,
        slots: Slots,
        search: Search,
        lifecycle: Lifecycle,
        planner: Planner,
        log: Recorder,
        send: Callable[[Command], None],
    ) -> None:
        self._trials, self._slots = trials, slots
        self._search, self._lifecycle = search, lifecycle
        self._planner, self._log, self._state, self._send = planner, log, log.state, send
        self._budget = experiment.sweep.time_budget
        self._has_patience = bool(experiment.train.patience)
        self._deletes_checkpoints = _may_delete_checkpoints(experiment)
        self.is_open = search.is_open and promotes(experiment)
        """Whether a trial may yet be promoted, even one that has ended."""
        self._dismissed: set[str] = set()
        """Each of these trials ends as soon as it has left its slot."""
        self._unretired: set[str] = set()
        """The scheduler has dismissed these, and so is not told how they end."""
        self._promoted: list[str] = []
        """Each of these trials goes on as soon as it can."""
        self._leaders: list[str] | None = None
        """Once the search is over, the trials that have been chosen to train to their end."""
        self._spared: str | None = None
        self._next_check = 0.0
        """The job's seconds at which the budget is looked at again. Ranking many trials is slow."""
        self._all_drawn = False

    def on_promoted(self, key: str) -> None:
        if self.is_open:
            self._promoted.append(key)

    def on_dismissed(self, key: str) -> None:
        if trial := self._trials.get(key):
            trial.in_scheduler = False
            self._dismissed.add(key)
            self._unretired.add(key)

    def on_ended_unannounced(self, key: str) -> None:
        """After a resume or a promotion, the scheduler waits for a trial before it is announced."""
        if self.is_open:
            self._send(Retire(key, {}, failed=False))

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
        self._resume_promoted()
        if self._leaders is not None:
            self._finish_leaders()
        elif not self._all_drawn and not self._has_trials_to_announce():
            self._all_drawn = True
            self._send(NoMoreTrials())

    def watch_budget(self) -> None:
        """End the search while there is still time to train a late leader whole."""
        if not self.is_open or self._budget is None or self._leaders is not None:
            return
        if self._log.seconds < self._next_check:
            return
        interval = min(_LONGEST_CHECK_INTERVAL, self._seconds_left() / _CHECKS_IN_TIME_LEFT)
        self._next_check = self._log.seconds + interval
        ranked = self._state.ranked()
        if self._log.seconds > _SPARE_AFTER * self._budget:
            self._learn_length(ranked)
        in_reach = [leader for leader in ranked[:LEADERS] if self._has_time_for(leader)]
        reserve = max(map(self._seconds_to_reserve, in_reach), default=0)
        if not reserve or self._seconds_left() > reserve:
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

    def _resume_promoted(self) -> None:
        not_yet = []
        for key in self._promoted:
            if not self._resume(key):
                not_yet.append(key)
        self._promoted = not_yet

    def _resume(self, key: str) -> bool:
        """Let a promoted trial go on. Return False if it must first leave its slot and end."""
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
        """Start the best that waits, if a slot is free. It may overtake the next on its way."""
        assert self._leaders is not None
        for key in self._leaders:
            if self._is_waiting(self._state.trials[key]):
                self._resume(key)
        busy = len(self._trials) - self._trials.count(Phase.PAUSED, Phase.HELD)
        if busy >= max(len(self._slots), 1):
            return
        for leader in self._state.ranked()[:LEADERS]:
            if self._is_waiting(leader) and self._has_time_for(leader):
                self._leaders.append(leader.key)
                self._send(Finish((leader.key,)))
                self._resume(leader.key)
                return
        if not busy:
            self._close()

    def _is_waiting(self, record: TrialState) -> bool:
        trial = self._trials.get(record.key)
        return trial.phase is Phase.PAUSED if trial else record.was_dismissed

    def _close(self) -> None:
        """End the paused trials.

        One that lost its worker between two rungs is not dismissed, but stopped as usual.
        """
        self.is_open = False
        for trial in self._trials.within(Phase.PAUSED):
            if trial.record.checkpointed or self._budget is None:
                self._dismiss(trial)
            else:
                trial.verdict = "stop"
                self._lifecycle.route(trial)

    # Under a time budget.

    def _learn_length(self, ranked: list[TrialState]) -> None:
        """Let the leader train to its end, if only that can show how long a trial is.

        That is so for the user's code, and for a trial with patience.
        """
        if any(record.status == "completed" for record in ranked):
            return
        going_on = [t for t in ranked if self._trials.get(t.key) or t.was_dismissed]
        if not going_on or any(record.key == self._spared for record in going_on):
            return
        if self._has_patience or not going_on[0].total_steps:
            self._spared = going_on[0].key
            self._send(Spare(self._spared))

    def _seconds_left(self) -> float:
        assert self._budget is not None
        return self._budget - self._log.seconds

    def _forecast(self, record: TrialState) -> Forecast | None:
        if self._budget is None:
            return None
        guess = _UNKNOWN_LENGTH * self._budget
        return forecast(record, self._state, self._search.results, self._has_patience, guess)

    def _has_time_for(self, record: TrialState) -> bool:
        times = self._forecast(record)
        if times is None or record.status == "completed":
            return True
        starts_over = record.was_dismissed and self._deletes_checkpoints
        needed = times.whole if starts_over else times.whole - times.done
        return needed <= self._seconds_left()

    def _seconds_to_reserve(self, record: TrialState) -> float:
        """Return the time to keep free for training a trial like this one whole.

        It includes the wait for the next validation of the trial that has the slot.
        """
        times = self._forecast(record)
        if times is None or not times.whole:
            return 0
        margin = max(_MARGIN * times.whole, times.validation)
        return times.start + times.whole + margin + _MARGIN_SECONDS


def _may_delete_checkpoints(experiment: Experiment) -> bool:
    """Neither the user's own checkpoints are deleted, nor those that the settings ask for."""
    train = experiment.train
    if train.save_every or train.keep_checkpoints == "all":
        return False
    return runner_for(experiment).has_data
