"""Turning what a slot reports into journal events."""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.cluster.messages import Answer
from orchestrator.failure import Failure
from orchestrator.jobs.signals import Signals
from orchestrator.runs.journal import Journal
from orchestrator.runs.state import TrialState
from orchestrator.search.planner import Planner
from orchestrator.training.contract import Outcome


@dataclass
class Context:
    """What the leases of one job share."""

    journal: Journal
    planner: Planner
    signals: Signals
    max_failures: int
    held: set[str] = field(default_factory=set)
    """Trials that ended themselves with a checkpoint, and wait for a `resume`."""


def record_failure(journal: Journal, trial: TrialState, failure: Failure) -> None:
    journal.record("failed", trial=trial.key, error=str(failure), cause=failure.cause)


@dataclass
class TrainLease:
    context: Context
    trial: TrialState

    def heard(self, events: list[dict[str, Any]]) -> Answer:
        journal, proceed = self.context.journal, True
        for event in events:
            if event["event"] == "notice":
                journal.notice(event["text"])
                continue
            if event["event"] == "started" and self.trial.steps and not event["step"]:
                journal.notice(f"Trial {self.trial.key} has no checkpoint, and starts again.")
            if event["event"] == "validated":
                proceed = self.context.planner.proceeds(self.trial, event["step"], event["metrics"])
                event["proceed"] = proceed
            journal.record(trial=self.trial.key, **event)
        return Answer(proceed, interrupt=self.context.signals.received is not None)

    def done(self, result: Outcome) -> bool:
        journal, key = self.context.journal, self.trial.key
        if result.status != "interrupted":
            fields = {**vars(result), "metrics": dict(result.metrics)}
            journal.record("ended", trial=key, **fields)
            return True
        asked = self.context.signals.received is not None
        reason = None if asked else result.reason
        journal.record("paused", trial=key, reason=reason, lost=False, steps=result.steps)
        self.context.held.add(key)
        return asked  # otherwise it met the memory cap, and its process stays that large

    def failed(self, failure: Failure) -> None:
        record_failure(self.context.journal, self.trial, failure)

    def lost(self, reason: str) -> None:
        count, limit = self.trial.losses + 1, self.context.max_failures
        if self.context.signals.received:
            self.context.journal.record("paused", trial=self.trial.key, reason=None, lost=False)
        elif count > limit:
            text = f"Given up, as scaling.max_failures is {limit}"
            self.failed(Failure(f"{text}: {reason}.", cause="machine"))
        else:
            text = f"{reason}. It goes on with new workers (failure {count} of at most {limit})."
            self.context.journal.record("paused", trial=self.trial.key, reason=text, lost=True)


@dataclass
class TestLease:
    """Scores the winner on the test split, if any, and keeps some outputs for the report."""

    context: Context
    trial: TrialState
    failure: Failure | None = None
    losses: int = 0

    def heard(self, events: list[dict[str, Any]]) -> Answer:
        return Answer()

    def done(self, result: dict[str, float]) -> bool:
        self.context.journal.record("tested", trial=self.trial.key, metrics=result)
        return True

    def failed(self, failure: Failure) -> None:
        self.failure = failure

    def lost(self, reason: str) -> None:
        self.losses += 1
        if self.losses > self.context.max_failures:
            self.failure = Failure(f"{reason}.", cause="machine")
