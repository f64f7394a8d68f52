"""Each kind of data through an MLflow model, and where the model's code comes from."""

import base64
import io
import json
import shutil
import sys

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations
from PIL import Image

import orchestrator
from orchestrator.cli.main import run as command
from tests.inference.helpers import customers, train

RANDOM = np.random.default_rng(0)
BRIEFLY = {"max_steps": 3, "batch_size": 8}
NET = """
import torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
"""


@pytest.fixture(autouse=True)
def _contained(tmp_path, monkeypatch):
    """Loading a model puts its copy of this package first on the path."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)


def loaded(run, **options):
    done = orchestrator.export(run, "mlflow", run.parent / "model", **options)
    return mlflow.pyfunc.load_model(str(done.path))


def assert_answers(model, request, expected):
    """The server's own handler, without a socket."""
    kind, body = "text/csv", request
    if not isinstance(request, str):
        kind, body = "application/json", json.dumps(request, default=np.ndarray.tolist)
    reply = invocations(body, kind, model, model.metadata.get_input_schema())
    found = pd.DataFrame(json.loads(reply.response)["predictions"])
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)


def churn(folder, model="mlp"):
    data = {"train": customers(), "target": "churn"}
    return train(folder, model=model, data=data, train=BRIEFLY)[0]


def test_a_regression_on_text_columns_alone_names_them_in_its_metadata(tmp_path):
    frame = customers()
    run, _ = train(tmp_path, data={"train": frame, "target": "bill", "features": ["plan", "churn"]})
    model, expected = loaded(run), orchestrator.load(run).predict(frame)
    assert model.metadata.metadata["columns"] == ["plan", "churn"]
    assert model.metadata.get_output_schema().input_names() == ["prediction"]
    pd.testing.assert_frame_equal(model.predict(frame.astype({"plan": "category"})), expected)
    assert_answers(model, {"inputs": frame[["plan", "churn"]].to_dict("list")}, expected)
    assert_answers(model, {"inputs": frame.iloc[0].to_dict()}, expected[:1])
    frame.to_csv("rows.csv")
    for request in (
        {"inputs": "rows.csv"},
        {"inputs": ["rows.csv"]},
        {"inputs": {"plan": [], "churn": ["yes"]}},
    ):
        with pytest.raises(MlflowException) as refusal:
            assert_answers(model, request, expected)
        assert isinstance(refusal.value.__cause__, orchestrator.InputError)


def test_a_series_is_put_in_order_by_its_dates(tmp_path):
    days = pd.date_range("2024-01-01", periods=80).strftime("%Y-%m-%d")
    wave = pd.DataFrame({"day": days, "load": np.arange(80) % 9})
    run, _ = train(tmp_path, data={"train": wave, "window": 8, "horizon": 3}, train=BRIEFLY)
    model, expected = loaded(run), orchestrator.load(run).predict(wave)
    assert model.metadata.get_output_schema().input_names() == ["day", "prediction"] == [*expected]
    newest_first = wave[:-12:-1]
    assert_answers(model, newest_first.to_csv(index=False), expected)
    for form in ("dataframe_records", "inputs", "instances"):
        assert_answers(model, {form: newest_first.to_dict("records")}, expected)


def test_the_ids_of_the_training_data_are_served_as_the_signature_says(tmp_path):
    frame = customers().assign(customer_id=[f"c{n}" for n in range(120)])
    run, _ = train(tmp_path, data={"train": frame, "target": "churn"}, train=BRIEFLY)
    model, expected = loaded(run), orchestrator.load(run).predict(frame)
    assert model.metadata.get_output_schema().input_names() == [*expected]
    assert_answers(model, frame.assign(request_id=1).to_csv(index=False), expected)


