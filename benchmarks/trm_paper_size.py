"""Seconds for an update of TRM at the paper's size, in bf16 on a GPU: compiled, and by hand.

    python benchmarks/trm_paper_size.py

The tokens are random, of a 9x9 Sudoku's shape. Prints one line of JSON last.
"""

import json
import tempfile
import time

import numpy as np
import torch
from steps import by_hand, by_trainer

from orchestrator import Experiment
from orchestrator.data.prepare.cache import prepare
from orchestrator.storage import Folder

BATCH, STEPS = 768, 10


def main() -> None:
    model = {"name": "trm", "mixer": "mlp", "hidden_size": 512, "prefix_length": 16}
    train = {"batch_size": BATCH, "precision": "bf16", "compile": True, "device": "cuda"}
    with tempfile.TemporaryDirectory() as cache:
        inputs, labels = np.random.default_rng(0).integers(1, 11, (2, 5 * BATCH, 81))
        np.savez(f"{cache}/boards.npz", inputs=inputs, labels=labels)
        data = {"train": f"{cache}/boards.npz", "kind": "tokens", "validation": 0}
        settings = {"model": model, "data": data, "train": train | {"epochs": 1000}}
        experiment = Experiment.from_dict(settings | {"optimizer": {"lr": 1e-4}})
        rows = prepare(experiment, Folder.at(cache), engine="local").open()
        found = {}
        for run in ("first", "second"):
            began = time.perf_counter()
            found["compiled_s"] = by_trainer(experiment, rows, STEPS)[0] / STEPS
            found[f"{run}_run_s"] = time.perf_counter() - began
        found["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        found["by_hand_s"] = by_hand(experiment, rows, STEPS) / STEPS
    print(json.dumps(found))


if __name__ == "__main__":
    main()
