"""Choosing a sweep's searcher, and drawing with our own samplers."""

from collections.abc import Iterator, Mapping, Sequence

from orchestrator.config.effect import with_variant
from orchestrator.config.experiment import Experiment
from orchestrator.config.space import Draw, Space
from orchestrator.runs.journal import FORMAT
from orchestrator.runs.state import ENDED, JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.planner import Planner
from orchestrator.search.replay import Replay, Result
from orchestrator.search.samplers import GridSearch, Observation, RandomSearch, Sampler
from orchestrator.search.searcher import Searcher


def open_searcher(experiment: Experiment, planner: Planner, replay: Replay) -> Searcher:
    if planner.state.kind != "sweep" or not planner.searching():
        return Searcher()
    if not experiment.sweep.variants:
        return _open_one(experiment, planner, replay, None)
    searchers: dict[str | None, Searcher] = {}
    for name in experiment.sweep.variants:
        searchers[name] = _open_one(with_variant(experiment, name), planner, replay, name)
    return EachVariant(searchers, planner)


def _open_one(
    experiment: Experiment, planner: Planner, replay: Replay, variant: str | None
) -> Searcher:
    sweep, state = experiment.sweep, planner.state
    if not sweep.space:
        return Searcher()
    if sweep.search == "grid":
        return Grid(sweep.space, state, variant)
    if sweep.search in ("random", "bayes"):
        sampler = open_sampler(str(sweep.search), sweep.space, experiment.seed, state.format)
        return Sampling(sampler, state, variant)
    from orchestrator.search.tune_searcher import TuneSearcher  # Only this one needs Tune.

    return TuneSearcher(experiment, planner, replay, variant)


def open_sampler(name: str, space: Space, seed: int, format: int = FORMAT) -> Sampler:
    if name == "grid":
        return GridSearch(space)
    if name == "bayes":
        from orchestrator.search.bayes import BayesSearch  # SciPy takes a second to import.

        return BayesSearch(space, seed, allows_near_copies=format < 3)
    return RandomSearch(space, seed)


class EachVariant(Searcher):
    """Gives each variant a searcher of its own, which knows only that variant's trials."""

    def __init__(self, searchers: Mapping[str | None, Searcher], planner: Planner) -> None:
        self._searchers, self._planner = searchers, planner

    def suggest(self) -> Draw | None:
        return self._searchers[self._planner.next_variant()].suggest()

    def on_result(self, trial: TrialState, result: Result) -> None:
        self._searchers[trial.variant].on_result(trial, result)

    def on_complete(self, trial: TrialState, last: Result, failed: bool) -> None:
        self._searchers[trial.variant].on_complete(trial, last, failed)

    def call_hook(self, hook: str, trial: TrialState) -> None:
        self._searchers[trial.variant].call_hook(hook, trial)


class Grid(Searcher):
    """Goes through the points that no trial has, as a resume may have changed the grid."""

    def __init__(self, space: Space, state: JobState, variant: str | None = None) -> None:
        tried = [trial.draw for trial in state.searched if trial.variant == variant]
        self._points = GridSearch(space).untried(tried)

    def suggest(self) -> Draw:
        return next(self._points)


class Sampling(Searcher):
    """Draws with one of our samplers, which learn all that they need from the job's state."""

    def __init__(self, sampler: Sampler, state: JobState, variant: str | None = None) -> None:
        self._sampler = sampler
        self._state = state
        self._variant = variant

    def suggest(self) -> Draw:
        return self._sampler.suggest(len(self._trials()), self._history(), self._running())

    def _trials(self) -> list[TrialState]:
        if self._variant is None:
            return self._state.searched
        return [trial for trial in self._state.searched if trial.variant == self._variant]

    def _running(self) -> Sequence[Draw]:
        """Return the draws that await a score.

        A trial that is leaving after a stop has its score.
        """
        unfinished = (t for t in self._state.unfinished.values() if t.variant == self._variant)
        return [trial.draw for trial in unfinished if all(trial.verdicts.values())]

    def _history(self) -> Iterator[Observation]:
        state = self._state
        for earlier in state.inherited:
            costs = state.costs(earlier["metrics"])
            yield Observation(earlier["draw"], costs, source=earlier["source"])
        for trial in self._trials():
            if trial.status in ENDED or trial.verdicts:
                metrics = {} if trial.score(state.metric) is None else state.mean_metrics(trial)
                yield Observation(trial.draw, state.costs(metrics), trial.status)
