"""The experiment file that `init` writes."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from orchestrator import Experiment, InputError
from orchestrator.cli.experiments import init
from orchestrator.data.io import delimited
from orchestrator.scaffold import from_data
from orchestrator.scaffold.from_data import file_for_data
from tests.inference.helpers import customers, train


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project/experiments").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    customers(300).to_csv("my data.csv", index_label="id")


def written(data="my data.csv", target="churn", overrides=()):
    output = Path("experiments/first.yaml")
    output.write_text(file_for_data(data, target, output, [*overrides]), encoding="utf-8")
    return output


def test_the_file_says_how_columns_were_read_and_runs_after_a_move(tmp_path, monkeypatch):
    text = written().read_text()
    assert "#   id     left out: IDs\n#   age    number\n#   plan   category, 2 value(s)" in text
    monkeypatch.chdir(tmp_path)
    shutil.move("project", "moved")
    experiment = Experiment.from_file("moved/experiments/first.yaml")
    assert train(tmp_path, experiment)[1].metrics["val/accuracy"] > 0.9


def test_overrides_are_applied_with_their_paths_taken_from_here():
    customers()[50:].to_csv("bare.csv", header=False, index=False)
    customers()[:50].to_csv("held.csv", header=False, index=False)
    overrides = ["data.columns=[a, b, c, no]", "data.test=held.csv", "optimizer.lr=1e-2"]
    output = written("bare.csv", "no", [*overrides, "model.num_layers=2", "train.max_steps=9"])
    experiment = Experiment.from_file(output)
    assert '"../bare.csv"' in output.read_text()
    assert experiment.data.train == str(Path("bare.csv").absolute())
    assert experiment.data.test == str(Path("held.csv").absolute())
    assert (experiment.data.columns, experiment.optimizer.lr) == (["a", "b", "c", "no"], 0.01)
    recipe = {"members": 16, "member_scale": 10, "dropout": 0, "column_dropout": 0.1}
    assert experiment.model.arguments == recipe | {"num_layers": 2}
    assert experiment.train.max_steps == 9
    assert set(experiment.sweep.space) == {"model.bin_scale", "model.column_dropout"}


def test_a_table_gets_tabm_with_a_length_and_a_space_for_its_size():
    customers(13_000).to_csv("large.csv", index=False)
    small, large = (Experiment.from_file(written(name)) for name in ("my data.csv", "large.csv"))
    assert small.model.name == large.model.name == "tabm"
    assert small.train.epochs > large.train.epochs
    assert small.train.batch_size < large.train.batch_size
    assert "model.value_scale" in set(large.sweep.space) - set(small.sweep.space)
    assert Experiment.from_file(written(overrides=["model=tabm"])).model == small.model


@pytest.mark.parametrize("override", ["train.freeze=[a]", "model.hidden_size=8"])
def test_only_the_data_decides_on_a_model_that_is_not_named(override):
    assert Experiment.from_file(written(overrides=[override])).model.name == "tabm"


@pytest.mark.parametrize("override", ["model=mlp", "model.name=mlp", "model={name: mlp}"])
def test_a_named_model_gets_its_own_recipe(override):
    experiment = Experiment.from_file(written(overrides=[override]))
    assert experiment.model.name == "mlp" and "model.hidden_size" in experiment.sweep.space


def test_a_table_that_is_read_one_hot_gets_the_mlp():
    assert Experiment.from_file(written(overrides=["data.categories=one_hot"])).model.name == "mlp"


def test_a_very_wide_table_gets_the_mlp():
    pixels = np.random.default_rng(0).random((300, 400))
    customers(300).assign(pixels=list(pixels)).to_parquet("wide.parquet")
    assert Experiment.from_file(written("wide.parquet")).model.name == "mlp"


def test_a_scheduler_or_another_length_takes_the_place_of_the_recipes_asha():
    scheduler = ["sweep.scheduler=ray.tune.schedulers.MedianStoppingRule"]
    assert "asha" not in written(overrides=scheduler).read_text()
    assert "asha" not in written(overrides=["train.epochs=5"]).read_text()
    assert "asha" in written().read_text()
    assert not Experiment.from_file(written(), scheduler).sweep.asha


@pytest.mark.parametrize("override", ["model=mlp", "model={name: mlp}"])
def test_the_file_can_be_run_with_another_model(override):
    changes = ["sweep.space.model.hidden_size={choice: [4, 8]}", "model.dropout=0.5"]
    experiment = Experiment.from_file(written(), [override, *changes])
    assert (experiment.model.name, experiment.model.arguments) == ("mlp", {"dropout": 0.5})
    assert set(experiment.sweep.space) == {"optimizer.lr", "model.hidden_size"}


@pytest.mark.parametrize(
    ("override", "arguments", "swept"),
    [
        ("model=net.py:Other", {}, {"optimizer.lr"}),
        ("model=net.py:Net", {}, {"optimizer.lr", "model.depth"}),
        ("model.name=net.py:Other", {"width": 8}, {"optimizer.lr", "model.depth"}),
    ],
)
def test_replacing_any_model_also_replaces_its_swept_arguments(override, arguments, swept):
    space = {"optimizer.lr": {"loguniform": [1e-3, 1e-2]}, "model.depth": {"choice": [1, 2]}}
    settings = {"model": {"name": "net.py:Net", "width": 8}, "data": {"train": "builtin:digits"}}
    experiment = Experiment.from_dict(settings | {"sweep": {"space": space}}, [override])
    assert (experiment.model.arguments, set(experiment.sweep.space)) == (arguments, swept)


def test_a_model_of_the_users_own_is_found_from_the_file():
    experiment = Experiment.from_file(written(overrides=["model=net.py:Net", "model.width=8"]))
    assert experiment.model.name == f"{Path('net.py').absolute()}:Net"
    assert experiment.model.arguments == {"width": 8}


def test_another_model_is_not_swept_over_the_settings_of_mlp():
    experiment = Experiment.from_file(written(overrides=["model=fastgrnn"]))
    assert (experiment.model.name, [*experiment.sweep.space]) == ("fastgrnn", ["optimizer.lr"])


def test_users_text_stays_text_in_settings_and_comments():
    target = 'y: {"1e3"} # \x1b[0m'
    labels = np.where(np.arange(300) % 2, "a\nseed: 5", "b\u2028seed: 6\x85")
    customers(300).assign(**{target: labels, "x\x07\nseed: 7": 1}).to_parquet("- a: #b.parquet")
    experiment = Experiment.from_file(written("- a: #b.parquet", target))
    assert (experiment.data.target, experiment.seed) == (target, 0)
    assert Path(experiment.data.train).name == "- a: #b.parquet"


def test_a_large_file_sorted_by_label_is_not_taken_for_one_class(monkeypatch):
    monkeypatch.setattr(from_data, "_SAMPLE_ROWS", 20)
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 500)
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 500)
    customers(300).sort_values("churn").to_csv("sorted.csv", index=False)
    assert "2 classes ('left', 'stayed')" in written("sorted.csv").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "chrun"}, "Did you mean 'churn'"),
        ({"data": "absent.csv"}, "There is no file"),
        ({"overrides": ["train.epoch=3"]}, "epochs"),
    ],
)
def test_a_mistake_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        written(**arguments)


def test_without_validation_there_is_no_sweep(capsys):
    init("my data.csv", "churn", ["data.validation=0"])
    assert "Next: orchestrator train" in capsys.readouterr().out
    assert "sweep" not in Path("experiment.yaml").read_text()


@pytest.mark.parametrize("target", [None, "labels"])
def test_arrays_need_no_target(target):
    np.savez("rows.npz", inputs=np.arange(80.0).reshape(20, 4), labels=np.arange(20) % 2)
    assert Experiment.from_file(written("rows.npz", target)).data.target is None
