"""Shuffled batches of 32 from Parquet files: our stream beside Ray Data's `iter_torch_batches`.

The data is too large for a worker to keep, so both read it through Ray Data. Each is timed over a
whole epoch, after a first batch has started Ray's processes. The target is a speed-up of 5.
"""

import json
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator import Experiment
from orchestrator.cluster.connect import connect
from orchestrator.data.io.engines import in_order
from orchestrator.data.prepare.cache import prepare
from orchestrator.storage import Folder

FILES, FILE_ROWS, FEATURES, BATCH = 10, 110_000, 64, 32


def generate(folder: Path) -> None:
    """The features as one list column, the form that Ray Data makes tensors of most quickly."""
    folder.mkdir()
    chance = np.random.default_rng(0)
    for number in range(FILES):
        values = chance.standard_normal(FILE_ROWS * FEATURES, np.float32)
        columns = {"x": pa.FixedSizeListArray.from_arrays(values, FEATURES)}
        table = pa.table(columns | {"label": chance.integers(0, 4, FILE_ROWS)})
        pq.write_table(table, folder / f"{number}.parquet", use_dictionary=False)


def rows_per_second(epoch: Callable[[], Iterable[Any]], label: str) -> float:
    next(iter(epoch()))
    began = time.perf_counter()
    rows = sum(len(batch[label]) for batch in epoch())
    assert rows == FILES * FILE_ROWS
    return rows / (time.perf_counter() - began)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, connect("local", lambda text: None):
        import ray.data

        files = Path(scratch, "rows")
        generate(files)
        data = {"train": str(files), "target": "label", "validation": 0}
        experiment = Experiment.from_dict({"model": "mlp", "data": data})
        prepared = prepare(experiment, Folder.at(scratch), engine="ray")
        assert not prepared.splits["train"].fits
        ours = rows_per_second(lambda: prepared.open().train.batches(BATCH), "labels")

        dataset = in_order(ray.data.read_parquet(str(files)))
        dataset.context.execution_options.preserve_order = False
        theirs = rows_per_second(
            lambda: dataset.iter_torch_batches(batch_size=BATCH, local_shuffle_buffer_size=10_000),
            "label",
        )
    print(json.dumps({"rows_per_s": ours, "ray_data_rows_per_s": theirs, "speedup": ours / theirs}))


if __name__ == "__main__":
    main()
