"""How settings name code: `file.py:name`, `package.module:name`, or a shipped model's name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from orchestrator.config import lossless

SHIPPED_MODELS = {
    "mlp": "orchestrator.models.mlp:MLP",
    "tabm": "orchestrator.models.tabm:TabM",
    "fastgrnn": "orchestrator.models.fastgrnn:FastGRNN",
    "ssm": "orchestrator.models.ssm:SelectiveSSM",
    "trm": "orchestrator.models.trm:TinyRecursiveModel",
    "dragon": "orchestrator.models.dragon:VisionDragon",
    "transformers": "orchestrator.models.pretrained:Transformers",
}


class WithArguments(BaseModel):
    """`{name: file.py:function, key: value}`, where a setting takes a function."""

    model_config = ConfigDict(extra="allow", frozen=True)

    name: str | Callable[..., Any]

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def stored(reference: Any) -> Any:
    """Convert a reference to plain data, with its arguments."""
    if isinstance(reference, WithArguments):
        return {"name": describe(reference), **lossless.plain(reference.arguments, describe)}
    return describe(reference)


def describe(reference: "str | Callable[..., Any] | WithArguments") -> str:
    """Spell a reference as text, for storing or showing."""
    if isinstance(reference, str):
        return reference
    if isinstance(reference, WithArguments):
        return describe(reference.name)
    named = reference if hasattr(reference, "__qualname__") else type(reference)
    return f"{named.__module__}:{named.__qualname__}"


def source_file(reference: object) -> Path | None:
    """Return the file of a `file.py:name` reference, or None for anything else."""
    if isinstance(reference, WithArguments):
        reference = reference.name
    if not isinstance(reference, str):
        return None
    place = reference.rpartition(":")[0]
    return Path(place) if place.endswith(".py") else None


def is_reference(name: object) -> bool:
    """Whether a name points to code rather than to something built in."""
    return not isinstance(name, str) or ":" in name or "." in name
