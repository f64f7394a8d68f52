"""What Lightning's `Trainer` loads by the entry point `lightning.pytorch.callbacks_factory`."""

import os
import sys
from typing import Any

from orchestrator import trial


class _Report:
    _validated_in_fit = False

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        # Not a `validate` that scores a checkpoint again after `fit`.
        fitting = trainer.state.fn == "fit"
        if not trainer.sanity_checking and (fitting or not self._validated_in_fit):
            self._validated_in_fit = fitting
            self._report(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if not trainer.enable_validation or not any(trainer.num_val_batches):
            self._report(trainer)

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self._report(trainer)

    def _report(self, trainer: Any) -> None:
        trial._report(trainer.callback_metrics, trainer.global_step, automatic=True)


def callbacks() -> list[Any]:
    """None outside a trial."""
    if trial._ADDRESS not in os.environ:
        return []
    # The library goes by two names, each with classes of its own.
    loaded = [sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning")]
    bases = [module.Callback for module in loaded if module]
    return [type("ReportCallback", (_Report, *bases), {})()]
