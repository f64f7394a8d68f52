"""For Transformers' `Trainer`: one callback that the user adds."""

from typing import Any

from orchestrator import trial
from orchestrator.integrations.fingerprints import fingerprints


def transformers_callback() -> Any:
    """Return a callback that reports each evaluation of a Transformers `Trainer` to the job.

    Outside a job it does nothing.
    """
    from transformers import TrainerCallback

    class ReportCallback(TrainerCallback):  # type: ignore[misc,unused-ignore]
        def __init__(self) -> None:
            self._waiting: dict[str, Any] = {}
            self._step, self._training = 0, False

        def __reduce__(self) -> tuple[Any, ...]:
            return transformers_callback, ()

        def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
            self._training = True
            weights = fingerprints(more.get("model"), trained_only=False)
            trial._announce("training", state.global_step, weights)

        def on_log(self, args: Any, state: Any, control: Any, **more: Any) -> None:
            logs = more.get("logs") or {}
            if "loss" in logs:
                trial._report({"train/loss": logs["loss"]}, state.global_step, automatic=True)

        def on_evaluate(self, args: Any, state: Any, control: Any, **more: Any) -> None:
            """In training, hold the scores until the checkpoint and all evaluations are done."""
            self._waiting |= more["metrics"]
            self._step = state.global_step
            if not self._training:
                self._send(more.get("model"))

        def on_predict(
            self, args: Any, state: Any, control: Any, metrics: Any, **more: Any
        ) -> None:
            self.on_evaluate(args, state, control, metrics=metrics, **more)

        def on_step_begin(self, *arguments: Any, **more: Any) -> None:
            self._send(more.get("model"))

        def on_train_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
            self._training = False
            self._send(more.get("model"))
            weights = fingerprints(more.get("model"), trained_only=True)
            trial._announce("idle", state.global_step, weights)

        def _send(self, model: Any) -> None:
            metrics, self._waiting = self._waiting, {}
            if metrics:
                weights = fingerprints(model, trained_only=True)
                trial._report(
                    metrics,
                    self._step,
                    automatic=True,
                    weights=weights,
                    ends_fit=not self._training,
                )

    return ReportCallback()
