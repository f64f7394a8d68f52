"""The network as an ONNX graph, checked against torch."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from orchestrator.data.kinds.table import RowEncoder
from orchestrator.data.prepare.preprocessor import Preprocessor
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError, RunError
from orchestrator.exporting.examples import (
    ROWS,
    example_inputs,
    has_hooks,
    named_outputs,
    outputs_for,
)
from orchestrator.exporting.portable import without_row_hashes
from orchestrator.task import Task
from orchestrator.training.saved_model import SavedModel

_TRACED_ROWS = 3
_TOLERANCE = 1e-3
"""The error allowed, relative to the largest output. The runtimes sum in different orders."""
_ADVICE = "The mlflow format runs the model's own code, and has no such limit."


class _PositionalTask(nn.Module):
    """Gives a task the positional inputs and outputs that an ONNX graph has."""

    def __init__(
        self, task: Task, names: Sequence[str], category_sizes: Mapping[str, Tensor]
    ) -> None:
        super().__init__()
        self.task = task
        self.names = names
        self.category_sizes = category_sizes

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        batch = dict(zip(self.names, tensors, strict=True))
        for name, sizes in self.category_sizes.items():
            # Such a code would be looked up among another column's. 0 is an unknown category.
            is_out_of_range = (sizes > 0) & ((batch[name] < 0) | (batch[name] >= sizes))
            batch[name] = batch[name].masked_fill(is_out_of_range, 0)
        return tuple(named_outputs(self.task.predict(batch)).values())


def write_onnx(saved: SavedModel, example: Any, file: Path) -> None:
    inputs = example_inputs(saved, example)
    batches = [
        {name: values[-rows:].clone() for name, values in inputs.items()}
        for rows in (_TRACED_ROWS, 1, ROWS)
    ]
    # Predict before tracing, which may change a model that keeps state.
    expected = [outputs_for(saved, batch) for batch in batches]
    with saved.running(), _silenced():
        program = _trace(saved, batches[0], list(expected[0]))
    program.model.metadata_props.update(_metadata(saved))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.save(file, external_data=False)
    for batch, outputs, found in zip(batches, expected, _run(file, batches), strict=True):
        rows = len(next(iter(batch.values())))
        for (name, wanted), values in zip(outputs.items(), found, strict=True):
            _compare(values, wanted.double().numpy(), f"{name} for a batch of {rows}")


def _category_sizes(saved: SavedModel) -> dict[str, Tensor]:
    """Return each column's number of categories, for each input that holds their codes."""
    if has_hooks(saved):
        return {}  # The user's code may have moved the columns.
    encodings = {"": saved.preprocessing, **saved.preprocessing.get("others", {})}
    infos = {suffix: DataInfo.from_json(own["info"]) for suffix, own in encodings.items()}
    return {
        f"inputs{suffix}": torch.tensor(info.category_sizes).float().view(info.input_shape)
        for suffix, info in infos.items()
        if any(info.category_sizes)
    }


def _trace(saved: SavedModel, batch: dict[str, Tensor], outputs: list[str]) -> Any:
    module = _PositionalTask(saved.task, list(batch), _category_sizes(saved)).eval()
    arguments = (list(batch.values()),)
    dynamic_shapes = ([{0: torch.export.Dim("batch")}] * len(batch),)
    names: dict[str, Any] = {"input_names": list(batch), "output_names": outputs}
    try:
        program = torch.onnx.export(
            module, arguments, dynamic_shapes=dynamic_shapes, verbose=False, **names
        )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"torch cannot turn this model into an ONNX graph: {reason}\nA usual cause is an `if` "
            f"or a loop that depends on a tensor's values. {_ADVICE}"
        ) from error
    assert program is not None
    input_shapes = [value.shape for value in program.model.graph.inputs]
    if all(shape and shape[0] != _TRACED_ROWS for shape in input_shapes):
        return program
    # Python makes an int of `len(rows)`. Strict export reads the bytecode, and keeps it dynamic.
    try:
        strict = torch.export.export(module, arguments, dynamic_shapes=dynamic_shapes, strict=True)
        return torch.onnx.export(strict, dynamic_shapes=dynamic_shapes, verbose=False, **names)
    except Exception as error:  # Dynamo's errors have no public base.
        raise InputError(
            "This model's code fixes the batch size when it is traced, as a loop over the rows "
            f"does. For their number write `x.shape[0]`, not `len(x)` or `int(…)`. {_ADVICE}"
        ) from error


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hide the exporter's logs, and the partial graph that it prints when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _metadata(saved: SavedModel) -> dict[str, str]:
    encoder = Preprocessor.from_json(saved.preprocessing).encoder
    described: dict[str, Any] = {
        "classes": saved.info.classes,
        "data": saved.info.to_json(),
        "preprocessing": without_row_hashes(saved.preprocessing),
    }
    if isinstance(encoder, RowEncoder):
        described["columns"] = [[column.name, column.width] for column in encoder.columns.inputs]
    return {f"orchestrator.{key}": json.dumps(value) for key, value in described.items()}


def _run(file: Path, batches: list[dict[str, Tensor]]) -> list[Any]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # What goes wrong is raised as well.
    try:
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        names = [node.name for node in session.get_inputs()]
        feeds = [{name: batch[name].numpy() for name in names} for batch in batches]
        return [session.run(None, feed) for feed in feeds]
    except Exception as error:  # Its errors have no base of their own.
        raise RunError(f"onnxruntime cannot run the exported graph: {error}\n{_ADVICE}") from error


def _compare(found: Any, wanted: Any, what: str) -> None:
    if found.shape != wanted.shape:
        problem = f"have the shape {list(found.shape)}, and the model's {list(wanted.shape)}"
    else:
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        if np.allclose(found, wanted, rtol=0, atol=_TOLERANCE * scale + 1e-6):
            return
        problem = f"differ from the model's by up to {np.abs(found - wanted).max():.3g}"
    raise RunError(
        f"The ONNX graph's {what} {problem}, so it was not written. The model may draw random "
        f"numbers, keep state or depend on the batch size. {_ADVICE}"
    )