def test_categories_that_pandas_would_change_are_restored_or_refused(tmp_path):
    rows = np.arange(120)
    frame = customers().assign(
        porch=np.where(rows % 2, "None", "Brick"),
        fence=np.array(["None", "Wood", None])[rows % 3],
        area=np.array(["7", "007", "8", "009", "9"])[rows % 5],
    )
    data = {"train": frame, "target": "churn", "categorical": "area"}
    run, _ = train(tmp_path, data=data, train=BRIEFLY)
    model, predict = loaded(run), orchestrator.load(run).predict
    clear = frame.assign(fence="Wood", area="8")
    assert_answers(model, clear.to_csv(index=False), predict(clear))
    records = json.loads(frame.to_json(orient="records"))
    assert_answers(model, {"dataframe_records": records}, predict(frame))
    for column, message in {
        "fence": "missing or the category 'None'",
        "area": "'007', '7'",
    }.items():
        with pytest.raises(MlflowException) as refusal:
            assert_answers(model, clear.assign(**{column: frame[column]}).to_csv(index=False), None)
        assert message in str(refusal.value.__cause__)


def test_padded_arrays_are_served_with_their_embeddings(tmp_path):
    rows = {"inputs": RANDOM.normal(size=(20, 4, 2)), "lengths": RANDOM.integers(1, 5, 20)}
    rows["inputs"][0, 0, 0] = np.nan
    np.savez("a.npz", **rows, labels=np.arange(20) % 2)
    run, _ = train(tmp_path, model="fastgrnn", data={"train": tmp_path / "a.npz"}, train=BRIEFLY)
    model, predictor = loaded(run), orchestrator.load(run)
    pd.testing.assert_frame_equal(model.predict(rows), predictor.predict(rows))
    with_null = json.loads(json.dumps(rows, default=np.ndarray.tolist).replace("NaN", "null"))
    request = {"inputs": with_null, "params": {"embeddings": True}}
    assert_answers(model, request, predictor.predict(rows, embeddings=True))


def test_tokens_are_served_as_numbers_and_as_text(tmp_path):
    tokens = RANDOM.integers(0, 4, (20, 4))
    np.savez("a.npz", inputs=tokens, labels=tokens[:, ::-1])
    run, _ = train(tmp_path / "a", model="ssm", data={"train": tmp_path / "a.npz"}, train=BRIEFLY)
    assert_answers(loaded(run), {"inputs": tokens}, orchestrator.load(run).predict(tokens))

    words = ["".join(map(str, row)) for row in tokens]
    frame = pd.DataFrame({"question": words, "answer": words[::-1]})
    data = {"train": frame, "kind": "tokens", "features": "question", "target": "answer"}
    run, _ = train(tmp_path / "b", model="ssm", data=data, train=BRIEFLY)
    model, expected = loaded(run), orchestrator.load(run).predict(frame)
    assert_answers(model, frame.to_csv(index=False), expected)
    assert_answers(model, {"inputs": words}, expected)


def test_images_are_served_as_pixels_or_files_through_the_users_transform(tmp_path):
    pixels = RANDOM.integers(0, 256, (20, 6, 6, 3), np.uint8)
    np.savez("a.npz", inputs=pixels, labels=np.arange(20) % 2)
    (tmp_path / "crop.py").write_text(
        "def crop(item):\n"
        "    if isinstance(item, tuple):\n"
        "        return crop(item[0]), item[1]\n"
        "    return item[..., :4, :4]\n"
    )
    data = {"train": tmp_path / "a.npz", "kind": "images", "transform": f"{tmp_path}/crop.py:crop"}
    run, _ = train(tmp_path, data=data, train=BRIEFLY)
    expected = orchestrator.load(run).predict(pixels)
    (tmp_path / "crop.py").unlink()
    model = loaded(run)
    assert_answers(model, {"inputs": pixels}, expected)
    files = [io.BytesIO() for _ in pixels]
    for image, file in zip(pixels, files, strict=True):
        Image.fromarray(image).save(file, "png")
    encoded = [base64.b64encode(file.getvalue()).decode() for file in files]
    assert_answers(model, {"inputs": encoded}, expected)


def test_a_torch_datasets_model_is_served_once_it_has_an_example(tmp_path):
    inputs = torch.randint(0, 5, (20, 4)).float()
    dataset = torch.utils.data.TensorDataset(inputs, torch.arange(20) % 2)
    run, _ = train(tmp_path, data={"train": dataset}, train=BRIEFLY)
    with pytest.raises(orchestrator.InputError, match="--example"):
        loaded(run)
    expected = orchestrator.load(run).predict(dataset)
    assert_answers(loaded(run, example=dataset), {"inputs": inputs.long().numpy()}, expected)


