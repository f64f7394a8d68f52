"""Submitted jobs on a real cluster of several nodes, with their results in S3."""

import json
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

import orchestrator
from orchestrator.cli.main import run as main
from orchestrator.runs.journal import read_state
from orchestrator.storage import Folder
from tests.cluster.nodes import Nodes
from tests.jobs.project import Project, grid
from tests.manual import commands, make_data
from tests.waiting import wait_for

pytestmark = pytest.mark.ray

ON_CPUS = {"gpus_per_worker": 0}


@pytest.fixture(scope="module")
def nodes():
    nodes = Nodes()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in nodes.environment.items():
            if name.startswith("AWS_"):
                patch.setenv(name, value)
        try:
            nodes.add_head_and_s3()
            nodes.add(3)
            yield nodes
        finally:
            nodes.close()


@pytest.fixture
def project(tmp_path, empty_mlflow_store):
    project = Project(tmp_path / "project", empty_mlflow_store)
    yield project
    if project.folder.exists():
        project.let_go()  # or a test that failed would leave its job holding the shared nodes


def test_a_sweep_across_two_nodes_outlives_the_loss_of_one_and_a_stop(
    nodes, project, tmp_path, capsys
):
    hostile = 'it\'s "$(touch pwned)" `x`; & | *'
    sweep = grid("optimizer.lr", [1e-3, 0.05, 1e-4])
    settings = {"sweep": sweep, "scaling": ON_CPUS | {"workers": 2}, "tracking": {}}
    file = project.write(pause_at=7, pause_in=1, data={"test": "test.csv"}, **settings)
    out = nodes.s3("runs/first")
    at, mood = ["--address", nodes.dashboard], ["--env", "MOOD=a b"]
    arguments = ["sweep", file, f"model.tag={json.dumps(hostile)}", "--out", out, *mood]
    arguments += ["--priority", 3]
    job = nodes.run("submit", *at, "--no-wait", *arguments, ORCHESTRATOR_OWNER="a")[0].strip()
    project.wait_for_pause()
    assert orchestrator.status(out).status == "running"
    [listed] = json.loads(nodes.run("queue", *at, "--json")[0])
    assert (listed["owner"], listed["priority"], listed["slots"]) == ("a", 3, 1)
    (project.folder / "paused").unlink()
    nodes.kill(3)
    first = next(start["pid"] for start in project.starts() if start["rank"] == 0)
    project.let_go()
    nodes.add(4)
    wait_for(lambda: not psutil.pid_exists(first))
    (project.folder / "go").unlink()

    # The trial comes to the same step again on the new node, and there the job is stopped.
    project.wait_for_pause()
    assert nodes.run("job", "status", job, *at)[0] == "running\n"
    stopping = nodes.start("job", "stop", job, *at)
    wait_for(lambda: any("Writing checkpoints" in n for n in read_state(Folder.at(out)).notices))
    project.let_go()
    assert stopping.communicate(timeout=120)[0] == "stopped\n"
    assert "Writing checkpoints" in nodes.run("job", "logs", job, *at)[0]

    for name in ("net.py", "train.csv", "exp.yaml"):
        (project.folder / name).unlink()
    result = json.loads(
        nodes.run("submit", *at, "resume", out, "scaling.workers=1", "--json", *mood)[0]
    )
    assert [(t["status"], t["steps"]) for t in result["trials"]] == [("completed", 15)] * 3
    starts = project.starts()
    assert [start["step"] for start in starts if start["rank"] == 0] in (
        [0, 0, 5, 7, 0],
        [0, 0, 5, 8, 0],
    )
    assert {start["node"] for start in starts[:2]} == {"127.0.0.2", "127.0.0.3"}
    assert {start["node"] for start in starts[4:6]} == {"127.0.0.2", "127.0.0.4"}
    assert {start["mood"] for start in starts} == {"a b"}
    assert all("runtime_resources" in start["package"] for start in starts)
    run = Folder.at(out)
    assert run.read_json("best/model.json")["model"]["arguments"]["tag"] == hostile
    assert run.read_json("result.json") == result

    # All that follows has only the URI.
    rows = str(shutil.copy(project.folder / "test.csv", tmp_path))
    shutil.rmtree(project.folder)
    assert main(["evaluate", out, rows, "--json"]) == 0
    scored = json.loads(capsys.readouterr().out)
    assert scored["loss"] == pytest.approx(result["best"]["metrics"]["test/loss"], rel=1e-5)
    assert main(["predict", out, rows, "-o", str(tmp_path / "p.csv")]) == 0
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 42
    run.remove("report.html")
    assert main(["report", out]) == 0
    assert b"optimizer.lr" in run.read("report.html")
    (tmp_path / "m.db").write_bytes(run.read("mlflow.db"))
    client = MlflowClient(f"sqlite:///{tmp_path}/m.db")
    parent = client.get_run(result["mlflow"]["run_id"])
    assert [r.info.status for r in client.search_runs([parent.info.experiment_id])] == [
        "FINISHED"
    ] * 4
    assert Folder(nodes.s3(parent.info.artifact_uri[len("s3://bucket/") :])).exists(
        "best/model.json"
    )
    token = nodes.environment["RAY_AUTH_TOKEN"].encode()
    assert not any(token in run.read(name) for name in run.files())


