from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import Experiment, InputError
from orchestrator.config import yaml_io
from orchestrator.config.manual import settings_page
from orchestrator.config.paths import shipped_experiments
from orchestrator.config.resolved import ranking_of, resolved, resolved_text

BASE = "model: mlp\ndata: {train: builtin:digits}\n"


@pytest.fixture
def load(tmp_path):
    def load(text="", *overrides, base=BASE):
        (tmp_path / "exp.yaml").write_text(base + text)
        return Experiment.from_file(tmp_path / "exp.yaml", overrides)

    return load


def test_defaults_are_the_documented_ones(load):
    experiment = load()
    assert (experiment.name, experiment.seed, experiment.data.validation) == ("exp", 0, 0.2)
    assert (experiment.train.epochs, experiment.train.batch_size) == (10, 32)
    assert (experiment.optimizer.name, experiment.schedule.name) == ("adamw", "constant")
    assert (experiment.scaling.workers, experiment.scaling.max_failures) == (1, 3)
    assert (experiment.sweep.trials, experiment.sweep.asha.reduction_factor) == (24, 3)
    assert list(experiment.sweep.space) == ["optimizer.lr", "schedule", "train.precision"]
    assert load("train: {max_steps: 7}").train.epochs is None


def test_exponents_are_numbers_everywhere(load):
    text = "optimizer: {lr: 1e-3}\nsweep: {space: {model.dropout: {choice: [1e-3, 2E-1]}}}"
    experiment = load(text, "model.eps=1e-5", "optimizer.weight_decay=5e-2")
    assert (experiment.optimizer.lr, experiment.optimizer.weight_decay) == (0.001, 0.05)
    assert experiment.sweep.space["model.dropout"].choice == [0.001, 0.2]
    assert experiment.model.arguments == {"eps": 0.00001}


@pytest.mark.parametrize("name", ["12e45", "no", "2024-01-31", "1.10", "null", "a: b #c"])
def test_text_stays_text_through_dump_and_reload(load, name):
    first = load("", f"name={name}" if "#" not in name else f'name="{name}"', "model.label=no")
    again = load(resolved_text(first), base="")
    assert (again.name, again.model.arguments) == (name, {"label": "no"})


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=12),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=6), inner),
    max_leaves=6,
)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(values)
def test_what_is_dumped_reads_back_in_yaml_1_2_and_1_1(value):
    text = yaml_io.dump({"key": value})
    assert yaml_io.parse(text, "test") == yaml.safe_load(text) == {"key": value}


@pytest.mark.parametrize("name", shipped_experiments())
def test_the_resolved_file_is_the_same_experiment(load, name):
    first = Experiment.from_file(name)
    again = load(resolved_text(first), base="")
    assert resolved(again) == resolved(first)
    assert ranking_of(again, "sweep") == ranking_of(first, "sweep")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("train: {epoch: 3}", r"train\.epoch is not a setting.*'epochs'"),
        ("epochs: 3", "Did you mean 'train.epochs'"),
        ("train: {learning_rate: 3}", "Did you mean 'optimizer.lr'"),
        ("train.epochs: 3", "Nest the keys"),
        ("train: {batch_size: 0}", "train.batch_size should be greater than 0, not 0"),
        ("train: {epochs: -1}", "train.epochs"),
        ("train: {epochs: true}", "train.epochs"),
        ("train: {save_every: 0}", "train.save_every"),
        ("train: {precision: bf61}", "train.precision.*Did you mean 'bf16'"),
        ("seed: 1\nseed: 2", 'line 4: duplicate key "seed"'),
        ("train:\n\tepochs: 3", "line 4.*not tabs"),
        ("sweep: {asha: {grace: 0}}", "sweep.asha.grace"),
        ("sweep: {time_budget: soon}", "sweep.time_budget.*2h"),
        ("sweep: {space: {optimizer.lr: {loguniform: [0, 1]}}}", "optimizer.lr.*above 0"),
        ("sweep: {space: {optimizer.lr: {uniform: [2, 1]}}}", "optimizer.lr.*low below high"),
        ("sweep: {space: {optimizer.lr: [1, 2]}}", "optimizer.lr.*choice"),
        ("sweep: {space: {optimiser.lr: {choice: [1]}}}", "optimiser.lr.*'optimizer'"),
        ("sweep: {space: {scaling.workers: {choice: [1]}}}", "scaling.workers cannot be swept"),
        ("sweep: {search: grid}", "grid needs choice or randint for optimizer.lr"),
        ("scaling: {workers: 2, gpus_per_worker: 0.5}", "gpus_per_worker needs workers: 1"),
        ("train: {loss_scale: 128}", "train.loss_scale would have no effect"),
        ("schedule: {min_lr: 0.1}", "schedule.min_lr would have no effect"),
    ],
)
def test_a_mistake_is_named(load, text, said):
    with pytest.raises(InputError, match=said):
        load(text)


