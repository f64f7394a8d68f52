"""Which store a job records in, and stores that another MLflow has written."""

import contextlib
import json
import os
import shutil
import sqlite3
import threading

import pytest
from mlflow import MlflowClient

from orchestrator import InputError, RunError
from orchestrator.cli.main import run
from orchestrator.config.scaling import TrackingConfig
from orchestrator.storage import Folder
from orchestrator.tracking import schema
from orchestrator.tracking.remote_sqlite import RemoteSqlite
from orchestrator.tracking.ui import ui_command
from orchestrator.tracking.uri import is_own_store, tracking_uri
from tests.tracking.test_mlflow import runs_of
from tests.waiting import free_port

ARN = "arn:aws:sagemaker:us-west-2:123456789012:mlflow-tracking-server/team"
SCRIPT = """
import json, os
from orchestrator import trial
with open("seen.json", "w") as file:
    json.dump(sorted(os.environ), file)
trial.report({"val/loss": 0.25})
"""
PLUGIN = """
import os

def open_store(store_uri, artifact_uri):
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    assert store_uri.startswith("arn:aws:") and os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] == "15"
    return SqlAlchemyStore(os.environ["BEHIND_THE_ARN"], os.path.abspath("artifacts"))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "job.yaml").write_text("name: job\nrun: train.py\n")
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def old_store(tmp_path_factory):
    """Set up by MLflow's migrations, without the last five. It has one experiment."""
    import sqlalchemy
    from alembic import command
    from mlflow.store.db.utils import _get_alembic_config
    from mlflow.store.tracking.dbmodels.initial_models import Base

    file = tmp_path_factory.mktemp("old") / "mlflow.db"
    engine = sqlalchemy.create_engine(f"sqlite:///{file}")
    Base.metadata.create_all(engine)
    with engine.begin() as connection:
        config = _get_alembic_config(str(engine.url))
        config.attributes["connection"] = connection
        command.upgrade(config, schema._revisions()[5])
    engine.dispose()
    with contextlib.closing(sqlite3.connect(file)) as database:
        add_experiment(database, "earlier")
    return file


def add_experiment(database, name):
    with database:
        columns = "name, lifecycle_stage, artifact_location"
        database.execute(f"INSERT INTO experiments ({columns}) VALUES (?, 'active', '')", [name])


def dump(file):
    with contextlib.closing(sqlite3.connect(file)) as database:
        return list(database.iterdump())


def train(*words):
    return run(["train", "job.yaml", "--in-process", "--out", "runs/a", *words])


def test_our_own_older_store_is_backed_up_and_upgraded(project, old_store, capsys):
    file = shutil.copy(old_store, project / "runs" / "mlflow.db")
    (project / "runs" / "mlflow.db.backup-1").write_text("an earlier backup")
    assert train() == 0
    assert runs_of(f"sqlite:///{file}", "job")["a"].data.metrics["val/loss"] == 0.25
    assert MlflowClient(f"sqlite:///{file}").get_experiment_by_name("earlier")
    assert dump(project / "runs" / "mlflow.db.backup-2") == dump(old_store)
    assert (project / "runs" / "mlflow.db.backup-1").read_text() == "an earlier backup"
    for name in ("mlflow.db", "mlflow.db.backup-2", "mlflow-artifacts"):
        assert not (project / "runs" / name).stat().st_mode & 0o007
    assert "Upgraded the MLflow store" in "".join(capsys.readouterr())


def test_an_upgrade_for_the_ui_loses_nothing_of_a_job_that_is_writing(project, old_store):
    file = shutil.copy(old_store, project / "runs" / "mlflow.db")
    written, done = [], threading.Event()

    def write():
        with contextlib.closing(sqlite3.connect(file, timeout=120)) as database:
            while not done.wait(0.05):
                add_experiment(database, name := f"meanwhile-{len(written)}")
                written.append(name)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        ui_command(None, free_port())
    finally:
        done.set()
        writer.join()
    found = {each.name for each in MlflowClient(f"sqlite:///{file}").search_experiments()}
    assert written and found >= {"earlier", *written}


def test_a_migration_that_fails_leaves_the_store_as_it_was(project, old_store, monkeypatch):
    def fail_halfway(copy, file):
        copy.write_bytes(b"")
        raise RunError("No.")

    file = shutil.copy(old_store, project / "runs" / "mlflow.db")
    monkeypatch.setattr(schema, "_migrate", fail_halfway)
    with pytest.raises(RunError, match="No"):
        schema.ensure_current(f"sqlite:///{file}", None)
    assert file.read_bytes() == old_store.read_bytes()


def test_a_store_in_a_bucket_gets_its_backup_there(
    writable_bucket, old_store, empty_mlflow_store, monkeypatch
):
    monkeypatch.setattr(schema, "_migrate", lambda copy, _: shutil.copy(empty_mlflow_store, copy))
    shutil.copy(old_store, writable_bucket / "mlflow.db")
    RemoteSqlite("s3://bucket/mlflow.db").save()
    assert dump(writable_bucket / "mlflow.db.backup-1") == dump(old_store)
    assert dump(writable_bucket / "mlflow.db") == dump(empty_mlflow_store)