def test_a_submitted_job_that_is_refused_gives_its_exit_code(nodes):
    arguments = ["train", "mlp", "scaling.workers=9", "tracking=false", "--out", nodes.s3("third")]
    assert "9 CPUs" in nodes.run("submit", "--address", nodes.dashboard, *arguments, code=2)[0]


def test_a_wrong_token_or_job(nodes, tmp_path):
    at, wrong = ["--address", nodes.dashboard], {"RAY_AUTH_TOKEN": "not-the-token"}
    assert "has no job" in nodes.run("job", "status", "none", *at, code=2)[1]
    joining = ["train", "mlp", "tracking=false", "--out", tmp_path / "run"]
    for arguments in (["job", "logs", "none", *at], joining):
        said = nodes.run(*arguments, code=2, **wrong)[1]
        assert "RAY_AUTH_TOKEN" in said and said.count("\n") == 1 and "not-the-token" not in said


def test_a_node_that_cannot_see_the_files(nodes, project, tmp_path):
    if subprocess.run(["unshare", "--mount", "--map-root-user", "true"]).returncode:
        pytest.skip("hiding a folder from one node needs a mount namespace")
    file = project.write(scaling=ON_CPUS, tracking=False)
    nodes.add(5, hide=tmp_path)
    try:
        said = nodes.run("train", file, "--out", nodes.s3("fourth"), code=2)[1]
        assert "data.train: the node 127.0.0.5 cannot see" in said and "shared storage" in said
        said = nodes.run("train", "mlp", "tracking=false", "--out", tmp_path / "run", code=2)[1]
        assert "--out: the node 127.0.0.5 cannot see" in said
    finally:
        nodes.kill(5)


def test_a_script_is_submitted_and_its_files_reach_the_bucket(nodes, tmp_path):
    project = shutil.copytree(Path(__file__).parents[2] / "examples/script", tmp_path / "project")
    out, settings = nodes.s3("runs/script"), ["scaling.gpus_per_worker=0", "tracking=false"]
    arguments = ["train", project / "experiment.yaml", *settings, "--out", out]
    job = nodes.run("submit", "--address", nodes.dashboard, "--no-wait", *arguments)[0].strip()
    shutil.rmtree(project)
    nodes.run("job", "logs", job, "--address", nodes.dashboard, "--follow")
    assert orchestrator.status(out).trials[0].steps == 9
    assert (Folder.at(out) / "best").files() == ["model.pt"]


def test_the_tutorials_job_is_submitted(nodes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_data()
    init, *_, submit, status = commands("docs/tutorial.md")
    ours = {"http://127.0.0.1:8265": nodes.dashboard, status[-1]: str(tmp_path / "run")}
    submit, status = ([ours.get(word, word) for word in words] for words in (submit, status))
    assert main(init) == 0
    nodes.run(*submit, "scaling.gpus_per_worker=0", "train.epochs=4")
    assert main(status) == 0
    assert orchestrator.status(tmp_path / "run").best.metrics["test/auc"] > 0.7
