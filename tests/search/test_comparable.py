"""Every trial is judged on the same rows and targets."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from orchestrator import Experiment
from orchestrator.cli.main import run
from orchestrator.jobs.preflight import preflight
from orchestrator.search.start_from import read_start
from tests.runs.record import experiment_of
from tests.search.test_planner import RATES, bowl, play


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("orchestrator.jobs.job.Job.run", lambda *_: pytest.fail("it started"))
    values = np.random.default_rng(0).normal(3, 2, size=(300, 3))
    frame = pd.DataFrame(values, columns=["a", "b", "y"])
    for name, rows in {"rows": frame[:200], "few": frame[:100], "held": frame[200:]}.items():
        rows.to_csv(f"{name}.csv", index=False)
    Path("table.yaml").write_text("model: mlp\ndata: {train: rows.csv, target: y}\n")
    Path("series.yaml").write_text("model: ssm\ndata: {train: rows.csv, window: 8}\n")


def choice(key, values):
    return f"sweep.space={{{key}: {{choice: [{values}]}}}}"


@pytest.mark.parametrize(
    ("file", "overrides", "said"),
    [
        ("series", [choice("data.horizon", "1, 4")], "data.horizon cannot be swept"),
        ("table", [choice("data.validation", "0.1, 0.3")], "data.validation cannot be swept"),
        ("table", ["sweep.space={data.seed: {randint: [0, 9]}}"], "data.seed cannot be swept"),
        ("table", [choice("data.test", "0, 0.3")], "data.test cannot be swept"),
        ("table", [choice("data.target", "y, b")], "data.target cannot be swept"),
        ("table", [choice("data.group", "a, b")], "data.group cannot be swept"),
        ("table", [choice("data.train", "rows.csv, few.csv")], "data.train cannot be swept"),
        ("table", ["sweep.start_from={data.validation: 0.5}"], "data.validation cannot be swept"),
        (
            "table",
            [choice("train", "{loss: mae}, {loss: mse}")],
            "train.loss changes what val/loss",
        ),
        (
            "table",
            [choice("data", "{train: rows.csv, target: y}, {train: rows.csv, target: a}")],
            "data.target cannot be swept",
        ),
        (
            "table",
            [choice("data.train", "rows.csv, few.csv"), "data.validation=held.csv"],
            "data.train changes what val/loss measures",
        ),
        ("series", [choice("data.features", "[a], [a, b]")], "data.features cannot be swept"),
        ("series", [choice("data.normalize", "true, false")], "data.normalize changes what val/"),
        (
            "series",
            [choice("data.window", "4, 8"), "data.validation=held.csv"],
            "different validation rows or targets (96 and 92 rows",
        ),
    ],
)
def test_a_key_that_changes_the_problem_is_refused(capsys, file, overrides, said):
    assert run(["sweep", f"{file}.yaml", *overrides]) == 2
    assert said in " ".join(capsys.readouterr().err.split())
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("file", "overrides"),
    [
        ("table", [choice("data.features", "[a], [a, b]")]),
        ("table", [choice("data.normalize", "true, false")]),
        ("table", [choice("data.validation", "0.3")]),
        ("table", [choice("train", "{epochs: 1}, {epochs: 2}")]),
        (
            "table",
            [
                choice("data.train", "rows.csv, few.csv"),
                "data.validation=held.csv",
                "sweep.metric=val/mae",
            ],
        ),
        ("series", [choice("data.window", "4, 8, 16")]),
        (
            "table",
            [
                choice(
                    "data", "{train: few.csv, target: a}, {train: few.csv, target: a, stride: 1}"
                ),
                "sweep.space.train.epochs={choice: [1, 2]}",
            ],
        ),
        ("series", [choice("data.stride", "1, 2")]),
        ("series", [choice("data.features", "[y], [a, y]"), "data.target=y"]),
        ("series", [choice("data.normalize", "true, false"), "sweep.metric=val/mse"]),
    ],
)
def test_a_key_that_leaves_the_judged_rows_alone_is_swept(file, overrides):
    experiment = Experiment.from_file(f"{file}.yaml", overrides)
    assert preflight(experiment, "sweep") is experiment


def test_a_sweep_that_has_begun_goes_on_with_such_a_key():
    experiment = Experiment.from_file("series.yaml", [choice("data.horizon", "1, 4")])
    assert preflight(experiment, "sweep", format=2, new=False) is experiment


def test_scores_from_another_split_are_not_learnt_from(tmp_path):
    earlier, _ = play(tmp_path / "earlier", bowl, trials=5)
    sweep = {"space": RATES, "start_from": [str(tmp_path / "earlier")]}
    data = {"train": "builtin:digits", "validation": 0.5}
    start = read_start(experiment_of(data=data, sweep=sweep))
    assert start == {"first_draws": [earlier.ranked()[0].draw], "inherited": []}
