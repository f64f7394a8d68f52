"""Vision Dragon on Fashion-MNIST: with labels, and by LeJEPA without them."""

import gzip
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import orchestrator
from orchestrator import DataInfo, Experiment, Prediction, Task
from orchestrator.storage import Folder
from orchestrator.training.build import build_task
from orchestrator.training.saved_model import load_model

VALIDATION_ROWS = 5000
"""The last of the training file. The settings were chosen on these."""

Split = dict[str, np.ndarray]


def run(data: Path, out: Path) -> dict[str, float]:
    splits = _read_splits(data / "fashion")
    # LeJEPA's files hold no labels, so that nothing in its training can depend on them.
    unlabelled = {name: {"inputs": splits[name]["inputs"]} for name in ("train", "validation")}
    lejepa = _experiment("fashion_lejepa", unlabelled, out)
    orchestrator.train(lejepa, out=out / "lejepa")
    saved = load_model(Folder.at(out / "lejepa" / "best"))
    untrained = build_task(lejepa.model, saved.info, seed=lejepa.seed).eval()

    supervised = _experiment("fashion_supervised", splits, out)
    best = orchestrator.train(supervised, out=out / "supervised").best
    assert best is not None
    return {
        "probe_accuracy": _probe(saved.task, saved.info, splits["train"], splits["test"]),
        "untrained_probe_accuracy": _probe(untrained, saved.info, splits["train"], splits["test"]),
        "supervised_accuracy": best.metrics["test/accuracy"],
    }


def _read_splits(folder: Path) -> dict[str, Split]:
    train, test = _read(folder, "train"), _read(folder, "t10k")
    return {
        "train": {name: rows[:-VALIDATION_ROWS] for name, rows in train.items()},
        "validation": {name: rows[-VALIDATION_ROWS:] for name, rows in train.items()},
        "test": test,
    }


def _read(folder: Path, prefix: str) -> Split:
    def values(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return {
        "inputs": values("images-idx3", 16).reshape(-1, 1, 28, 28),
        "labels": values("labels-idx1", 8).astype(np.int64),
    }


def _experiment(name: str, splits: Mapping[str, Split], out: Path) -> Experiment:
    overrides = []
    for split, arrays in splits.items():
        file = out / f"{name}_{split}.npz"
        np.savez(file, allow_pickle=False, **arrays)
        overrides.append(f"data.{split}={json.dumps(str(file))}")
    return Experiment.from_file(Path(__file__).with_name(f"{name}.yaml"), overrides=overrides)


def _probe(task: Task, info: DataInfo, train: Split, scored: Split) -> float:
    """The accuracy of a linear classifier on frozen embeddings.

    Whitened first, so that the fit converges and a network whose embeddings barely vary,
    as an untrained one's do, is not held back by the penalty.
    """
    probe = make_pipeline(PCA(whiten=True), LogisticRegression(max_iter=1000))
    probe.fit(_embed(task, info, train["inputs"]), train["labels"])
    return float(probe.score(_embed(task, info, scored["inputs"]), scored["labels"]))


@torch.no_grad()
def _embed(task: Task, info: DataInfo, pixels: np.ndarray) -> np.ndarray:
    images = (torch.tensor(pixels) / 255 - info.pixel_mean[0]) / info.pixel_std[0]
    embeddings = []
    for part in images.split(500):
        prediction = task.predict({"inputs": part})
        assert isinstance(prediction, Prediction) and prediction.embeddings is not None
        embeddings.append(prediction.embeddings)
    return torch.cat(embeddings).double().numpy()
