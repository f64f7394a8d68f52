"""The model to export, with its code as it was trained, and inputs to try it on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from orchestrator.data.prepare.preprocessor import Preprocessor
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from orchestrator.task import Prediction
from orchestrator.training.evaluation import evaluating
from orchestrator.training.loading import active, load_as_trained

ROWS = 7


class Trained:
    """On the CPU, in fp32."""

    def __init__(self, folder: Folder, model: str | Callable[..., Any] | None = None) -> None:
        self.saved, self._projects = load_as_trained(folder, model)
        self.preprocessor = Preprocessor.from_json(self.saved.preprocessing)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with active(self._projects), evaluating(self.saved.task):
            yield

    def inputs(self, example: Any) -> dict[str, Tensor]:
        """`ROWS` encoded rows: the example's first, repeated if it has fewer, or random ones."""
        if example is None:
            return self._random_inputs()
        with self.running():
            batch = next(self.preprocessor.batches(example, ROWS, labelled=False), None)
        if batch is None:
            raise InputError("The example has no rows.")
        return {name: rows[torch.arange(ROWS) % len(rows)] for name, rows in batch.items()}

    def outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            with self.running():
                return named_outputs(self.saved.task.predict(inputs))
        except NotImplementedError as error:
            raise InputError(f"This model cannot be exported: {error}.") from None

    def _random_inputs(self) -> dict[str, Tensor]:
        info, generator = self.saved.info, torch.Generator().manual_seed(0)
        if info.kind == "dataset" or set(info.named_inputs) - {"inputs", "lengths"}:
            raise InputError(
                "This model's inputs come from your own code, so only an example shows their "
                "types. Name data like the training data: --example file.py:function."
            )
        shape = (ROWS, *info.input_shape)
        if info.vocab_size is None:
            inputs = {"inputs": torch.randn(shape, generator=generator)}
        else:
            inputs = {"inputs": torch.randint(info.vocab_size, shape, generator=generator)}
        if "lengths" in info.named_inputs:
            inputs["lengths"] = torch.randint(1, shape[1] + 1, (ROWS,), generator=generator)
        return inputs


def named_outputs(result: Tensor | Prediction) -> dict[str, Tensor]:
    outputs, embeddings = result if isinstance(result, Prediction) else (result, None)
    return {"outputs": outputs} | ({} if embeddings is None else {"embeddings": embeddings})
