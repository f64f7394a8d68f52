"""A sweep's past, from its journal, in the form in which its components first got it."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from orchestrator.errors import InputError, suggest
from orchestrator.runs.state import ENDED, Event, JobState

Result = dict[str, Any]


def result_of(event: Event, last: Result) -> Result:
    """Convert a validation event to a Tune result. `last` is the trial's previous one.

    Its time is the worker's, and so leaves out any wait for a slot. A validation at step 0
    comes before any training, and is no iteration.
    """
    seconds = event.get("seconds", 0)
    return {
        **event["metrics"],
        "step": event["step"],
        "training_iteration": last.get("training_iteration", 0) + (1 if event["step"] else 0),
        "time_this_iter_s": seconds,
        "time_total_s": last.get("time_total_s", 0) + seconds,
    }


class Step(NamedTuple):
    what: Literal["drawn", "result", "failed", "ended"]
    trial: str
    params: dict[str, Any]
    result: Result
    """The step that ends a trial has its last result."""


class Replay:
    """It does not change once it is built, so the Tuner's thread may read it too."""

    def __init__(self, state: JobState, events: Iterable[Event]) -> None:
        self.results: dict[str, list[Result]] = {}
        """Each trial's results, without those that it repeated."""
        self.steps: list[Step] = []
        """The steps as they happened. A trial that is to go on has only its draw here."""
        self._params = {trial.key: dict(trial.params) for trial in state.searched}
        self._over = {
            trial.key
            for trial in state.searched
            if trial.status in ENDED or not all(trial.verdicts.values())
        }
        self._concluded: set[str] = set()
        self._seen: set[tuple[str, int]] = set()
        for event in _since_last_restart(events):
            if event["event"] == "trial" and not event["repeat"]:
                self._add_step("drawn", str(event["number"]), {})
            elif event.get("trial") in self._params:
                self._add(event["trial"], event)

    def _add(self, trial: str, event: Event) -> None:
        results = self.results.setdefault(trial, [])
        last = results[-1] if results else {}
        if event["event"] == "validated" and (trial, event["step"]) not in self._seen:
            self._seen.add((trial, event["step"]))
            results.append(result_of(event, last))
            if trial in self._over:
                self._add_step("result", trial, results[-1])
            if not event["proceed"]:
                self._conclude("ended", trial, results[-1])
        elif event["event"] == "failed" or event.get("status") == "diverged":
            self._conclude("failed", trial, last)
        elif event["event"] == "ended":
            self._conclude("ended", trial, last)
        elif event["event"] == "reopened":
            self._concluded.discard(trial)

    def _conclude(self, what: Literal["failed", "ended"], trial: str, last: Result) -> None:
        if trial not in self._concluded:
            self._concluded.add(trial)
            self._add_step(what, trial, last)

    def _add_step(self, what: Any, trial: str, result: Result) -> None:
        self.steps.append(Step(what, trial, self._params[trial], result))


def _since_last_restart(events: Iterable[Event]) -> list[Event]:
    kept: list[Event] = []
    for event in events:
        if event["event"] == "restarted":
            kept.clear()
        elif event["event"] != "logged":
            kept.append(event)
    return kept


class MetricWatch:
    """Checks results for the metric of the searcher or scheduler that the setting `key` names."""

    def __init__(self, metric: str | list[str] | None, key: str) -> None:
        self._names = [metric] if isinstance(metric, str) else metric or []
        self._key = key
        self._seen: set[str] = set()

    def is_in(self, result: Result) -> bool:
        """Return whether the result has the metric, and raise if none has had it yet.

        The loop leaves out a value that is not finite.
        """
        self._seen |= result.keys()
        for name in self._names:
            if name not in self._seen:
                hint = suggest(name, sorted(seen for seen in self._seen if seen.startswith("val/")))
                raise InputError(f"{self._key}.metric: there is no metric {name!r}. {hint}")
        return all(name in result for name in self._names)
