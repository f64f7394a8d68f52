"""Vision Dragon on Fashion-MNIST: with labels, and by LeJEPA without them."""

import gzip
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from training import train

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
    _train("fashion_lejepa", unlabelled, out)
    saved = load_model(Folder.at(out / "fashion_lejepa" / "best"))
    lejepa = Experiment.from_file(out / "fashion_lejepa" / "experiment.yaml")
    untrained = build_task(lejepa.model, saved.info, seed=lejepa.seed).eval()
    return {
        "probe_accuracy": _probe(saved.task, saved.info, splits["train"], splits["test"]),
        "untrained_probe_accuracy": _probe(untrained, saved.info, splits["train"], splits["test"]),
        "supervised_accuracy": _train("fashion_supervised", splits, out)["test/accuracy"],
    }


def _read_splits(folder: Path) -> dict[str, Split]:
    whole = _read(folder, "train")
    return {
        "train": {name: rows[:-VALIDATION_ROWS] for name, rows in whole.items()},
        "validation": {name: rows[-VALIDATION_ROWS:] for name, rows in whole.items()},
        "test": _read(folder, "t10k"),
    }


def _read(folder: Path, prefix: str) -> Split:
    def values(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return {
        "inputs": values("images-idx3", 16).reshape(-1, 1, 28, 28),
        "labels": values("labels-idx1", 8).astype(np.int64),
    }


def _train(name: str, splits: Mapping[str, Split], out: Path) -> dict[str, float]:
    files = {split: out / f"{name}_{split}.npz" for split in splits}
    for split, file in files.items():
        np.savez(file, allow_pickle=False, **splits[split])
    return train(name, files, out)


def _probe(task: Task, info: DataInfo, fitted: Split, scored: Split) -> float:
    """The accuracy of a linear classifier on frozen embeddings.

    Whitened first, so that the fit converges and a network whose embeddings barely vary,
    as an untrained one's do, is not held back by the penalty.
    """
    probe = make_pipeline(PCA(whiten=True), LogisticRegression(max_iter=1000))
    probe.fit(_embed(task, info, fitted["inputs"]), fitted["labels"])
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
