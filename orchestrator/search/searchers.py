"""Choosing a sweep's searcher, and drawing with our own samplers."""

from collections.abc import Iterator, Sequence

from orchestrator.config.experiment import Experiment
from orchestrator.config.space import Draw, Space
from orchestrator.runs.journal import FORMAT
from orchestrator.runs.state import ENDED, JobState
from orchestrator.search.planner import Planner
from orchestrator.search.replay import Replay
from orchestrator.search.samplers import GridSearch, Observation, RandomSearch, Sampler
from orchestrator.search.searcher import Searcher


def open_searcher(experiment: Experiment, planner: Planner, replay: Replay) -> Searcher:
    sweep = experiment.sweep
    if planner.state.kind != "sweep" or not planner.searching():
        return Searcher()
    state = planner.state
    if sweep.search == "grid":
        return Grid(sweep.space, state)
    if sweep.search in ("random", "bayes"):
        sampler = open_sampler(str(sweep.search), sweep.space, experiment.seed, state.format)
        return Sampling(sampler, state)
    from orchestrator.search.tune_searcher import TuneSearcher  # Only this one needs Tune.

    return TuneSearcher(experiment, planner, replay)


def open_sampler(name: str, space: Space, seed: int, format: int = FORMAT) -> Sampler:
    if name == "grid":
        return GridSearch(space)
    if name == "bayes":
        from orchestrator.search.bayes import BayesSearch  # SciPy takes a second to import.

        return BayesSearch(space, seed, allows_near_copies=format < 3)
    return RandomSearch(space, seed)


class Grid(Searcher):
    """Goes through the points that no trial has, as a resume may have changed the grid."""

    def __init__(self, space: Space, state: JobState) -> None:
        self._points = GridSearch(space).untried([trial.draw for trial in state.searched])

    def suggest(self) -> Draw:
        return next(self._points)


class Sampling(Searcher):
    """For our own samplers, which learn all that they need from the job's state."""

    def __init__(self, sampler: Sampler, state: JobState) -> None:
        self._sampler = sampler
        self._state = state

    def suggest(self) -> Draw:
        return self._sampler.suggest(len(self._state.searched), self._history(), self._running())

    def _running(self) -> Sequence[Draw]:
        """One that has been told to stop has its score, and is only leaving its slot."""
        unfinished = self._state.unfinished.values()
        return [trial.draw for trial in unfinished if all(trial.verdicts.values())]

    def _history(self) -> Iterator[Observation]:
        state = self._state
        for earlier in state.inherited:
            costs = state.costs(earlier["metrics"])
            yield Observation(earlier["draw"], costs, source=earlier["source"])
        for trial in state.searched:
            if trial.status in ENDED or trial.verdicts:
                metrics = {} if trial.score(state.metric) is None else trial.metrics
                yield Observation(trial.draw, state.costs(metrics), trial.status)
