"""Mistakes that end a command with exit code 2 before Ray starts."""

import subprocess
import sys

import pytest

from orchestrator.cli.main import run
from tests.runs.record import experiment_of, open_journal


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("orchestrator.jobs.job.Job.run", lambda *_: pytest.fail("it started"))
    (tmp_path / "rows.csv").write_text("a,price\n" + "".join(f"{i},{i / 7}\n" for i in range(50)))
    (tmp_path / "e.yaml").write_text("model: mlp\ndata: {train: rows.csv, target: price}\n")

    def refused(*arguments):
        assert run(list(arguments)) == 2
        said = capsys.readouterr()
        assert not said.out and "Traceback" not in said.err
        assert not (tmp_path / "runs").exists()
        return said.err

    return refused


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("sweep.space.optimizer.lrr={choice: [1]}", ["optimizer.lrr", "'lr'"]),
        ("sweep.space.model.hiden_size={choice: [1]}", ["model.hiden_size", "'hidden_size'"]),
        ("sweep.space.train.batch_size={randint: [0, 4]}", ["train.batch_size=0"]),
        ("sweep.space.schedule.min_lr={choice: [0.1]}", ["schedule.min_lr", "no effect"]),
        ("sweep.space={}", ["nothing to search"]),
        ("sweep.metric=val/los", ["sweep.metric", "'val/loss'"]),
        ("optimizer={name: torch.optim.RMSprop, centered: no}", ["optimizer.centered", "false"]),
        ("model={name: trm, stablemax: off}", ["model.stablemax", "Write false"]),
        ("sweep.metric=val/accuracy", ["sweep.metric", "val/accuracy"]),
        ("sweep.space.train.batch_size={loguniform: [16, 256]}", ["train.batch_size=92."]),
        ("sweep.space.model.hidden_size={uniform: [16, 256]}", ["model.hidden_size", "randint"]),
        ("data.train=row.csv", ["row.csv"]),
        ("data.target=prize", ["prize", "'price'"]),
        ("data.validation=0", ["data.validation"]),
        ("model=net.py:Net", ["model: ", "net.py"]),
        ("schedule=rates.py:mine", ["schedule.name", "rates.py"]),
        ("train.init_from=nowhere", ["train.init_from", "nowhere"]),
        ("train.epochs", ["key=value"]),
    ],
)
def test_a_wrong_override_is_named_before_ray_starts(refused, override, words):
    said = refused("sweep", "e.yaml", override)
    assert all(word in said for word in words), said


def test_a_swept_loss_cannot_be_ranked_by_the_loss(refused):
    said = refused("sweep", "e.yaml", "sweep.space.train.loss={choice: [mse, mae]}")
    assert "train.loss" in said and "sweep.metric" in said


@pytest.mark.parametrize("uri", ["file:./mlruns", "file:///tmp/mlruns", "mlruns"])
def test_an_mlflow_file_store_is_refused(refused, monkeypatch, uri):
    assert "sqlite:///" in refused("train", "e.yaml", f"tracking.uri={uri}")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert "MLFLOW_TRACKING_URI" in refused("train", "e.yaml")


def test_a_folder_that_holds_a_run_is_left_as_it_is(refused, tmp_path):
    open_journal(tmp_path / "old", experiment_of()).close()
    before = {path: path.read_bytes() for path in (tmp_path / "old").rglob("*.*")}
    assert "resume" in refused("train", "e.yaml", "--out", "old")
    assert {path: path.read_bytes() for path in (tmp_path / "old").rglob("*.*")} == before


def test_the_users_own_files_are_not_written_over(refused, tmp_path):
    (tmp_path / "experiment.yaml").write_text("mine")
    assert "overwrite its experiment.yaml" in refused("train", "e.yaml", "--out", ".")


def test_a_model_file_that_cannot_be_imported_shows_its_own_line(refused, tmp_path):
    (tmp_path / "net.py").write_text("import torch\nimport no_such_module\n")
    said = refused("train", "e.yaml", "model=net.py:Net")
    assert 'net.py", line 2' in said and "no_such_module" in said and "importlib" not in said


@pytest.mark.parametrize("command", ["resume", "status"])
def test_a_folder_without_a_run_is_refused_and_not_created(refused, tmp_path, command):
    assert "no run in" in refused(command, "nothing")
    assert not (tmp_path / "nothing").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("model.hidden_size=7", "model.hidden_size from None to 7"),
        ("optimizer.lr=0.5", "optimizer.lr from 0.001 to 0.5"),
        ("train.epochs=11", "train.epochs from 10 to 11"),
        ("sweep.asha=false", "sweep.asha"),
    ],
)
def test_a_resume_may_not_change_the_mathematics(refused, tmp_path, change, words):
    open_journal(tmp_path / "old", experiment_of()).close()
    assert words in refused("resume", "old", change)


def test_an_edit_of_the_resolved_file_may_not_change_the_mathematics(refused, tmp_path):
    open_journal(tmp_path / "old", experiment_of()).close()
    text = "model: {name: mlp, dropout: 0.5}\ndata: {train: builtin:digits}\n"
    (tmp_path / "old" / "experiment.yaml").write_text(text)
    assert "model.dropout" in refused("resume", "old")


@pytest.mark.parametrize(
    "arguments", [["--help"], ["status", "."], ["sweep", "fastgrnn", "train.epoch=1"]]
)
def test_quick_answers_load_no_heavy_library(tmp_path, arguments):
    script = f"""
import sys
from orchestrator.cli.main import run
run({arguments})
print(sorted({{"torch", "ray", "mlflow", "pandas", "pyarrow"}} & set(sys.modules)))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.stdout.splitlines()[-1] == "[]"


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (
            "sweep: {space: {optimizer: {choice: [adamw, {name: sgd, momentum: {uniform: [0.5, 1]}}]}}}",  # noqa: E501
            "optimizer.momentum is {'uniform': [0.5, 1]}, but a range is drawn only",
        ),
        (
            "sweep: {space: {model.dropout: {choice: [0, {uniform: [0.1, 0.5]}]}}}",
            "model.dropout is {'uniform'",
        ),
        (
            "sweep: {search: grid, space: {data.seed: {randint: [1, 1000000000]}}}",
            "1,000,000,000 points, and the limit is 1,000,000",
        ),
    ],
)
def test_a_space_that_cannot_be_searched_is_refused_at_check(refused, tmp_path, more, words):
    (tmp_path / "f.yaml").write_text((tmp_path / "e.yaml").read_text() + more)
    assert words in refused("check", "f.yaml")


def test_code_in_the_wrong_place_is_told_what_to_write(refused, tmp_path):
    (tmp_path / "own.py").write_text("def rows(path, *more, seed=0): ...")
    assert "`model: own.py:YourClass`" in refused("sweep", "own.py")
    assert "{name: FILE.py:rows, path: …}" in refused("check", "e.yaml", "data.train=own.py:rows")
