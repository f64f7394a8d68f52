"""A trained model, used on new data: in this process, or for large files through Ray Data."""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.checkpoint.model_folder import find_model
from orchestrator.config.train import LossConfig
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds.base import Source
from orchestrator.data.kinds.series import SeriesEncoder
from orchestrator.data.kinds.table_sources import Table
from orchestrator.data.prepare.preprocessor import Preprocessor
from orchestrator.data.timeline import Timeline
from orchestrator.datainfo import Label
from orchestrator.errors import InputError, RunError
from orchestrator.inference import ensemble
from orchestrator.inference.identifiers import (
    IdBuffer,
    IdColumns,
    id_columns,
    keeps_types,
    with_key_columns,
)
from orchestrator.inference.output import check_output, check_replaceable, compacted, write_tables
from orchestrator.inference.reading import Piece, checked_chunks, read_pieces
from orchestrator.inference.size_estimate import estimate_size, image_files
from orchestrator.redact import redact
from orchestrator.storage import Folder
from orchestrator.task import Batch
from orchestrator.training.batches import on_device, rows_of
from orchestrator.training.devices import choose_device
from orchestrator.training.distributed import SINGLE_PROCESS
from orchestrator.training.evaluation import Scores, combine, evaluate, score
from orchestrator.training.module_task import ModuleTask

if TYPE_CHECKING:
    import pandas

logger = logging.getLogger(__name__)

_TABLE_BATCH = 512

T = TypeVar("T")
Progress = Callable[[int], None]
Connect = Callable[[str | None, Callable[[str], None]], contextlib.AbstractContextManager[Any]]
"""Joins Ray at an address, or starts it, and says which."""


def _reload(folder: Folder, model: str | Callable[..., Any] | None, step: int) -> "Predictor":
    predictor = Predictor(folder.location, model)
    if predictor._saved.step != step:
        raise RunError(f"The model in {redact(str(folder))} has just been replaced. Try again.")
    return predictor


