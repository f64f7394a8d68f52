"""A trial's metrics by step, and the score that they come to."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping

from orchestrator.programs.contract import Program
from orchestrator.programs.fits import Fits, Start
from orchestrator.programs.patterns import STEP
from orchestrator.programs.steps import Continuation, Steps


class Curve:
    def __init__(
        self, program: Program, kept_files: bool, notice: Callable[[str], None], was_paused: bool
    ) -> None:
        self._program, self._metric, self._notice = program, program.metric, notice
        self._may_go_on = kept_files and bool(program.earlier) and not was_paused
        self._continuation: Continuation | None = None
        if was_paused and program.earlier:
            self._continuation = Continuation(program, kept_files)
        self.validations = {step: dict(metrics) for step, metrics in program.earlier}
        self.fits = Fits(self._cost)
        self._choose_best()
        self.printed_step: int | None = None
        self._step_is_new = False
        """Whether the code has printed a step since its last score."""
        self._lowest_step = math.inf
        """The lowest step that the code has named since its last validation."""
        self._steps = Steps(
            program.metric, max(self.last_step, program.copied_at or 0) if was_paused else 0
        )
        self._scores_of_the_fit: dict[int, float] = {}
        """The current fit's scores, by the code's own step."""
        self._logged: defaultdict[int, dict[str, float]] = defaultdict(dict)
        self._objectives: dict[str, float] = {}
        """The latest of the sweep's other metrics that came outside a validation."""
        self._uncounted: dict[str, float] = {}
        """The latest of each metric that comes without a step."""
        self._frequent: dict[int, dict[str, float]] = {}
        """For each validation, the metrics without a step that come more often than validations."""

    @property
    def last_step(self) -> int:
        return max(self.validations, default=0)

    @property
    def can_pause(self) -> bool:
        """Whether the code is in its first fit. On a restart, a later one would look the same."""
        is_in_doubt = self._continuation is not None and self._continuation.is_in_doubt
        return self.fits.count == 1 and not is_in_doubt

    def saw_step(self, step: int) -> None:
        self._lowest_step = min(self._lowest_step, step)
        self.printed_step, self._step_is_new = step, True

    def start_fit(self, start: Start, counts_anew: bool) -> None:
        if counts_anew and self._steps.latest:
            self._steps.start_again()
        if self._metric in self._steps.latest:
            self.fits.start(start)
        self._scores_of_the_fit = {}

    def add_other(self, name: str, value: float, given: int | None) -> int:
        """Add a metric that came without the sweep's. Returns its step."""
        if given is None:
            given = self.printed_step
        step = self._steps.of_other(name, given)
        self._steps.latest[name] = step
        if name in self._program.other_metrics:
            self._objectives[name] = value
        if math.isfinite(value):
            self._logged[step][name] = value
            self.fits.add_other(name, value)
            if given is None:
                self._uncounted[name] = value
        return step

    def add_validation(
        self, values: Mapping[str, float], given: int | None, *, closing: bool, last: bool
    ) -> int | None:
        """Add a validation and return its step, or None for a repeat like "best: 0.3 at 2"."""
        score = values[self._metric]
        if given is None and self._step_is_new and not last:
            given = self.printed_step
        self._step_is_new = False
        if self._continuation and not last and not self._goes_on(self._continuation, given, score):
            return None
        if given is not None:
            self._lowest_step = min(self._lowest_step, given)
        if given is None:
            if self._steps.given(self._metric) is not None:
                closing = True  # Earlier scores came with a step, so this one sums them up.
        elif self._scores_of_the_fit.get(given) == score and not self._is_first_step(given):
            return None
        else:
            self._notice_a_new_count(given)
            self._scores_of_the_fit[given] = score
        self._lowest_step = math.inf
        step = self._step_of(given, score)
        is_repeated = step in self.validations
        self._store(step, values)
        if is_repeated and self.fits.count == 1:  # Its score may be another one now.
            self._choose_best()
        self.fits.add(step, closing=closing, last=last)
        return step

    def pending_mean_of_folds(self) -> dict[str, float]:
        if not self.fits.folds or self.fits.summary is not None:
            return {}
        self._notice(
            f"The code trains several times, so a trial's {self._metric} is the mean of the best "
            "of each. To score it otherwise, end with trial.report(score)."
        )
        return self._mean_of_folds()

    def score(self) -> tuple[int | None, dict[str, float]]:
        """Return the best step, with its metrics."""
        best = self.fits.best
        if not self.fits.folds:
            return best, {} if best is None else self._metrics_at(best)
        if best is None:  # It was cut short, and its files are those of the first fold's best.
            return self.fits.folds[0].best, self._mean_of_folds()
        return best, self._mean_of_folds() | self._metrics_at(best)

    def _goes_on(self, continuation: Continuation, given: int | None, score: float) -> bool:
        """Check a resumed score. Return False for one from before training, which is known."""
        has_not_counted = given is None and STEP in self._program.patterns
        if self._metric not in self._steps.latest and (given == 0 or has_not_counted):
            continuation.saw_step_zero()
            return False
        continuation.check(given, score)
        return True

    def _is_first_step(self, given: int) -> bool:
        """Return whether a fold starts, as each may with the untrained model's score."""
        first = next(iter(self._scores_of_the_fit))
        return given == first == 0 and len(self._scores_of_the_fit) > 1

    def _notice_a_new_count(self, given: int) -> None:
        previous = self._steps.given(self._metric)
        if previous is None or given > previous:
            return
        if self.fits.is_starting:
            self._steps.start_again()
        elif self._lowest_step < previous and not self._returns_to_a_checkpoint(given):
            self.start_fit("fold", counts_anew=True)
        else:
            self._notice("A report's step did not rise, and counts as the next one.")

    def _returns_to_a_checkpoint(self, given: int) -> bool:
        """Return whether an earlier epoch is scored again. A new fold would start at the first."""
        trained = [step for step in self._scores_of_the_fit if step > 0]
        return given in trained and self._lowest_step > min(trained)

    def _step_of(self, given: int | None, score: float) -> int:
        if given is None and self._may_go_on:
            return self._guessed_step(score)
        if self._metric in self._steps.latest:
            return self._steps.of_validation(given)
        if given is None and STEP in self._program.patterns:
            step = 0  # The code has not begun to count.
        else:
            step = self._steps.of_validation(given)
        self.validations = {s: metrics for s, metrics in self.validations.items() if s < step}
        self._choose_best()
        return step

    def _choose_best(self) -> None:
        copied_at = self._program.copied_at
        steps = [step for step in self.validations if copied_at is None or step > copied_at]
        self.fits.choose_among(steps)

    def _guessed_step(self, score: float) -> int:
        """Guess an uncounted step: an earlier one while the scores repeat, or else the next."""
        metric, earlier = self._metric, self.validations
        previous = self._steps.latest.get(metric)
        possible = earlier if previous is None else [previous + 1]
        same = [step for step in possible if earlier.get(step, {}).get(metric) == score]
        if not same and previous is None:
            self._notice(
                "A trial that has files in trial.folder is taken to go on after its last report. "
                "Give trial.report the step, to be sure."
            )
        return min(same) if same else next(reversed(earlier)) + 1

    def _store(self, step: int, values: Mapping[str, float]) -> None:
        latest = self._steps.latest
        self._frequent[step] = {
            name: value for name, value in self._uncounted.items() if latest[name] > step
        }
        for name in values:
            latest[name] = step
        objectives = self._program.other_metrics
        logged = {name: value for name, value in self._logged[step].items() if name in objectives}
        # A value that is not finite must not give way to an earlier one.
        self.validations[step] = self._objectives | logged | dict(values)

    def _metrics_at(self, step: int) -> dict[str, float]:
        logged = self._logged[step] | self._frequent.get(step, {})
        return finite(self._objectives | self.validations[step] | logged)

    def _mean_of_folds(self) -> dict[str, float]:
        """Return the mean over the folds of each metric that all of them have."""
        folds = [
            fit.afterwards | self._metrics_at(fit.scored_step)
            for fit in [*self.fits.folds, self.fits.current]
            if fit.scored_step is not None
        ]
        common = [name for name in folds[0] if all(name in fold for fold in folds)]
        return {name: statistics.mean(fold[name] for fold in folds) for name in common}

    def _cost(self, step: int) -> float:
        score = self.validations[step][self._metric]
        return score if self._program.mode == "min" else -score


def finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
