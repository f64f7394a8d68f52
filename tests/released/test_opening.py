"""Runs and models that the release stored open today, and give the answers that they gave then."""

import json
import re
import subprocess
import sys
import tarfile

import mlflow.pyfunc
import pandas as pd
import pytest

import orchestrator
from tests.released.observations import NEW_DATA, columns, command, model_answers
from tests.released.recorded import ARCHIVE, FOLDER, assert_matches, recorded

each_run = pytest.mark.parametrize("name", recorded("status"))

FRESH_PROCESS = """
import sys, mlflow.pyfunc, pandas
model = mlflow.pyfunc.load_model("exported")
model.predict(pandas.read_csv("new_customers.csv"), {"embeddings": True}).to_parquet("out.parquet")
print(sys.modules["orchestrator"].__file__)
"""


@each_run
def test_status_is_what_it_was(stored, name):
    expected = recorded("status")[name] | {"folder": str(stored / "runs" / name)}
    assert_matches(json.loads(command("status", f"runs/{name}", "--json")), expected, tolerance=0)
    assert expected["status"] in command("status", f"runs/{name}").lower()


@each_run
def test_the_history_has_each_validation_once(stored, name):
    result = orchestrator.status(f"runs/{name}")
    history = result.history()
    assert not history.duplicated(["trial", "step", "metric"]).any()
    lowest = history[history["metric"] == "val/loss"].groupby("trial")["value"].min()
    trials = [trial for trial in recorded("status")[name]["trials"] if trial["metrics"]]
    assert dict(lowest) == {trial["trial"]: trial["metrics"]["val/loss"] for trial in trials}
    assert 0 < result.to_pandas()["seconds"].max() <= result.seconds


@each_run
def test_the_report_is_written_again(stored, name):
    page = stored / "runs" / name / "report.html"
    page.unlink(missing_ok=True)
    command("report", f"runs/{name}")
    loss = recorded("status")[name]["best"]["metrics"]["val/loss"]
    assert f"{loss:.4g}" in page.read_text()


@pytest.mark.parametrize("name", NEW_DATA)
def test_the_model_predicts_and_scores_as_it_did(stored, name):
    assert_matches(model_answers(stored, name), recorded("models")[name])


def test_the_commands_predict_and_evaluate(stored):
    expected = recorded("models")["finished_sweep"]
    command("predict", "runs/finished_sweep", "new_customers.csv", "-o", "out.csv")
    assert_matches(columns(pd.read_csv("out.csv")), expected["predictions"])
    scores = command("evaluate", "runs/finished_sweep", "new_customers.csv", "--json")
    assert_matches(json.loads(scores), expected["scores"])


def test_the_stored_settings_load(stored):
    for file in stored.glob("runs/*/experiment.yaml"):
        assert orchestrator.Experiment.from_file(file).name == file.parent.name
    winner = orchestrator.Experiment.from_file("runs/finished_sweep/winner.yaml")
    params = recorded("status")["finished_sweep"]["best"]["params"]
    assert winner.optimizer.lr == params["optimizer.lr"]


@pytest.mark.parametrize("exporter", ["the release", "today's code"])
def test_an_exported_model_runs_on_todays_package(stored, exporter):
    if exporter == "today's code":
        command("export", "runs/killed_run", "--format", "mlflow", "-o", "exported")
    model = mlflow.pyfunc.load_model("exported")
    frame = model.predict(pd.read_csv("new_customers.csv"), {"embeddings": True})
    assert_matches(columns(frame), recorded("models")["killed_run"]["predictions"])
    assert sys.modules["orchestrator"] is orchestrator
    files = [getattr(m, "__file__", "") for n, m in sys.modules.items() if "orchestrator." in n]
    assert not [file for file in files if str(file).startswith(str(stored / "exported" / "code"))]


def test_the_exported_model_runs_on_its_own_copy_of_the_package(stored):
    done = subprocess.run([sys.executable, "-c", FRESH_PROCESS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == str(stored / "exported/code/orchestrator/__init__.py")
    expected = recorded("models")["killed_run"]["predictions"]
    assert_matches(columns(pd.read_parquet("out.parquet")), expected)


def test_the_fixtures_hold_no_path_of_the_machine_that_made_them():
    contents = {file.name: file.read_bytes() for file in FOLDER.glob("*.json")}
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            assert not (member.uname or member.gname or member.linkname), member.name
            if member.isfile():
                contents[member.name] = archive.extractfile(member).read()
    assert b"/project/runs" in contents["runs/mlflow.db"]
    outside = re.compile(rb"/(tmp|home|root|work|Users|var|opt|usr|mnt|srv)/|/site-packages/")
    assert [name for name, content in contents.items() if outside.search(content)] == []


def test_the_runs_are_listed_and_compared(stored):
    expected = {
        str(stored / "runs" / name): (was["status"], was["best"]["metrics"]["val/loss"])
        for name, was in recorded("status").items()
    }
    listed = json.loads(command("runs", "--json"))
    assert {entry["folder"]: (entry["status"], entry["score"]) for entry in listed} == expected
    table, page = command("compare", *expected, "-o", "all.html"), stored / "all.html"
    for _, loss in expected.values():
        assert f"{loss:.4g}" in table and f"{loss:.4g}" in page.read_text()
