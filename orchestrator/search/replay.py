"""A sweep's past, from its journal, in the form in which Tune's components first heard it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

from orchestrator.runs.state import ENDED, Event, JobState, TrialState

Result = dict[str, Any]


def result_of(event: Event) -> Result:
    """Of a validation. Its time is the worker's, and so leaves out any wait for a slot."""
    return {**event["metrics"], "step": event["step"], "time_this_iter_s": event.get("seconds", 0)}


class Replay:
    def __init__(self, state: JobState, events: Iterable[Event]) -> None:
        self.results: defaultdict[str, list[Result]] = defaultdict(list)
        """Each trial's, without those that it repeated."""
        self.steps: list[tuple[Literal["drawn", "result", "ended"], TrialState, Result]] = []
        """In the order in which they happened. Of an unfinished trial, only that it was drawn."""
        for event in events:
            trial = state.trials.get(event.get("trial") or "")
            if event["event"] == "trial" and not event["repeat"]:
                self.steps.append(("drawn", state.searched[event["number"]], {}))
            elif trial and not trial.repeat:
                self._add(trial, event)

    def _add(self, trial: TrialState, event: Event) -> None:
        results, ended = self.results[trial.key], trial.status in ENDED
        last = results[-1] if results else {}
        if event["event"] == "validated" and event["step"] > last.get("step", -1):
            result = result_of(event) | {"training_iteration": len(results) + 1}
            result["time_total_s"] = last.get("time_total_s", 0) + result["time_this_iter_s"]
            results.append(result)
            self.steps += [("result", trial, result)] * ended
        elif event["event"] in ("ended", "failed") and event["time"] == trial.ended and ended:
            self.steps.append(("ended", trial, last))