def test_a_setting_that_some_trial_uses_is_no_mistake(load):
    text = "train: {loss_scale: 128}\nsweep: {space: {train.precision: {choice: [fp32, fp16]}}}"
    assert load(text).train.loss_scale == 128


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("# " + "x" * 300_000, "256 KiB"),
        ("a: " + "[" * 100 + "]" * 100, "nested"),
        ("a: &a [*a]", "contains itself"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
            "aliases expanded",
        ),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=["size", "depth", "cycle", "aliases", "tag"],
)
def test_a_file_beyond_the_limits_is_refused(load, text, said):
    with pytest.raises(InputError, match=said):
        load(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_however_an_editor_saved_it(tmp_path, encoding):
    text = f"name: café\n{BASE}train:\n\xa0\xa0epochs:\xa03\n".replace("\n", "\r\n")
    (tmp_path / "e.yaml").write_bytes(text.encode(encoding))
    experiment = Experiment.from_file(tmp_path / "e.yaml")
    assert (experiment.name, experiment.train.epochs) == ("café", 3)


def test_paths_are_relative_to_the_file_and_in_overrides_to_here(load, tmp_path, monkeypatch):
    here = tmp_path / "else where"
    here.mkdir()
    monkeypatch.chdir(here)
    text = """
model: {name: nets/my.py:Net, vocabulary: words.txt}
data: {train: données/a.csv, validation: 's3://bucket/b.csv', target: y}
tracking: {uri: 'sqlite:///store.db'}
sweep: {space: {schedule: {choice: [cosine, rates.py:decay]}}}
"""
    experiment = load(text, "data.test=c.csv", base="")
    assert experiment.model.name == f"{tmp_path}/nets/my.py:Net"
    assert experiment.model.arguments == {"vocabulary": "words.txt"}
    assert experiment.data.sources() == {
        "train": f"{tmp_path}/données/a.csv",
        "validation": "s3://bucket/b.csv",
        "test": f"{here}/c.csv",
    }
    assert experiment.tracking.uri == f"sqlite:///{tmp_path}/store.db"
    assert experiment.sweep.space["schedule"].choice == ["cosine", f"{tmp_path}/rates.py:decay"]


def test_a_mapping_replaces_its_section_but_rate_and_warm_up_carry_over(load):
    text = "optimizer: {lr: 0.5, eps: 0.1}\nschedule: {name: cosine, warmup_steps: 7, min_lr: 0.1}"
    experiment = load(text, "optimizer={name: sgd, momentum: 0.9}", "schedule=linear")
    assert experiment.optimizer.arguments == {"lr": 0.5, "momentum": 0.9}
    assert (experiment.schedule.warmup_steps, experiment.schedule.min_lr) == (7, None)
    assert load(text, "optimizer={name: sgd, lr: 2}").optimizer.lr == 2


def test_an_override_takes_its_key_out_of_the_search(load):
    assert list(load("", "optimizer.lr=0.1", "schedule.name=cosine").sweep.space) == [
        "train.precision"
    ]
    assert "schedule" not in load("", "sweep.space.schedule=null").sweep.space
    space = load("schedule: cosine", "schedule.min_lr=0.01").sweep.space
    assert space["schedule.min_lr"].choice == [0.01]


def test_the_rest_of_a_space_override_is_one_key(load):
    space = load("", "sweep.space.model.hidden_size={randint: [2, 4]}").sweep.space
    assert space["model.hidden_size"].randint == (2, 4)


def test_the_direction_follows_the_metric_unless_given(load):
    assert ranking_of(load("sweep: {metric: val/accuracy}"), "sweep") == ("val/accuracy", "max")
    assert ranking_of(load("train: {metric: val/auc}"), "sweep") == ("val/auc", "max")
    assert ranking_of(load("sweep: {metric: val/auc, mode: min}"), "sweep")[1] == "min"
    assert ranking_of(load("sweep: {metric: val/auc}"), "train") == ("val/loss", "min")


def test_the_settings_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "settings.md"
    assert page.read_text() == settings_page(), "run `make docs`"


@pytest.mark.parametrize(
    ("overrides", "keys"),
    [
        (["sweep.space.train.precision=null"], {"optimizer.lr", "schedule"}),
        (["train.precision=fp32", "sweep.space.train.epochs={choice: [1]}"], {"train.epochs"}),
        (["sweep.space.train.epochs={choice: [1]}", "train.precision=fp32"], {"train.epochs"}),
    ],
)
def test_overrides_take_from_the_default_space_or_replace_it(overrides, keys):
    settings = {"model": "mlp", "data": {"train": "builtin:wine"}}
    assert set(Experiment.from_dict(settings, overrides).sweep.space) == keys
