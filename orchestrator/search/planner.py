"""Which trials a job has, and who has won. It needs no cluster."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.config.experiment import Experiment
from orchestrator.config.resolved import best_validation_by
from orchestrator.config.space import Draw, active_draw, fits
from orchestrator.config.sweep import dotted
from orchestrator.runs.groups import differ, spread
from orchestrator.runs.recorder import Recorder
from orchestrator.runs.state import repeat_seed
from orchestrator.runs.trial_state import TrialState, trial_key
from orchestrator.search.samplers import RandomSearch
from orchestrator.search.start_from import chosen_for, start_draw, unswept_for
from orchestrator.worker.runners import runner_for


def may_pause(experiment: Experiment) -> bool:
    """Whether the scheduler is one that might pause a trial, and the trials allow that."""
    return experiment.sweep.tune_scheduler is not None and runner_for(experiment).can_pause


class Planner:
    """A single run is a search of one trial with nothing to vary."""

    def __init__(self, experiment: Experiment, journal: Recorder) -> None:
        self._experiment, self._journal, self.state = experiment, journal, journal.state
        sweep, sweeping = experiment.sweep, journal.state.kind == "sweep"
        self.space, self.notice = sweep.space, journal.notice
        self._confirm = sweep.confirm if sweeping else None
        self._budget = sweep.time_budget if sweeping else None
        self._seeds = sweep.seeds if sweeping else 1
        self._has_scheduler = bool(sweep.asha) or sweep.scheduler != "asha"
        variants = sweep.variants if sweeping else {}
        self._planned = {name: sweep.of_variant(name).planned_trials for name in variants}
        """The number of configurations of each variant."""

    def experiment_for(self, trial: TrialState) -> Experiment:
        """Return the trial's settings, with the sweep's seed, which also splits the data."""
        values = chosen_for(self._experiment, self.state, trial)
        ranking = best_validation_by(self.state.objectives)
        if self.state.kind == "sweep" and ranking and runner_for(self._experiment).has_data:
            values |= dict(zip(("train.metric", "train.mode"), ranking, strict=True))
        return self._experiment._with(values)

    def _unswept(self, number: int) -> dict[str, Any]:
        return unswept_for(self._experiment, self.state, number)

    def seed_for(self, trial: TrialState) -> int:
        return repeat_seed(self._experiment.seed, trial.repeat)

    def outstanding(self) -> int:
        """Count the trials that are running or still to run."""
        return len(self.state.unfinished) + self.remaining_trials() + len(self._missing_repeats())

    def searching(self) -> bool:
        if self.remaining_trials():
            return True
        return any(not trial.repeat for trial in self.state.unfinished.values())

    def remaining_trials(self) -> int:
        left = self.state.planned - len(self.state.searched)
        return 0 if left and self.out_of_time() else left

    def out_of_time(self) -> bool:
        """Whether the time budget is spent. A job gets its first trial in any case."""
        if self._budget is None or self._journal.seconds <= self._budget or not self.state.trials:
            return False
        self.notice("The time budget is spent: trials stop at their next validation.")
        return True

    def choices(self, key: str) -> list[Any] | None:
        """Return the choices of a key of the search space, as the user wrote them."""
        return self.space[key].written_choices(self.state.written_choices.get(key)) or None

    def params_of(self, draw: Draw) -> dict[str, Any]:
        """Return the values that a draw stands for, as the user wrote them."""
        params = {}
        for key, drawn in draw.items():
            choices = self.choices(key)
            params[key] = choices[int(drawn)] if choices else drawn
        return params

    def first_draw(self, number: int) -> Draw | None:
        """Return what `sweep.start_from` has for a trial. Keys that it leaves open are drawn."""
        given = start_draw(self.state, number)
        if given is None or not fits(self.space, given):  # A resume has narrowed the space.
            return None
        drawn = RandomSearch(self.space, self._experiment.seed).for_all_keys(number)
        draw = active_draw(self.space, drawn | given)
        if number >= len(self.state.first_draws):  # A resume has added it, and checked it then.
            return draw
        before = ((t.draw, self._unswept(t.number)) for t in self.state.searched[:number])
        return None if (draw, self._unswept(number)) in before else draw

    def next_variant(self) -> str | None:
        """Return the next trial's variant. They take turns, so a time budget is fair to all."""
        if not self._planned:
            return None
        drawn = Counter(trial.variant for trial in self.state.searched)
        unfilled = [name for name, planned in self._planned.items() if drawn[name] < planned]
        return min(unfilled or self._planned, key=lambda name: drawn[name])

    def add(self, draw: Draw, origin: TrialState | None = None, repeat: int = 0) -> TrialState:
        """Record the search's next trial, or else a repeat of `origin`."""
        number = origin.number if origin else len(self.state.searched)
        params = self.params_of(draw) | self._unswept(number)
        variant = origin.variant if origin else self.next_variant()
        if variant is not None:  # The state's settings have no secret and no Python object.
            params |= dotted(self.state.variants[variant])
        self._journal.record(
            "trial", number=number, repeat=repeat, draw=draw, params=params, variant=variant
        )
        return self.state.trials[trial_key(number, repeat)]

    def end_search(self) -> None:
        self._journal.record("exhausted")
        self.notice(
            f"The searcher or the scheduler has ended the search at {self.state.planned} trials."
        )

    @property
    def most_repeats(self) -> int:
        """How many slots the runs on further seeds can use, while the search is open."""
        if self._confirm:
            return self._confirm.top * self._confirm.seeds * max(len(self._planned), 1)
        if self._seeds == 1:
            return 0
        if self._has_scheduler:
            return self._seeds - 1
        return self.remaining_trials() * (self._seeds - 1) + self.outstanding()

    def add_repeat(self) -> TrialState | None:
        """Add the next run of `sweep.seeds`, if a configuration is ready for one.

        A scheduler judges first seeds alone, so under one the others wait for the search's end.
        """
        if self._seeds == 1 or self._has_scheduler:
            return None
        missing = self._missing_repeats()
        if not missing:
            return None
        origin, repeat = missing[0]
        return self.add(origin.draw, origin, repeat)

    def add_unscheduled(self) -> list[TrialState]:
        """Add the trials that need no scheduler: a single run, or the repeats after a search."""
        if self.state.kind == "train":
            return [self.add({})] if self.remaining_trials() else []
        missing = self._missing_repeats()
        return [self.add(origin.draw, origin, repeat) for origin, repeat in missing]

    def choose_winner(self) -> TrialState | None:
        """Return the run whose weights are the job's best model."""
        if self.state.kind == "train":  # which may have no validation, and so no score
            whole = [t for t in self.state.searched if t.status == "completed"]
            stopped = [t for t in self.state.ranked() if t.status == "stopped"]
            return next(iter(whole + stopped), None)
        leaders = self._leaders()
        if not leaders or self.outstanding():
            return next(iter(self.state.contenders()), None)
        return self._confirmed_winner(leaders)

    def _confirmed_winner(self, leaders: list[TrialState]) -> TrialState:
        """Rank the leaders by their repeats, record the ranking, and return the best one's run."""
        metric = self.state.metric
        runs = {leader.number: self._repeats(leader) for leader in leaders}
        scores = {number: [t.score(metric) for t in repeats] for number, repeats in runs.items()}
        confirmation = rank_by_repeats(scores, self.state.mode)
        self._journal.record("confirmed", confirmation=confirmation)
        first = confirmation["ranking"][0]
        origin = self.state.trials[trial_key(first["trial"])]
        if origin.status == "completed" or first["mean"] is None:
            return origin
        # ASHA cut its own run short, so take one that went to the end.
        return min(runs[origin.number], key=self._cost)

    def runs_to_test(self, winner: TrialState) -> list[TrialState]:
        """Return the others to score on the test split: every run of a variant or of the winner."""
        if self._planned:
            runs = list(self.state.trials.values())
        elif self.state.format >= 3:
            runs = self.state.runs_of(self.state.trials[trial_key(winner.number)])
        else:
            runs = []
        return [run for run in runs if run.status == "completed" and run is not winner]

    def _cost(self, trial: TrialState) -> float:
        score = trial.score(self.state.metric)
        if score is None:
            return math.inf
        return score if self.state.mode == "min" else -score

    def _leaders(self) -> list[TrialState]:
        """Return each variant's best distinct settings, to confirm once the search is over."""
        if not self._confirm or self.searching():
            return []
        by_variant: dict[str | None, dict[str, TrialState]] = {}
        for trial in self.state.contenders():
            distinct = by_variant.setdefault(trial.variant, {})
            if len(distinct) < self._confirm.top:
                distinct.setdefault(repr((trial.draw, self._unswept(trial.number))), trial)
        return [trial for distinct in by_variant.values() for trial in distinct.values()]

    def _to_repeat(self) -> list[TrialState]:
        """Where trials may be cut short, only one that has come to its end gets further seeds."""
        if self._seeds == 1:
            return self._leaders()
        if self._has_scheduler or self._budget:
            return [trial for trial in self.state.searched if trial.status == "completed"]
        return self.state.searched

    def _repeat_numbers(self) -> range:
        if self._confirm:
            return range(1, self._confirm.seeds + 1)
        return range(1, self._seeds)

    def _repeats(self, origin: TrialState) -> list[TrialState]:
        return [self.state.trials[trial_key(origin.number, r)] for r in self._repeat_numbers()]

    def _missing_repeats(self) -> list[tuple[TrialState, int]]:
        return [
            (origin, repeat)
            for origin in self._to_repeat()
            for repeat in self._repeat_numbers()
            if trial_key(origin.number, repeat) not in self.state.trials
        ]


def rank_by_repeats(scores: Mapping[int, Sequence[float | None]], mode: str) -> dict[str, Any]:
    """Rank trials by their scores on fresh seeds, where None is a run that diverged or failed.

    The search's own score is left out: it is the luckiest of many, and so too good. A setting
    that lost a run has no mean and comes last. `tied_with` lists the trials that Welch's t-test
    cannot tell from the first.
    """
    ranking = [_ranking_entry(trial, runs) for trial, runs in scores.items()]
    sign = 1 if mode == "min" else -1
    ranking.sort(key=lambda entry: math.inf if entry["mean"] is None else sign * entry["mean"])
    first, *rest = ranking
    tied = [e["trial"] for e in rest if e["mean"] is not None and not _differ(first, e)]
    return {"ranking": ranking, "tied_with": tied}


def _ranking_entry(trial: int, runs: Sequence[float | None]) -> dict[str, Any]:
    return {"trial": trial, "scores": list(runs), **spread(runs)}


def _differ(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return differ(one, len(one["scores"]), other, len(other["scores"]))
