"""An exported regression gives values in the target's units, or is refused."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import orchestrator
from tests.inference.helpers import train
from tests.text.helpers import reviews, save_tiny

FRAME = reviews(40).assign(price=lambda rows: 5000 + 10 * rows.review.str.len(), age=range(40))


def regression(folder, family, target="price", **model):
    model = {"name": "transformers", "pretrained": save_tiny(folder / family, family), **model}
    data = {"train": FRAME, "features": "review", "target": target, "problem": "regression"}
    return train(folder, model=model, data=data, train={"max_steps": 2})[0]


@pytest.mark.parametrize(
    ("target", "model"), [("price", {}), (["price", "age"], {"lora": {"r": 2}})]
)
def test_a_decoder_holds_the_mean_in_its_last_norm(tmp_path, target, model):
    run = regression(tmp_path, "gpt2", target, **model)
    expected = orchestrator.load(run).predict(FRAME)
    for _ in range(2):  # The second replaces the first.
        folder = orchestrator.export(run, "transformers", tmp_path / "out").path
    tokens = AutoTokenizer.from_pretrained(folder)(FRAME.review[0], return_tensors="pt")
    with torch.no_grad():
        found = AutoModelForSequenceClassification.from_pretrained(folder)(**tokens).logits
    np.testing.assert_allclose(found[0], expected.iloc[0], atol=0.02)


def test_one_without_any_bias_is_refused(tmp_path):
    run = regression(tmp_path, "llama")
    with pytest.raises(orchestrator.InputError, match=r"off by 5\d{3}.*--format mlflow"):
        orchestrator.export(run, "transformers", tmp_path / "out")
    assert not (tmp_path / "out").exists()
