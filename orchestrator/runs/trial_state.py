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
    """The generation that had just ended, counted from 1."""
    donor: str
    step: int
    validations: int
    """How many validations the donor's model had had by then."""
    donor_params: dict[str, Any]
    params: dict[str, Any]
    params_before: dict[str, Any]


@dataclass
class TrialState:
    number: int
    repeat: int
    """0 in the search; from 1 on, the same settings on a fresh seed."""
    draw: dict[str, float]
    """The draw holds a number, or the index of a choice, for each key of the search space."""
    params: dict[str, Any]
    """The values that the draw stands for, as the user wrote them."""
    created: float
    variant: str | None = None
    """The trial's name in `sweep.variants`."""
    status: str = "pending"
    steps: int = 0
    total_steps: int | None = None
    seconds: float = 0.0
    """The time spent on a slot, over all attempts, up to the trial's last event."""
    points: list[Point] = field(default_factory=list)
    redone: list[Point] = field(default_factory=list)
    """Points that were reported for a step which `points` had reached, as after a retry."""
    last_reported: dict[str, float] = field(default_factory=dict)
    """The last value of each metric, but for the scores on our test split."""
    verdicts: dict[int, bool] = field(default_factory=dict)
    """Whether the trial was allowed to go on, by the step of each validation."""
    best_step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """The metrics of the best validation, or of the latest until there is a best."""
    artifacts: list[str] = field(default_factory=list)
    attempts: int = 0
    """How often the trial has been given to a slot."""
    losses: int = 0
    """Workers lost since the job was last started or resumed."""
    checkpointed: bool = False
    """Whether the trial left its slot with a checkpoint, so its folder matches the journal."""
    promoted_at: int | None = None
    """The step of the validation from which it was last promoted."""
    copies: list[Copy] = field(default_factory=list)
    """PBT's copies into this trial. Its `params` and its score date from the last one."""
    stop_requested: bool = False
    """Whether `orchestrator stop` has asked for this trial to end."""
    reason: str | None = None
    error: str | None = None
    cause: str | None = None
    """The cause of a failure: `input`, `code`, or `machine` if another try may not meet it."""
    ended: float | None = None
    mlflow_run_id: str | None = None
    baselines: str | None = None
    """The key of the baselines that share the trial's data and its way of scoring."""
    _latest_steps: dict[str, int] = field(default_factory=dict)
    _reopened_from: str | None = None
    _last_event_time: float = 0.0

    @property
    def key(self) -> str:
        return trial_key(self.number, self.repeat)

    @property
    def shown_status(self) -> str:
        """The status, or `paused` if the trial has left its slot with a checkpoint."""
        return "paused" if self.status == "pending" and self.checkpointed else self.status

    @property
    def was_dismissed(self) -> bool:
        """Whether the trial was stopped while paused, so that a promotion can take it up again."""
        was_paused = bool(self.verdicts) and all(self.verdicts.values())
        return self.status == "stopped" and was_paused and not self.stop_requested

    @property
    def name(self) -> int | str:
        """The trial's name in a result: its number, or the key of a run on a further seed."""
        return self.key if self.repeat else self.number

    @property
    def first_params(self) -> dict[str, Any]:
        return self.copies[0].params_before if self.copies else self.params

    @property
    def last_validation(self) -> int:
        """The step of the last validation, or 0 if there has been none."""
        return max(self.verdicts, default=0)

    @property
    def is_checkpoint_current(self) -> bool:
        """Whether the trial has left its slot with a checkpoint of its last validation or later."""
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
        """Replace the trial's model and score with the donor's checkpoint, even if it diverged."""
        step = donor.last_validation
        count = donor.validations_up_to(step)
        copy = Copy(generation, donor.key, step, count, donor.params, params, self.params)
        self.copies.append(copy)
        self.draw, self.params = draw, params
        self.steps, self.best_step, self.metrics = donor.steps, None, {}
        self.status, self.reason, self.ended, self.checkpointed = "pending", None, None, True

    def score(self, metric: str) -> float | None:
        """Return the trial's best value of a metric, or None if the trial cannot win."""
        value = self.metrics.get(metric)
        if self.best_step is None or self.status in ("diverged", "failed"):
            return None
        if value is None or not math.isfinite(value):
            return None
        return value

    def validations(self, metric: str) -> list[tuple[int, dict[str, float]]]:
        """Return the step and the metrics of each validation that has this metric."""
        found: dict[int, dict[str, float]] = {step: {} for step in sorted(self.verdicts)}
        for point in self.points:
            if point.step in found:
                found[point.step][point.metric] = point.value
        if self.best_step in found:
            found[self.best_step] |= self.metrics
        return [(step, metrics) for step, metrics in found.items() if metric in metrics]

    def add_points(self, metrics: Mapping[str, float], step: int, time: float) -> None:
        """Add reported values. Those of a step that is done again go to `redone`."""
        self.steps = max(self.steps, step)
        for name, value in metrics.items():
            if step > self._latest_steps.get(name, -1):
                self._latest_steps[name] = step
                self.points.append(Point(name, value, step, time))
            else:
                self.redone.append(Point(name, value, step, time))

    def count_time(self, now: float) -> None:
        if self.status == "running" and now > self._last_event_time:
            self.seconds += now - self._last_event_time
        self._last_event_time = now


def trial_key(number: int, repeat: int = 0) -> str:
    return f"{number}-seed{repeat}" if repeat else str(number)
