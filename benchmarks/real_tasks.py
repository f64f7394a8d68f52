"""Sweeps on public data, and the two ways to run one: our command, and Optuna with a plain loop.

docs/benchmarks.md lists the files of the data folder.
"""

import contextlib
import gzip
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestrator import Experiment
from orchestrator.data.prepare.cache import prepare
from orchestrator.runs.journal import Cursor, holds_run
from orchestrator.storage import Folder
from orchestrator.training.model_factory import check_model_arguments

PEER = Path(__file__).resolve().with_name("baselines") / "optuna_task.py"
ADULT_COLUMNS = "age work fnlwgt school years marital job family race sex gain loss hours country"
RATE_AND_SCHEDULE = {
    "optimizer.lr": {"loguniform": [1e-4, 1e-1]},
    "schedule": {"choice": ["constant", "cosine", "one_cycle"]},
}
_COMMON_KEYS = RATE_AND_SCHEDULE | {"optimizer.weight_decay": {"loguniform": [1e-4, 1]}}
_CLIPPING = {"train.grad_clip": {"loguniform": [0.1, 10]}}

Settings = dict[str, Any]


@dataclass(frozen=True)
class Run:
    seconds: float
    """From the start of the command to its end."""
    validations: list[tuple[float, float]]
    """For each epoch of each trial, the seconds since the command's start and the loss."""
    was_stopped: bool = False

    @property
    def best(self) -> float:
        return min((loss for _, loss in self.validations), default=math.inf)


def adult(data: Path, scratch: Path) -> Settings:
    return {
        "model": {"name": "tabm"},
        "data": {
            "train": str(data / "tables" / "adult-train.csv"),
            "columns": [*ADULT_COLUMNS.split(), "income"],
            "target": "income",
        },
        "train": {"epochs": 10, "batch_size": 256},
        "sweep": {"space": _COMMON_KEYS | {"model.dropout": {"uniform": [0, 0.4]}}},
    }


def fashion(data: Path, scratch: Path) -> Settings:
    def values(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((data / "fashion" / f"train-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    inputs, labels = values("images-idx3", 16), values("labels-idx1", 8).astype(np.int64)
    np.savez(scratch / "fashion.npz", inputs=inputs.reshape(-1, 1, 28, 28), labels=labels)
    return {
        "model": {"name": "mlp", "num_layers": 2},
        "data": {"train": str(scratch / "fashion.npz"), "kind": "images"},
        "train": {"epochs": 15, "batch_size": 128},
        "sweep": {"space": _COMMON_KEYS | {"model.hidden_size": {"choice": [128, 256]}}},
    }


def etth1(data: Path, scratch: Path) -> Settings:
    sizes = {"hidden_size": 16, "num_layers": 1, "expand": 1, "num_heads": 2, "state_dim": 8}
    return {
        "model": {"name": "ssm", "patch_size": 24, **sizes},
        "data": {
            "train": str(data / "ett" / "ETTh1.csv"),
            "validation": {"rows": [8640, 11520]},
            "test": {"rows": [11520, 14400]},
            "window": 168,
            "horizon": 24,
        },
        "train": {"epochs": 10, "batch_size": 32},
        "sweep": {"space": _COMMON_KEYS | _CLIPPING},
    }


def usps(data: Path, scratch: Path) -> Settings:
    return {
        "model": {"name": "fastgrnn", "hidden_size": 32},
        "data": {"train": str(data / "usps" / "train.npz")},
        "train": {"epochs": 27, "batch_size": 100},
        "sweep": {"space": _COMMON_KEYS | _CLIPPING},
    }


def run_optuna(
    settings: Settings, sampler: str, pruner: str, trials: float, seconds: float = math.inf
) -> Run:
    """It gets our split, already encoded. What it finds after `seconds` does not count."""
    experiment = Experiment.from_dict(settings)
    with tempfile.TemporaryDirectory() as scratch:
        data = prepare(experiment, Folder.at(scratch), engine="local").open()
        assert data.validation is not None
        plan = {
            "model": check_model_arguments(experiment.model),
            "arguments": experiment.model.arguments,
            "info": data.info,
            "train": next(data.train.batches(len(data.train))),
            "validation": next(data.validation.batches(len(data.validation))),
            "epochs": experiment.train.epochs,
            "batch_size": experiment.train.batch_size,
            "space": settings["sweep"]["space"],
            "seed": experiment.seed,
        }
        plan |= {"sampler": sampler, "pruner": pruner, "trials": trials, "seconds": seconds}
        torch.save(plan, Path(scratch, "plan.pt"))
        began = time.time()
        printed = subprocess.check_output([sys.executable, PEER, "plan.pt"], cwd=scratch, text=True)
        taken = time.time() - began
    validations = [(at - began, loss) for at, loss in json.loads(printed.splitlines()[-1])]
    return Run(taken, [(at, loss) for at, loss in validations if at <= seconds])


def run_ours(settings: Settings, until_loss: float | None = None) -> Run:
    """From cold: no Ray, MLflow store, prepared data or compiled graph is there."""
    with _empty_folder() as folder, (folder / "output").open("w") as output:
        (folder / "task.yaml").write_text(json.dumps(settings))
        cold = {"RAY_TMPDIR": str(folder), "TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled")}
        command = [sys.executable, "-m", "orchestrator", "sweep", "task.yaml", "--out", "run"]
        run = Folder.at(folder / "run")
        cursor, validations = Cursor(run), list[tuple[float, float]]()

        def read_journal() -> None:
            for event in cursor.new_events() if holds_run(run) else ():
                if event["event"] == "validated":
                    validations.append((event["time"] - began, event["metrics"]["val/loss"]))
                elif event["event"] == "notice":
                    print(event["text"], file=sys.stderr, flush=True)

        began, reached = time.time(), False
        with subprocess.Popen(
            command, cwd=folder, env=os.environ | cold, stdout=output, stderr=output
        ) as process:
            while until_loss is not None and not reached and process.poll() is None:
                time.sleep(1)
                read_journal()
                reached = any(loss <= until_loss for _, loss in validations)
            if reached:
                process.terminate()
        taken = time.time() - began
        if process.returncode and not reached:
            sys.exit(f"The sweep failed:\n{(folder / 'output').read_text()[-3000:]}")
        read_journal()
    return Run(taken, validations, reached)


@contextlib.contextmanager
def _empty_folder() -> Iterator[Path]:
    """In /tmp, since the paths of Ray's sockets must be short."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield Path(folder)
