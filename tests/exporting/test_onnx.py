"""An ONNX graph gives, in onnxruntime, what `predict` gives."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import safetensors.numpy
import torch

import orchestrator
from orchestrator.cli.main import run as command
from tests.inference.helpers import customers, train

RANDOM = np.random.default_rng(0)
BRIEFLY = {"max_steps": 3, "batch_size": 8}


def session_of(run, **options):
    return onnxruntime.InferenceSession(
        orchestrator.export(run, "onnx", run / "model.onnx", **options).path
    )


def described(session, key):
    return json.loads(session.get_modelmeta().custom_metadata_map[f"orchestrator.{key}"])


def assert_same_probabilities(logits, predicted):
    expected = predicted.filter(like="probability_").to_numpy()
    np.testing.assert_allclose(torch.tensor(logits).softmax(-1), expected, atol=1e-4)


def test_the_metadata_is_enough_to_encode_a_table(tmp_path):
    frame = customers()
    run, _ = train(tmp_path, data={"train": frame, "target": "churn"})
    file = tmp_path / "new" / "churn.onnx"
    assert command(["export", str(run), "--format", "onnx", "-o", str(file)]) == 0
    assert list(file.parent.iterdir()) == [file]
    assert str(tmp_path.parent).encode() not in file.read_bytes()

    session = onnxruntime.InferenceSession(file)
    assert [(i.name, i.shape) for i in session.get_inputs()] == [("inputs", ["batch", 4])]
    assert described(session, "columns") == [["age", 1], ["plan", 2], ["bill", 1]]
    parts = []
    for column in described(session, "preprocessing")["encoder"]["columns"]["inputs"]:
        cells = frame[[column["name"]]].to_numpy()
        if column["type"] == "number":
            parts.append((cells - column["mean"]) / column["deviation"])
        else:
            parts.append(cells == column["values"])
    logits = session.run(["outputs"], {"inputs": np.hstack(parts).astype(np.float32)})[0]
    predicted = orchestrator.load(run).predict(frame)
    assert_same_probabilities(logits, predicted)
    labels = np.array(described(session, "classes"))[logits.argmax(1)]
    assert labels.tolist() == predicted.prediction.tolist()


@pytest.mark.parametrize("model", ["fastgrnn", "ssm"])
def test_padded_sequences_give_the_outputs_and_embeddings_of_predict(tmp_path, model):
    rows = {
        "inputs": RANDOM.normal(size=(20, 4, 2)).astype(np.float32),
        "lengths": RANDOM.integers(1, 5, 20),
    }
    np.savez(tmp_path / "a.npz", **rows, labels=np.arange(20) % 3)
    data = {"train": tmp_path / "a.npz", "normalize": False, "problem": "classification"}
    small = {"num_layers": 1} if model == "ssm" else {}
    run, _ = train(tmp_path, model={"name": model, **small}, data=data, train=BRIEFLY)
    logits, embeddings = session_of(run).run(["outputs", "embeddings"], rows)
    predicted = orchestrator.load(run).predict(rows, embeddings=True)
    assert_same_probabilities(logits, predicted)
    np.testing.assert_allclose(embeddings, np.stack(predicted.embedding), atol=1e-4)


def test_the_metadata_is_enough_to_scale_a_forecast(tmp_path):
    wave = pd.DataFrame({"load": 500 + 100 * np.sin(np.arange(100) / 2)})
    data = {"train": wave, "window": 16, "horizon": 4}
    run, _ = train(tmp_path, model={"name": "ssm", "num_layers": 1}, data=data, train=BRIEFLY)
    session = session_of(run)
    (channel,) = described(session, "preprocessing")["encoder"]["inputs"]
    window = (wave.to_numpy(np.float32)[None, -16:] - channel["mean"]) / channel["std"]
    found = session.run(["outputs"], {"inputs": window})[0] * channel["std"] + channel["mean"]
    np.testing.assert_allclose(found.ravel(), orchestrator.load(run).predict(wave).prediction, 1e-4)


def test_a_recursive_model_gives_the_tokens_and_embeddings_of_predict(tmp_path):
    tokens = RANDOM.integers(1, 5, (20, 4))
    np.savez(tmp_path / "a.npz", inputs=tokens, labels=tokens[:, ::-1])
    model = {"name": "trm", "hidden_size": 16, "layers": 1, "h_cycles": 1, "l_cycles": 1}
    data = {"train": tmp_path / "a.npz"}
    run, _ = train(tmp_path, model=model | {"max_steps": 2}, data=data, train=BRIEFLY)
    logits, embeddings = session_of(run).run(None, {"inputs": tokens})
    predicted = orchestrator.load(run).predict(tokens, embeddings=True)
    np.testing.assert_array_equal(logits.argmax(-1), np.stack(predicted.prediction))
    np.testing.assert_allclose(embeddings, np.stack(predicted.embedding), atol=1e-4)


def test_the_metadata_is_enough_to_scale_images(tmp_path):
    pixels = RANDOM.integers(0, 256, (20, 1, 8, 8), np.uint8)
    np.savez(tmp_path / "a.npz", inputs=pixels, labels=np.arange(20) % 2)
    model = {"name": "dragon", "hidden_size": 16, "latent_size": 8, "patch_size": 4, "steps": 2}
    data = {"train": tmp_path / "a.npz", "kind": "images"}
    run, _ = train(tmp_path, model=model, data=data, train=BRIEFLY)
    session = session_of(run)
    info = described(session, "data")
    inputs = ((pixels / 255 - info["pixel_mean"]) / info["pixel_std"]).astype(np.float32)
    logits = session.run(["outputs"], {"inputs": inputs})[0]
    assert_same_probabilities(logits, orchestrator.load(run).predict(pixels))


def test_a_notebooks_class_with_named_inputs_is_exported_from_an_example(tmp_path):
    class Masked(torch.nn.Embedding):
        def __init__(self):
            super().__init__(5, 2)

        def forward(self, ids, mask):
            return (super().forward(ids) * mask[..., None]).sum(1)

    ids, mask = RANDOM.integers(0, 5, (20, 3)), RANDOM.random((20, 3), np.float32)
    items = [{"ids": ids[n], "mask": mask[n], "labels": n % 2} for n in range(20)]
    dataset = torch.utils.data.Subset(items, range(20))
    run, _ = train(tmp_path, model=Masked, data={"train": dataset}, train=BRIEFLY)
    with pytest.raises(orchestrator.InputError, match="--example"):
        session_of(run, model=Masked)
    logits = session_of(run, model=Masked, example=items[:2]).run(None, {"ids": ids, "mask": mask})
    assert_same_probabilities(logits[0], orchestrator.load(run, Masked).predict(items))


class Branching(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, rows):
        return super().forward(rows if rows.sum() > 0 else -rows)


class Sized(Branching):
    def forward(self, rows):
        start = torch.ones(len(rows), 2)
        return start + torch.nn.Linear.forward(self, rows.view(len(rows), -1))


def test_a_model_that_calls_len_keeps_a_free_batch_axis(tmp_path):
    data = {"train": customers(), "target": "churn"}
    run, _ = train(tmp_path, model=f"{__file__}:Sized", data=data, train=BRIEFLY)
    session = session_of(run)
    assert [i.shape for i in session.get_inputs()] == [["batch", 4]]
    weights = safetensors.numpy.load_file(run / "best" / "model.safetensors")
    rows = RANDOM.normal(size=(11, 4)).astype(np.float32)
    expected = 1 + rows @ weights["weight"].T + weights["bias"]
    np.testing.assert_allclose(session.run(None, {"inputs": rows})[0], expected, atol=1e-5)


class Counting(Branching):
    calls = 0

    def forward(self, rows):
        Counting.calls += 1
        return torch.nn.Linear.forward(self, rows) + Counting.calls


class RowByRow(Branching):
    def forward(self, rows):
        return torch.stack([torch.nn.Linear.forward(self, row) for row in rows])


@pytest.mark.parametrize(
    ("model", "message"),
    [(Branching, "cannot turn"), (Counting, "differ from"), (RowByRow, "fixes the batch size")],
)
def test_a_graph_that_is_not_the_model_leaves_the_earlier_file(tmp_path, model, message):
    graph = onnx.helper.make_model(onnx.helper.make_graph([], "earlier", [], []))
    onnx.helper.set_model_props(graph, {"orchestrator.preprocessing": "{}"})
    earlier = graph.SerializeToString()
    data = {"train": customers(), "target": "churn"}
    run, _ = train(tmp_path, model=model, data=data, train=BRIEFLY)
    (run / "model.onnx").write_bytes(earlier)
    before = sorted(run.iterdir())
    with pytest.raises(orchestrator.OrchestratorError, match=message):
        session_of(run, model=model)
    assert (run / "model.onnx").read_bytes() == earlier
    assert sorted(run.iterdir()) == before


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(orchestrator.InputError, match=r"needs onnxscript.*\[onnx\]"):
        orchestrator.export(tmp_path, "onnx", tmp_path / "model.onnx")
