"""What `submit` checks and packs before it talks to a cluster."""

import http.server
import json
import os
import subprocess
import sys
import threading
import tomllib
import zipfile
from pathlib import Path
from unittest import mock

import pytest
from packaging.requirements import Requirement

from orchestrator import Experiment
from orchestrator.cli.main import run
from orchestrator.jobs.submission.bundle import Bundle
from orchestrator.storage import Folder
from tests.waiting import free_port


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name in ("data/a.csv", "data/b.csv", "data/notes.txt"):
        (tmp_path / name).write_text("x,y\n1,a\n2,b\n")
    for name in (".gitignore", "data/.gitignore"):
        (tmp_path / name).write_text("*.csv\n")
    (tmp_path / "net.py").write_text("from blocks import Net\n")
    (tmp_path / "blocks.py").write_text("from torch.nn import Identity as Net\n")
    (tmp_path / "secrets.py").write_text("")
    (tmp_path / "e.yaml").write_text("model: net.py:Net\ndata: {train: 'data/*.csv', target: y}\n")
    return tmp_path


def test_the_archive_has_ignored_data_the_imported_code_and_this_package(folder):
    bundle = Bundle()
    settings = bundle.take(Experiment.from_file("e.yaml")._json(), Folder("s3://b/run?region=x"))
    bundle.write(folder / "job.zip", {"settings": settings})
    zipfile.ZipFile(folder / "job.zip").extractall(folder / "unpacked")
    job = folder / "unpacked"

    assert json.loads((job / "request.json").read_text()) == {"settings": settings}
    assert settings["data"]["train"] == "s3://b/run/inputs/0/*.csv?region=x"
    assert sorted(path.name for path in (job / "inputs" / "0").iterdir()) == ["a.csv", "b.csv"]
    model = job / settings["model"]["name"].removesuffix(":Net")
    assert sorted(path.name for path in model.parent.iterdir()) == ["blocks.py", "net.py"]
    script = "from orchestrator import models; from orchestrator.config.paths import *; "
    script += "print(models.__file__, find_experiment('fastgrnn'))"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=job, text=True).split()
    assert [path.startswith(str(job)) for path in found] == [True, True]


def test_a_job_learns_the_clusters_python_and_keeps_its_sitecustomize(folder):
    Bundle().write(folder / "job.zip", {})
    zipfile.ZipFile(folder / "job.zip").extractall(folder / "job")
    (folder / "sitecustomize.py").write_text("print('theirs')\n")
    script = "import os; os.system('echo $ORCHESTRATOR_JOB_PYTHON')"
    path = {"PYTHONPATH": os.pathsep.join([str(folder / "job"), str(folder)])}
    said = subprocess.check_output([sys.executable, "-uc", script], env=path, text=True)
    assert said.splitlines() == ["theirs", sys.executable]


def test_of_a_teachers_run_only_the_model_and_the_code_are_shipped(folder):
    for name in ("best/model.json", "best/model.safetensors", "code/index.json", "last/model.json"):
        Folder.at("big").write(name, b"")
    bundle = Bundle()
    bundle.take({"train": {"distill": {"teacher": str(folder / "big")}}}, Folder("/out"))
    bundle.write(folder / "job.zip", {})
    names = zipfile.ZipFile(folder / "job.zip").namelist()
    shipped = sorted(n.removeprefix("inputs/0/big/") for n in names if n.startswith("inputs/"))
    assert shipped == ["best/model.json", "best/model.safetensors", "code/index.json"]


def test_what_the_cluster_has_is_not_shipped(folder):
    bundle = Bundle(shared=["/mnt/data"])
    experiment = Experiment.from_file("e.yaml", ["data.train=/mnt/data/big.parquet"])
    assert (
        bundle.take(experiment._json(), Folder("/out"))["data"]["train"] == "/mnt/data/big.parquet"
    )
    assert bundle.reads_elsewhere


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], ["--out", "outlive"]),
        (["--out", "runs/here"], ["--out", "outlive"]),
        (["--out", "/x", "train.epoch=1"], ["train.epoch"]),
        (["--out", "/x", "data.target=z"], ["'z'"]),
        (["--out", "/x", "data.train=/mnt/none.csv"], ["/mnt/none.csv", "--shared"]),
        (["--out", "/x", "data.train=huge.csv"], ["huge.csv", "takes 95", "URI"]),
        (["--out", "/x", "--env", "TOKEN"], ["NAME=VALUE"]),
    ],
)
def test_mistakes_get_one_line(folder, capsys, arguments, words):
    with (folder / "huge.csv").open("wb") as file:
        file.truncate(200 * 2**20)
    address = f"http://me:hunter2@127.0.0.1:{free_port()}"
    assert run(["submit", "--address", address, "train", "e.yaml", *arguments]) == 2
    said = capsys.readouterr().err
    assert all(word in said for word in words) and said.count("\n") == 1, said


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        ({"RAY_AUTH_TOKEN": "0" * 32}, ["No Ray dashboard answers", "8265", "me:***@"]),
        ({"RAY_AUTH_MODE": "disabled"}, ["No Ray dashboard answers"]),
        ({"RAY_AUTH_MODE": "token"}, ["No Ray dashboard answers", "me:***@"]),
    ],
)
def test_no_dashboard(tmp_path, environment, words):
    """In a process of its own, because Ray reads the token once."""
    address = f"http://me:hunter2@127.0.0.1:{free_port()}"
    others = {name: value for name, value in os.environ.items() if "RAY_AUTH" not in name}
    done = subprocess.run(
        [sys.executable, "-m", "orchestrator", "job", "status", "some", "--address", address],
        env=others | {"HOME": str(tmp_path)} | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and done.stderr.count("\n") == 1, done.stderr
    assert all(word in done.stderr for word in words), done.stderr


class Dashboard(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != "Bearer secret":
            self.send_error(401)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"ray_version": self.server.ray_version}).encode())

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize("version", ["2.9.3", "2.58.1", "2.59.0", "2.100.0", "3.0.0.dev0"])
@pytest.mark.parametrize("variable", ["RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"])
def test_only_a_cluster_outside_the_declared_range_is_refused(
    tmp_path, monkeypatch, capsys, version, variable
):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (declared,) = [r for r in map(Requirement, project["dependencies"]) if r.name == "ray"]
    (tmp_path / "token").write_text("secret\n")
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "token") if "PATH" in variable else "secret")
    jobs = mock.Mock(**{"get_job_logs.return_value": "the log"})
    client = mock.Mock(return_value=jobs)
    monkeypatch.setattr("orchestrator.jobs.submission.client.JobSubmissionClient", client)
    with http.server.HTTPServer(("127.0.0.1", 0), Dashboard) as server:
        server.ray_version = version
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            code = run(["job", "logs", "some", "--address", f"127.0.0.1:{server.server_port}"])
        finally:
            server.shutdown()
    said = capsys.readouterr()
    if declared.specifier.contains(version, prereleases=True):
        assert (code, said.out) == (0, "the log\n")
        assert client.call_args.kwargs == {"headers": {"Authorization": "Bearer secret"}}
    else:
        assert code == 2 and said.err.count("\n") == 1
        assert f"runs Ray {version}, and this package needs ray>=2.59,<3" in said.err
