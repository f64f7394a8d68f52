"""Earlier sweeps, conditions that cannot hold, and several metrics."""

import json

import pytest

import orchestrator
from orchestrator import Experiment, InputError
from orchestrator.cli.main import run
from orchestrator.config.sweep import AshaConfig
from orchestrator.search.asha import Asha
from orchestrator.search.start_from import read_start
from tests.jobs.project import Project
from tests.runs.record import experiment_of
from tests.search.test_planner import RATES, bowl, play


@pytest.fixture
def project(tmp_path, empty_mlflow_store):
    return Project(tmp_path / "project", empty_mlflow_store)


def when(key, value):
    return {"choice": [1, 2], "when": {key: value}}


@pytest.mark.parametrize(
    ("space", "said"),
    [
        ({"model.a": when("model.b", 1)}, "names model.b, which is not swept"),
        ({"model.a": when("model.b", 1), "model.b": when("model.a", 1)}, "cycle: model."),
        ({"model.a": when("model.b", 3), "model.b": {"choice": [1, 2]}}, "3, which it never is"),
        ({"model.a": {"lograndint": [0, 8]}}, "lograndint needs bounds from 1"),
    ],
)
def test_a_space_that_cannot_hold_is_refused_by_name(space, said):
    with pytest.raises(InputError, match=said):
        experiment_of(sweep={"space": space})


def test_an_earlier_sweep_counts_in_a_narrower_space_but_not_for_another_metric(tmp_path):
    earlier, _ = play(tmp_path, bowl, trials=20)
    narrow = {"optimizer.lr": {"loguniform": [0.03, 1]}}
    start = read_start(experiment_of(sweep={"space": narrow, "start_from": [str(tmp_path)]}))
    assert len(start["inherited"]) == 20
    within = [t.params for t in earlier.ranked() if t.params["optimizer.lr"] >= 0.03]
    assert start["first_draws"] == within[:1]
    other = {"space": RATES, "start_from": [str(tmp_path)], "metric": "val/accuracy"}
    with pytest.raises(InputError, match=r"sweep\.start_from.*ranked by val/loss"):
        read_start(experiment_of(sweep=other))


def test_a_range_that_became_choices_keeps_its_trials(tmp_path):
    earlier, _ = play(tmp_path, bowl, trials=8)
    space = {"optimizer.lr": {"choice": [1e-4, 1e-2]}}
    start = read_start(experiment_of(sweep={"space": space, "start_from": [str(tmp_path)]}))
    expected = [int(trial.params["optimizer.lr"] > 1e-3) for trial in earlier.ranked()]
    assert [each["draw"]["optimizer.lr"] for each in start["inherited"]] == expected


def test_settings_to_try_first_may_lie_outside_the_space_but_not_be_misspelt(tmp_path):
    state, _ = play(tmp_path, bowl, trials=2, start_from=[{"train": {"batch_size": 7}}])
    assert [trial.params.get("train.batch_size") for trial in state.searched] == [7, None]
    with pytest.raises(InputError, match=r"Did you mean 'optimizer\.lr'"):
        read_start(experiment_of(sweep={"space": RATES, "start_from": [{"optimizer.lrr": 1}]}))


def test_a_key_that_is_ruled_out_does_not_reach_another_optimizer():
    space = {"optimizer.name": {"choice": ["adamw", "sgd"]}}
    space |= {"optimizer.momentum": {"uniform": [0.5, 0.9], "when": {"optimizer.name": "sgd"}}}
    experiment = experiment_of(optimizer={"name": "sgd", "momentum": 0.9}, sweep={"space": space})
    optimizer = experiment._with({"optimizer.name": "adamw"}).optimizer
    assert optimizer.model_dump(exclude_unset=True) == {"name": "adamw"}


