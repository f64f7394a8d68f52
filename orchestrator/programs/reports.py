"""A trial's reports: their steps, their verdicts, and the best of them."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

from orchestrator.errors import InputError, suggest
from orchestrator.programs.contract import NeverReported, Program, Supervisor
from orchestrator.training.contract import Outcome

Ending = Literal["stopped", "diverged", "interrupted"]
_POLL_SECONDS = 0.01


class Reports:
    """For one thread at a time. `kept_files` says that the code may go on from its own files."""

    def __init__(self, program: Program, supervisor: Supervisor, kept_files: bool) -> None:
        self._program, self._supervisor, self._kept_files = program, supervisor, kept_files
        self.ending: Ending | None = None
        self.error: Exception | None = None
        """What went wrong on our side, while the code ran."""
        self._reason: str | None = None
        self._validations = {step: dict(metrics) for step, metrics in program.earlier}
        self._best = self._find_best()
        self._logged: defaultdict[int, dict[str, float]] = defaultdict(dict)
        self._steps: dict[str, int] = {}
        """The latest of each metric, in this attempt."""
        self._others: dict[str, float] = {}
        """The latest of the sweep's other metrics that came apart from a validation."""
        self._count = 0
        self._names: dict[str, None] = {}
        self._no_numbers: set[str] = set()
        self._reports_itself = program.metric in program.patterns
        if not supervisor.rank:
            supervisor.started(max(self._validations, default=0) * kept_files, None)

    def add(
        self,
        given: Mapping[str, float | None],
        step: int | None = None,
        *,
        automatic: bool = False,
        last: bool = False,
    ) -> bool | None:
        """A library's callback is `automatic`. No verdict cuts a trial short at its `last`.

        For a validation, returns whether it is the best so far.
        """
        metric = self._program.metric
        values = {name or metric: value for name, value in given.items() if value is not None}
        self._supervisor.alive()
        if self.ending in ("stopped", "diverged") or (automatic and self._reports_itself):
            return None
        self._reports_itself |= metric in values and not automatic
        self._names |= dict.fromkeys(values)
        if self._supervisor.rank:
            self._follow(metric in values)
            return None
        if not automatic and (others := [name for name in given if given[name] is None]):
            self._no_numbers.update(others)
            self._supervisor.notice(f"{', '.join(others)}: what is no number is not recorded.")
        if metric in values:
            self._validate(values, self._next_step(step, values[metric]), last)
            return self._best == self._steps[metric]
        for name, value in values.items():
            if name in self._program.other_metrics:
                self._others[name] = value
            self._steps[name] = self._steps.get(name, 0) + 1 if step is None else step
            if math.isfinite(value):
                self._logged[self._steps[name]][name] = value
                self._supervisor.logged(self._steps[name], {name: value})
        return None

    def heed_others(self) -> None:
        """The job may be interrupted, or another rank may have ended the trial."""
        shared = self._supervisor.shared
        if not self.ending and (shared.get("interrupt") or "over" in shared):
            self.ending = "interrupted"

    def fail(self, error: Exception) -> None:
        self.error, self.ending = self.error or error, "stopped"

    def is_own_failure(self) -> bool:
        """Of code that has failed: not because it was told to end, or because another rank did."""
        if not self.ending:
            shared = self._supervisor.sync_ranks(over=self._supervisor.rank)
            if shared["over"] != self._supervisor.rank or shared.get("interrupt"):
                self.ending = "interrupted"
        return not self.ending

    def outcome(self) -> Outcome:
        best, status = self._best, self.ending or "completed"
        metrics = (
            {} if best is None else self._others | self._validations[best] | self._logged[best]
        )
        steps = max(self._validations, default=0)
        return Outcome(status, steps, best, _finite(metrics), self._reason)

    def finish(self) -> None:
        """After the code has ended without an error of its own."""
        metric = self._program.metric
        if self.error:
            raise self.error
        if self._supervisor.workers > 1 and not (self._supervisor.rank or self.ending):
            self._supervisor.sync_ranks(passed=math.inf)
        absent = [name for name in self._program.other_metrics if name not in self._names]
        if (
            self.ending
            or self._supervisor.rank
            or (self._validations and not (absent and self._count))
        ):
            return
        metric = absent[0] if self._validations else metric
        if metric in self._no_numbers:
            raise NeverReported(f"sweep.metric: what the code gave for {metric} was no number.")
        if pattern := self._program.patterns.get(metric):
            raise NeverReported(f"metrics.{metric}: '{pattern}' matched no line of the output.")
        advice = "Give a pattern for it in `metrics`, call trial.report, or return it."
        hint = suggest(metric, self._names) if self._names else advice
        raise NeverReported(f"sweep.metric: the code ended without reporting {metric}. {hint}")

    def _follow(self, validates: bool) -> None:
        """Wait for rank 0's verdict, so that all ranks leave at the same report."""
        self._count += validates
        while validates and not self.ending:
            shared = self._supervisor.sync_ranks()
            if shared.get("passed", 0) >= self._count:
                return
            if "over" in shared:
                self.ending = "stopped"
            self.heed_others()
            time.sleep(_POLL_SECONDS)

    def _next_step(self, given: int | None, score: float) -> int:
        metric = self._program.metric
        if given is None and self._kept_files and self._program.earlier:
            return self._guessed_step(score)
        if metric not in self._steps:
            step = 1 if given is None else given
            self._validations = {s: own for s, own in self._validations.items() if s < step}
            self._best = self._find_best()
            return step
        if given is not None and given <= self._steps[metric]:
            self._supervisor.notice("A report's step did not rise, and counts as the next one.")
        return max(given or 0, self._steps[metric] + 1)

    def _guessed_step(self, score: float) -> int:
        """While the code repeats the scores that it had, it repeats those steps. None is lost."""
        metric, earlier = self._program.metric, self._validations
        possible = [self._steps[metric] + 1] if metric in self._steps else earlier
        same = [step for step in possible if earlier.get(step, {}).get(metric) == score]
        if not same and metric not in self._steps:
            self._supervisor.notice(
                "A trial that has files in trial.folder is taken to go on after its last report. "
                "Give trial.report the step, to be sure."
            )
        return min(same) if same else next(reversed(earlier)) + 1

    def _validate(self, values: Mapping[str, float], step: int, last: bool) -> None:
        metric, supervisor = self._program.metric, self._supervisor
        self._steps |= dict.fromkeys(values, step)
        if not math.isfinite(values[metric]):
            self.ending, self._reason = "diverged", f"{metric} was not finite."
            supervisor.sync_ranks(over=0)
            return
        others = {n: v for n, v in self._logged[step].items() if n in self._program.other_metrics}
        # A value that is not finite must not give way to an earlier one.
        self._validations[step] = self._others | others | dict(values)
        if self._best == step:  # It has been reported again, perhaps with another score.
            self._best = self._find_best()
        elif self._best is None or self._cost(step) < self._cost(self._best):
            self._best = step
        verdict = supervisor.validated(step, _finite(self._validations[step]), self._best == step)
        supervisor.send_soon()
        if verdict == "pause":
            raise InputError("sweep.scheduler pauses trials, which code under `run` cannot do.")
        self._count += 1
        if verdict == "stop" and not last:
            self.ending = "stopped"
            supervisor.sync_ranks(over=0)
        elif supervisor.workers > 1:
            supervisor.sync_ranks(passed=self._count)

    def _cost(self, step: int) -> float:
        score = self._validations[step][self._program.metric]
        return score if self._program.mode == "min" else -score

    def _find_best(self) -> int | None:
        return min(self._validations, key=self._cost, default=None)


def _finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
