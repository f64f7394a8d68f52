"""ASHA as its paper has it: every trial pauses at a rung, and the best are promoted to the next.

Li et al. 2020, "A System for Massively Parallel Hyperparameter Tuning". A new result makes at
most one trial promotable, which takes the slot that the result has freed.
"""

import bisect
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.config.sweep import AshaConfig
from orchestrator.runs.state import ENDED, JobState, costs_of
from orchestrator.search.asha import ParetoFront, rungs_of
from orchestrator.search.messages import (
    Announce,
    Decided,
    Dismissed,
    Finish,
    FromScheduler,
    NoMoreTrials,
    Promoted,
    Report,
    Retire,
    Settled,
    Spare,
    ToScheduler,
)
from orchestrator.search.replay import Replay, Result

LEADERS = 2
"""So many trials are trained to their end, however few a sweep has."""
MOST_PAUSED = 6
"""So many trials stay paused at a rung. Those further from a promotion keep no checkpoint."""


class _Entry(NamedTuple):
    """A trial's result at a rung. The best sorts first, and the earlier trial wins a tie."""

    cost: float
    number: int
    trial: str


@dataclass
class _Rung:
    results: list[_Entry] = field(default_factory=list)
    candidates: list[_Entry] = field(default_factory=list)
    """The results of the trials that have come no further and could still go on."""
    paused: list[_Entry] = field(default_factory=list)
    """The candidates that have not been dismissed."""
    front: ParetoFront = field(default_factory=ParetoFront)


class Promotion:
    def __init__(self, config: AshaConfig, state: JobState, replay: Replay) -> None:
        self._factor = config.reduction_factor
        self._objectives = dict(state.objectives)
        self._numbers = {trial.key: trial.number for trial in state.searched}
        self._rungs = {level: _Rung() for level in sorted(rungs_of(config))}
        self._waiting: dict[str, tuple[int, _Entry]] = {}
        """Each candidate's rung, and its result there."""
        self._training: dict[str, int] = {}
        """How many validations each trial that is to train had at its last message."""
        self._spared: set[str] = set()
        self._no_more_trials = self._has_settled = False
        self._finishing: set[str] | None = None
        """Once the search is over, the only trials that go on."""
        self._restore(state, replay)

    def answer(self, message: ToScheduler) -> list[FromScheduler]:
        answers: list[FromScheduler] = []
        if isinstance(message, Announce):
            answers = self._on_announce(message)
        elif isinstance(message, Report):
            answers = self._on_report(message.trial, message.result)
        elif isinstance(message, Retire):
            self._withdraw(message.trial)
            self._training.pop(message.trial, None)
        elif isinstance(message, NoMoreTrials):
            self._no_more_trials = True
        elif isinstance(message, Spare):
            self._spared.add(message.trial)
            if message.trial in self._waiting:
                answers = [Promoted(self._take(message.trial))]
        elif isinstance(message, Finish):
            self._finishing = {*(self._finishing or ()), *message.trials}
        if self._no_more_trials and self._finishing is None and not self._has_settled:
            answers += map(Promoted, self._promote())
            if not self._training:
                self._has_settled = True
                answers.append(Settled())
        return answers

    def _restore(self, state: JobState, replay: Replay) -> None:
        for trial in state.searched:
            results = replay.results.get(trial.key, [])
            waiting: tuple[int, _Entry] | None = None
            for result in results:
                entry = self._enter(trial.key, result)
                if entry and result["step"] > (trial.promoted_at or 0):
                    waiting = result["training_iteration"], entry
            is_open = trial.status not in ENDED and all(trial.verdicts.values())
            if waiting and (is_open or trial.was_dismissed):
                self._add_candidate(*waiting)
            elif is_open:
                self._training[trial.key] = results[-1]["training_iteration"] if results else 0

    def _on_announce(self, message: Announce) -> list[FromScheduler]:
        trial = message.trial
        self._numbers.setdefault(trial, len(self._numbers))
        if not message.earlier:
            self._training[trial] = 0
            return []
        step = message.earlier[-1]["step"]
        if self._finishing is not None:
            return [self._verdict_after_the_search(trial, step)]
        if trial not in self._waiting:
            self._training[trial] = message.earlier[-1]["training_iteration"]
            return [Decided(trial, "continue", step)]
        level, entry = self._waiting[trial]
        return self._judge(level, entry, step)

    def _on_report(self, trial: str, result: Result) -> list[FromScheduler]:
        level, step = result["training_iteration"], result["step"]
        if self._finishing is not None:
            return [self._verdict_after_the_search(trial, step)]
        # Code that prints its scores waits for no verdict, and so may report after a pause.
        if level not in self._rungs:
            return [Decided(trial, "pause" if trial in self._waiting else "continue", step)]
        self._withdraw(trial)
        costs = costs_of(result, self._objectives)
        on_the_front = len(costs) > 1 and not self._rungs[level].front.dominates(costs)
        entry = self._enter(trial, result)
        self._training.pop(trial, None)
        if not entry:
            return [Decided(trial, "stop", step)]
        self._add_candidate(level, entry)
        return self._judge(level, entry, step, on_the_front or trial in self._spared)

    def _verdict_after_the_search(self, trial: str, step: int) -> Decided:
        return Decided(trial, "continue" if trial in (self._finishing or ()) else "pause", step)

    def _judge(
        self, level: int, entry: _Entry, step: int, always_goes_on: bool = False
    ) -> list[FromScheduler]:
        """Other trials are promoted before this one's verdict, which frees a slot for them."""
        trial, paused = entry.trial, self._rungs[level].paused
        bisect.insort(paused, entry)
        promoted = [self._take(trial)] if always_goes_on else []
        promoted += self._promote()
        answers: list[FromScheduler] = [Promoted(other) for other in promoted if other != trial]
        if trial in promoted:
            return [*answers, Decided(trial, "continue", step), Promoted(trial)]
        answers.append(Decided(trial, "pause", step))
        while len(paused) > MOST_PAUSED:
            answers.append(Dismissed(paused.pop().trial))
        return answers

    def _promote(self) -> list[str]:
        """Promote the best share of each rung, and a little more of one that is complete."""
        promoted = []
        for level, rung in self._rungs.items():
            share = len(rung.results) / self._factor
            is_complete = self._no_more_trials and all(
                reached >= level for reached in self._training.values()
            )
            quota = max(math.ceil(share), LEADERS) if is_complete else math.floor(share)
            while rung.candidates and bisect.bisect(rung.results, rung.candidates[0]) <= quota:
                promoted.append(self._take(rung.candidates[0].trial))
        return promoted

    def _enter(self, trial: str, result: Result) -> _Entry | None:
        """Add a result to its rung. Return None if it is at no rung, or has no finite score."""
        rung = self._rungs.get(result["training_iteration"])
        costs = costs_of(result, self._objectives)
        if not rung or math.isinf(costs[0]):
            return None
        entry = _Entry(costs[0], self._numbers[trial], trial)
        bisect.insort(rung.results, entry)
        if len(costs) > 1:
            rung.front.add(costs)
        return entry

    def _add_candidate(self, level: int, entry: _Entry) -> None:
        bisect.insort(self._rungs[level].candidates, entry)
        self._waiting[entry.trial] = level, entry

    def _take(self, trial: str) -> str:
        self._training[trial] = self._waiting[trial][0]
        self._withdraw(trial)
        return trial

    def _withdraw(self, trial: str) -> None:
        if trial in self._waiting:
            level, entry = self._waiting.pop(trial)
            rung = self._rungs[level]
            rung.candidates.remove(entry)
            if entry in rung.paused:
                rung.paused.remove(entry)
