"""What runs inside an exported MLflow model: a request in, `predict`'s frame out."""

import base64
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.model import PythonModel, PythonModelContext

from orchestrator.checkpoint.model_folder import members, read_description
from orchestrator.data.columns.features import Category
from orchestrator.data.columns.keys import loose_key
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds.series import SeriesEncoder
from orchestrator.data.kinds.table import RowEncoder
from orchestrator.errors import InputError
from orchestrator.inference.identifiers import id_columns, key_columns
from orchestrator.inference.predictor import Predictor
from orchestrator.storage import Folder

RUN = "run"

# The server answers in threads, and predicting switches the user's modules in and out.
_PREDICTION_LOCK = threading.Lock()

_READ_AS_MISSING = {
    *("None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "-NaN", "-nan", "<NA>"),
    *("#NA", "#N/A", "#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
}
"""The words that `pandas.read_csv` takes for a missing value."""


class ServedModel(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        run = context.artifacts[RUN]
        stored = read_description(members(Folder.at(run) / "best")[0])
        self._kind = stored["data"]["kind"]
        self._image_column = (stored["preprocessing"]["settings"].get("features") or ["image"])[0]
        with _PREDICTION_LOCK:
            self._predictor = Predictor(run)
        preprocessor = self._predictor.preprocessor
        encoder = preprocessor.encoder
        features = encoder.columns.inputs if isinstance(encoder, RowEncoder) else []
        self._categories = [feature for feature in features if isinstance(feature, Category)]
        self._keys = key_columns(preprocessor)

    def predict(
        self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None
    ) -> pd.DataFrame:
        """Answer a request, which need not be a frame: MLflow ignores that annotation."""
        embeddings = bool(params and params.get("embeddings"))
        try:
            data = self._parse(model_input)
            with _PREDICTION_LOCK:
                return self._as_in_signature(self._predictor.predict(data, embeddings), data)
        except InputError as error:
            # The server shows the message of no other exception.
            raise MlflowException.invalid_parameter_value(str(error)) from error

    def _as_in_signature(self, answer: pd.DataFrame, request: Any) -> pd.DataFrame:
        """Keep only the IDs and times that the training data had, under its names for them."""
        preprocessor = self._predictor.preprocessor
        encoder = preprocessor.encoder
        if isinstance(encoder, SeriesEncoder):
            predicted = [*encoder.decode(np.zeros(len(encoder.targets))), "embedding"]
            keys = [name for name in answer.columns if name not in predicted]
        else:
            request_columns = [str(name) for name in getattr(request, "columns", ())]
            keys = id_columns(preprocessor, request_columns)
        pairs = pair_up(self._keys, list(answer.columns))
        training_names = {column: name for name, column in pairs.items()}
        unknown_keys = [name for name in keys if name not in training_names]
        return answer.drop(columns=unknown_keys, errors="ignore").rename(columns=training_names)

    def _parse(self, request: Any) -> Any:
        """Convert any form in which MLflow hands over a request to data that `predict` takes."""
        if isinstance(request, pd.DataFrame):
            return _with_categories_restored(_unnested(request), self._categories)
        if self._kind == "text":
            return _as_texts(request)
        if self._kind in ("table", "series"):
            return _as_frame(request)
        if self._kind == "dataset":
            return _as_records({name: torch.tensor(rows) for name, rows in request.items()})
        inputs = request["inputs"]
        if self._kind == "images" and inputs.size and isinstance(inputs.flat[0], str | bytes):
            return pd.DataFrame({self._image_column: [_image_bytes(cell) for cell in inputs.flat]})
        return {name: _as_numbers(name, values) for name, values in request.items()}


def _unnested(frame: pd.DataFrame) -> pd.DataFrame:
    """Undo MLflow's reading of columns that all hold text as the cells of a single row."""
    if len(frame) != 1:
        return frame
    cells = frame.iloc[0].tolist()
    if all(isinstance(cell, list) and cell and isinstance(cell[0], str) for cell in cells):
        return pd.DataFrame(dict(zip(frame.columns, cells, strict=True)))
    return frame


def _as_frame(request: Any) -> Any:
    """Rebuild the rows of a JSON request, of whose cells or columns MLflow has made arrays."""
    if isinstance(request, Mapping):
        request = _as_records({name: np.atleast_1d(cells) for name, cells in request.items()})
    if isinstance(request, list) and all(isinstance(row, Mapping) for row in request):
        # Indexing with () takes the value out of an array without axes.
        rows = [{name: np.asarray(cell)[()] for name, cell in row.items()} for row in request]
        return pd.DataFrame(rows)
    return np.asarray(request)  # So that no text is taken for the name of a file.


def _as_texts(request: Any) -> Any:
    """Read one text, a list of texts, or rows with the model's columns."""
    rows = _as_frame(request)
    if isinstance(rows, pd.DataFrame):
        return rows
    if rows.size != len(np.atleast_1d(rows)):
        raise InputError("A request should hold a list of texts, or rows with named columns.")
    return [None if text is None else str(text) for text in rows.reshape(-1)]


def _as_records(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    if len(set(map(len, columns.values()))) > 1:
        raise InputError(f"The inputs {', '.join(columns)} should have as many rows each.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _image_bytes(cell: Any) -> bytes:
    try:
        return cell if isinstance(cell, bytes) else base64.b64decode(cell)
    except (TypeError, ValueError):
        raise InputError("An image should be a file's bytes, in JSON as base64.") from None


def _as_numbers(name: str, values: Any) -> Any:
    """Convert objects to numbers. Integers stay integers, since pixels and tokens depend on it."""
    if values.dtype != object:
        return values
    try:
        found = np.array(values.tolist())
        return found if found.dtype.kind in "biuf" else found.astype(np.float64)
    except (TypeError, ValueError):
        raise InputError(f"The {name} should be numbers, in rows of one shape.") from None


def _with_categories_restored(frame: pd.DataFrame, categories: Sequence[Category]) -> pd.DataFrame:
    """Undo what pandas does to categories when MLflow's server reads a request, or refuse it.

    In the frame that the model gets, `None` has become a missing value and `007` the number 7.
    """
    columns = [name for name in frame.columns if isinstance(name, str)]
    pairs = pair_up([category.name for category in categories], columns)
    frame = frame.copy(deep=False)
    for category in categories:
        if column := pairs.get(category.name):
            _refuse_merged_numbers(frame[column], category)
            frame[column] = _with_words_restored(frame[column], category)
    return frame


def _with_words_restored(cells: pd.Series, category: Category) -> pd.Series:
    words = [value for value in category.values if value in _READ_AS_MISSING]
    if not words or not cells.isna().any():
        return cells
    cells = cells.astype(object)
    # Reading CSV leaves no such word, no empty text and no None.
    if cells.isin([*_READ_AS_MISSING, ""]).any() or any(cell is None for cell in cells):
        return cells
    if len(words) > 1 or category.gaps:
        raise InputError(
            f"Column {cells.name!r} has a cell that is either missing or the category "
            f"{words[0]!r}: MLflow reads both alike from CSV. Send the rows as JSON, with "
            f'"{words[0]}" for the category and "" for a missing value.'
        )
    return cells.fillna(words[0])


def _refuse_merged_numbers(cells: pd.Series, category: Category) -> None:
    if category.numeric or not pd.api.types.is_numeric_dtype(cells):
        return
    spellings = Counter(map(loose_key, category.values))
    for number in cells.dropna().unique():
        key = loose_key(str(number))
        if spellings[key] > 1:
            alike = [value for value in category.values if loose_key(value) == key]
            raise InputError(
                f"Column {cells.name!r} has the number {key}, which could be any of the categories "
                f"{alike}. Send the rows as JSON, with that column as text."
            )
