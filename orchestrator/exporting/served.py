"""What runs inside an exported MLflow model: a request in, `predict`'s frame out."""

import base64
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.model import PythonModel, PythonModelContext

from orchestrator.checkpoint.model_folder import members, read_description
from orchestrator.data.columns.features import Category
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds.series import SeriesEncoder
from orchestrator.data.kinds.table import RowEncoder
from orchestrator.errors import InputError
from orchestrator.exporting.csv_losses import with_categories_as_sent
from orchestrator.inference.identifiers import id_columns, key_columns
from orchestrator.inference.predictor import Predictor
from orchestrator.storage import Folder

RUN = "run"

# The server answers in threads, and predicting switches the user's modules in and out.
_ONE_AT_A_TIME = threading.Lock()


class ServedModel(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        run = context.artifacts[RUN]
        stored = read_description(members(Folder.at(run) / "best")[0])
        self._kind = stored["data"]["kind"]
        self._image_column = (stored["preprocessing"]["settings"].get("features") or ["image"])[0]
        with _ONE_AT_A_TIME:
            self._predictor = Predictor(run)
        preprocessor = self._predictor.preprocessor
        encoder = preprocessor.encoder
        features = encoder.columns.inputs if isinstance(encoder, RowEncoder) else []
        self._categories = [feature for feature in features if isinstance(feature, Category)]
        self._keys = key_columns(preprocessor)

    def predict(
        self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None
    ) -> pd.DataFrame:
        """The input need not be a frame. That annotation is one that MLflow does not act on."""
        embeddings = bool(params and params.get("embeddings"))
        try:
            data = self._data(model_input)
            with _ONE_AT_A_TIME:
                return self._as_in_signature(self._predictor.predict(data, embeddings), data)
        except InputError as error:
            # The server shows the message of no other exception.
            raise MlflowException.invalid_parameter_value(str(error)) from error

    def _as_in_signature(self, answer: pd.DataFrame, request: Any) -> pd.DataFrame:
        """With only those IDs and times that the training data had, under its names for them."""
        preprocessor = self._predictor.preprocessor
        if isinstance(encoder := preprocessor.encoder, SeriesEncoder):
            values = [*encoder.decode(np.zeros(len(encoder.targets))), "embedding"]
            keys = [name for name in answer.columns if name not in values]
        else:
            keys = id_columns(preprocessor, list(map(str, getattr(request, "columns", ()))))
        pairs = pair_up(self._keys, list(answer.columns))
        others = [name for name in keys if name not in pairs.values()]
        answer = answer.drop(columns=others, errors="ignore")
        return answer.rename(columns={column: name for name, column in pairs.items()})

    def _data(self, request: Any) -> Any:
        if isinstance(request, pd.DataFrame):
            return with_categories_as_sent(_rows(request), self._categories)
        if self._kind == "text":
            return _texts(request)
        if self._kind in ("table", "series"):
            return _frame(request)
        if self._kind == "dataset":
            return _records({name: torch.tensor(rows) for name, rows in request.items()})
        inputs = request["inputs"]
        if self._kind == "images" and inputs.size and isinstance(inputs.flat[0], str | bytes):
            return pd.DataFrame({self._image_column: [_image(cell) for cell in inputs.flat]})
        return {name: _numbers(name, values) for name, values in request.items()}


def _rows(frame: pd.DataFrame) -> pd.DataFrame:
    """MLflow takes columns that all hold text for the cells of a single row."""
    cells = frame.iloc[0].tolist() if len(frame) == 1 else [None]
    if all(isinstance(c, list) and c and isinstance(c[0], str) for c in cells):
        return pd.DataFrame(dict(zip(frame.columns, cells, strict=True)))
    return frame


def _frame(request: Any) -> Any:
    """Without a schema, MLflow makes an array of each cell or column of a JSON request."""
    if isinstance(request, Mapping):
        request = _records({name: np.atleast_1d(cells) for name, cells in request.items()})
    if isinstance(request, list) and all(isinstance(row, Mapping) for row in request):
        return pd.DataFrame([{k: np.asarray(v)[()] for k, v in row.items()} for row in request])
    return np.asarray(request)  # So that no text is taken for the name of a file.


def _texts(request: Any) -> Any:
    """One text or a list of them, or rows with the model's columns."""
    rows = _frame(request)
    if isinstance(rows, pd.DataFrame):
        return rows
    if rows.size != len(np.atleast_1d(rows)):
        raise InputError("A request should hold a list of texts, or rows with named columns.")
    return [None if text is None else str(text) for text in rows.reshape(-1)]


def _records(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    if len(set(map(len, columns.values()))) > 1:
        raise InputError(f"The inputs {', '.join(columns)} should have as many rows each.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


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
