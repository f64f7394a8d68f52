"""A model that embeds its categories takes their codes, and no other numbers."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

import orchestrator
from orchestrator.exporting.examples import example_inputs
from orchestrator.inference import ensemble
from orchestrator.storage import Folder
from tests.inference.helpers import customers, train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    frame = customers()
    frame.loc[::5, "plan"] = frame.loc[::7, "age"] = None
    model = {"name": "tabm", "members": 2, "hidden_size": 8, "num_layers": 1, "value_scale": 10}
    data = {"train": frame, "target": "churn"}
    return train(tmp_path_factory.mktemp("tabm"), model=model, data=data, train={"epochs": 2})[0]


def test_the_metadata_is_enough_to_encode_codes_and_missing_cells(run):
    session = onnxruntime.InferenceSession(orchestrator.export(run, "onnx", run / "m.onnx").path)
    described = json.loads(
        session.get_modelmeta().custom_metadata_map["orchestrator.preprocessing"]
    )
    age, plan, bill = described["encoder"]["columns"]["inputs"]
    assert (plan["values"], plan["gaps"]) == (["basic", "plus"], True)
    new = customers(4).assign(plan=["unheard of", "basic", "plus", None], age=[30, None, 50, 60])
    ages, bills = ((new[c["name"]] - c["mean"][0]) / c["deviation"][0] for c in (age, bill))
    encoded = np.stack([ages.fillna(0), [0, 1, 2, 3], bills], 1).astype(np.float32)
    logits = session.run(["outputs"], {"inputs": encoded})[0]
    expected = orchestrator.load(run).predict(new).filter(like="probability_")
    np.testing.assert_allclose(torch.tensor(logits).softmax(-1), expected, atol=1e-5)
    for code in (-1, 4):
        encoded[0, 1] = code
        np.testing.assert_array_equal(session.run(["outputs"], {"inputs": encoded})[0], logits)


def test_an_example_is_asked_for_when_a_transform_has_changed_the_columns(run):
    saved = ensemble.load(Folder.at(run / "best"))
    widened = replace(saved, info=replace(saved.info, input_shape=(4,)))
    with pytest.raises(orchestrator.InputError, match="--example"):
        example_inputs(widened, None)
