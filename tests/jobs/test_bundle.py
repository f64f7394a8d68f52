"""What `submit` checks and packs before it talks to a cluster."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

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
    script = "from orchestrator import models; from orchestrator.config.shipped import *; "
    script += "print(models.__file__, find_experiment('fastgrnn'))"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=job, text=True).split()
    assert [path.startswith(str(job)) for path in found] == [True, True]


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
        ({}, ["RAY_AUTH_TOKEN", "me:***@"]),
    ],
)
def test_no_dashboard_or_no_token(tmp_path, environment, words):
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


def test_a_cluster_with_another_ray(monkeypatch, capsys):
    class Older:
        _server_ray_version = "2.40.0"

        def __init__(self, address):
            pass

    monkeypatch.setattr("orchestrator.jobs.submission.client.JobSubmissionClient", Older)
    assert run(["job", "status", "some", "--address", "127.0.0.1:1"]) == 2
    assert "runs Ray 2.40.0, and this package needs 2.61" in capsys.readouterr().err
