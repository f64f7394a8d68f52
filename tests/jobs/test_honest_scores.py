"""Through the command: a score is one that new data would give, or the job is refused."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from orchestrator.cli.main import run


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(line, status=0):
        code = run(line.split())
        said = " ".join("".join(capsys.readouterr()).split())
        assert code == status, said
        return said

    return call


def data_settings():
    return yaml.safe_load(Path("experiment.yaml").read_text())["data"]


def train(command, overrides):
    said = command(f"train experiment.yaml --in-process --out run tracking=false {overrides}")
    return said, json.loads(Path("run/result.json").read_text())


def test_coin_flips_of_patients_score_as_coin_flips(command):
    random = np.random.default_rng(0)
    who = np.repeat(np.arange(150), 8)
    values = random.normal(size=(150, 6))[who] + random.normal(0, 0.05, (1200, 6))
    frame = pd.DataFrame(values, columns=list("abcdef"))
    frame.assign(patient_id=who, ill=random.integers(2, size=150)[who]).to_csv("v.csv", index=False)
    command("init v.csv --target ill data.test=0.2")
    assert (data_settings()["split"], data_settings()["group"]) == ("auto", "patient_id")
    line = "Split by 'patient_id': the rows of each of its 150 values stay together."
    assert command("check experiment.yaml").count(line) == 1
    said, result = train(command, "train.epochs=6")
    assert line in said
    assert result["best"]["metrics"]["test/auc"] < 0.75


def test_a_drifting_target_is_scored_on_the_latest_days(command):
    random = np.random.default_rng(0)
    dates, sales = pd.date_range("2022-01-01", periods=400), np.arange(400) / 10
    frame = pd.DataFrame({"day": dates, "price": random.normal(size=400), "sales": sales})
    frame.to_csv("sales.csv", index=False)
    command("init sales.csv --target sales data.test=0.1")
    assert (data_settings()["split"], data_settings()["time"]) == ("time", "day")
    assert "Not split" in command("check experiment.yaml data.validation=0 data.test=0")
    frame[360:].to_csv("latest.csv", index=False)
    said, result = train(command, "train.epochs=2")
    assert "Split by time in 'day': the latest rows are held out, from 2022-10-08 on." in said
    scores = json.loads(command("evaluate run latest.csv --json"))
    assert result["best"]["metrics"]["test/mse"] == pytest.approx(scores["mse"], 1e-4)


def rare_class(dated=False):
    values = np.random.default_rng(0).normal(size=(60, 2))
    frame = pd.DataFrame(values, columns=["a", "b"]).assign(status=["yes"] * 3 + ["no"] * 57)
    if dated:
        frame["date"] = pd.date_range("2022-01-01", periods=60)
    frame.assign(household_id=np.arange(60) // 3).to_csv("rows.csv", index=False)
    settings = {"model": "mlp", "data": {"train": "rows.csv", "target": "status"}}
    settings |= {"train": {"epochs": 1, "metric": "val/auc"}, "tracking": False}
    Path("experiment.yaml").write_text(json.dumps(settings))


@pytest.mark.parametrize("how", ["check", "train --in-process --out run"])
def test_a_class_with_fewer_rows_than_folds_is_refused_for_auc(command, how):
    rare_class()
    said = command(f"{how} experiment.yaml data.folds=5 data.split=random", status=2)
    assert "'yes' has 3 rows for 5 folds" in said
    assert not list(Path().glob("run/**/*.safetensors"))
    command("check experiment.yaml data.folds=3 data.split=random")
    command("check experiment.yaml data.folds=5 data.split=random train.metric=val/loss")


@pytest.mark.parametrize(("dated", "split"), [(False, "by 'household_id'"), (True, "by time")])
def test_a_validation_of_one_class_is_refused_for_auc(command, dated, split):
    rare_class(dated)
    said = command("check experiment.yaml", status=2)
    assert "data.validation has no row of the class 'yes'" in said and split in said


def test_one_bad_cell_is_named_and_makes_no_text_model(command):
    random = np.random.default_rng(0)
    words = random.choice(["panel", "oak", "left", "valve", "round", "red"], (200, 4))
    frame = pd.DataFrame({"part": [f"{' '.join(row)} no {n}" for n, row in enumerate(words)]})
    frame = frame.assign(weight=random.normal(30, 4, 200).round(1), failed=np.arange(200) % 2)
    frame.to_csv("clean.csv", index=False)
    frame.assign(weight=["about 22", *frame.weight[1:]]).to_csv("bad.csv", index=False)
    assert "row 2: 'about 22' in column 'weight'" in command("init bad.csv --target failed", 2)
    command("init clean.csv --target failed")
    assert "name: tabm" in Path("experiment.yaml").read_text()
