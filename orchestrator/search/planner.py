"""What to run next, what to stop, and who has won. It needs no cluster."""

import math
from collections.abc import Collection, Iterable, Mapping

from orchestrator.config.experiment import Experiment
from orchestrator.runs.journal import Journal
from orchestrator.runs.state import Event, TrialState, repeat_seed, trial_key
from orchestrator.search import confirm
from orchestrator.search.asha import Asha
from orchestrator.search.samplers import Draw, open_search


class Planner:
    """A single run is a search of one trial with nothing to vary."""

    def __init__(self, experiment: Experiment, journal: Journal, past: Iterable[Event]) -> None:
        self._experiment, self._journal, self._state = experiment, journal, journal.state
        sweep, sweeping = experiment.sweep, journal.state.kind == "sweep"
        self._search = open_search(sweep.search, sweep.space, experiment.seed) if sweeping else None
        self._asha = Asha(sweep.asha, self._state.mode) if sweeping and sweep.asha else None
        self._confirm = sweep.confirm if sweeping else None
        self._budget = sweep.time_budget if sweeping else None
        self._replay(past)

    def experiment_for(self, trial: TrialState) -> Experiment:
        """On the sweep's own seed, which is also the one that splits the data."""
        values = self._experiment.sweep.values_of(trial.draw)
        if self._state.kind == "sweep":
            values |= {"train.metric": self._state.metric, "train.mode": self._state.mode}
        return self._experiment._with(values)

    def seed_for(self, trial: TrialState) -> int:
        return repeat_seed(self._experiment.seed, trial.repeat)

    def outstanding(self, held: Collection[str]) -> int:
        """Trials that are running or still to run, apart from those `held` back."""
        unfinished = len(self._state.unfinished) - len(held)
        return unfinished + self._unborn() + len(self._missing_repeats())

    def waiting(self, count: int, held: Collection[str]) -> list[TrialState]:
        """Up to `count` trials that want a slot. New ones are drawn as late as possible."""
        trials = self._state.unfinished
        found = [t for t in trials.values() if t.status == "pending" and t.key not in held][:count]
        while len(found) < count and self._unborn():
            found.append(self._draw())
        for origin, repeat in self._missing_repeats()[: count - len(found)]:
            found.append(self._add(origin.number, repeat, origin.draw))
        return found

    def proceeds(self, trial: TrialState, step: int, metrics: Mapping[str, float]) -> bool:
        """The verdict on a validation. One that is repeated after a resume gets the same."""
        if step in trial.verdicts:
            return trial.verdicts[step]
        return self._survives(trial, metrics) and (trial.repeat > 0 or not self._out_of_time())

    def choose_winner(self) -> TrialState | None:
        """The run whose weights are the job's best model."""
        if self._state.kind == "train":  # which may have no validation, and so no score
            return next((t for t in self._state.searched if t.status == "completed"), None)
        leaders = self._leaders()
        if not leaders or self._missing_repeats() or self.outstanding(()):
            return next(iter(self._state.ranked()), None)
        metric, runs = self._state.metric, {t.number: self._repeats(t) for t in leaders}
        scores = {number: [t.score(metric) for t in repeats] for number, repeats in runs.items()}
        confirmation = confirm.rank(scores, self._state.mode)
        self._journal.record("confirmed", confirmation=confirmation)
        first = confirmation["ranking"][0]
        origin = self._state.trials[trial_key(first["trial"])]
        if origin.status == "completed" or first["mean"] is None:
            return origin
        # ASHA cut its own run short, so take one that went to the end.
        return min(runs[origin.number], key=self._cost)

    def _replay(self, past: Iterable[Event]) -> None:
        seen = set()
        for event in past:
            if event["event"] == "validated" and (event["trial"], event["step"]) not in seen:
                seen.add((event["trial"], event["step"]))
                self._survives(self._state.trials[event["trial"]], event["metrics"])

    def _survives(self, trial: TrialState, metrics: Mapping[str, float]) -> bool:
        if not self._asha or trial.repeat:
            return True
        return self._asha.proceeds(trial.key, metrics.get(self._state.metric, math.nan))

    def _out_of_time(self) -> bool:
        spent = self._budget is not None and self._state.seconds > self._budget
        if spent and self._state.trials:
            self._journal.notice("The time budget is spent: trials stop at their next validation.")
        return spent and bool(self._state.trials)

    def _unborn(self) -> int:
        left = self._state.planned - len(self._state.searched)
        return 0 if left and self._out_of_time() else left

    def _draw(self) -> TrialState:
        searched = self._state.searched
        history = ((t.draw, self._cost(t)) for t in searched if t.status in _INFORMATIVE)
        draw = self._search.suggest(len(searched), history) if self._search else {}
        return self._add(len(searched), 0, draw)

    def _add(self, number: int, repeat: int, draw: Draw) -> TrialState:
        written = self._state.written_choices
        params = self._experiment.sweep.values_of(draw)
        params |= {key: written[key][int(draw[key])] for key in draw if key in written}
        self._journal.record("trial", number=number, repeat=repeat, draw=draw, params=params)
        return self._state.trials[trial_key(number, repeat)]

    def _cost(self, trial: TrialState) -> float:
        score = trial.score(self._state.metric)
        if score is None:
            return math.inf
        return score if self._state.mode == "min" else -score

    def _leaders(self) -> list[TrialState]:
        """The best distinct settings, to be confirmed once the search is over."""
        searching = any(not trial.repeat for trial in self._state.unfinished.values())
        if not self._confirm or self._unborn() or searching:
            return []
        distinct: dict[str, TrialState] = {}
        for trial in self._state.ranked():
            distinct.setdefault(repr(trial.draw), trial)
        return list(distinct.values())[: self._confirm.top]

    def _seeds(self) -> range:
        return range(1, self._confirm.seeds + 1 if self._confirm else 1)

    def _repeats(self, origin: TrialState) -> list[TrialState]:
        return [self._state.trials[trial_key(origin.number, repeat)] for repeat in self._seeds()]

    def _missing_repeats(self) -> list[tuple[TrialState, int]]:
        wanted = [(origin, repeat) for origin in self._leaders() for repeat in self._seeds()]
        return [(o, r) for o, r in wanted if trial_key(o.number, r) not in self._state.trials]


_INFORMATIVE = ("completed", "stopped", "diverged")
"""A failure says nothing of the settings' worth."""
