"""The `train/…` metrics: means over the workers, and the speed."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.meter import Totals, means

_DELAY_SECONDS = 0.5
_MOST_HELD = 8


class _Entry(NamedTuple):
    step: int
    values: dict[str, float]
    rows: int
    seconds: float


class TrainingLog:
    """A collective costs half an update of a small model, so several entries may share one."""

    def __init__(
        self, group: ProcessGroup, log: Callable[[int, Mapping[str, float]], None], at_once: bool
    ) -> None:
        self._group = group
        self._log = log
        self._max_capacity = 1 if at_once or group.size == 1 else _MOST_HELD
        self._entries: list[_Entry] = []
        self._local: list[tuple[Totals, Mapping[str, float]]] = []
        self._capacity = 1
        self.clock = time.perf_counter()
        """This is when the updates of the next entry began."""

    def add(
        self,
        step: int,
        rows: int,
        values: dict[str, float],
        totals: Totals,
        memory: Mapping[str, float],
    ) -> None:
        """`values` are the same on every worker, and `totals` and `memory` are this one's."""
        now = time.perf_counter()
        self._entries.append(_Entry(step, values, rows, max(now - self.clock, 1e-9)))
        self.clock = now
        self._local.append((totals, memory))

    @property
    def is_full(self) -> bool:
        return len(self._entries) >= self._capacity

    def flush(self) -> dict[str, float]:
        """Log the entries. Every worker calls this.

        Return those metrics of the last entry that do not depend on the machine.
        """
        last: dict[str, float] = {}
        if not self._entries:
            return last
        gathered = self._group.gather((self._local, self._entries[-1].seconds))
        workers = [local for local, _ in gathered]
        for index, entry in enumerate(self._entries):
            totals, memory = zip(*(worker[index] for worker in workers), strict=True)
            last = {f"train/{k}": v for k, v in {**means(totals), **entry.values}.items()}
            measured = {f"train/{k}": max(worker[k] for worker in memory) for k in memory[0]}
            measured["train/rows_per_s"] = entry.rows / entry.seconds
            self._log(entry.step, last | measured)
        self._entries = []
        self._local = []
        slowest = max(seconds for _, seconds in gathered)
        self._capacity = max(1, min(self._max_capacity, int(_DELAY_SECONDS / slowest)))
        return last
