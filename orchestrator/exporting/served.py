"""What runs inside an exported MLflow model: a request in, `predict`'s frame out."""

import base64
import functools
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.model import PythonModel, PythonModelContext
from mlflow.types import Schema
from mlflow.types.schema import AnyType

from orchestrator.errors import InputError
from orchestrator.inference.predictor import load
from orchestrator.storage import Folder
from orchestrator.training.saved_model import read_description

RUN = "run"

# The server answers in threads, and predicting switches the user's modules in and out.
_ONE_AT_A_TIME = threading.Lock()


class ServedModel(PythonModel):
    # The signature is given. MLflow would otherwise try to make one of the annotations.
    _skip_type_hint_validation = True

    def load_context(self, context: PythonModelContext) -> None:
        _allow_csv_for_any_type()
        run = context.artifacts[RUN]
        stored = read_description(Folder.at(run) / "best")
        self._kind = stored["data"]["kind"]
        self._image_column = (stored["preprocessing"]["settings"].get("features") or ["image"])[0]
        with _ONE_AT_A_TIME:
            self._predictor = load(run)

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        embeddings = bool(params and params.get("embeddings"))
        try:
            data = self._data(model_input)
            with _ONE_AT_A_TIME:
                return self._predictor.predict(data, embeddings)
        except InputError as error:
            # The server shows the message of no other exception.
            raise MlflowException.invalid_parameter_value(str(error)) from error

    def _data(self, request: Any) -> Any:
        if isinstance(request, pd.DataFrame):
            return _rows(request)
        if self._kind == "series":
            return _series(request)
        if self._kind == "dataset":
            return _items(request)
        inputs = request["inputs"]
        if self._kind == "images" and inputs.size and isinstance(inputs.flat[0], str | bytes):
            return pd.DataFrame({self._image_column: [_image(cell) for cell in inputs.flat]})
        return {name: _numbers(name, values) for name, values in request.items()}


@functools.cache
def _allow_csv_for_any_type() -> None:
    """The server asks a schema for its pandas types to parse CSV, which raises for type `any`.

    No other type takes both integers and missing values. Read as objects, cells stay as written.
    """
    strict = Schema.pandas_types

    def pandas_types(self: Schema) -> list[np.dtype[Any]]:
        if all(isinstance(column.type, AnyType) for column in self.inputs):
            return [np.dtype(object)] * len(self.inputs)
        return strict(self)

    Schema.pandas_types = pandas_types  # type: ignore[method-assign]


def _rows(frame: pd.DataFrame) -> pd.DataFrame:
    """MLflow takes columns that all hold text for the cells of a single row."""
    cells = frame.iloc[0].tolist() if len(frame) == 1 else [None]
    if all(isinstance(c, list) and c and isinstance(c[0], str) for c in cells):
        return pd.DataFrame(dict(zip(frame.columns, cells, strict=True)))
    return frame


def _series(request: Any) -> Any:
    """Without a schema, MLflow makes an array of each cell or column of a JSON request."""
    if isinstance(request, list):
        return pd.DataFrame([{k: np.asarray(v).item() for k, v in r.items()} for r in request])
    return pd.DataFrame(request) if isinstance(request, Mapping) else request


def _items(arrays: Mapping[str, Any]) -> list[dict[str, torch.Tensor]]:
    if len(set(map(len, arrays.values()))) > 1:
        raise InputError(f"The inputs {', '.join(arrays)} should have as many rows each.")
    rows = zip(*map(torch.tensor, arrays.values()), strict=True)
    return [dict(zip(arrays, row, strict=True)) for row in rows]


def _image(cell: Any) -> bytes:
    try:
        return cell if isinstance(cell, bytes) else base64.b64decode(cell)
    except (TypeError, ValueError):
        raise InputError("An image should be a file's bytes, in JSON as base64.") from None


def _numbers(name: str, values: Any) -> Any:
    """Whole numbers stay whole: as pixels they go up to 255, and tokens must be."""
    if values.dtype != object:
        return values
    try:
        found = np.array(values.tolist())
        return found if found.dtype.kind in "biuf" else found.astype(np.float64)
    except (TypeError, ValueError):
        raise InputError(f"The {name} should be numbers, in rows of one shape.") from None
