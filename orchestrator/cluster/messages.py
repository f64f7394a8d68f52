"""What the driver and the workers of a slot tell each other."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from orchestrator.failure import Failure
from orchestrator.storage import Folder

if TYPE_CHECKING:
    from orchestrator.config.experiment import Experiment


@dataclass(frozen=True)
class WorkerSetup:
    mailbox: Any
    slot: int
    threads: int
    directory: str
    import_path: list[str]


@dataclass(frozen=True)
class Order:
    """Work for every rank of one slot."""

    action: Literal["train", "test"]
    experiment: "Experiment"
    data_key: str
    data: Any
    """A reference to the prepared data in Ray's object store."""
    folder: Folder
    run: Folder


@dataclass(frozen=True)
class Letter:
    """From one rank to the driver, which answers each with an `Answer`."""

    events: list[dict[str, Any]] = field(default_factory=list)
    """For the journal. A validation, whose fate the answer tells, can only be the last."""
    end: Literal["ready", "done", "failed", "cut off"] | None = None
    """`cut off` is a failure of a collective, and so most likely the echo of another rank's."""
    result: Any = None
    failure: Failure | None = None
    spoiled: bool = False
    """The device or the process cannot be trusted with another trial."""


@dataclass(frozen=True)
class Answer:
    """Its arrival also says that the letter's events are safe in the journal."""

    proceed: bool = True
    interrupt: bool = False
