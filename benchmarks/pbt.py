"""PBT against the default sweep, which is ASHA with bayes, at about equal epochs on USPS.

    python benchmarks/pbt.py DATA

DATA has usps/train.npz and usps/test.npz. Each sweep picks its winner on validation rows.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import orchestrator
from orchestrator.runs.journal import read_events
from orchestrator.storage import Folder

SPACE = {
    "optimizer.lr": {"loguniform": [1e-4, 1e-1]},
    "optimizer.weight_decay": {"loguniform": [1e-3, 1]},
    "model.dropout": {"uniform": [0.05, 0.5]},
}
SWEEPS: dict[str, dict[str, Any]] = {
    "pbt": {"scheduler": {"name": "pbt", "population": 8, "every": 2}},
    "asha": {"trials": 14},  # which come to about the 96 epochs of the population
}


def sweep(data: Path, settings: dict[str, Any], seed: int) -> dict[str, float]:
    experiment = orchestrator.Experiment.from_dict(
        {
            "seed": seed,
            "model": "mlp",
            "data": {split: str(data / "usps" / f"{split}.npz") for split in ("train", "test")},
            "train": {"epochs": 12, "batch_size": 128, "log_every": "1ep", "compile": False},
            "schedule": "cosine",
            "scaling": {"cpus_per_worker": 1},
            "tracking": False,
            "sweep": {"space": SPACE, **settings},
        }
    )
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        best = orchestrator.sweep(experiment, run, quiet=True, in_process=True).best
        epochs = sum(event["event"] == "validated" for event in read_events(Folder.at(run)))
    assert best is not None
    names = ("val/loss", "test/loss", "test/accuracy")
    return {"epochs": epochs} | {name: best.metrics[name] for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=4)
    args = parser.parse_args()
    figures = {}
    for name, settings in SWEEPS.items():
        runs = [sweep(args.data, settings, seed) for seed in range(args.seeds)]
        figures[name] = {
            metric: {
                "mean": round(statistics.mean(run[metric] for run in runs), 4),
                "seeds": [round(run[metric], 4) for run in runs],
            }
            for metric in runs[0]
        }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
