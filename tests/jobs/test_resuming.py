"""What a resume takes up, and what it leaves alone. No job here gets as far as Ray."""

import json
import math
import shutil

import pytest
import torch

import orchestrator
from orchestrator import Experiment, InputError
from orchestrator.cli.main import run
from orchestrator.jobs.resuming import continued_experiment
from orchestrator.runs.journal import Journal, read_state
from orchestrator.storage import Folder
from tests.runs.record import begin_trial, end_trial, record_opening

NET = """
import torch

def Net(data, weights=None, cap=None, act=None):
    return torch.nn.Linear(data.input_shape[0], data.output_size)
"""


@pytest.fixture
def begin(tmp_path, monkeypatch):
    """Starts a job that is interrupted at once, and returns a journal to add to its story."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    def begin(start=orchestrator.train, **settings):
        given = {"model": "net.py:Net", "data": {"train": "builtin:wine"}, "tracking": False}
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("orchestrator.jobs.execution.Execution.run", interrupt)
            start(Experiment.from_dict(given | settings), "run", quiet=True)
        return Journal(Folder.at("run"), read_state(Folder.at("run")))

    return begin


def continued(*overrides, folder="run"):
    return continued_experiment(read_state(Folder.at(folder)), Folder.at(folder), overrides, {})


def test_a_refused_resume_leaves_the_job_and_its_code_as_they_were(begin, tmp_path, capsys):
    journal = begin(orchestrator.sweep, sweep={"trials": 2})
    for number in range(2):
        begin_trial(journal, number)
    journal.record("failed", trial="0", error="a worker died", cause="machine")
    end_trial(journal, 1)
    journal.record("won", trial="1")
    journal.record("closed", status="finished", error=None)
    journal.close()
    before = orchestrator.status("run"), (tmp_path / "run/experiment.yaml").read_text()
    (tmp_path / "net.py").write_text(NET + "# edited")

    assert run(["resume", "run", "sweep.trials=9", "--address", "ray://typo", "--json"]) == 2

    assert not capsys.readouterr().out
    assert (orchestrator.status("run"), (tmp_path / "run/experiment.yaml").read_text()) == before
    assert continued().sweep.trials == 2
    assert [file.read_text() for file in tmp_path.glob("run/code/**/net.py")] == [NET]


def test_a_job_that_an_unforeseen_error_ends_still_prints_its_json(begin, monkeypatch, capsys):
    begin().close()
    monkeypatch.setattr("orchestrator.jobs.execution.Execution.run", lambda *_, **__: 1 / 0)
    assert run(["resume", "run", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["status"] == "failed"


def test_arguments_that_json_would_change_come_back_the_same(begin):
    arguments = {"weights": {0: 1.0, 1: 5.0}, "cap": math.inf, "act": torch.nn.GELU}
    begin(model={"name": "net.py:Net", **arguments}).close()
    assert continued().model.arguments == arguments


def test_an_argument_that_cannot_come_back_is_named(begin):
    begin(model={"name": "net.py:Net", "act": torch.nn.GELU()}).close()
    with pytest.raises(InputError, match=r"model\.act was a Python object"):
        continued()


def test_a_spent_budget_refuses_more_trials(begin):
    begin(orchestrator.sweep, sweep={"trials": 2, "time_budget": 1e-6}).close()
    with pytest.raises(InputError, match=r"sweep\.time_budget"):
        continued("sweep.trials=3")
    assert continued("sweep.trials=3", "sweep.time_budget=1h").sweep.trials == 3


def test_the_data_and_the_store_inside_a_folder_move_with_it(begin, tmp_path):
    (tmp_path / "run/inputs").mkdir(parents=True)
    (tmp_path / "run/inputs/rows.csv").write_text("a,y\n" + "1,p\n2,q\n" * 20)
    data = {"train": "run/inputs/rows.csv", "target": "y"}
    journal = begin(data=data)
    settings = journal.state.settings | {"tracking": {"uri": f"sqlite:///{tmp_path}/run/mlflow.db"}}
    folder = journal.state.folder
    record_opening(journal, settings, folder=folder, planned=1, tracking_uri=None)
    journal.close()
    (tmp_path / "run/experiment.yaml").unlink()
    shutil.move("run", "fetched")
    moved = continued(folder="fetched")
    assert moved.data.train == f"{tmp_path}/fetched/inputs/rows.csv"
    assert moved.tracking.uri == f"sqlite:///{tmp_path}/fetched/mlflow.db"
