"""Every metric of two classes is about the same one, and the output says which."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as reference

import orchestrator
from orchestrator.baselines.scoring import StandIn
from orchestrator.cli.main import run
from orchestrator.config.train import TrainConfig
from orchestrator.data.prepare.classes import with_positive_class
from orchestrator.datainfo import DataInfo
from orchestrator.training.determinism import deterministic
from orchestrator.training.evaluation import evaluate
from orchestrator.training.objective import Objective

TRAIN = ["train", "e.yaml", "--in-process", "--out", "run"]


@pytest.fixture
def payments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(300, 2)), columns=["a", "b"])
    frame["status"] = np.where(np.arange(300) % 10 == 0, "fraud", "normal")
    frame.to_csv("payments.csv", index=False)
    Path("e.yaml").write_text(
        "model: mlp\ndata: {train: payments.csv, target: status}\ntracking: false\n"
        "train: {epochs: 5, metrics: [recall, f1]}\n"
    )
    return frame


@pytest.mark.parametrize(
    ("overrides", "positive", "recall", "f1"),
    [
        ([], "fraud", 0, 0),
        (["data.folds=2"], "fraud", 0, 0),
        (["data.positive=normal"], "normal", 1, 18 / 19),
    ],
)
def test_a_model_that_never_finds_the_rare_class(payments, capsys, overrides, positive, recall, f1):
    assert run([*TRAIN, "optimizer.lr=0.01", *overrides]) == 0
    said = f"The positive class is '{positive}'"
    assert said in " ".join("".join(capsys.readouterr()).split())
    assert said in Path("run/report.html").read_text().replace("&#39;", "'")
    result = json.loads(Path("run/result.json").read_text())
    for metrics in (result["best"]["metrics"], result["baselines"]["metrics"]["commonest_class"]):
        assert [metrics["val/recall"], metrics["val/f1"]] == pytest.approx([recall, f1])
    assert orchestrator.load("run").evaluate("payments.csv")["f1"] == pytest.approx(f1)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["data.positive=scam"], "data.positive: there is no class 'scam'"),
        (["data.positive=1", "data.target=a", "train.metrics=[]"], "data.positive needs a target"),
    ],
)
def test_a_positive_class_that_cannot_be_is_refused(payments, capsys, overrides, said):
    assert run([*TRAIN, *overrides]) == 2
    assert said in capsys.readouterr().err


def info_of(classes, **more):
    return DataInfo(
        kind="table", input_shape=(1,), problem="classification", classes=tuple(classes), **more
    )


@pytest.mark.parametrize(
    ("rows", "given", "format", "positive"),
    [
        ({0: 1, 1: 9}, None, 3, 1),
        ({1: 9, 2: 1}, None, 3, 1),
        ({False: 1, True: 9}, None, 3, True),
        ({"No": 1, "Yes": 9}, None, 3, "Yes"),
        ({"N": 1, "Y": 9}, None, 3, "Y"),
        ({"ham": 9, "spam": 1}, None, 3, "spam"),
        ({2: 1, 4: 9}, None, 3, 2),
        ({0: 1, 1: 9}, "0", 3, 0),
        ({False: 1, True: 9}, False, 3, False),
        ({"fraud": 1, "normal": 9}, None, 2, "normal"),
    ],
)
def test_which_class_is_positive(rows, given, format, positive):
    counts = {str(label).lower(): count for label, count in rows.items()}
    info, _ = with_positive_class(info_of(rows), given, counts, format)
    assert info.classes[info.positive] == positive


def test_built_in_metrics_and_those_of_torchmetrics_mean_the_same_class():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 2, generator=generator)
    labels = (logits[:, 1] + torch.randn(200, generator=generator) > -1).long()
    names = ["precision", "recall", "average_precision", "torchmetrics:F1Score"]
    objective = Objective(info_of("ab", positive=0), TrainConfig(metrics=names))
    true, chosen = labels == 0, logits.argmax(1) == 0
    assert objective.metrics.compute(logits, labels) == pytest.approx(
        {
            "precision": reference.precision_score(true, chosen),
            "recall": reference.recall_score(true, chosen),
            "average_precision": reference.average_precision_score(true, -logits.diff()[:, 0]),
            "f1_score": reference.f1_score(true, chosen),
        }
    )


def test_a_thousand_classes_are_scored_under_deterministic():
    """In that mode torchmetrics would ask for 160 GB here."""

    generator = torch.Generator().manual_seed(0)
    labels, others = torch.randint(1000, (2, 20_000), generator=generator)
    chosen = labels.where(labels % 3 > 0, others)
    metrics = ["f1", {"name": "torchmetrics:F1Score", "average": "macro"}]
    objective = Objective(info_of(range(1000)), TrainConfig(metrics=metrics))
    task = StandIn(lambda batch: torch.eye(1000)[batch["inputs"]], objective)
    with deterministic(True):
        scores = evaluate(task, [{"inputs": chosen, "labels": labels}])
        assert torch.are_deterministic_algorithms_enabled()
    expected = reference.f1_score(labels, chosen, average="macro")
    assert [scores["f1"], scores["f1_score"]] == pytest.approx([expected, expected], rel=1e-5)
