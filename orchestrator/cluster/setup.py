"""What the workers of a slot are told as they start."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class WorkerSetup:
    directory: str
    import_path: list[str]
    launches: bool = False
    """Its trials are scripts or commands, so it needs neither torch nor a process group."""
    fork_token: str | None = None
    """The token of the job's fork servers, if Ray's processes come from those."""
    mailbox: Any = None
    slot: int = 0
    threads: int = 1
    has_gpu: bool = False
