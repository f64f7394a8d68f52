"""Drawing trials with a searcher of Ray Tune, which knows each trial by our key."""

import contextlib
import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python
from ray import tune

from orchestrator.config.experiment import Experiment
from orchestrator.config.space import Dimension, Draw, active_draw, fits
from orchestrator.errors import RunError
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.components import build_searcher
from orchestrator.search.planner import Planner
from orchestrator.search.replay import MetricWatch, Replay, Result
from orchestrator.search.samplers import RandomSearch
from orchestrator.search.searcher import Searcher

_FINISHED = tune.search.Searcher.FINISHED
_ROUNDING_ERROR = 1e-9


class _PrivateGenerators:
    """Some searchers draw from the global generators, which a trial in this process reseeds."""

    def __init__(self) -> None:
        self._states = random.getstate(), np.random.get_state()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        python, numpy = self._states
        self._states = random.getstate(), np.random.get_state()
        random.setstate(python)
        np.random.set_state(numpy)


class TuneSearcher(Searcher):
    def __init__(
        self, experiment: Experiment, planner: Planner, replay: Replay, variant: str | None = None
    ) -> None:
        self._variant = variant
        state, sweep = planner.state, experiment.sweep
        self._planner, self._space = planner, sweep.space
        self._generators = _PrivateGenerators()
        with self._generators.in_use():
            self._inner: Any = build_searcher(
                sweep, experiment.seed, state.objectives, state.format
            )
        self._choices = {key: planner.choices(key) for key in self._space}
        if sweep.search == "tpe":
            # Optuna takes no list or mapping for a choice, so it gets their indices.
            for key, choices in self._choices.items():
                if choices:
                    self._choices[key] = list(range(len(choices)))
        space = {key: _domain(self._space[key], self._choices[key]) for key in self._space}
        ranking = (state.metric, state.mode) if self._inner.metric is None else (None, None)
        self._call("set_search_properties", *ranking, space)
        self._metric = MetricWatch(self._inner.metric, "sweep.search")
        self._open: set[str] = set()
        """The trials that it has suggested, and that have not ended."""
        self._points = itertools.count()
        for earlier in state.inherited:
            if earlier["metrics"]:
                self._add_point(earlier["draw"], earlier["metrics"])
        self._replay(replay)

    def suggest(self) -> Draw | None:
        key = str(len(self._planner.state.searched))
        suggestion = self._suggestion(key)
        if suggestion == _FINISHED:
            self._planner.end_search()
        if suggestion in (None, _FINISHED):
            return None
        self._open.add(key)
        return self._draw_of(suggestion)

    def on_result(self, trial: TrialState, result: Result) -> None:
        if self._metric.is_in(result) and trial.key in self._open:
            self._call("on_trial_result", trial.key, result)

    def on_complete(self, trial: TrialState, last: Result, failed: bool) -> None:
        result = last if last and not failed and self._metric.is_in(last) else None
        if trial.key in self._open:
            self._open.remove(trial.key)
            self._call("on_trial_complete", trial.key, result=result, error=failed)
        elif result:
            self._add_point(trial.draw, result)

    def call_hook(self, hook: str, trial: TrialState) -> None:
        if hasattr(self._inner, hook) and trial.key in self._open:
            self._call(hook, trial.key)

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        with self._generators.in_use():
            return getattr(self._inner, method)(*arguments, **keywords)

    def _replay(self, replay: Replay) -> None:
        """Asked again for each earlier trial, a seeded searcher comes to the state that it had."""
        for step in replay.steps:
            trial = self._planner.state.trials[step.trial]
            if trial.variant != self._variant:
                continue
            if step.what == "result":
                self.on_result(trial, step.result)
            elif step.what != "drawn":
                self.on_complete(trial, step.result, failed=step.what == "failed")
            elif self._planner.first_draw(trial.number) is None:
                self._suggest_again(trial)

    def _suggest_again(self, trial: TrialState) -> None:
        suggestion = self._suggestion(trial.key)
        if suggestion in (None, _FINISHED):
            return
        values = self._values_of(trial.draw)
        if isinstance(suggestion, Mapping) and {**suggestion, **values} == suggestion:
            self._open.add(trial.key)
        else:
            self._call("on_trial_complete", trial.key, result=None, error=True)

    def _add_point(self, draw: Draw, result: Result) -> None:
        """Tune's searchers want every key. One that a trial lacked had no effect on it."""
        if not fits(self._space, draw):
            return
        whole = RandomSearch(self._space, 0).for_all_keys(next(self._points)) | draw
        try:
            score = result[self._inner.metric or self._planner.state.metric]
            self._call("add_evaluated_point", self._values_of(whole), score)
        except (NotImplementedError, TypeError, KeyError):
            self._planner.notice(
                "sweep.search: the searcher takes no add_evaluated_point, so it goes on without "
                "the earlier scores of the trials that it has not suggested."
            )

    def _suggestion(self, key: str) -> Any:
        """Return a suggestion as JSON values, since searchers give tuples and NumPy's numbers."""
        return to_jsonable_python(self._call("suggest", key), fallback=lambda value: value.item())

    def _values_of(self, draw: Draw) -> dict[str, Any]:
        values = {}
        for key, drawn in draw.items():
            choices = self._choices[key]
            values[key] = choices[int(drawn)] if choices else drawn
        return values

    def _draw_of(self, suggestion: Any) -> Draw:
        if not isinstance(suggestion, Mapping) or suggestion.keys() != self._space.keys():
            raise RunError(
                f"sweep.search suggested {suggestion!r}. It should give a value for each of "
                f"{', '.join(self._space)}."
            )
        draw = {
            key: _drawn(key, suggestion[key], dimension, self._choices[key])
            for key, dimension in self._space.items()
        }
        return active_draw(self._space, draw)


def _domain(dimension: Dimension, choices: list[Any] | None) -> Any:
    if choices:
        return tune.choice([choices[index] for index in dimension.places or ()])
    if dimension.randint:
        return tune.randint(dimension.randint[0], dimension.randint[1] + 1)
    if dimension.lograndint:
        return tune.lograndint(dimension.lograndint[0], dimension.lograndint[1] + 1)
    assert dimension.bounds
    if dimension.uniform:
        return tune.uniform(*dimension.bounds)
    return tune.loguniform(*dimension.bounds)


def _drawn(key: str, value: Any, dimension: Dimension, choices: list[Any] | None) -> float:
    """Convert a suggested value to the number that the journal keeps."""
    if choices:
        equal = [index for index in dimension.places or () if choices[index] == value]
        same_type = [index for index in equal if type(choices[index]) is type(value)]  # 1 == True
        if same_type:
            return same_type[0]
        if equal:
            return equal[0]
    if dimension.bounds and isinstance(value, int | float):
        low, high = dimension.bounds
        number = float(value)
        if dimension.is_whole:
            if number.is_integer() and low <= number <= high:
                return int(number)
        elif low - _ROUNDING_ERROR * abs(low) <= number <= high + _ROUNDING_ERROR * abs(high):
            return min(max(number, low), high)
    raise RunError(f"sweep.search suggested {value!r} for {key}, which is not in sweep.space.")
