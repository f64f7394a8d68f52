"""A sweep's past, from its journal, in the form in which Tune's components first heard it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

from orchestrator.runs.state import ENDED, Event, JobState, TrialState

Result = dict[str, Any]
Step = Literal["drawn", "result", "failed", "ended"]


def result_of(event: Event, last: Result) -> Result:
    """Of a validation. Its time is the worker's, and so leaves out any wait for a slot."""
    seconds = event.get("seconds", 0)
    return {
        **event["metrics"],
        "step": event["step"],
        "training_iteration": last.get("training_iteration", 0) + 1,
        "time_this_iter_s": seconds,
        "time_total_s": last.get("time_total_s", 0) + seconds,
    }


class Replay:
    def __init__(self, state: JobState, events: Iterable[Event]) -> None:
        self.results: defaultdict[str, list[Result]] = defaultdict(list)
        """Each trial's, without those that it repeated."""
        self.steps: list[tuple[Step, TrialState, Result]] = []
        """In the order in which they happened. An unfinished trial's results are left out."""
        for event in events:
            trial = state.trials.get(event.get("trial") or "")
            if event["event"] == "trial" and not event["repeat"]:
                self.steps.append(("drawn", state.searched[event["number"]], {}))
            elif trial and not trial.repeat:
                self._add(trial, event)

    def _add(self, trial: TrialState, event: Event) -> None:
        results = self.results[trial.key]
        last = results[-1] if results else {}
        if event["event"] == "validated" and event["step"] > last.get("step", -1):
            results.append(result_of(event, last))
            if trial.status in ENDED:
                self.steps.append(("result", trial, results[-1]))
        elif event["event"] == "failed" or event.get("status") == "diverged":
            self.steps.append(("failed", trial, last))
        elif event["event"] == "ended":
            self.steps.append(("ended", trial, last))