def test_folds_take_the_place_of_validation_only_as_an_override():
    settings = {"model": "mlp", "data": {"train": "builtin:digits", "validation": 0.2}}
    assert Experiment.from_dict(settings, ["data.folds=3"]).data.folds == 3
    with pytest.raises(InputError, match="`folds` takes the place of `validation`"):
        Experiment.from_dict(settings | {"data": settings["data"] | {"folds": 3}})


def test_asha_spares_a_trial_that_leads_in_any_metric():
    objectives = {"val/accuracy": "max", "model/parameters": "min"}
    asha, verdicts = Asha(AshaConfig(grace=1), objectives, {}), []
    for number, scores in enumerate([(0.9, 100), (0.8, 200), (0.1, 10), (0.05, 50)]):
        result = dict(zip(objectives, scores, strict=True), training_iteration=1)
        verdicts.append(asha.lets_continue(str(number), result))
    assert verdicts == [True, False, True, False]


def test_a_front_a_wider_space_and_the_sweep_that_follows(project, tmp_path):
    space = {"optimizer.lr": {"loguniform": [1e-5, 1e-3]}, "model.hidden_size": {"choice": [4, 32]}}
    given = [{"optimizer.lr": 1e-3, "model.hidden_size": 32}, {"model.hidden_size": 4}]
    sweep = {"search": "bayes", "space": space, "trials": 5, "concurrency": 1, "start_from": given}
    sweep |= {"metric": ["val/loss", "model/parameters"]}
    file = project.write(model={"name": "mlp", "num_layers": 1}, sweep=sweep)

    assert run(["sweep", str(file), "--out", str(tmp_path / "a"), "--in-process"]) == 0

    result = json.loads((tmp_path / "a/result.json").read_text())
    trials = result["trials"]
    assert trials[0]["params"] == given[0] and trials[1]["params"]["model.hidden_size"] == 4
    costs = [(t["metrics"]["val/loss"], t["metrics"]["model/parameters"]) for t in trials]
    assert [size for _, size in costs] == [7 * t["params"]["model.hidden_size"] + 3 for t in trials]
    front = [c for c in costs if not any(o != c and o[0] <= c[0] and o[1] <= c[1] for o in costs)]
    assert result["pareto"] == [costs.index(c) for c in sorted(front)]
    assert result["best"]["trial"] == result["pareto"][0] == 0
    page = (tmp_path / "a/report.html").read_text()
    assert "Pareto front" in page and "upper edge" in page
    following = Experiment.from_file(tmp_path / "a/next.yaml")
    assert following.sweep.space["optimizer.lr"].bounds == (1e-5, 0.01)

    assert (
        run(["sweep", str(tmp_path / "a/next.yaml"), "--out", str(tmp_path / "b"), "--in-process"])
        == 0
    )

    assert orchestrator.status(tmp_path / "b").trials[0].params == given[0]


@pytest.mark.parametrize(
    ("schedule", "said"),
    [
        ("constant", "stays as it is"),
        ("cosine", "stretched"),
        ("inverse_sqrt", "goes on from where it is"),
    ],
)
def test_a_run_is_trained_for_longer(project, tmp_path, capsys, schedule, said):
    file, short, long = str(project.write(schedule=schedule)), tmp_path / "short", tmp_path / "long"
    assert run(["train", file, "train.epochs=2", "--in-process", "--out", str(short)]) == 0
    assert run(["resume", str(short), "train.epochs=1", "--in-process"]) == 2
    capsys.readouterr()

    assert run(["resume", str(short), "train.epochs=4", "--in-process"]) == 0

    assert said in capsys.readouterr().out
    assert [start["step"] for start in project.starts()] == [0, 10]
    [tracked] = project.runs()
    assert [step for step, _ in project.curve(tracked.info.run_id, "val/loss")] == [5, 10, 15, 20]
    assert run(["train", file, "train.epochs=4", "--in-process", "--out", str(long)]) == 0
    weights = [(folder / "last/model.safetensors").read_bytes() for folder in (short, long)]
    assert (weights[0] == weights[1]) == (schedule != "cosine")
