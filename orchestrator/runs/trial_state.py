"""What is known of one trial."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Point(NamedTuple):
    metric: str
    value: float
    step: int
    time: float


@dataclass(frozen=True)
class Copy:
    """Under PBT a member went on from the checkpoint of a better one, with other settings."""

    generation: int
    """The one that had just ended, counted from 1."""
    donor: str
    step: int
    validations: int
    """How many the donor's model had had by then."""
    donor_params: dict[str, Any]
    params: dict[str, Any]
    params_before: dict[str, Any]


@dataclass
class TrialState:
    number: int
    repeat: int
    """0 in the search; from 1 on, the same settings on a fresh seed."""
    draw: dict[str, float]
    """For each key of the search space a number, or the index of a choice."""
    params: dict[str, Any]
    """The values that the draw stands for, as the user wrote them."""
    created: float
    variant: str | None = None
    """Its name in `sweep.variants`."""
    status: str = "pending"
    steps: int = 0
    total_steps: int | None = None
    seconds: float = 0.0
    """Spent on a slot, over all its attempts, until it was last heard of."""
    points: list[Point] = field(default_factory=list)
    redone: list[Point] = field(default_factory=list)
    """Reported for a step that `points` had come to already, as after a retry."""
    last_reported: dict[str, float] = field(default_factory=dict)
    """The last value of each metric, but for the scores on our test split."""
    verdicts: dict[int, bool] = field(default_factory=dict)
    """For the step of each validation, whether the trial was let go on."""
    best_step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """Of the best validation; until there is one, of the latest."""
    artifacts: list[str] = field(default_factory=list)
    attempts: int = 0
    """How often it has been given to a slot."""
    losses: int = 0
    """Workers lost since the job was last started or resumed."""
    checkpointed: bool = False
    """It left its slot with a checkpoint, so its folder is not ahead of the journal."""
    promoted_at: int | None = None
    """The step of the validation from which it was last promoted."""
    copies: list[Copy] = field(default_factory=list)
    """Its `params` are those of the last, and its score is the best since then."""
    stop_requested: bool = False
    """By `orchestrator stop`."""
    reason: str | None = None
    error: str | None = None
    cause: str | None = None
    """Of a failure: `input`, `code`, or `machine` for one that another try may not meet."""
    ended: float | None = None
    mlflow_run_id: str | None = None
    baselines: str | None = None
    """Which of the job's sets of baselines has its data and its way of scoring."""
    _latest: dict[str, int] = field(default_factory=dict)
    _reopened_from: str | None = None
    _heard_at: float = 0.0

    @property
    def key(self) -> str:
        return trial_key(self.number, self.repeat)

    @property
    def shown_status(self) -> str:
        """Its status, but `paused` if it has left its slot with a checkpoint to go on from."""
        return "paused" if self.status == "pending" and self.checkpointed else self.status

    @property
    def was_dismissed(self) -> bool:
        """It has ended while it was paused, so that a promotion can take it up again."""
        was_paused = bool(self.verdicts) and all(self.verdicts.values())
        return self.status == "stopped" and was_paused and not self.stop_requested

    @property
    def name(self) -> int | str:
        """What a result calls it: its number, or the key of a run on a further seed."""
        return self.key if self.repeat else self.number

    @property
    def first_params(self) -> dict[str, Any]:
        return self.copies[0].params_before if self.copies else self.params

    @property
    def last_validation(self) -> int:
        """Its step, or 0 if there has been none."""
        return max(self.verdicts, default=0)

    @property
    def is_checkpoint_current(self) -> bool:
        """It has left its slot with a checkpoint that is not behind its last validation."""
        return self.checkpointed and self.steps >= self.last_validation

    def validations_up_to(self, step: int) -> int:
        """Count its model's validations, with one at `step`. A copy brings its donor's along."""
        start, count = 0, 0
        if self.copies:
            start, count = self.copies[-1].step, self.copies[-1].validations
        if step <= start:
            return count
        return count + sum(start < other < step for other in self.verdicts) + 1

    def go_on_from(
        self, donor: "TrialState", generation: int, draw: dict[str, float], params: dict[str, Any]
    ) -> None:
        """Its own model is given up, and its score with it. If it had diverged, it lives again."""
        step = donor.last_validation
        count = donor.validations_up_to(step)
        copy = Copy(generation, donor.key, step, count, donor.params, params, self.params)
        self.copies.append(copy)
        self.draw, self.params = draw, params
        self.steps, self.best_step, self.metrics = donor.steps, None, {}
        self.status, self.reason, self.ended, self.checkpointed = "pending", None, None, True

    def score(self, metric: str) -> float | None:
        """None for a trial that cannot win."""
        value = self.metrics.get(metric)
        sound = self.best_step is not None and self.status not in ("diverged", "failed")
        return value if sound and value is not None and math.isfinite(value) else None

    def validations(self, metric: str) -> list[tuple[int, dict[str, float]]]:
        """The step and the metrics of each."""
        found: dict[int, dict[str, float]] = {step: {} for step in sorted(self.verdicts)}
        for point in (point for point in self.points if point.step in found):
            found[point.step][point.metric] = point.value
        if self.best_step in found:
            found[self.best_step] |= self.metrics
        return [(step, metrics) for step, metrics in found.items() if metric in metrics]

    def add_points(self, metrics: Mapping[str, float], step: int, time: float) -> None:
        """Steps that are done again after a resume keep the points they have."""
        self.steps = max(self.steps, step)
        for name, value in metrics.items():
            if step > self._latest.get(name, -1):
                self._latest[name] = step
                self.points.append(Point(name, value, step, time))
            else:
                self.redone.append(Point(name, value, step, time))

    def count_time(self, now: float) -> None:
        if self.status == "running" and now > self._heard_at:
            self.seconds += now - self._heard_at
        self._heard_at = now


def trial_key(number: int, repeat: int = 0) -> str:
    return f"{number}-seed{repeat}" if repeat else str(number)
