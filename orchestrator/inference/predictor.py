"""A trained model, used on new data in this process."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.config.data import is_function
from orchestrator.data.kinds.image_sources import list_images
from orchestrator.data.kinds.series import SeriesEncoder
from orchestrator.data.kinds.table import RowEncoder
from orchestrator.data.preprocessor import Preprocessor
from orchestrator.data.readers import Chunk
from orchestrator.data.readers.names import pair_up
from orchestrator.errors import InputError
from orchestrator.inference.code import code_as_trained
from orchestrator.inference.imports import Project
from orchestrator.inference.output import check_output, write_tables
from orchestrator.redact import redact
from orchestrator.storage import Folder
from orchestrator.task import Batch, Prediction
from orchestrator.training.batches import on_device, rows_of
from orchestrator.training.devices import choose_device
from orchestrator.training.evaluation import evaluate, evaluating
from orchestrator.training.group import ALONE
from orchestrator.training.saved_model import DESCRIPTION, SavedModel, load_model, read_description

if TYPE_CHECKING:
    import pandas

logger = logging.getLogger(__name__)

_TABLE_BATCH = 512


def load(
    directory: "str | os.PathLike[str]", model: str | Callable[..., Any] | None = None
) -> "Predictor":
    """The best model of a run folder or URI, or the model of a folder such as `run/last`.

    `model` is the class or function to build it with, where that was defined in a notebook.
    Loading runs the model's own code, so load only runs that you trust.
    """
    folder = _model_folder(Folder.at(directory))
    stored = read_description(folder)
    projects: list[Project] = []

    def as_trained(reference: str) -> str:
        found, project = code_as_trained(reference, folder)
        projects.extend([project] if project else [])
        return found

    if model is None and not stored["model"]["python_arguments"]:
        found = as_trained(stored["model"]["name"])
        model = found if projects else None
    settings = stored["preprocessing"].get("settings", {})
    hooks = {key: as_trained(settings[key]) for key in ("transform", "collate") if key in settings}
    with _active(projects):
        saved = load_model(folder, model)
    if hooks:
        preprocessing = {**saved.preprocessing, "settings": settings | hooks}
        saved = dataclasses.replace(saved, preprocessing=preprocessing)
    return Predictor(saved, projects)


def _model_folder(directory: Folder) -> Folder:
    for folder in (directory / "best", directory):
        if folder.exists(DESCRIPTION):
            return folder
    shown = redact(str(directory))
    if not directory.exists():
        raise InputError(f"There is no run folder {shown}.")
    raise InputError(
        f"There is no model in {shown}. A run has one in best/ from its first validation on."
    )


class Predictor:
    """`data` is whatever `data.train` may be. It is read as the training data was."""

    def __init__(self, saved: SavedModel, projects: Sequence[Project] = ()) -> None:
        self._saved, self._projects = saved, projects
        self._preprocessor = Preprocessor.from_json(saved.preprocessing)
        self._device = choose_device("auto", ALONE)
        self._task = saved.task.to(self._device)
        self._batch_size = -(-saved.train.batch_size // saved.train.grad_accum_steps)

    def predict(self, data: Any, embeddings: bool = False) -> "pandas.DataFrame":
        """One row for each row of the data, in order; for a series, the next `horizon` rows.

        The columns are `prediction`, and `probability_<class>` for a classifier.
        """
        with self._running():
            frame = pa.concat_tables(self._predictions(data, embeddings)).to_pandas()
        if hasattr(data, "iloc") and self._saved.info.kind != "series":
            frame.index = data.index
        return frame

    def predict_to(
        self,
        data: Any,
        output: "str | os.PathLike[str]",
        embeddings: bool = False,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        """Stream what `predict` gives to a CSV or Parquet file. `progress` hears the rows done."""
        place = Folder.at(output)
        check_output(place, data)
        with self._running():
            write_tables(self._predictions(data, embeddings, progress), place)

    def evaluate(self, data: Any) -> dict[str, float]:
        """The metrics of a validation, over the rows that have a target."""
        with self._running():
            metrics = evaluate(self._task, self._batches(data, self._batch_size, labelled=True))
        if not metrics["rows"]:
            raise InputError("The data has no rows with a target to score the model on.")
        return metrics

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with _active(self._projects), evaluating(self._task):
            yield

    def _predictions(
        self, data: Any, embeddings: bool, progress: Callable[[int], None] | None = None
    ) -> Iterator[pa.Table]:
        size = max(self._batch_size, _TABLE_BATCH * (self._saved.info.kind == "table"))
        files, done = self._image_files(data), 0
        for batch in self._batches(data, size, labelled=False):
            table = self._predict_batch(batch, embeddings)
            if files:
                table = table.append_column("file", pa.array(files[done : done + table.num_rows]))
            yield table
            done += table.num_rows
            if progress:
                progress(done)
        if not done:
            raise InputError("The data has no rows.")

    def _image_files(self, data: Any) -> list[str]:
        """A folder's images have no order that its owner could rely on, so rows name theirs."""
        if self._saved.info.kind != "images" or not isinstance(data, str | os.PathLike):
            return []
        return [] if is_function(data) else [str(file) for file, _ in list_images(os.fspath(data))]

    def _predict_batch(self, batch: Batch, embeddings: bool) -> pa.Table:
        result = self._task.predict(batch)
        outputs, vectors = result if isinstance(result, Prediction) else (result, None)
        if outputs.shape[:1] != (rows := rows_of(batch),):
            raise InputError(f"model: it gave outputs of shape {[*outputs.shape]} for {rows} rows.")
        table = self._preprocessor.decode(_array(outputs))
        if not embeddings:
            return table
        if vectors is None:
            raise InputError(
                "This model has no embeddings. A model gives them by returning "
                "orchestrator.Prediction(outputs, embeddings)."
            )
        # Each row of a forecast has the embedding of the one window.
        values = _array(vectors).reshape(rows, -1).repeat(table.num_rows // rows, 0)
        column = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        return table.append_column("embedding", column)

    def _batches(self, data: Any, size: int, labelled: bool) -> Iterator[Batch]:
        preprocessor = self._preprocessor
        if preprocessor.info.kind == "dataset":
            return on_device(preprocessor.batches(data, size, labelled=labelled), self._device)
        source = preprocessor.open(data, labelled=labelled)
        chunks = self._reported(source.chunks(), source.notes)
        return on_device(preprocessor.chunk_batches(chunks, size, labelled=labelled), self._device)

    def _reported(self, chunks: Iterable[Any], notes: Sequence[str]) -> Iterator[Any]:
        """Warns, once each, of what was skipped or assumed and of values new to the model."""
        said: set[str] = set()
        encoder = self._preprocessor.encoder
        for chunk in chunks:
            topics = {note: note for note in (*notes, *getattr(chunk, "notes", ()))}
            if isinstance(encoder, RowEncoder):
                topics |= encoder.columns.unknown_categories(chunk)
            if isinstance(encoder, RowEncoder | SeriesEncoder):
                topics |= _empty_columns(chunk, encoder.feature_columns)
            for topic, note in topics.items():
                if topic not in said:
                    said.add(topic)
                    logger.warning(note)
            yield chunk


def _empty_columns(chunk: Chunk, names: list[str]) -> dict[str, str]:
    return {
        f"{column} is empty": f"{chunk.where(0)} and on: column {column!r} has no values."
        for column in pair_up(names, chunk.table.column_names).values()
        if chunk.table[column].null_count == len(chunk) > 1
    }


@contextlib.contextmanager
def _active(projects: Sequence[Project]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for project in projects:
            stack.enter_context(project.active())
        yield


def _array(values: Tensor) -> NDArray[np.floating[Any]]:
    """numpy has no bfloat16."""
    return (values.float() if values.element_size() < 4 else values).cpu().numpy()
