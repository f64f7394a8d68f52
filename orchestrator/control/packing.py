"""`scaling.gpus_per_worker: pack`: how many trials share a card."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrator.cluster.resources import MOST_ON_A_CARD
from orchestrator.failure import Failure

_HEADROOM = 1.25
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|CUDA error: out of memory|STATUS_ALLOC_FAILED")


@dataclass
class Packing:
    """Until a trial has been measured, each has a card to itself."""

    together: int | None = None
    alone: set[str] = field(default_factory=set)
    """The trials that have run out of memory beside others."""

    def measured(self, share: float | None) -> bool:
        """Take in the share of a card's memory that a trial used.

        Return whether it is the first.
        """
        if self.together or share is None:
            return False
        self.together = max(1, int(1 / max(share * _HEADROOM, 1 / MOST_ON_A_CARD)))
        return True

    def overflowed(self, trial: str, failure: Failure, gpus: float) -> bool:
        """Take in a trial's failure on `gpus` of a card.

        Return whether to retry it on a whole one.
        """
        if gpus == 1 or not _OUT_OF_MEMORY.search(failure.message):
            return False
        self.alone.add(trial)
        self.together = max(1, round(1 / gpus) // 2)
        return True

    def gpus(self, waiting: Iterable[str]) -> float:
        """Return the share of a card for the next slot."""
        if not self.together or self.alone.intersection(waiting):
            return 1
        return 10_000 // self.together / 10_000
