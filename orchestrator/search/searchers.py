"""The Tuner's searcher: the journal's unfinished trials, then new ones, as slots fall free."""

import itertools
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python
from ray import tune
from ray.tune.search import Searcher

from orchestrator.config import conditions
from orchestrator.config.space import Dimension, Draw, fits
from orchestrator.errors import RunError
from orchestrator.runs.state import TrialState
from orchestrator.search.planner import Planner
from orchestrator.search.replay import Replay, Result
from orchestrator.search.samplers import RandomSearch, domain
from orchestrator.search.trials import NotSaved, TuneTrials


class JournalSearcher(NotSaved, Searcher):
    """For our own samplers, which learn all that they need from the journal."""

    _inner: Any = None

    def __init__(self, planner: Planner, trials: TuneTrials) -> None:
        super().__init__()
        self._planner, self._trials = planner, trials
        self._unfinished = [t for t in planner.state.unfinished.values() if not t.repeat]
        self._unsuggested: set[str] = set()
        """The trials that a searcher of the user's has not drawn."""

    def suggest(self, trial_id: str) -> Any:
        """None means "not now". Tune keeps no relay for a paused trial once a search is over."""
        if self._trials.closing or not (self._unfinished or self._planner.unborn()):
            return None if self._trials.open else self.FINISHED
        if not self._trials.has_room():
            return None
        if self._unfinished:
            trial = self._unfinished.pop(0)
        elif self._planner.unborn() and (draw := self._next_draw()) is not None:
            trial = self._planner.add(draw)
        else:
            return None
        self._trials.ours[trial_id] = trial
        return trial.params

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def on_pause(self, trial_id: str) -> None:
        """BOHB's scheduler calls this and the next."""
        self._pass_on("on_pause", trial_id)

    def on_unpause(self, trial_id: str) -> None:
        self._pass_on("on_unpause", trial_id)

    def _pass_on(self, hook: str, trial_id: str) -> None:
        if hasattr(self._inner, hook):
            getattr(self._inner, hook)(self._trials.ours[trial_id].key)

    def _next_draw(self) -> Draw | None:
        number = len(self._planner.state.searched)
        if (first := self._planner.first_draw(number)) is None:
            return self._draw()
        self._unsuggested.add(str(number))
        return first

    def _draw(self) -> Draw | None:
        return self._planner.sample()


class UserSearcher(JournalSearcher):
    """Draws with a searcher of the user's choice, which knows each trial by our key."""

    def __init__(self, planner: Planner, trials: TuneTrials, searcher: Any, replay: Replay) -> None:
        super().__init__(planner, trials)
        self._inner, self._space = searcher, planner.space
        self._choices = {key: planner.choices(key) for key in self._space}
        space = {
            k: tune.choice(c) if c else domain(self._space[k]) for k, c in self._choices.items()
        }
        own, self._points = searcher.metric is not None, itertools.count()
        ranking = (None, None) if own else (planner.state.metric, planner.state.mode)
        searcher.set_search_properties(*ranking, space)
        for earlier in planner.state.inherited:
            if fits(self._space, earlier["draw"]) and earlier["metrics"]:
                self._add_point(earlier["draw"], earlier["metrics"])
        # Asked again for each earlier trial, a seeded searcher comes to the state that it had.
        for what, trial, result in replay.steps:
            if what == "drawn" and planner.first_draw(trial.number) is not None:
                self._unsuggested.add(trial.key)
            elif what == "drawn" and not _agrees(again := self._suggestion(trial.key), trial):
                self._unsuggested.add(trial.key)
                if again not in (None, self.FINISHED):
                    searcher.on_trial_complete(trial.key, result=None, error=True)
            elif what == "result":
                self._tell(trial, result)
            elif what != "drawn":
                self._complete(trial, result, what == "failed")
                self._unsuggested.add(trial.key)  # should it be tried again

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        self._tell(self._trials.ours[trial_id], result)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if not self._trials.closing:
            trial = self._trials.ours[trial_id]
            result = result or self._trials.last.get(trial.key)  # Tune gives none if it was paused
            self._complete(trial, result, self._trials.has_failed(trial_id))

    def _holds_metric(self, result: Result) -> bool:
        return self._trials.holds(result, self._inner.metric, "sweep.search")

    def _tell(self, trial: TrialState, result: Result) -> None:
        if self._holds_metric(result) and trial.key not in self._unsuggested:
            self._inner.on_trial_result(trial.key, result)

    def _complete(self, trial: TrialState, result: Result | None, failed: bool) -> None:
        if failed or not (result and "step" in result and self._holds_metric(result)):
            result = None
        if trial.key not in self._unsuggested:
            self._inner.on_trial_complete(trial.key, result=result, error=failed)
        elif result:
            self._add_point(trial.draw, result)

    def _add_point(self, draw: Draw, result: Result) -> None:
        """Tune's searchers want every key. One that a trial lacked had no effect on it."""
        whole = RandomSearch(self._space, 0).for_all_keys(next(self._points)) | draw
        params = {k: c[int(whole[k])] if c else whole[k] for k, c in self._choices.items()}
        try:
            score = result[self._inner.metric or self._planner.state.metric]
            self._inner.add_evaluated_point(params, score)
        except (NotImplementedError, TypeError, KeyError):
            self._planner.notice(
                "sweep.search: the searcher takes no add_evaluated_point, so it goes on without "
                "the earlier scores of the trials that it has not suggested."
            )

    def _suggestion(self, key: str) -> Any:
        """As JSON has it, since searchers make tuples of lists, and NumPy's numbers."""
        return to_jsonable_python(self._inner.suggest(key), fallback=lambda value: value.item())

    def _draw(self) -> Draw | None:
        suggestion = self._suggestion(str(len(self._planner.state.searched)))
        if suggestion == self.FINISHED:
            self._planner.end_search()
        elif suggestion is not None:
            if not isinstance(suggestion, Mapping) or suggestion.keys() != self._space.keys():
                raise RunError(
                    f"sweep.search suggested {suggestion!r}. It should give a value for each of "
                    f"{', '.join(self._space)}."
                )
            draw = {
                k: _drawn(k, suggestion[k], d, self._choices[k]) for k, d in self._space.items()
            }
            return conditions.pruned(self._space, draw)
        return None


def _agrees(suggestion: Any, trial: TrialState) -> bool:
    return isinstance(suggestion, Mapping) and {**suggestion, **trial.params} == suggestion


def _drawn(key: str, value: Any, dimension: Dimension, choices: list[Any] | None) -> float:
    """A suggested value as the journal keeps it."""
    if choices and value in choices:
        equal = [index for index, choice in enumerate(choices) if choice == value]
        return next((i for i in equal if type(choices[i]) is type(value)), equal[0])  # 1 == True
    if dimension.bounds and isinstance(value, int | float):
        (low, high), number = dimension.bounds, float(value)
        if dimension.is_whole and number.is_integer() and low <= number <= high:
            return int(number)
        if not dimension.is_whole and low - 1e-9 * abs(low) <= number <= high + 1e-9 * abs(high):
            return min(max(number, low), high)
    raise RunError(f"sweep.search suggested {value!r} for {key}, which is not in sweep.space.")
