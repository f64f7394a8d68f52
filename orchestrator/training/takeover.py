"""Going on from another trial's checkpoint, with this trial's own settings."""

import math
from collections.abc import Collection
from typing import Any

from torch.optim import Optimizer


def take_over(
    state: dict[str, Any],
    optimizer: Optimizer,
    settings: Collection[str],
    rate_factor: float | None,
) -> None:
    """Change a checkpoint's state, which would otherwise bring back the other trial's settings.

    `optimizer` is newly built, and `settings` names its arguments. The rates are multiplied, so
    that what a callback has done to them stays.
    """
    rates = state["rates"]
    pairs = zip(state["optimizer"]["param_groups"], optimizer.param_groups, strict=True)
    for index, (stored, own) in enumerate(pairs):
        stored |= {key: own[key] for key in settings if key in own and key != "lr"}
        base = float(own["lr"])
        if rate_factor is not None:
            scaled = rates["bases"][index] * rate_factor
            base = base if math.isclose(scaled, base) else scaled
            stored["lr"] = stored["lr"] * rate_factor
        rates["bases"][index] = base
    factor = rate_factor or 1.0
    rates["ceilings"] = {group: rate * factor for group, rate in rates["ceilings"].items()}
    state["progress"] |= {"best_step": None, "best": {}, "stale": 0}
