"""An MLflow model works in a process that has neither this package, the run nor the user's code."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.error
import urllib.request
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest

import orchestrator
from orchestrator.cli.main import run as command
from tests.inference.helpers import customers, train

NET = """
import torch
import yaml
from served_parts import squash

class Net(torch.nn.Linear):
    def __init__(self, data):
        super().__init__(data.input_shape[0], yaml.safe_load("2"))

    def forward(self, rows):
        return squash(super().forward(rows))
"""

# Without `site`, the editable install is not found. The rest are dependencies left out.
LOAD = """
import sys
sys.path.append(sys.argv[1])
sys.modules.update(dict.fromkeys(["ray", "optuna", "typer", "openpyxl", "torchmetrics", "onnx"]))
import mlflow.pyfunc, pandas
mlflow.pyfunc.load_model("model").predict(pandas.read_csv("new.csv")).to_csv("found.csv")
assert "/model/code/" in sys.modules["orchestrator"].__file__
"""


def table():
    frame = customers()
    rows = np.arange(len(frame))
    return frame.assign(
        visits=rows % 7,
        area=np.where(rows % 3, "007", "020"),
        member=rows % 2 == 0,
        joined=pd.date_range("2020-01-01", periods=len(frame)).strftime("%Y-%m-%d"),
    )


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    work = folder / "work"
    work.mkdir()
    (work / "net.py").write_text(NET)
    (work / "served_parts.py").write_text("def squash(x):\n    return 3 * x.tanh()\n")
    (work / "uv.lock").touch()
    (work / "pyproject.toml").touch()
    table().to_csv(work / "train.csv", index=False)
    data = {"train": work / "train.csv", "target": "churn"}
    run, _ = train(work, model=f"{work}/net.py:Net", data=data)

    new = table()[:6].iloc[:, ::-1].assign(age=[30, 41, 52, 63, 25, 47], note="extra")
    new.loc[1, "bill"] = new.loc[2, "plan"] = new.loc[3, "joined"] = None
    new.loc[4, "plan"] = "unheard of"
    new.to_csv(folder / "new.csv", index=False)
    expected = orchestrator.load(run).predict(folder / "new.csv")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(work)
        assert command(["export", str(run), "--format", "mlflow", "-o", "../model"]) == 0
    shutil.rmtree(work)
    return SimpleNamespace(folder=folder, model=folder / "model", new=new, expected=expected)


def test_it_loads_where_nothing_of_ours_is(exported):
    python = [sys.executable, "-S", "-B", "-c", LOAD, sysconfig.get_path("purelib")]
    subprocess.run(python, cwd=exported.folder, check=True)
    found = pd.read_csv(exported.folder / "found.csv", index_col=0)
    pd.testing.assert_frame_equal(found, exported.expected)


def test_it_holds_the_code_but_no_pickle_and_pins_only_what_it_needs(exported):
    files = {file.name for file in exported.model.rglob("*")}
    assert {"served_parts.py", "model.safetensors", "fastgrnn.py"} <= files
    assert not [name for name in files if name.endswith((".pkl", ".pt", ".lock", ".csv"))]
    lines = (exported.model / "requirements.txt").read_text().lower().splitlines()
    pins = dict(line.split("==") for line in lines)
    assert {"mlflow", "torch", "pyyaml"} <= pins.keys()
    assert not {"ray", "optuna", "experiment-orchestrator", "cloudpickle"} & pins.keys()
    assert all(version.replace(".", "").isalnum() for version in pins.values())


@pytest.fixture(scope="module")
def post(exported):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    serve = f"-m mlflow models serve -m model --env-manager local -h 127.0.0.1 -p {port}"
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    server = psutil.Popen(
        [sys.executable, *serve.split()], cwd=exported.folder, env=os.environ | {"PATH": path}
    )
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send(body, kind="application/json"):
        text = body if isinstance(body, str) else json.dumps(body)
        url = f"http://127.0.0.1:{port}/invocations"
        with client.open(urllib.request.Request(url, text.encode(), {"Content-Type": kind})) as got:
            return pd.DataFrame(json.load(got)["predictions"])

    try:
        while server.poll() is None:
            try:
                client.open(f"http://127.0.0.1:{port}/ping").close()
                break
            except OSError:
                time.sleep(0.2)
        yield send
    finally:
        processes = [*server.children(recursive=True), server] if server.poll() is None else []
        for process in processes:
            process.kill()
        server.wait()


def records(frame):
    return json.loads(frame.to_json(orient="records"))


@pytest.mark.parametrize("form", ["csv", "split", "records", "columns", "inputs", "instances"])
def test_the_server_answers_as_predict_does(exported, post, form):
    new = exported.new
    request = {
        "csv": (new.to_csv(index=False), "text/csv"),
        "split": [{"dataframe_split": json.loads(new.to_json(orient="split"))}],
        "records": [{"dataframe_records": records(new)}],
        "columns": [{"inputs": {name: [row[name] for row in records(new)] for name in new}}],
        "inputs": [{"inputs": records(new)}],
        "instances": [{"instances": records(new)}],
    }[form]
    pd.testing.assert_frame_equal(post(*request), exported.expected)


def test_single_rows_are_answered_even_where_a_whole_column_is_missing(exported, post):
    found = [post({"dataframe_records": [row]}) for row in records(exported.new)]
    pd.testing.assert_frame_equal(pd.concat(found, ignore_index=True), exported.expected, atol=1e-6)


def test_a_bad_request_is_told_what_is_wrong(exported, post):
    for rows, message in [
        (exported.new.drop(columns="age"), "no column 'age'"),
        (exported.new.assign(age=[1, 2, "old", 4, 5, 6]), "'old'"),
    ]:
        with pytest.raises(urllib.error.HTTPError) as refusal:
            post({"dataframe_records": records(rows)})
        assert refusal.value.code == 400
        assert message in json.load(refusal.value)["message"].rpartition("Error:")[2]
