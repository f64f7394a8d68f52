"""A resume with other ranges or choices, or with further `start_from`."""

import itertools
import math

import pytest
import yaml

import orchestrator
from orchestrator import Experiment, InputError
from orchestrator.cli.main import run
from orchestrator.config import yaml_io
from orchestrator.runs.journal import read_events
from orchestrator.storage import Folder
from tests.jobs.project import grid, weights

CODE = """
import math
from orchestrator import trial

def main(rate=0.01, shape="a", size=1):
    if shape == "broken":
        raise ValueError("No such shape")
    trial.report({"val/loss": abs(math.log10(rate) + 2) + "abcd".index(shape) + 10 * size})
"""
RATE, SHAPE = "sweep.space.params.rate", "sweep.space.params.shape"
SPACE = {"params.rate": {"loguniform": [1e-3, 1e-1]}, "params.shape": {"choice": ["a", "b", "c"]}}


def write(path, **sweep):
    (path / "toy.py").write_text(CODE)
    sweep = {"space": SPACE, "trials": 4, "asha": False, "search": "random"} | sweep
    settings = {"run": "toy.py:main", "tracking": False, "sweep": sweep}
    (path / "toy.yaml").write_text(yaml_io.dump(settings))
    return path / "toy.yaml"


def begin(path, out="run", **sweep):
    experiment = Experiment.from_file(write(path, **sweep))
    return orchestrator.sweep(experiment, path / out, quiet=True, in_process=True)


def resume(path, *overrides):
    return orchestrator.resume(path / "run", overrides, quiet=True, in_process=True)


def story(trials):
    return [(trial.params, trial.status, trial.metrics) for trial in trials]


def assert_scores_are_those_of_the_params(result):
    for trial in result.trials:
        own = {"params.size": 1, "params.rate": 0.01} | trial.params
        expected = abs(math.log10(own["params.rate"]) + 2) + "abcd".index(own["params.shape"])
        assert trial.metrics["val/loss"] == pytest.approx(expected + 10 * own["params.size"])


@pytest.mark.parametrize(
    "search", ["random", "bayes", "tpe", "ray.tune.search.optuna.OptunaSearch"]
)
def test_new_trials_come_from_the_new_space_and_the_earlier_ones_stay(tmp_path, search):
    first = begin(tmp_path, search=search, trials=8)
    changes = [f"{RATE}={{loguniform: [0.05, 10]}}", f"{SHAPE}={{choice: [d, b]}}"]
    resume(tmp_path, *changes, "sweep.trials=13")
    result = resume(tmp_path, "sweep.trials=16")

    assert story(result.trials[:8]) == story(first.trials)
    rates = [trial.params["params.rate"] for trial in result.trials[8:]]
    assert len(rates) == 8 and min(rates) >= 0.05 and 0.1 < max(rates) <= 10
    assert {trial.params["params.shape"] for trial in result.trials[8:]} <= {"b", "d"}
    assert_scores_are_those_of_the_params(result)
    assert result.best.params == first.best.params and result.best.params["params.shape"] == "a"
    files = {
        name: yaml.safe_load((tmp_path / f"run/{name}.yaml").read_text())
        for name in ("winner", "experiment", "next")
    }
    assert files["winner"]["params"]["shape"] == "a"
    for name in ("experiment", "next"):
        assert files[name]["sweep"]["space"]["params.shape"] == {"choice": ["b", "d"]}
    low, high = files["next"]["sweep"]["space"]["params.rate"]["loguniform"]
    assert low < result.best.params["params.rate"] < high
    page = (tmp_path / "run/report.html").read_text()
    assert "PED-ANOVA" in page and "took it out of the search space" in page


