"""`sweep.seeds`, `sweep.variants` and `orchestrator table`, on real jobs."""

import csv
import json
import os
import signal
import threading

import numpy as np
import pytest

import orchestrator
from orchestrator import Experiment, InputError
from orchestrator.cli.main import run
from tests.jobs.project import weights

VARIANTS = {"base": {}, "slow": {"optimizer": {"lr": 1e-5}}, "no_c": {"data.ignore": ["c"]}}
SCRIPT = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--offset", type=float, default=0)
parser.add_argument("--seed", type=int)
given = parser.parse_args()
print("loss", 1 + given.offset + given.seed / 10)
print("held out", 2 + given.seed)
"""


def ablation(project, variants=VARIANTS, **sections):
    sweep = {"seeds": 2, "variants": variants}
    return project.experiment(sweep=sweep, data={"test": "test.csv"}, **sections)


def test_each_run_equals_a_single_one_and_is_tested(project, tmp_path, capsys):
    result = orchestrator.sweep(ablation(project), tmp_path / "run", quiet=True, in_process=True)
    stored = json.loads((tmp_path / "run/result.json").read_text())
    assert [group["name"] for group in stored["groups"]] == list(VARIANTS)

    scores = []
    for seed in (0, 1):
        data = {"test": "test.csv", "seed": 0, "ignore": ["c"]}
        alone = project.experiment(seed=seed, data=data, tracking=False)
        scores.append(orchestrator.train(alone, quiet=True, in_process=True).best.metrics)
    group = stored["groups"][2]
    assert (group["params"], group["trials"]) == ({"data.ignore": ["c"]}, [2, "2-seed1"])
    for name in ("val/loss", "test/loss", "test/accuracy"):
        values = [own[name] for own in scores]
        expected = {"mean": np.mean(values), "std": np.std(values, ddof=1)}
        assert group["metrics"][name] == pytest.approx(expected)

    frame = result.to_pandas()
    assert frame.groupby("variant")["seed"].apply(list).tolist() == [[0, 1]] * 3
    assert frame["test/loss"].notna().all()
    assert set(result.history()["trial"]) == set(frame["trial"])
    assert result.best.variant == frame.groupby("variant")["val/loss"].mean().idxmin()
    assert weights(tmp_path / "run/best") == weights(
        tmp_path / f"run/trials/{result.best.trial}/best"
    )

    runs = {own.info.run_name: own.data for own in project.runs()}
    assert runs["no_c-trial-2-seed1"].params.items() >= {("variant", "no_c"), ("seed", "1")}
    assert runs["no_c-trial-2-seed1"].metrics["test/loss"] == pytest.approx(scores[1]["test/loss"])
    assert runs["run"].metrics["no_c/test/loss/std"] == group["metrics"]["test/loss"]["std"]

    capsys.readouterr()
    assert run(["table", str(tmp_path / "run")]) == 0
    assert {*VARIANTS, "test/accuracy", "±"} <= set(capsys.readouterr().out.split())
    assert (tmp_path / "run/report.html").read_text().count("<polygon") >= 3


def test_an_interrupted_ablation_with_more_seeds_ends_as_an_unbroken_one(project, tmp_path):
    def interrupt():
        project.wait_for_pause()
        os.kill(os.getpid(), signal.SIGTERM)
        project.let_go()

    variants = {name: VARIANTS[name] for name in ("base", "no_c")}
    threading.Thread(target=interrupt).start()
    broken = ablation(project, variants, tracking=False, pause_at=7, pause_in=3)
    with pytest.raises(KeyboardInterrupt):
        orchestrator.sweep(broken, tmp_path / "a", quiet=True, in_process=True)
    with pytest.raises(InputError, match=r"sweep\.seeds cannot go below"):
        orchestrator.resume(tmp_path / "a", ["sweep.seeds=1"], in_process=True)
    resumed = orchestrator.resume(tmp_path / "a", ["sweep.seeds=3"], quiet=True, in_process=True)

    ablation(project, variants, tracking=False)
    whole = Experiment.from_file(project.folder / "exp.yaml", ["sweep.seeds=3"])
    unbroken = orchestrator.sweep(whole, tmp_path / "b", quiet=True, in_process=True)
    assert resumed.groups == unbroken.groups
    assert [group.counted for group in resumed.groups] == [3, 3]


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_on_ray_it_has_the_groups_that_it_has_in_process(project, tmp_path):
    experiment = ablation(project, tracking=False)
    on_ray = orchestrator.sweep(experiment, tmp_path / "ray", quiet=True)
    here = orchestrator.sweep(experiment, tmp_path / "here", quiet=True, in_process=True)
    assert on_ray.groups == here.groups


def test_a_script_gets_each_variant_and_seed(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/fit.py").write_text(SCRIPT)
    settings = {
        "run": "fit.py",
        "params": {"seed": 0},
        "metrics": {"val/loss": r"loss (\S+)", "test/loss": r"held out (\S+)"},
        "tracking": False,
        "sweep": {"seeds": 3, "variants": {"base": None, "worse": {"params.offset": 1}}},
    }
    file = tmp_path / "code/exp.yaml"
    file.write_text(json.dumps(settings))
    command = ["sweep", str(file), "--in-process", "--out", str(tmp_path / "run")]
    assert run([*command, "sweep.variants.worse.params.ofset=1"]) == 2
    assert not (tmp_path / "run").exists()
    assert run(command) == 0
    assert run(["table", str(tmp_path / "run"), "-o", str(tmp_path / "table.csv")]) == 0
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [row["name"] for row in rows] == ["base", "worse"]
    names = ("val/loss mean", "val/loss std", "test/loss mean", "test/loss std")
    assert [float(rows[1][name]) for name in names] == pytest.approx([2.1, 0.1, 3, 1])


def test_folds_are_runs_of_a_group(project, tmp_path):
    experiment = project.experiment(data={"folds": 3, "test": "test.csv"}, tracking=False)
    result = orchestrator.train(experiment, tmp_path / "run", quiet=True, in_process=True)
    [group], frame = result.groups, result.to_pandas().set_index("trial")
    assert group.trials == ["0-fold1", "0-fold2", "0-fold3"]
    models = [tmp_path / f"run/best/fold{number}/model.json" for number in (1, 2, 3)]
    accuracies = [json.loads(file.read_text())["metrics"]["val/accuracy"] for file in models]
    assert frame.loc[group.trials, "val/accuracy"].tolist() == accuracies
    assert frame.loc[group.trials, "steps"].sum() == frame.loc[0, "steps"]
    expected = {"mean": result.best.metrics["val/accuracy"], "std": np.std(accuracies, ddof=1)}
    assert group.metrics["val/accuracy"] == pytest.approx(expected)
    assert group.metrics["test/loss"] == {"mean": result.best.metrics["test/loss"], "std": None}


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"variants": {"a": {"train.epoch": 1}}}, r"variants\.a: train\.epoch is not a setting"),
        ({"variants": {"a": {}, "b": {"model.dropuot": 0}}}, r"variants\.b: .*dropuot"),
        ({"variants": {"a": {"dropout": 0}}}, "dropout cannot be set by the variant a"),
        ({"variants": {"a": {"params.lr": 1}}}, r"variants\.a: params would have no effect"),
        ({"variants": {"a": {"schedule.warmup_pct": 0.1}}}, r"variants\.a: .*no effect"),
        ({"variants": {"a": {}, "b": {"data.validation": 0.3}}}, r"data\.validation cannot"),
        ({"variants": {"a": {}, "b": {"train.class_weights": "balanced"}}}, r"Set sweep\.metric"),
        ({"variants": {"a": {}}, "asha": {"grace": 2}}, r"sweep\.asha would have no effect"),
        ({"variants": {"a": {}}, "trials": 5}, r"sweep\.trials would have no effect"),
        ({"variants": {"a": {"seed": 1}}}, r"Set sweep\.seeds"),
        ({"space": {"seed": {"choice": [1, 2]}}}, r"Set sweep\.seeds"),
        ({"seeds": 2, "confirm": True}, "Remove one of them"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(tmp_path, sweep, message):
    settings = {"model": "mlp", "data": {"train": "builtin:digits"}, "tracking": False}
    with pytest.raises(InputError, match=message):
        experiment = Experiment.from_dict(settings | {"sweep": sweep})
        orchestrator.sweep(experiment, tmp_path / "run", in_process=True)
    assert not (tmp_path / "run").exists()


def test_a_variant_has_the_paths_of_its_file_and_overrides_add_no_space(project):
    file = project.write(sweep={"variants": {"v1.0": {"data": {"train": "test.csv"}}}})
    sweep = Experiment.from_file(file, ["optimizer.lr=0.1", "sweep.variants.b.model.width=3"]).sweep
    assert sweep.variant_values("v1.0") == {"data.train": str(project.folder / "test.csv")}
    assert (sweep.variant_values("b"), sweep.space) == ({"model.width": 3}, {})
