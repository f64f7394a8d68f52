"""Which of a trial's validations make its score, when the code trains more than once."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal

Start = Literal["fold", "stage", "baseline"]
"""How a fit relates to the one before. A fold is independent of it, a stage goes on from its
weights, and a baseline is what was scored before any training."""
Phase = Literal["idle", "sanity check", "training"]


@dataclass
class Fit:
    best: int | None = None
    """The step of its best validation."""
    closing: list[int] = field(default_factory=list)
    """The steps of the scores that the code gave by itself once this fit was over."""
    afterwards: dict[str, float] = field(default_factory=dict)
    """The other metrics that came after its last validation, such as those of a test."""

    @property
    def scored_step(self) -> int | None:
        return self.closing[0] if self.closing else self.best


class Fits:
    """Folds are averaged, and a stage replaces the one before. The code's own summary beats both.

    A summary is a closing score of the last fit that the fit before had no counterpart of.
    """

    def __init__(self, cost: Callable[[int], float]) -> None:
        self._cost = cost
        self.current = Fit()
        self.folds: list[Fit] = []
        """The folds that have finished."""
        self.count = 1
        self.summary: int | None = None
        self._closings_before = 0
        self._start: Start | None = None

    @property
    def best(self) -> int | None:
        """The step whose score is the trial's. There is none while that is a mean of folds."""
        if self.summary is not None:
            return self.summary
        return None if self.folds else self.current.best

    @property
    def is_starting(self) -> bool:
        return self._start is not None

    def start(self, start: Start) -> None:
        """Announce a new fit. It begins at its first validation, so one without any is ignored."""
        if self._start is None or start == "fold":
            self._start = start

    def add(self, step: int, *, closing: bool, last: bool) -> None:
        if self._start:
            self._begin_fit(self._start)
        fit = self.current
        if fit.best is None or self._cost(step) < self._cost(fit.best):
            fit.best = step
        if closing:
            fit.closing.append(step)
        else:
            fit.closing, fit.afterwards = [], {}
        self.summary = None
        if self.count > 1 and (last or len(fit.closing) > self._closings_before):
            self.summary = step
            fit.best = step

    def add_other(self, name: str, value: float) -> None:
        if not self._start:
            self.current.afterwards[name] = value

    def choose_among(self, steps: Collection[int]) -> None:
        """Choose the best among the validations that a retry or a resume has kept."""
        self.current.best = min(steps, key=self._cost, default=None)

    def _begin_fit(self, start: Start) -> None:
        before, self._start = self.current, None
        if before.best is None:
            return
        if start == "stage" and before.closing:  # The code calls `fit` in a loop of its own.
            before.closing = []
            return
        self.current = Fit()
        if start == "baseline":
            return
        self.count += 1
        self._closings_before = len(before.closing)
        if start == "fold":
            self.folds.append(before)


class LibraryFits:
    """Tells a fold from a stage by the weights that a Lightning or Transformers fit starts with.

    Weights are known by their fingerprints, one for each tensor.
    """

    def __init__(self) -> None:
        self.phase: Phase = "idle"
        self.has_begun = False
        self._initial: set[int] = set()
        self._trained: set[int] = set()
        self._step = 0

    def begin(self, step: int, weights: Collection[int]) -> Start | None:
        """Return how a beginning fit relates to the last, or None if the last merely goes on."""
        is_trained = not self._trained.isdisjoint(weights)
        start: Start | None
        if not self.has_begun:
            start = "baseline"
        elif step and step >= self._step and (is_trained or not self._trained):
            start = None
        else:
            start = "stage" if is_trained else "fold"
        if start:
            self._initial, self._trained = set(weights), set()
        self.has_begun, self._step = True, step
        return start

    def advance(self, step: int | None, weights: Collection[int]) -> None:
        """Remember a validation's weights, since the next stage may load any checkpoint."""
        if self.phase == "training":
            self._step = max(self._step, step or 0)
            self._trained |= set(weights) - self._initial