class Predictor:
    """A trained model with its preprocessing. It takes any source that `data.train` does."""

    def __init__(
        self,
        directory: "str | os.PathLike[str]",
        model: str | Callable[..., Any] | None = None,
        connect: Connect | None = None,
    ) -> None:
        """Load as `orchestrator.load` does. Without `connect`, all is done in this process."""
        self._folder = find_model(Folder.at(directory))
        self._model = model
        self._connect = connect
        self._saved = ensemble.load(self._folder, model)
        self.preprocessor = Preprocessor.from_json(self._saved.preprocessing)
        self._device = choose_device("auto", SINGLE_PROCESS)
        self._task = self._saved.task.to(self._device)

    @property
    def positive_class(self) -> Label | None:
        """The class that precision, recall and F1 are about, or None unless there are two."""
        info = self._saved.info
        return info.classes[info.positive] if len(info.classes) == 2 else None

    def predict(self, data: Any, embeddings: bool = False) -> "pandas.DataFrame":
        """Return a frame with a prediction for each row, or the next `horizon` rows of each series.

        The columns are the rows' IDs or times, `prediction`, and `probability_<class>` for a
        classifier. It starts no Ray.
        """
        with self._saved.running():
            tables = self._with_file_names(self._predictions(data, embeddings), data)
            frame = pa.concat_tables(compacted(tables)).to_pandas()
        if hasattr(data, "iloc") and self._saved.info.kind != "series":
            in_index = [name for name in data.index.names if name and name not in data.columns]
            frame = frame.drop(columns=in_index, errors="ignore").set_axis(data.index)
        return frame

    def predict_to(
        self,
        data: Any,
        output: "str | os.PathLike[str]",
        embeddings: bool = False,
        progress: Progress | None = None,
        *,
        address: str | None = None,
        raw: bool = False,
    ) -> None:
        """Stream the predictions to a CSV or Parquet file. `progress` is called with the rows done.

        Large files go through Ray Data, and so does any data if a cluster's `address` is given.
        In CSV, text that a spreadsheet would run as a formula gets a `'` in front, unless `raw`.
        """
        place = Folder.at(output)
        check_output(place, data)
        inputs = self.preprocessor.input_columns
        tables: Iterable[pa.Table]
        with contextlib.ExitStack() as stack:
            if connect := self._ray_connector(data, address):
                with self._saved.running():
                    source, ids = self._open_with_ids(data)
                work = functools.partial(Predictor._predict_piece, embeddings=embeddings, ids=ids)
                check = functools.partial(check_replaceable, place, raw, inputs)
                pieces = self._run_on_ray(
                    connect, address, data, source, work, labelled=False, check=check
                )
                tables = (table for piece in stack.enter_context(pieces) for table in piece)
            else:
                stack.enter_context(self._saved.running())
                tables = self._predictions(data, embeddings)
            tables = _with_progress(self._with_file_names(tables, data), len, progress)
            write_tables(tables, place, raw, inputs)

    def evaluate(
        self, data: Any, progress: Progress | None = None, *, address: str | None = None
    ) -> dict[str, float]:
        """Return the loss and the metrics over the rows that have a target.

        It uses Ray when `predict_to` would.
        """
        if connect := self._ray_connector(data, address):
            with self._saved.running():
                source = self.preprocessor.open(data, labelled=True)
            work = Predictor._score_piece
            with self._run_on_ray(connect, address, data, source, work, labelled=True) as pieces:
                parts = list(_with_progress(pieces, lambda part: part.rows, progress))
            with self._saved.running():
                metrics = combine(self._task, parts)
        else:
            with self._saved.running():
                batches = _with_progress(self._labelled_batches(data), rows_of, progress)
                metrics = evaluate(self._task, batches)
        if not metrics["rows"]:
            raise InputError("The data has no rows with a target to score the model on.")
        return metrics

    def estimate_rows(self, data: Any) -> int | None:
        """Estimate the rows in some files, for a progress bar. Return None if that takes long."""
        return estimate_size(data, self._saved.info).rows

    def _ray_connector(self, data: Any, address: str | None) -> Connect | None:
        """Return the way to reach Ray, or None if the data is to be handled in this process."""
        info = self._saved.info
        if not address:
            return self._connect if self._connect and estimate_size(data, info).is_large else None
        if info.kind in ("series", "dataset") or not self._connect:
            what = {"series": "a series", "dataset": "a torch Dataset"}.get(info.kind, "this kind")
            raise InputError(f"A model of {what} runs in one process. Leave out the address.")
        return self._connect

    @contextlib.contextmanager
    def _run_on_ray(
        self,
        connect: Connect,
        address: str | None,
        data: Any,
        source: Source,
        work: Callable[["Predictor", Piece], T],
        labelled: bool,
        check: Callable[[T], None] | None = None,
    ) -> Iterator[Iterator[T]]:
        """Yield the results of `work` on each piece. `check` first sees that of one batch."""
        saved = self._saved
        batch_size = self._batch_size_for(labelled)
        with saved.running():
            # A missing column, or an output that is refused, need not wait for Ray to start.
            chunk = next(source.chunks(), None)
            if chunk is not None:
                first_batch = chunk.filter(np.arange(len(chunk)) < batch_size)
                result = work(self, Piece([first_batch], first=0, warnings=[]))
                if check:
                    check(result)
        from orchestrator.inference.streaming import stream

        read = functools.partial(
            read_pieces, saved.preprocessing, source.parts, source.notes, batch_size, labelled
        )
        load = functools.partial(_reload, self._folder, self._model, saved.step)
        needed = [self._folder]
        if images := image_files(data, saved.info):
            needed.append(Folder(images[0].location))
        local_paths = [place.location for place in needed if place.local]
        with (
            connect(address, logger.info),
            contextlib.closing(stream(read, load, work, local_paths, logger.warning)) as results,
        ):
            yield results

    def _predict_piece(self, piece: Piece, embeddings: bool, ids: IdColumns) -> list[pa.Table]:
        with self._saved.running():
            tables = list(compacted(self._predict_rows(piece.chunks, embeddings, ids, piece.first)))
        return [pa.concat_tables(tables).combine_chunks()] if tables else []

    def _score_piece(self, piece: Piece) -> Scores:
        with self._saved.running():
            return score(self._task, self._batches(piece.chunks, labelled=True, first=piece.first))

    def _predictions(self, data: Any, embeddings: bool) -> Iterator[pa.Table]:
        preprocessor = self.preprocessor
        if preprocessor.info.kind == "dataset":
            batches = preprocessor.batches(
                data, self._batch_size_for(labelled=False), labelled=False
            )
            for batch in on_device(batches, self._device):
                yield self._predict_batch(batch, embeddings)
        elif isinstance(preprocessor.encoder, SeriesEncoder):
            yield self._forecast(data, preprocessor.encoder, embeddings)
        else:
            source, ids = self._open_with_ids(data)
            yield from self._predict_rows(self._chunks(source), embeddings, ids)

    def _open_with_ids(self, data: Any) -> tuple[Source, IdColumns]:
        preprocessor = self.preprocessor
        data = preprocessor.load(data)
        source = preprocessor.open(data, labelled=False)
        names = id_columns(preprocessor, source.columns) if isinstance(source, Table) else []
        if not names:
            return source, IdColumns()
        inputs = pair_up(preprocessor.input_columns, names).values()
        verbatim = [name for name in names if name not in inputs]
        source = preprocessor.open(data, labelled=False, verbatim=verbatim)
        return source, IdColumns(names, keeps_types(data))

    def _predict_rows(
        self, chunks: Iterable[Any], embeddings: bool, ids: IdColumns, first: int = 0
    ) -> Iterator[pa.Table]:
        id_buffer = IdBuffer(ids)
        for batch in self._batches(id_buffer.collect_from(chunks), labelled=False, first=first):
            yield id_buffer.prepend_to(self._predict_batch(batch, embeddings))

    def _forecast(self, data: Any, encoder: SeriesEncoder, embeddings: bool) -> pa.Table:
        from orchestrator.inference.forecast_times import forecast_times

        source = self.preprocessor.open(data, labelled=False)
        batches = self._batches(self._chunks(source), labelled=False, timeline=source.timeline)
        table = pa.concat_tables([self._predict_batch(batch, embeddings) for batch in batches])
        if times := forecast_times(source, encoder):
            table = with_key_columns(pa.table(times), table)
        return with_key_columns(source.predicted_for, table) if source.predicted_for else table

    def _with_file_names(self, tables: Iterable[pa.Table], data: Any) -> Iterator[pa.Table]:
        """Add each image's file, since a folder has no order to rely on. Refuse empty data."""
        files = [str(file) for file in image_files(data, self._saved.info)]
        done = 0
        for table in tables:
            if files:
                table = table.append_column("file", pa.array(files[done : done + table.num_rows]))
            yield table
            done += table.num_rows
        if not done:
            raise InputError("The data has no rows.")

    def _predict_batch(self, batch: Batch, embeddings: bool) -> pa.Table:
        outputs, vectors = ensemble.as_prediction(self._task.predict(batch))
        rows = rows_of(batch)
        if outputs.shape[:1] != (rows,):
            raise InputError(f"model: it gave outputs of shape {[*outputs.shape]} for {rows} rows.")
        lengths = batch["lengths"].cpu().numpy() if "lengths" in batch else None
        table = self.preprocessor.decode(_array(outputs), lengths)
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

    def _batch_size_for(self, labelled: bool) -> int:
        train = self._saved.train
        micro_batch = math.ceil(train.batch_size / train.grad_accum_steps)
        if self._saved.info.kind != "table" or (labelled and self._loss_may_depend_on_batch()):
            return micro_batch
        return max(micro_batch, _TABLE_BATCH)

    def _loss_may_depend_on_batch(self) -> bool:
        """Tell whether the user's code has a say in the loss, which may then compare rows."""
        if isinstance(self._saved.train.loss, LossConfig) or self.preprocessor.kind.config.collate:
            return True
        if isinstance(self._task, ensemble.Mean):
            return not self._saved.info.problem
        return not (isinstance(self._task, ModuleTask) and self._task.evaluates_standard_loss)

    def _labelled_batches(self, data: Any) -> Iterator[Batch]:
        preprocessor = self.preprocessor
        if preprocessor.info.kind == "dataset":
            batches = preprocessor.batches(data, self._batch_size_for(labelled=True), labelled=True)
            return on_device(batches, self._device)
        source = preprocessor.open(data, labelled=True)
        return self._batches(self._chunks(source), labelled=True, timeline=source.timeline)

    def _chunks(self, source: Source) -> Iterator[Any]:
        return checked_chunks(source.parts, source.notes, self.preprocessor.encoder, logger.warning)

    def _batches(
        self,
        chunks: Iterable[Any],
        labelled: bool,
        first: int = 0,
        timeline: Timeline | None = None,
    ) -> Iterator[Batch]:
        batches = self.preprocessor.chunk_batches(
            chunks,
            self._batch_size_for(labelled),
            labelled=labelled,
            first=first,
            timeline=timeline,
        )
        return on_device(batches, self._device)


def _with_progress(
    items: Iterable[T], count_rows: Callable[[T], int], progress: Progress | None
) -> Iterator[T]:
    done = 0
    for item in items:
        yield item
        done += count_rows(item)
        if progress:
            progress(done)


def _array(values: Tensor) -> NDArray[np.floating[Any]]:
    """Convert to numpy, which has no bfloat16."""
    return (values.float() if values.element_size() < 4 else values).cpu().numpy()
