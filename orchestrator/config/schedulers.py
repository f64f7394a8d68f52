"""The settings of our own schedulers."""

from typing import Annotated, Literal

from pydantic import Field

from orchestrator.config.section import Count, Named, Real, Section


class AshaConfig(Section):
    grace: Count | Literal["auto"] = "auto"
    """Validations that every trial gets before it is judged. `auto` is a fifth of a trial's, and
    at most `train.patience`; with `run` it is 3."""
    reduction_factor: Annotated[Real, Field(gt=1)] = 3
    """About one trial in this many goes on at each rung."""
    promote: bool | Literal["auto"] = "auto"
    """Pause every trial at a rung and promote the best, in place of stopping the others. `auto`
    does so if trials can pause and `search` is `bayes`, `random` or `grid`."""


class PbtConfig(Named):
    """Population-based training."""

    name: Literal["pbt"]
    population: Annotated[Count, Field(ge=2)] = 8
    """Its members, which are the sweep's trials."""
    every: Count = 2
    """The validations of a generation, after which the worst members go on from the best."""