def test_another_older_store_is_left_alone_and_the_remedy_is_shown(project, old_store, capsys):
    file = shutil.copy(old_store, project / "team.db")
    assert train(f"tracking.uri=sqlite:///{file}") == 0
    assert f"mlflowdbupgradesqlite:///{file}" in "".join("".join(capsys.readouterr()).split())
    assert file.read_bytes() == old_store.read_bytes()


def test_mlflows_own_remedy_is_not_cut(project, old_store, capsys):
    file = shutil.copy(old_store, project / "team.db")
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        for table in {*tables_of_mlflow()} - {*tables_in(database)}:
            database.execute(f"CREATE TABLE {table} (id)")  # or it would migrate by itself
    assert train(f"tracking.uri=sqlite+pysqlite:///{file}") == 0
    said = " ".join("".join(capsys.readouterr()).split())
    assert "mlflow db upgrade" in said and "not answering" not in said


def tables_of_mlflow():
    import mlflow.store.db.utils  # noqa: F401  It declares them.
    from mlflow.store.db.base_sql_model import Base

    return Base.metadata.tables


def tables_in(database):
    return [name for (name,) in database.execute("SELECT name FROM sqlite_master")]


def test_a_store_of_a_newer_mlflow_is_never_touched(project, empty_mlflow_store):
    file = shutil.copy(empty_mlflow_store, project / "runs" / "mlflow.db")
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = 'f0f0f0f0f0f0'")
    before = file.read_bytes()
    with pytest.raises(InputError, match=r"newer MLflow.*pip install --upgrade mlflow"):
        ui_command(None, free_port())
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("store", "own"),
    [
        ("elsewhere/runs/mlflow.db", True),
        ("elsewhere/runs/a/mlflow.db", True),
        ("runs/mlflow.db", True),
        ("elsewhere/mlflow.db", False),
        ("team/runs/mlflow.db", False),
    ],
)
def test_which_stores_are_ours(project, store, own):
    assert is_own_store(f"sqlite:///{project / store}", Folder.at("elsewhere/runs/a")) is own


@pytest.mark.parametrize(
    "uri", [ARN, "azureml://x/y", "databricks", "databricks://me", "postgresql+psycopg://db/m"]
)
def test_a_scheme_is_for_mlflow_to_judge(uri):
    assert tracking_uri(TrackingConfig(uri=uri)) == uri


@pytest.mark.parametrize(
    ("uri", "said"),
    [
        ("file:///tmp/mlruns", "a file store"),
        ("./mlruns", "a file store"),
        ("localhost:5000", "Write http://localhost:5000"),
        ("127.0.0.1:5000", "Write http://127.0.0.1:5000"),
    ],
)
def test_what_mlflow_would_refuse_is_refused_at_once(project, monkeypatch, capsys, uri, said):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert train() == 2
    assert said in capsys.readouterr().err


def test_a_file_store_is_taken_where_mlflow_takes_it(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    assert tracking_uri(TrackingConfig(uri="mlruns")) == (project / "mlruns").as_uri()


def test_a_plugin_gets_the_record_and_our_timeout_but_the_script_does_not(
    project, empty_mlflow_store, monkeypatch
):
    package = project / "site" / "arn_plugin-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: arn-plugin\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[mlflow.tracking_store]\narn = arn:open_store\n")
    (project / "site" / "arn.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(project / "site")
    behind = f"sqlite:///{shutil.copy(empty_mlflow_store, project / 'behind.db')}"
    monkeypatch.setenv("BEHIND_THE_ARN", behind)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", ARN)
    before = set(os.environ)
    assert train() == 0
    assert runs_of(behind, "job")["a"].data.metrics["val/loss"] == 0.25
    added = set(json.loads((project / "runs/a/best/seen.json").read_text())) - before
    assert not [name for name in added if name.startswith("MLFLOW")]


def test_a_scheme_whose_plugin_is_missing_says_so(project, capsys):
    assert train(f"tracking.uri={ARN}") == 0
    assert "Install the MLflow plugin for arn" in " ".join("".join(capsys.readouterr()).split())


def test_a_slurm_job_has_a_store_of_its_own_which_ui_and_resume_find(
    project, monkeypatch, sidecars_in_thread
):
    with monkeypatch.context() as allocation:
        allocation.setenv("SLURM_JOB_ID", "7")
        assert train() == 0
    (project / "runs" / "a").rename(project / "moved")
    own = f"sqlite:///{project}/moved/mlflow.db"
    assert f"--backend-store-uri={own}" in ui_command("moved", free_port())
    assert run(["resume", "moved"]) == 0
    [recorded] = runs_of(own, "job").values()
    assert (recorded.info.status, recorded.data.metrics["val/loss"]) == ("FINISHED", 0.25)
    assert list(project.rglob("*.db")) == [project / "moved" / "mlflow.db"]
