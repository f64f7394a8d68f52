"""Sections that may be written as a bare name."""

from collections.abc import Mapping
from typing import Any

from pydantic import model_validator

from orchestrator.config.section import Section


class Named(Section):
    """`optimizer: sgd` is short for `optimizer: {name: sgd}`."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | cls) else {"name": value}


def is_reference(name: object) -> bool:
    """Whether a name points to code rather than to something built in."""
    return not isinstance(name, str) or ":" in name or "." in name
