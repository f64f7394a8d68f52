"""What Lightning's `Trainer` loads by its entry points, under either of the library's names."""

import functools
import importlib
import os
from typing import Any

from orchestrator import trial
from orchestrator.integrations.fingerprints import fingerprints


class _Report:
    """A validation is reported at the first hook after its checkpoint has been written.

    By then the epoch's training metrics are known too, if it was the epoch's last.
    """

    def __init__(self, package: str) -> None:
        self._package = package
        self._is_due = False
        self._sent: dict[str, Any] = {}
        """Lightning keeps old metrics among the new, as the very same tensors."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_callback, (self._package,)

    def on_sanity_check_start(self, trainer: Any, module: Any) -> None:
        trial._announce("sanity check")

    def on_sanity_check_end(self, trainer: Any, module: Any) -> None:
        trial._announce("idle")

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._is_due, self._sent = False, {}
        if self._is_first_of_its_kind(trainer):
            weights = fingerprints(module, trained_only=False)
            trial._announce("training", trainer.global_step, weights)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.state.fn != "fit":
            self.on_test_end(trainer, module)
        elif not trainer.sanity_checking:
            self._is_due = True

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._is_due = True

    def on_train_batch_start(self, trainer: Any, module: Any, *batch: Any, **more: Any) -> None:
        self._report_if_due(trainer, module)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._report_if_due(trainer, module)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._report_if_due(trainer, module, ends_fit=True)
        if self._is_first_of_its_kind(trainer):
            trial._announce("idle", trainer.global_step, fingerprints(module, trained_only=True))

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        """On SIGTERM Lightning exits after the checkpoint, and a resume goes on beyond it."""
        if isinstance(exception, SystemExit):
            try:
                self._report_if_due(trainer, module)
            except trial._Stop:
                return  # It is on its way out already.
        trial._announce("idle")

    def on_test_end(self, trainer: Any, module: Any) -> None:
        if self._is_first_of_its_kind(trainer):
            trial._report(trainer.callback_metrics, trainer.global_step, automatic=True)

    def _report_if_due(self, trainer: Any, module: Any, ends_fit: bool = False) -> None:
        is_due, self._is_due = self._is_due, False
        if not (is_due and self._is_first_of_its_kind(trainer)):
            return
        metrics = dict(trainer.callback_metrics)
        new = {name: value for name, value in metrics.items() if value is not self._sent.get(name)}
        self._sent = metrics
        weights = fingerprints(module, trained_only=True)
        trial._report(new, trainer.global_step, automatic=True, weights=weights, ends_fit=ends_fit)

    def _is_first_of_its_kind(self, trainer: Any) -> bool:
        """Return whether this one reports. A list of callbacks gains one with each Trainer."""
        return next((each for each in trainer.callbacks if isinstance(each, _Report)), None) is self


@functools.cache
def _callback_class(package: str) -> type:
    return type("ReportCallback", (_Report, importlib.import_module(package).Callback), {})


def _new_callback(package: str) -> Any:
    return _callback_class(package)(package)


def callbacks() -> list[Any]:
    """Return the callbacks for `lightning`. There are none outside a trial."""
    return [_new_callback("lightning.pytorch")] if trial._ADDRESS in os.environ else []


def standalone_callbacks() -> list[Any]:
    """Return the callbacks for `pytorch_lightning`, which has classes of its own."""
    return [_new_callback("pytorch_lightning")] if trial._ADDRESS in os.environ else []
