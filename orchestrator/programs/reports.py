"""A trial's reports: which of them count, their verdicts, and how the trial ends."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from orchestrator.errors import InputError, suggest
from orchestrator.programs.contract import NeverReported, Program, Supervisor
from orchestrator.programs.curve import Curve, finite
from orchestrator.programs.fits import LibraryFits, Phase
from orchestrator.programs.patterns import STEP
from orchestrator.training.contract import Outcome

Ending = Literal["stopped", "diverged", "interrupted", "paused"]
"""Code is `paused` when its files fit its last report, and `interrupted` wherever it may be."""
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class ProgramOutcome(Outcome):
    fits: int = 1
    """How many folds and stages had validations."""


class Reports:
    """Judges one trial's reports. Only one thread at a time may use it."""

    def __init__(
        self, program: Program, supervisor: Supervisor, kept_files: bool, was_paused: bool = False
    ) -> None:
        """`kept_files` says that the code may go on from its own files."""
        self._program, self._supervisor = program, supervisor
        self.ending: Ending | None = None
        self.is_pausing = False
        """The code is to leave once it has saved. Its reports count until then."""
        self.interrupted_at: float | None = None
        """When `resumable` code was first asked to give up its slot."""
        self.error: Exception | None = None
        """What went wrong on our side, while the code ran."""
        self.library = LibraryFits()
        self._curve = Curve(program, kept_files, supervisor.notice, was_paused)
        self._reason: str | None = None
        self._is_pause_due = False
        self._validation_count = 0
        """The number of reports with the sweep's metric, which is the same on every rank."""
        self._names: dict[str, None] = {}
        self._non_numeric: dict[str, str | None] = {}
        """The metrics whose value was no number, each with the text that its pattern captured."""
        self._reports_itself = program.metric in program.patterns
        self._names_of_the_fit: set[str] = set()
        if kept_files:
            for _, metrics in program.earlier:
                self._names_of_the_fit.update(metrics)
        if not supervisor.rank:
            step = max(self._curve.last_step, program.copied_at or 0)
            supervisor.started(step if kept_files else 0, None)

    def add(
        self,
        given: Mapping[str, float | str | None],
        step: int | None = None,
        *,
        automatic: bool = False,
        last: bool = False,
    ) -> bool | None:
        """Add a report. For a validation, return whether it is the best so far.

        A library's callback is `automatic`. No verdict cuts a trial short at its `last` report.
        """
        metric = self._program.metric
        self._supervisor.alive()
        if self.ending in ("stopped", "diverged") or self.library.phase == "sanity check":
            return None
        values = {
            name or metric: value
            for name, value in given.items()
            if not (value is None or isinstance(value, str))
        }
        if automatic:
            values = self._wanted_from_library(values)
        elif metric in values:
            self._reports_itself = True
        self._names |= dict.fromkeys(values)
        if self._supervisor.rank:
            if metric in values:
                self._wait_for_verdict()
            return None
        if not automatic:
            self._note_non_numeric(given)
        is_after_fit = self.library.has_begun and self.library.phase == "idle"
        if metric in values:
            return self._validate(values, step, closing=is_after_fit and not automatic, last=last)
        if automatic and is_after_fit and self._validation_count:
            step = None  # A Trainer that is made for the test counts from 0.
        for name, value in values.items():
            at = self._curve.add_other(name, value, step)
            if math.isfinite(value):
                self._supervisor.logged(at, {name: value})
        return None

    def saw_step(self, step: int) -> None:
        """Take note of a step that the code has printed."""
        self._curve.saw_step(step)

    def on_library_phase(self, phase: Phase, step: int | None, weights: Collection[int]) -> None:
        if phase != "training":
            self.library.advance(step, weights)
        elif start := self.library.begin(step or 0, weights):
            self._curve.start_fit(start, counts_anew=not self._reports_itself)
            if start != "baseline":
                self._names_of_the_fit.clear()
        self.library.phase = phase

    def pending_mean_of_folds(self) -> dict[str, float]:
        """Return the mean that closes code which has ended without summing up its folds."""
        return {} if self.ending else self._curve.pending_mean_of_folds()

    def check_interrupts(self) -> None:
        """End the trial if the job is interrupted, or another rank has ended it."""
        shared = self._supervisor.shared
        if self.ending:
            return
        if "over" in shared:
            self.ending = "paused" if self.is_pausing else "interrupted"
        elif shared.get("interrupt") and not self._program.resumable:
            self.ending = "interrupted"
        elif shared.get("interrupt") and self.interrupted_at is None:
            self.interrupted_at = time.monotonic()

    def leave(self, has_saved: bool) -> None:
        """End `resumable` code, whose files fit its last report if it `has_saved`."""
        if self.ending:
            return
        self.ending = "paused" if has_saved and self._curve.fits.count == 1 else "interrupted"
        if self._supervisor.workers > 1 and not self._supervisor.rank:
            self._supervisor.sync_ranks(over=0)

    def fail(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
        self.ending = "stopped"

    def is_own_failure(self) -> bool:
        """Return whether failed code was neither told to end nor ended by another rank."""
        if not self.ending:
            shared = self._supervisor.sync_ranks(over=self._supervisor.rank)
            if shared["over"] != self._supervisor.rank or shared.get("interrupt"):
                self.ending = "interrupted"
        return not self.ending

    def outcome(self) -> Outcome:
        curve = self._curve
        status = "interrupted" if self.ending == "paused" else self.ending or "completed"
        best_step, metrics = curve.score()
        steps, fits = curve.last_step, curve.fits.count
        return ProgramOutcome(status, steps, best_step, metrics, self._reason, fits)

    def finish(self) -> None:
        """Raise if code that ended without an error left out a report, or we had an error."""
        if self.error:
            raise self.error
        if self.ending or self._supervisor.rank:
            return
        if self._supervisor.workers > 1:
            self._supervisor.sync_ranks(passed=math.inf)
        if not self._curve.validations:
            raise self._never_reported(self._program.metric)
        if not self._validation_count:  # An earlier attempt has done it all.
            return
        for name in self._program.other_metrics:
            if name not in self._names:
                raise self._never_reported(name)
        if STEP in self._program.patterns and self._curve.printed_step is None:
            raise self._never_reported(STEP)

    def _never_reported(self, metric: str) -> NeverReported:
        pattern = self._program.patterns.get(metric)
        if (text := self._non_numeric.get(metric)) is not None:
            return NeverReported(
                f"metrics.{metric}: '{pattern}' captured {text!r}, which is no number."
            )
        if metric in self._non_numeric:
            return NeverReported(f"sweep.metric: what the code gave for {metric} was no number.")
        if pattern:
            return NeverReported(f"metrics.{metric}: '{pattern}' matched no line of the output.")
        advice = "Give a pattern for it in `metrics`, call trial.report, or return it."
        hint = suggest(metric, self._names) if self._names else advice
        return NeverReported(f"sweep.metric: the code ended without reporting {metric}. {hint}")

    def _wanted_from_library(self, values: dict[str, float]) -> dict[str, float]:
        if self.library.phase == "training":
            self._names_of_the_fit.update(values)
            return {} if self._reports_itself else values
        # Under the names of the validations, an evaluation after the fit may be of the test set.
        taken = set(self._names_of_the_fit)
        if self._reports_itself:
            taken |= {self._program.metric, *self._program.patterns}
        return {name: value for name, value in values.items() if name not in taken}

    def _note_non_numeric(self, given: Mapping[str, float | str | None]) -> None:
        for name, value in given.items():
            if (value is None or isinstance(value, str)) and name not in self._non_numeric:
                self._non_numeric[name] = value
                self._supervisor.notice(f"{name}: what is no number is not recorded.")

    def _wait_for_verdict(self) -> None:
        """Wait for rank 0's verdict, so that all ranks leave at the same report."""
        self._validation_count += 1
        while not self.ending:
            shared = self._supervisor.sync_ranks()
            if shared.get("passed", 0) >= self._validation_count:
                self.is_pausing = shared.get("pausing", math.inf) <= self._validation_count
                return
            if "over" in shared:
                self.ending = "stopped"
            self.check_interrupts()
            time.sleep(_POLL_SECONDS)

    def _validate(
        self, values: Mapping[str, float], given: int | None, closing: bool, last: bool
    ) -> bool | None:
        metric, supervisor, curve = self._program.metric, self._supervisor, self._curve
        if not math.isfinite(values[metric]):
            self.ending, self._reason = "diverged", f"{metric} was not finite."
            supervisor.sync_ranks(over=0)
            return None
        is_best, verdict = None, "continue"
        step = curve.add_validation(values, given, closing=closing, last=last)
        if step is not None:
            is_best = curve.fits.best == step
            verdict = supervisor.validated(step, finite(curve.validations[step]), is_best)
            supervisor.flush()
        if verdict == "pause" and not self._program.resumable:
            raise InputError("sweep.scheduler pauses trials, which needs `resumable: true`.")
        self._validation_count += 1
        if self._program.resumable:
            self.check_interrupts()
        if verdict == "pause":
            self._is_pause_due = True
        is_due = (self._is_pause_due and curve.can_pause) or self.interrupted_at is not None
        if is_due and not (last or self.is_pausing):
            self.is_pausing = True
            if supervisor.workers > 1:
                supervisor.sync_ranks(pausing=self._validation_count)
        if verdict == "stop" and not last and curve.fits.summary is None:
            self.ending = "stopped"
            supervisor.sync_ranks(over=0)
        elif supervisor.workers > 1:
            supervisor.sync_ranks(passed=self._validation_count)
        return is_best
