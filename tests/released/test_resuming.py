"""Jobs that the release began end, on today's code, where the release would have ended them."""

import contextlib
import shutil
import sqlite3

import pytest
from mlflow import MlflowClient

import orchestrator
from tests.released.observations import command, outcome
from tests.released.recorded import assert_matches, assert_tpe_goes_on, recorded

_TABLES = ("experiments", "experiment_tags", "runs", "params", "tags", "metrics", "latest_metrics")


@pytest.fixture
def store(stored, empty_mlflow_store):
    """The release's MLflow records in a new store, since MLflow opens only its own schema."""
    file = shutil.copy(empty_mlflow_store, stored / "moved.db")
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        database.execute("ATTACH 'runs/mlflow.db' AS released")
        for table in _TABLES:
            new, old = (
                {row[1] for row in database.execute(f"PRAGMA {schema}.table_info({table})")}
                for schema in ("main", "released")
            )
            shared = ", ".join(f'"{column}"' for column in new & old)
            database.execute(
                f"REPLACE INTO {table} ({shared}) SELECT {shared} FROM released.{table}"
            )
        for table, column in {"experiments": "artifact_location", "runs": "artifact_uri"}.items():
            moved = f"replace({column}, '/project/', ?)"
            database.execute(f"UPDATE {table} SET {column} = {moved}", [f"{stored}/"])
    return f"sqlite:///{file}"


def resume(folder, store, *overrides):
    """Compares the job with the unbroken one. Returns the step at which each trial was taken up."""
    before, unbroken = recorded("status")[folder.name], recorded("unbroken")[folder.name]
    ended = [t["trial"] for t in before["trials"] if t["status"] in ("completed", "stopped")]
    files = [file for n in ended for file in folder.glob(f"trials/{n}/**/*.safetensors")]
    written = [file.stat().st_mtime_ns for file in files]

    command("resume", folder, "data.train=customers.csv", f"tracking.uri={store}", *overrides)

    found = outcome(folder)
    if folder.name == "killed_sweep":
        assert_tpe_goes_on(found, unbroken, begun=len(before["trials"]))
    else:
        assert_matches(found, unbroken)
    assert [file.stat().st_mtime_ns for file in files] == written
    assert_tracked(MlflowClient(store), orchestrator.status(folder), before, found)
    curves = {trial["trial"]: trial["curves"] for trial in found["trials"]}
    return {n: curve["resumed_at"][0][1] for n, curve in curves.items() if "resumed_at" in curve}


def assert_tracked(client, result, before, found):
    """The release's runs in MLflow go on, with one point for each step."""
    ids = [trial.mlflow_run_id for trial in result.trials]
    assert ids[: len(before["trials"])] == [trial["mlflow_run_id"] for trial in before["trials"]]
    assert result.mlflow["run_id"] == before["mlflow"]["run_id"]
    top = client.get_run(result.mlflow["run_id"]).info
    assert top.status == "FINISHED"
    assert {run.info.run_id for run in client.search_runs([top.experiment_id])} == {
        *ids,
        top.run_id,
    }
    for run_id, trial in zip(ids, found["trials"], strict=True):
        points = sorted([p.step, p.value] for p in client.get_metric_history(run_id, "val/loss"))
        assert_matches(points, trial["curves"]["val/loss"])
        status = {"completed": "FINISHED", "stopped": "KILLED"}[trial["status"]]
        assert client.get_run(run_id).info.status == status


def test_a_killed_run_with_its_own_code_and_an_ema(stored, store):
    folder = stored / "runs/killed_run"
    assert resume(folder, store, "data.test=new_customers.csv", "--in-process") == {0: 12}


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_a_killed_tpe_sweep_whose_prepared_data_is_gone(stored, store):
    shutil.rmtree(stored / "runs/.orchestrator-cache")
    victim = recorded("status")["killed_sweep"]["trials"][-1]["trial"]
    assert resume(stored / "runs/killed_sweep", store) == {victim: 5}


def test_a_finished_sweep_is_extended(stored, store):
    folder = stored / "runs/finished_sweep"
    resume(folder, store, "data.test=new_customers.csv", "sweep.trials=10", "--in-process")
    assert len(orchestrator.status(folder).trials) == 10
