"""The learning rates of an optimizer's groups: the schedule's, unless the user has set one."""

from collections.abc import Mapping
from math import inf
from typing import Any

from torch.optim import Optimizer


class LearningRates:
    """A rate that the user sets is that of the next update, and the schedule goes on from it.

    Before the first update it takes the place of the optimizer's own, and so is warmed up. Later
    a rising schedule takes it no higher than itself, or than the rate that the group began with.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._bases = [float(group["lr"]) for group in optimizer.param_groups]
        self._first = self._bases[0]
        self._ceilings: dict[str, float] = {}
        self._left: list[Any] = []
        self.nominal = float(optimizer.defaults.get("lr", self._first))

    def apply(self, multiple: float, first_update: bool) -> float:
        """Returns the rate to log: the first group's, without its `lr_scale`."""
        groups = self._optimizer.param_groups
        for index, (group, is_set) in enumerate(zip(groups, self._set_by_user(), strict=True)):
            rate, is_new = float(group["lr"]), index == len(self._bases)
            if is_set and not (first_update or is_new):
                ceiling = self._ceilings.get(str(index), self._bases[index])
                self._ceilings[str(index)] = max(ceiling, rate)
                self._bases[index] = rate / (multiple or 1.0)
                group["lr"] = rate * 1.0  # a new object; see `_set_by_user`
                continue
            if is_set:
                self._bases[index : index + 1] = [rate]
            group["lr"] = min(
                self._bases[index] * multiple, 1.0 * self._ceilings.get(str(index), inf)
            )
        if groups[0]["lr"] == self._first * multiple:
            return self.nominal * multiple
        return float(groups[0]["lr"]) * (self.nominal / self._first if self._first else 1.0)

    def note(self) -> None:
        """Call after the optimizer's step, which may write rates of its own."""
        self._left = [group["lr"] for group in self._optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"bases": list(self._bases), "set": self._set_by_user(), "ceilings": self._ceilings}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """After the optimizer's. A checkpoint of format 1 has none."""
        self.note()
        if state:
            self._bases, self._ceilings = list(state["bases"]), dict(state["ceilings"])
            pairs = zip(self._left, state["set"], strict=True)
            self._left = [None if is_set else rate for rate, is_set in pairs]

    def _set_by_user(self) -> list[bool]:
        # By identity, since setting a rate to the value that it has holds it against the schedule.
        left = iter(self._left)
        return [group["lr"] is not next(left, None) for group in self._optimizer.param_groups]
