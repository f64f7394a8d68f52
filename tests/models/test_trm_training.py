"""TRM through the data pipeline and the trainer."""

import json

import numpy as np
import pytest
import torch

from orchestrator import Experiment
from orchestrator.data.prepare.cache import prepare
from orchestrator.models import sudoku
from orchestrator.storage import Folder
from orchestrator.training.contract import TrialData
from orchestrator.training.saved_model import load_model
from tests.models.cases import classes
from tests.training.helpers import (
    Recorder,
    TensorRows,
    assert_same,
    checkpoints,
    contents,
    experiment,
    run,
    saved,
    tokens,
)

MODEL = {"name": "trm", "hidden_size": 32, "layers": 1, "h_cycles": 1, "l_cycles": 1}


def trained(settings, folder):
    data = prepare(settings, Folder.at(folder / "cache"), engine="local").open()
    outcome, _ = run(settings, data, folder)
    return outcome.metrics, load_model(Folder.at(folder / "best")).task


def test_the_shipped_experiment_solves_unseen_puzzles_and_more_with_more_steps(tmp_path):
    metrics, task = trained(Experiment.from_file("trm"), tmp_path)
    inputs, labels = sudoku.generate(100, side=6, blanks=12, seed=1).tensors

    def solved(steps):
        task.eval_steps = steps
        answers = task.predict({"inputs": inputs}).outputs.argmax(-1)
        return (answers == labels).all(1).float().mean()

    assert metrics["val/exact_accuracy"] > 0.85
    assert solved(4) > max(0.85, solved(1))


def test_attention_learns_to_look_at_the_next_position(tmp_path):
    inputs = torch.randint(5, (1100, 6), generator=torch.Generator().manual_seed(0))
    labels = inputs.roll(-1, 1)
    labels[:, -1] = -100
    data = TrialData(
        classes((6,), (6,), count=5, kind="tokens", vocab_size=5),
        TensorRows(True, inputs=inputs[100:], labels=labels[100:]),
        TensorRows(inputs=inputs[:100], labels=labels[:100]),
    )
    settings = experiment(MODEL | {"max_steps": 2}, {"lr": 0.007}, "cosine", max_steps=250)
    assert run(settings, data, tmp_path)[0].metrics["val/exact_accuracy"] > 0.9


def test_the_npy_layout_gives_the_vocabulary_and_the_ignored_label(tmp_path):
    inputs, labels = sudoku.generate(20, side=4, blanks=6).tensors
    labels = labels.where(inputs == sudoku.BLANK, 0)
    np.save(tmp_path / "all__inputs.npy", inputs.numpy().astype(np.uint8))
    np.save(tmp_path / "all__labels.npy", labels.numpy().astype(np.uint8))
    (tmp_path / "dataset.json").write_text(json.dumps({"vocab_size": 9, "ignore_label_id": 0}))
    data = {"train": str(tmp_path), "validation": {"rows": [12, 20]}}
    settings = Experiment.from_dict({"model": MODEL, "data": data, "train": {"max_steps": 3}})

    metrics, task = trained(settings, tmp_path / "run")
    logits = task.predict({"inputs": inputs[12:]}).outputs
    assert logits.shape == (8, 16, 9)
    right = (logits.argmax(-1) == labels[12:])[labels[12:] != 0]
    assert 0 < metrics["val/accuracy"] == pytest.approx(right.float().mean().item())


def test_two_workers_resume_exactly_and_hand_over_to_one(pool, tmp_path):
    """Update 4 has a short batch, which leaves the second worker without rows."""
    model = MODEL | {"mixer": "mlp", "max_steps": 5}
    settings = experiment(model, {"name": "sgd", "lr": 0.05}, batch_size=8)
    data = tokens(rows=27)
    whole, resumed, changed = (tmp_path / name for name in ("whole", "resumed", "changed"))
    pool(2, run, settings, data, whole)

    for step in (3, 4, 7, None):
        pool(2, run, settings, data, resumed, Recorder(interrupt_after=step))
    assert contents(checkpoints(resumed)[-1]) == contents(checkpoints(whole)[-1])

    run(settings, data, changed, Recorder(interrupt_after=2))
    pool(2, run, settings, data, changed, Recorder(interrupt_after=4))
    run(settings, data, changed)
    assert_same(saved(changed), saved(whole))
