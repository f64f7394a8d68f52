"""The `model` section."""

from typing import Any

from pydantic import ConfigDict, field_validator

from orchestrator.config.references import SHIPPED_MODELS
from orchestrator.config.section import Named, Reference
from orchestrator.errors import suggest


class ModelConfig(Named):
    model_config = ConfigDict(extra="allow")

    name: Reference
    """A shipped model, `file.py:Class` or `package.module:Class`. Any other key goes to it."""

    @field_validator("name")
    @classmethod
    def _known(cls, name: Any) -> Any:
        if hasattr(name, "state_dict") and not isinstance(name, type):
            raise ValueError("give the class, or a function that builds the model, not an instance")
        if not isinstance(name, str) or name in SHIPPED_MODELS:
            return name
        if name.endswith(".py"):
            raise ValueError(f"name the class too, as in {name}:Net")
        if not {":", "."} & set(name):
            raise ValueError(
                f"there is no shipped model {name!r}. {suggest(name, SHIPPED_MODELS)} "
                "Your own is written file.py:Class"
            )
        return name

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})
