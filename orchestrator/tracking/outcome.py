"""What the writer tells the driver after each round."""

from dataclasses import dataclass, field


@dataclass
class Outcome:
    run_ids: dict[str | None, str] = field(default_factory=dict)
    """The ids of the runs that were found or created, by trial. A sweep's own is under None."""
    notices: list[str] = field(default_factory=list)
    problem: str | None = None
    """Why MLflow lacks something that it should have by now."""
    delay: str | None = None
    """What to tell the user about that, if the job goes on."""
    is_throttled: bool = False
    """Whether the problem is that the server has asked for fewer requests."""
    printed: str = ""
