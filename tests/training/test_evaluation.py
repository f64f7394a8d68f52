import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from orchestrator.config.model import ModelConfig
from orchestrator.training.build import build_task
from orchestrator.training.evaluation import BATCHES_KEPT_APART, combine, score
from tests.models.cases import classes, random_rows


def test_a_long_evaluation_keeps_few_tensors_and_scores_every_row():
    info = classes((4,), count=2, kind="table")
    task = build_task(ModelConfig(name="mlp"), info)
    rows = random_rows(info, 3 * (5 * BATCHES_KEPT_APART + 2))
    pairs = zip(rows["inputs"].split(3), rows["labels"].split(3), strict=True)
    scores = score(task, ({"inputs": inputs, "labels": labels} for inputs, labels in pairs))
    assert len(scores.observed["auc"]) == 6

    probabilities = task.module(rows["inputs"]).detach().softmax(1, dtype=torch.float64)[:, 1]
    metrics = combine(task, [scores])
    assert metrics["rows"] == len(probabilities)
    assert metrics["auc"] == pytest.approx(roc_auc_score(rows["labels"], probabilities))
    assert metrics["loss"] == pytest.approx(log_loss(rows["labels"], probabilities))
