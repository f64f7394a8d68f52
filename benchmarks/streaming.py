"""Train for one epoch on generated Parquet files of two sizes, with the same object store.

Prints one line of JSON last. The targets: peak memory of the driver and of the training worker
grows by less than 25%, and time grows no faster than the data. The files are sorted by label, so
the accuracy also shows whether the stream is well mixed. Needs free disk of twice the larger size.
"""

import argparse
import contextlib
import json
import multiprocessing
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

FEATURES = 64
CLASSES = 4
FILE_ROWS = 250_000
MEMORY_GROWTH = 1.25


def generate(folder: Path, gigabytes: float) -> None:
    """Normal noise, with the mean of one feature raised for each class."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    rows, generator = int(gigabytes * 1e9 / (4 * FEATURES)), np.random.default_rng(0)
    for first in range(0, rows, FILE_ROWS):
        labels = np.arange(first, min(first + FILE_ROWS, rows)) * CLASSES // rows
        features = generator.standard_normal((FEATURES, len(labels)), np.float32)
        features[labels, np.arange(len(labels))] += 3
        table = pa.table([*features, labels], [*(f"x{n}" for n in range(FEATURES)), "label"])
        pq.write_table(table, folder / f"part-{first:012d}.parquet", use_dictionary=False)


def train(folder: Path, store_megabytes: int) -> None:
    """The driver."""
    import orchestrator
    from orchestrator.cluster.connect import joined
    from orchestrator.cluster.private import fork_server, private_ray

    data = {"train": str(folder / "rows"), "target": "label", "validation": 0.02}
    settings = {"epochs": 1, "batch_size": 1024, "log_every": 100}
    experiment = orchestrator.Experiment.from_dict(
        {"model": "mlp", "data": data, "train": settings, "tracking": False}
    )
    with (
        fork_server() as server,
        private_ray(object_store_memory=store_megabytes << 20) as head,
        joined(head.address, server.token),
    ):
        orchestrator.train(experiment, out=folder / "run")


def in_own_process(target: Any, *arguments: Any) -> Counter[str]:
    """The peak resident bytes of the process, and of the largest of Ray's in each role."""
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
    process.start()
    driver = psutil.Process(process.pid)
    peaks: Counter[str] = Counter()
    while process.is_alive():
        with contextlib.suppress(psutil.Error):
            for member in (driver, *driver.children(recursive=True)):
                title = " ".join(member.cmdline())
                role = (
                    "worker" if "RayTrainWorker" in title else "data_task" * ("data_task" in title)
                )
                if role := "driver" if member == driver else role:
                    peaks[role] = max(peaks[role], member.memory_info().rss)
        process.join(0.5)
    if process.exitcode:
        raise SystemExit(f"{target.__name__} failed.")
    return peaks


def measure(gigabytes: float, store_megabytes: int, scratch: Path | None) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        in_own_process(generate, folder / "rows", gigabytes)
        size = sum(file.stat().st_size for file in (folder / "rows").iterdir())
        start = time.perf_counter()
        peaks = in_own_process(train, folder, store_megabytes)
        seconds = time.perf_counter() - start
        best = json.loads((folder / "run" / "result.json").read_text())["best"]
    return {
        "gigabytes": round(size / 1e9, 3),
        "seconds": round(seconds, 1),
        "accuracy": round(best["metrics"]["val/accuracy"], 4),
        **{f"{role}_mb": round(peak / 1e6) for role, peak in sorted(peaks.items())},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=float, nargs=2, default=[0.5, 5], metavar="GB")
    parser.add_argument("--object-store-mb", type=int, default=300)
    parser.add_argument("--scratch", type=Path, help="where the files go for the time being")
    options = parser.parse_args()
    small, large = (
        measure(size, options.object_store_mb, options.scratch) for size in options.sizes
    )
    compared = ("gigabytes", "seconds", "driver_mb", "worker_mb")
    growth = {name: round(large[name] / small[name], 3) for name in compared}
    flat = max(growth["driver_mb"], growth["worker_mb"]) < MEMORY_GROWTH
    met = flat and growth["seconds"] <= growth["gigabytes"]
    print(json.dumps({"small": small, "large": large, "growth": growth, "met": met}))


if __name__ == "__main__":
    main()
