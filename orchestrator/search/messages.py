"""What the controller and a sweep's scheduler tell each other. A trial is named by its key."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.search.replay import Result
from orchestrator.training.contract import Verdict


@dataclass(frozen=True)
class Announce:
    """Make a trial known to the scheduler. Its `earlier` results are answered as if reported."""

    trial: str
    params: dict[str, Any]
    earlier: Sequence[Result]
    slots: int
    """How many trials can run at once."""


@dataclass(frozen=True)
class Report:
    """Show the scheduler a validation. Answered by `Decided`."""

    trial: str
    result: Result


@dataclass(frozen=True)
class Retire:
    """The scheduler will get no further result of a trial that it has not stopped itself."""

    trial: str
    last: Result
    failed: bool


@dataclass(frozen=True)
class EndSearch:
    """Every trial has ended, and the scheduler will get no other."""


@dataclass(frozen=True)
class NoMoreTrials:
    """All have been announced, so promotion may pick its leaders. Answered by `Settled`."""


@dataclass(frozen=True)
class Finish:
    """The search is over. These trials go on to their end, and any other is to pause."""

    trials: tuple[str, ...]


@dataclass(frozen=True)
class Spare:
    """This trial is promoted from every rung, while the search goes on."""

    trial: str


ToScheduler = Announce | Report | Retire | EndSearch | NoMoreTrials | Finish | Spare


@dataclass(frozen=True)
class Decided:
    """The scheduler's verdict on a trial, after it has seen the validation at `step`."""

    trial: str
    verdict: Verdict
    step: int | None
    result: Result | None = None
    """That validation, with whatever the scheduler has added to it for its searcher."""


@dataclass(frozen=True)
class Promoted:
    """The trial is to go on from its rung, even if it has been dismissed."""

    trial: str


@dataclass(frozen=True)
class Dismissed:
    """A paused trial is far from a promotion. It ends, and is announced anew if one comes."""

    trial: str


@dataclass(frozen=True)
class Settled:
    """No trial is training, and none will be promoted."""


@dataclass(frozen=True)
class SchedulerIdle:
    """The scheduler has only paused trials, and goes on with none of them."""


@dataclass(frozen=True)
class SchedulerEnded:
    """The scheduler has ended the whole search."""


@dataclass(frozen=True)
class SearcherCalled:
    """BOHB's scheduler calls `on_pause` and `on_unpause` of its searcher."""

    hook: str
    trial: str


FromScheduler = (
    Decided | Promoted | Dismissed | Settled | SchedulerIdle | SchedulerEnded | SearcherCalled
)
