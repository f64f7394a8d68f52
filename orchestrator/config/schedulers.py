"""The settings of our own schedulers."""

from typing import Annotated

from pydantic import Field

from orchestrator.config.section import Count, Real, Section


class AshaConfig(Section):
    grace: Count = 1
    """Validations that every trial gets before it can stop."""
    reduction_factor: Annotated[Real, Field(gt=1)] = 3
    """About one trial in this many goes on at each rung."""
