"""The shipped experiments, without Ray."""

import math

import pytest

from orchestrator import Experiment
from orchestrator.config.paths import shipped_experiments
from orchestrator.config.references import SHIPPED_MODELS
from orchestrator.data.prepare.cache import prepare
from orchestrator.models.sample_data import held_out_digits, taught_digits
from orchestrator.storage import Folder
from tests.training.helpers import run

SHIPPED = shipped_experiments()


def test_every_shipped_model_has_an_experiment():
    assert {Experiment.from_file(name).model.name for name in SHIPPED} == set(SHIPPED_MODELS)


@pytest.mark.parametrize("name", SHIPPED)
def test_it_has_a_summary_and_sweeps_rate_schedule_and_precision(name):
    assert SHIPPED[name].read_text(encoding="utf-8").startswith("# ")
    space = Experiment.from_file(name).sweep.space
    assert {"optimizer.lr", "schedule", "train.precision"} <= set(space)


@pytest.mark.parametrize(
    "name", [name for name in SHIPPED if name != "trm_sudoku"]
)  # Needs a file.
def test_it_takes_two_updates_and_validates(name, tmp_path):
    experiment = Experiment.from_file(name, ["train.max_steps=2"])
    prepared = prepare(experiment, Folder.at(tmp_path / "cache"), engine="local")
    outcome, _ = run(experiment, prepared.open(), tmp_path / "run")
    assert (outcome.status, outcome.steps) == ("completed", 2)
    assert math.isfinite(outcome.metrics[experiment.sweep.metric])


def test_the_teacher_knows_its_rows_and_has_not_seen_the_held_out_ones():
    taught, held_out = taught_digits(), held_out_digits()
    answers = taught.filter(like="teacher_").idxmax(axis=1)
    assert (answers == "teacher_" + taught["target"].astype(str)).mean() > 0.98
    assert (len(taught), len(held_out)) == (1437, 360)
    assert taught.merge(held_out).empty
