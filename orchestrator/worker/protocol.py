"""All that the controller and the workers of a slot tell each other.

A worker says that it is ready, and then gets one `TrialRequest` after another. While it works it
sends `WorkerMessage`s and waits for a `Reply` to each. The last, which has a `state`, gets none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from orchestrator.errors import RunError
from orchestrator.failure import Failure
from orchestrator.storage import Folder
from orchestrator.training.contract import Membership, Verdict

if TYPE_CHECKING:
    from orchestrator.config.experiment import Experiment
    from orchestrator.data.prepare.prepared import Prepared

Action = Literal["train", "test"]
Earlier = Sequence[tuple[int, Mapping[str, float]]]
"""The step and the metrics of each validation before a pause, a retry or a resume."""


class Disconnected(RunError):
    """No reply will come, as the controller has ended."""


@dataclass(frozen=True)
class TrialRequest:
    """Work for every rank of one slot."""

    action: Action
    experiment: "Experiment"
    folder: Folder
    """The trial's own folder."""
    run: Folder
    data_key: str = ""
    """Requests that have the same prepared data have the same key."""
    earlier: Earlier = ()
    rungs: frozenset[int] | None = frozenset()
    """The validations, counted from 1, whose verdict the worker waits for. None stands for all."""
    rivals: Mapping[str, Any] = field(default_factory=dict)
    """A `test` request has another trial's value for each swept key whose effect is in doubt."""
    membership: Membership = field(default_factory=Membership)


@dataclass(frozen=True)
class Tested:
    """What a request to `test` comes to."""

    metrics: dict[str, float]
    own_metrics: list[str] | None
    """The names that the model defines otherwise than baselines do, if that is known."""


@dataclass(frozen=True)
class WorkerMessage:
    events: list[dict[str, Any]] = field(default_factory=list)
    """The events for the journal, in their order."""
    wants_verdict: bool = False
    """The last event is a validation, and the reply is to hold its verdict."""
    active: bool = True
    """Whether the trial has come any further since the last message."""
    state: Literal["ready", "done", "failed", "cut off", "declined"] | None = None
    """`cut off` is a failure of a collective, and so most likely the echo of another rank's.
    `declined` is a request that only a new process can take."""
    result: Any = None
    """A `done` message has an `Outcome` or a `Tested` here."""
    failure: Failure | None = None
    needs_restart: bool = False
    """The device or the process cannot be trusted with another trial."""
    gpu_share: float | None = None
    """A `done` message has the largest share of the GPU's memory that the request held."""


@dataclass(frozen=True)
class Reply:
    """The controller's answer, which also says that the worker's events are in the journal."""

    verdict: Verdict = "continue"
    interrupt: bool = False
    shared: dict[str, Any] = field(default_factory=dict)
    """What the ranks of the trial have shared, for `Supervisor.shared`."""


class Delivery(Protocol):
    """A request as it reaches a worker. Opening it may import the user's code."""

    def request(self) -> TrialRequest: ...

    def data(self) -> "Prepared":
        """Fetch the data anew, since the user's dataset and transform may keep state."""


class Channel(Protocol):
    """One rank's line to the controller."""

    def ask(self, message: WorkerMessage) -> Reply: ...

    def send(self, message: WorkerMessage) -> None: ...
