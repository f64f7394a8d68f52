"""One set of baselines being fitted and scored, in the background."""

import contextlib
import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from orchestrator.baselines import series, tables
from orchestrator.baselines.process import Estimators
from orchestrator.baselines.scoring import Plan, Predict, batches_of, score
from orchestrator.config.train import TrainConfig
from orchestrator.data.io.blocks import Array
from orchestrator.data.prepare.prepared import Prepared
from orchestrator.redact import without_secrets
from orchestrator.runs.baselines import TITLES
from orchestrator.training.class_weights import balanced
from orchestrator.training.distributed import SINGLE_PROCESS
from orchestrator.training.objective import Objective

logger = logging.getLogger(__name__)

_JOIN_SECONDS = 1
_COUNTING_BATCH = 4096


class _Cancelled(BaseException):
    pass


class Fitting:
    """Fits and scores the baselines in a thread. What goes wrong becomes a note, not an error."""

    def __init__(self, data: Callable[[], Prepared], train: TrainConfig, kind: str) -> None:
        self._data = data
        self._train = train
        self._scores: dict[str, dict[str, float]] = {}
        self._notes: list[str] = []
        self._failed = False
        self._cancelled = False
        self._estimators = None if kind == "series" else Estimators()
        self._thread = threading.Thread(target=self._run_thread, name="baselines", daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> bool:
        """Wait for at most `seconds`, and tell whether the fitting has ended."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def outcome(self) -> dict[str, Any]:
        """Return the scores and the notes so far, in the journal's form."""
        ended = self.wait(0)
        notes = list(self._notes)
        if not ended:
            notes.append("Not all baselines were ready when the job ended.")
        return {"scores": dict(self._scores), "notes": notes, "whole": ended and not self._failed}

    def close(self) -> None:
        """Release the sidecar, and cancel the fitting if it is still at work."""
        self._cancelled = not self.wait(0)
        if self._estimators and (self._cancelled or self._failed):
            self._estimators.kill()
        elif self._estimators:
            self._estimators.release()
        self._estimators = None
        self.wait(_JOIN_SECONDS)  # Python may abort if it exits while a thread is inside torch.

    def _run_thread(self) -> None:
        with contextlib.suppress(_Cancelled):
            self._attempt("baselines", self._fit_all)

    def _fit_all(self) -> None:
        first = self._data()
        folds = [first, *first.other_folds]
        objectives = [self._objective(fold) for fold in folds]
        plan = self._plan(folds, objectives)
        self._notes += plan.notes

        def fit_and_score(name: str, fit: Callable[[], Any]) -> None:
            models = [partial(self._unless_cancelled, model) for model in fit()]
            self._scores[name] = score(models, folds, objectives)

        for name, fit in plan.baselines:
            self._attempt(TITLES[name], partial(fit_and_score, name, fit))

    def _objective(self, fold: Prepared) -> Objective:
        train = self._train
        if train.class_weights == "balanced":
            train = balanced(
                train, fold.info, batches_of(fold, "train", _COUNTING_BATCH), SINGLE_PROCESS
            )
        return Objective(fold.info, train)

    def _plan(self, folds: list[Prepared], objectives: list[Objective]) -> Plan:
        for hook in ("transform", "collate"):
            if getattr(folds[0].config, hook):
                return Plan([], [f"No baselines: data.{hook} may change what is predicted."])
        if folds[0].info.kind == "series":
            return series.plan(folds)
        return tables.plan(folds, self._call, [own.by_class for own in objectives])

    def _attempt(self, what: str, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if self._cancelled:
                raise _Cancelled from None
            logger.warning("The %s could not be scored.", what, exc_info=True)
            text = without_secrets(str(error)).strip() or type(error).__name__
            reason = text.splitlines()[0].rstrip(".")
            self._notes.append(f"The {what} could not be scored: {reason:.300}.")
            self._failed = True

    def _unless_cancelled(self, model: Predict, inputs: Array) -> Array:
        if self._cancelled:
            raise _Cancelled
        return model(inputs)

    def _call(self, method: str, *arguments: Any) -> Any:
        if not (estimators := self._estimators):
            raise _Cancelled
        return estimators.call(method, *arguments)
