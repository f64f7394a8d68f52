"""For Transformers' `Trainer`: one callback that the user adds."""

from typing import Any

from orchestrator import trial


def transformers_callback() -> Any:
    """Reports each evaluation of a Transformers `Trainer`. Outside a job it does nothing."""
    from transformers import TrainerCallback

    class ReportCallback(TrainerCallback):  # type: ignore[misc,unused-ignore]
        def __init__(self) -> None:
            self._waiting: dict[str, Any] = {}
            self._step, self._training = 0, False
            self._validated: set[str] = set()

        def on_train_begin(self, *arguments: Any, **more: Any) -> None:
            self._training = True

        def on_log(self, args: Any, state: Any, control: Any, **more: Any) -> None:
            logs = more.get("logs") or {}
            if "loss" in logs:
                trial._report({"train/loss": logs["loss"]}, state.global_step, automatic=True)

        def on_evaluate(self, args: Any, state: Any, control: Any, **more: Any) -> None:
            """In training it waits for its checkpoint, and for the other evaluation sets."""
            metrics, self._step = more["metrics"], state.global_step
            if self._training:
                self._validated.update(metrics)
                self._waiting |= metrics
            else:  # Under the names of the validations this may be the test set.
                self._waiting |= {k: v for k, v in metrics.items() if k not in self._validated}
                self._send()

        def on_step_begin(self, *arguments: Any, **more: Any) -> None:
            self._send()

        def on_train_end(self, *arguments: Any, **more: Any) -> None:
            self._training = False
            self._send()

        def _send(self) -> None:
            metrics, self._waiting = self._waiting, {}
            if metrics:
                trial._report(metrics, self._step, automatic=True)

    return ReportCallback()