@pytest.mark.parametrize("search", [{"search": "grid"}, {"search": "bayes"}])
def test_a_finite_space_gets_each_missing_point_once(tmp_path, search):
    space = {"params.size": {"randint": [1, 2]}, "params.shape": {"choice": ["a", "b"]}}
    begin(tmp_path, space=space, trials=50, **search)
    resume(tmp_path, f"{SHAPE}={{choice: [c, b]}}")
    with pytest.raises(InputError, match="All its settings have been tried"):
        resume(tmp_path, f"{SHAPE}={{choice: [a, c]}}")
    result = resume(
        tmp_path, f"{SHAPE}={{choice: [a, c]}}", "sweep.space.params.size={randint: [2, 3]}"
    )

    tried = sorted((t.params["params.size"], t.params["params.shape"]) for t in result.trials)
    assert tried == [*itertools.product((1, 2), "abc"), (3, "a"), (3, "c")]
    assert_scores_are_those_of_the_params(result)
    assert story(resume(tmp_path).trials) == story(result.trials)


@pytest.mark.parametrize("search", ["bayes", "tpe"])
def test_further_settings_and_folders_to_start_from_are_tried_next(tmp_path, search):
    other = begin(tmp_path, "other", trials=3)
    first = {"params.rate": 0.002, "params.shape": "c", "params.size": 2}
    further = {"params.rate": 0.01, "params.shape": "a", "params.size": 0}
    file = write(tmp_path)
    settings = yaml.safe_load(file.read_text()) | {"params": {"size": 1}}
    settings["sweep"] |= {"search": search, "start_from": [first]}
    file.write_text(yaml_io.dump(settings))
    orchestrator.sweep(Experiment.from_file(file), tmp_path / "run", quiet=True, in_process=True)

    entries = yaml_io.dump([str(tmp_path / "other"), further], inline=True)
    assert len(resume(tmp_path, f"sweep.start_from={entries}").trials) == 6
    (tmp_path / "other").rename(tmp_path / "gone")
    result = resume(tmp_path, f"sweep.start_from={entries}", "sweep.trials=7")

    params = [trial.params for trial in result.trials]
    assert (params[0], params[4], params[5]) == (first, further, other.best.params)
    assert [n for n, own in enumerate(params) if "params.size" in own] == [0, 4]
    assert_scores_are_those_of_the_params(result)
    assert yaml.safe_load((tmp_path / "run/winner.yaml").read_text())["params"]["size"] == 0


def test_a_command_with_resume_takes_an_edited_file_and_can_be_run_again(tmp_path):
    begin(tmp_path)
    space = SPACE | {"params.shape": {"choice": ["d", "c"]}}
    file = write(tmp_path, space=space, trials=6, start_from=[{"params.shape": "d"}])
    for _ in range(2):
        assert (
            run(["sweep", str(file), "--resume", "--in-process", "--out", f"{tmp_path}/run"]) == 0
        )
    result = orchestrator.status(tmp_path / "run")
    assert [trial.params["params.shape"] for trial in result.trials[4:]] in (["d", "c"], ["d", "d"])
    assert_scores_are_those_of_the_params(result)


def test_a_sweep_that_failed_goes_on_without_the_choice_that_failed(tmp_path):
    with pytest.raises(orchestrator.RunError):
        begin(tmp_path, space=SPACE | {"params.shape": {"choice": ["broken"]}})
    result = resume(tmp_path, f"{SHAPE}={{choice: [a]}}", "sweep.trials=6")
    assert result.status == "finished" and result.trials[-1].status == "completed"


