"""What commit df41ee1 stored opens, predicts and resumes, with the splits that it began with."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import orchestrator
from orchestrator.cli.main import run
from tests.released import observations
from tests.released.observations import columns, command, outcome
from tests.released.recorded import assert_matches, assert_tpe_goes_on, recorded

FOLDER = Path(__file__).parent.parent / "fixtures" / "format-2"
STATUS, MODELS, UNBROKEN = (recorded(name, FOLDER) for name in ("status", "models", "unbroken"))
SWEEPS = ("bayes", "tpe")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The release's project folder, moved here. The user's own source files are gone."""
    with tarfile.open(FOLDER / "project.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def resume(name, *options):
    """Goes on with a killed job, whose prepared data is gone. Returns what it came to."""
    shutil.rmtree("runs/.orchestrator-cache")
    moved = [f"data.train={MODELS[name]['data'].removeprefix('new_')}"]
    if name == "lora":
        moved.append("model.pretrained=tiny-bert")
    command("resume", f"runs/killed_{name}", *moved, *options)
    found = outcome(Path(f"runs/killed_{name}"))
    if name == "tpe":
        assert_tpe_goes_on(found, UNBROKEN[name], begun=len(STATUS["killed_tpe"]["trials"]))
    else:
        assert_matches(found, UNBROKEN[name])
    return found


@pytest.mark.parametrize("name", STATUS)
def test_the_status_and_the_report_are_what_they_were(stored, name):
    expected = STATUS[name] | {"folder": str(stored / "runs" / name)}
    found = json.loads(command("status", f"runs/{name}", "--json"))
    del expected["mlflow"]
    assert_matches(found, expected, tolerance=0)
    history, best = orchestrator.status(f"runs/{name}").history(), expected["best"]
    points = history.set_index(["trial", "step", "metric"])["value"]
    assert points.index.is_unique
    assert points[best["trial"], best["step"], "val/loss"] == best["metrics"]["val/loss"]
    page = stored / "runs" / name / "report.html"
    page.unlink(missing_ok=True)
    command("report", f"runs/{name}")
    assert f"{expected['best']['metrics']['val/loss']:.4g}" in page.read_text()


@pytest.mark.parametrize("name", MODELS)
def test_the_model_predicts_and_scores_as_it_did(stored, name):
    predictor, expected = orchestrator.load(f"runs/{name}"), MODELS[name]
    assert_matches(columns(predictor.predict(expected["data"])), expected["predictions"])
    assert_matches(predictor.evaluate(expected["data"]), expected["scores"])


@pytest.mark.parametrize("name", [name for name in MODELS if name not in SWEEPS])
def test_a_killed_run_ends_as_the_unbroken_one_did(stored, name):
    resume(name, "--in-process")
    predictions = orchestrator.load(f"runs/killed_{name}").predict(MODELS[name]["data"])
    assert_matches(columns(predictions), MODELS[name]["predictions"])


@pytest.mark.parametrize("part", ["layer.1.output.dense.weight", "hidden_act"])
def test_another_model_does_not_pass_for_the_moved_base(stored, part, capsys):
    config, weights = Path("tiny-bert/config.json"), "tiny-bert/model.safetensors"
    if part == "hidden_act":
        config.write_text(config.read_text().replace('"gelu"', '"relu"'))
    else:
        tensors = load_file(weights)
        tensors[f"encoder.{part}"] = tensors[f"encoder.{part}"] + 1
        save_file(tensors, weights)
    moved = ["data.train=reviews.csv", "model.pretrained=tiny-bert"]
    assert run(["resume", "runs/killed_lora", *moved, "--in-process"]) == 2
    assert f"{part} differs" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("name", [pytest.param("bayes", marks=pytest.mark.ray), "tpe"])
def test_a_killed_sweep_ends_as_the_unbroken_one_did(stored, name, request):
    if request.node.get_closest_marker("ray"):
        request.getfixturevalue("ray_cluster")
        trials = resume(name)["trials"]
    else:
        trials = resume(name, "--in-process")["trials"]
    victim = STATUS[f"killed_{name}"]["trials"][-1]["trial"]
    assert trials[victim]["curves"]["resumed_at"] == [[5, 5]]


def test_a_finished_script_sweep_keeps_its_winner_and_is_extended(stored):
    before = STATUS["script"]
    command("resume", "runs/script", "tracking=false", f"workdir={stored}", "--in-process")
    assert (
        float(Path("runs/script/best/model.txt").read_text())
        == (before["best"]["params"]["params.lr"])
    )
    command("resume", "runs/script", "sweep.trials=8", "--in-process")
    result = orchestrator.status("runs/script").to_dict()
    assert_matches(result["trials"][:4], before["trials"], tolerance=0)
    rates = [trial["params"]["params.lr"] for trial in result["trials"]]
    assert len(rates) == 8
    nearest = min(rates, key=lambda rate: abs(rate - 0.3))
    assert float(Path("runs/script/best/model.txt").read_text()) == nearest


def test_every_released_name_flag_and_setting_exists():
    released, flags = recorded("interface", FOLDER), observations.flags()
    assert set(released["names"]) <= set(orchestrator.__all__)
    assert set(released["settings"]) <= set(observations.setting_keys())
    for name, spellings in released["flags"].items():
        assert set(spellings) <= set(flags[name]), name


def test_the_fixtures_hold_no_path_of_the_machine_that_made_them():
    contents = {file.name: file.read_bytes() for file in FOLDER.glob("*.json")}
    with tarfile.open(FOLDER / "project.tar.xz") as archive:
        for member in archive:
            if member.isfile():
                contents[member.name] = archive.extractfile(member).read()
    outside = re.compile(rb"/(tmp|home|root|work|Users|var|opt|usr|mnt|srv)/|/site-packages/")
    assert [name for name, content in contents.items() if outside.search(content)] == []
