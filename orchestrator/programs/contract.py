"""What such a trial is given, and what it needs from its worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import InputError, RunError
from orchestrator.forking.owner import Forker
from orchestrator.programs.invocation import Arguments
from orchestrator.programs.placement import Placement
from orchestrator.storage import Folder
from orchestrator.training.contract import Observer, Outcome


@dataclass(frozen=True)
class Program:
    run: Any
    params: Mapping[str, Any]
    patterns: Mapping[str, str]
    placement: Placement
    seed: int
    metric: str
    mode: str
    folder: Folder
    """The trial's folder in the run folder."""
    earlier: Sequence[tuple[int, Mapping[str, float]]] = ()
    """The step and the metrics of each validation before a retry or a resume."""
    other_metrics: Sequence[str] = ()
    arguments: Arguments = field(default_factory=Arguments)
    resumable: bool = False
    copied_at: int | None = None
    """Under PBT, the step at which it got another trial's files. No score up to there counts."""


class NeverReported(InputError):
    """The code ran to its end without the sweep's metric, as it will with any settings."""

    of_every_trial = True


class Killed(RunError):
    """The process was ended from outside, and so another try may succeed."""


def with_news(shared: Mapping[str, Any], news: Mapping[str, Any]) -> dict[str, Any]:
    """Merge news into what the ranks share. The first rank to say `over` keeps that key."""
    merged = {**shared, **news}
    if "over" in shared:
        merged["over"] = shared["over"]
    return merged


@dataclass
class Supervisor(Observer):
    """The observer of each rank. This base class serves a single process."""

    rank: int = 0
    workers: int = 1
    distributed: bool = False
    """Whether the code expects several workers, even if this one stands for them all."""
    host: str = "127.0.0.1"
    """The address at which the other ranks reach this one."""
    shared: dict[str, Any] = field(default_factory=dict)
    """What the ranks know of each other: the validations that rank 0 has `passed`, the rank by
    whose doing the trial is `over`, the validation after which it is `pausing`, the `rendezvous`,
    and whether the job is to `interrupt`."""
    needs_restart: bool = False
    """Set when this process must not serve another trial."""
    echoes: bool = False
    """Whether this is the user's own process, in which the code's output is shown."""
    hosts_scripts: bool = False
    """Whether a script runs in this process, where a debugger reaches it."""
    forker: Forker = field(default_factory=Forker)
    """Starts scripts and commands. Whoever makes the supervisor closes it."""

    def sync_ranks(self, **news: Any) -> dict[str, Any]:
        """Share news with the other ranks, and return `shared` as it is now."""
        self.shared = with_news(self.shared, news)
        return self.shared

    def flush(self) -> None:
        """Wait until the reports so far are in the journal.

        The code may write a checkpoint at any time, and will not report again what is in it.
        """

    def alive(self) -> None:
        """Note that the code has shown that it does not hang."""

    def abandon(self, outcome: Outcome | Exception) -> None:
        """End the trial from another thread, since its function does not return."""