def test_a_module_of_the_users_is_carried(tmp_path):
    (tmp_path / "src" / "carried").mkdir(parents=True)
    (tmp_path / "src/carried/__init__.py").touch()
    (tmp_path / "src/carried/base.py").write_text(NET)
    (tmp_path / "src/carried/net.py").write_text("from .base import Net\n")
    sys.path.insert(0, str(tmp_path / "src"))
    run = churn(tmp_path, "carried.net:Net")
    expected = orchestrator.load(run).predict(customers())
    orchestrator.export(run, "mlflow", "model")
    shutil.rmtree(tmp_path / "src")
    for name in ("carried", "carried.base", "carried.net"):
        del sys.modules[name]
    pd.testing.assert_frame_equal(mlflow.pyfunc.load_model("model").predict(customers()), expected)


def test_a_notebooks_class_must_be_put_in_a_file(tmp_path, capsys):
    notebook = {"__name__": "__main__"}
    exec(NET, notebook)
    run = churn(tmp_path, notebook["Net"])
    arguments = ["export", str(run), "--format", "mlflow", "-o", "model"]
    assert command(arguments) == 2
    assert "--model file.py:name" in capsys.readouterr().err
    (tmp_path / "moved.py").write_text(NET)
    assert command([*arguments, "--model", "moved.py:Net"]) == 0
    (tmp_path / "moved.py").unlink()
    expected = orchestrator.load(run, notebook["Net"]).predict(customers())
    pd.testing.assert_frame_equal(mlflow.pyfunc.load_model("model").predict(customers()), expected)


@pytest.mark.parametrize("tracked", [True, False])
def test_registered_versions_outlive_the_output(tmp_path, empty_mlflow_store, monkeypatch, tracked):
    run = churn(tmp_path)
    store = tmp_path / ("own" if tracked else "runs") / "mlflow.db"
    store.parent.mkdir()
    uri = f"sqlite:///{shutil.copy(empty_mlflow_store, store)}"
    client = MlflowClient(uri, uri)
    if tracked:
        job, best = (client.create_run(client.create_experiment(n)).info.run_id for n in "ab")
        trials = [{"trial": 0, "mlflow_run_id": "other"}, {"trial": 1, "mlflow_run_id": best}]
        mlflow_part = {"tracking_uri": uri, "run_id": job}
        result = {"best": {"trial": 1}, "trials": trials, "mlflow": mlflow_part}
        (run / "result.json").write_text(json.dumps(result))
    for version in (1, 2):
        done = orchestrator.export(run, "mlflow", "model", register="churn")
        assert (done.model_uri, done.tracking_uri) == (f"models:/churn/{version}", uri)
    assert not tracked or client.get_model_version("churn", "2").run_id == best

    earlier = (tmp_path / "model" / "MLmodel").read_text()
    with pytest.raises(orchestrator.InputError, match="Cannot register"):
        orchestrator.export(run, "mlflow", "model", register="..")
    assert (tmp_path / "model" / "MLmodel").read_text() == earlier

    shutil.rmtree("model")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    found = mlflow.pyfunc.load_model("models:/churn/1").predict(customers())
    pd.testing.assert_frame_equal(found, orchestrator.load(run).predict(customers()))


def test_bad_input_exits_with_2_and_writes_nothing(tmp_path, capsys):
    churn(tmp_path)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "todo.txt").touch()
    before = sorted(tmp_path.rglob("*"))
    for arguments, message in {
        "run --format onx -o m": "Did you mean 'onnx'",
        "nowhere --format mlflow -o m": "no run folder",
        "run --format onnx -o m --register a": "mlflow format",
        "run --format mlflow -o notes": "not an earlier export",
        "run --format mlflow -o .": "holds the model",
        "run --format mlflow -o s3://bucket/m": "local path",
        "run --format mlflow -o m --model gone.py:Net": "no file",
        "run --format mlflow -o m --example gone.csv": "gone.csv",
        "run --format onnx -o run/best/model.safetensors": "not an .onnx file",
        "run --format onnx -o notes/todo.txt/m.onnx": "Cannot write",
    }.items():
        assert command(["export", *arguments.split()]) == 2
        assert message in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before
