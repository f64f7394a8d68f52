"""How settings name code: `file.py:name`, `package.module:name`, or a shipped model's name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

SHIPPED_MODELS = {
    "mlp": "orchestrator.models.mlp:MLP",
    "fastgrnn": "orchestrator.models.fastgrnn:FastGRNN",
    "ssm": "orchestrator.models.ssm:SelectiveSSM",
    "trm": "orchestrator.models.trm:TinyRecursiveModel",
    "dragon": "orchestrator.models.dragon:VisionDragon",
}


def describe(reference: str | Callable[..., Any]) -> str:
    """A reference as text, for the record."""
    if isinstance(reference, str):
        return reference
    named = reference if hasattr(reference, "__qualname__") else type(reference)
    return f"{named.__module__}:{named.__qualname__}"


def source_file(reference: object) -> Path | None:
    """The file of a `file.py:name` reference; None for anything else."""
    if not isinstance(reference, str):
        return None
    place = reference.rpartition(":")[0]
    return Path(place) if place.endswith(".py") else None


def is_reference(name: object) -> bool:
    """Whether a name points to code rather than to something built in."""
    return not isinstance(name, str) or ":" in name or "." in name