def test_what_cannot_be_taken_is_refused_by_name_and_changes_nothing(tmp_path):
    begin(tmp_path, space=SPACE | {"params.size": {"uniform": [-2, -1]}})
    events = list(read_events(Folder.at(tmp_path / "run")))
    more = "sweep.trials=9"
    for overrides, said in [
        ([f"{RATE}={{loguniform: [1e-4, 1]}}"], f"{RATE} would have no effect.*sweep.trials"),
        ([f"{RATE}={{choice: [0.1]}}", more], f"{RATE}: a loguniform cannot become a choice"),
        ([f"{RATE}={{randint: [1, 3]}}", more], f"{RATE}: a loguniform cannot become a randint"),
        ([f"{RATE}={{uniform: [1, 2], when: {{params.shape: a}}}}", more], f"{RATE}: its `when`"),
        (["sweep.space.params.size={loguniform: [1, 2]}", more], "params.size: a trial has a"),
        (["sweep.space.params.other={choice: [1]}", more], "params.other: it was not swept"),
        (["sweep.space={params.shape: {choice: [a]}}", more], f"{RATE}: the key would be gone"),
        (["sweep.start_from={params.rate: 5}"], "params.rate=5 is not in its loguniform"),
        ([f"sweep.start_from={tmp_path}/nothing"], "sweep.start_from"),
    ]:
        with pytest.raises(InputError, match=said):
            resume(tmp_path, *overrides)
    assert list(read_events(Folder.at(tmp_path / "run"))) == events


def test_our_loop_takes_an_edited_default_space_and_mlflow_shows_it(project, tmp_path):
    sweep = {"trials": 2, "asha": False}
    orchestrator.sweep(
        project.experiment(sweep=sweep), tmp_path / "run", quiet=True, in_process=True
    )
    file = tmp_path / "run/experiment.yaml"
    settings = yaml.safe_load(file.read_text())
    settings["sweep"]["space"]["schedule"] = {"choice": ["linear"]}
    settings["sweep"]["trials"] = 3
    file.write_text(yaml_io.dump(settings))

    last = resume(tmp_path, "sweep.space.optimizer.lr={uniform: [0.2, 0.3]}").trials[2]

    assert last.params["schedule"] == "linear" and 0.2 <= last.params["optimizer.lr"] <= 0.3
    assert "train.precision" in last.params
    runs = {run.info.run_name: run.data for run in project.runs()}
    assert runs.keys() == {"run", "trial-0", "trial-1", "trial-2"}
    assert runs["trial-2"].params["schedule"] == "linear"
    assert yaml.safe_load(runs["run"].tags["sweep.space.schedule"]) == {"choice": ["linear"]}


def test_an_added_model_is_copied_and_an_added_loss_is_refused(project, tmp_path):
    sweep = grid("model", ["net.py:Net"])
    sweep["space"]["train.loss"] = {"choice": ["cross_entropy"]}
    experiment = project.experiment(sweep=sweep, tracking=False)
    orchestrator.sweep(experiment, tmp_path / "run", quiet=True, in_process=True)
    with pytest.raises(InputError, match=r"train\.loss changes what val/loss measures"):
        resume(tmp_path, "sweep.space.train.loss={choice: [torch.nn:MultiMarginLoss]}")

    (project.folder / "twin.py").write_text("from net import Net\nclass Twin(Net): pass\n")
    result = resume(tmp_path, f"sweep.space.model={{choice: [{project.folder}/twin.py:Twin]}}")

    assert [trial.status for trial in result.trials] == ["completed"] * 2
    assert weights(tmp_path / "run/trials/1/best") == weights(tmp_path / "run/trials/0/best")
    assert list((tmp_path / "run/code").rglob("twin.py"))


def test_a_population_neither_grows_nor_takes_a_range_once_it_has_ended(project, tmp_path):
    sweep = {"scheduler": {"name": "pbt", "population": 2, "every": 1}}
    sweep["space"] = {"optimizer.lr": {"loguniform": [1e-3, 1e-1]}}
    experiment = project.experiment(sweep=sweep, tracking=False)
    orchestrator.sweep(experiment, tmp_path / "run", quiet=True, in_process=True)
    with pytest.raises(InputError, match=r"optimizer\.lr would have no effect.*has ended"):
        resume(tmp_path, "sweep.space.optimizer.lr={loguniform: [1e-3, 1]}")
    with pytest.raises(InputError, match=r"sweep\.start_from: pbt has no member left"):
        resume(tmp_path, "sweep.start_from={optimizer.lr: 0.0123}")
