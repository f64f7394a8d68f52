"""The default for `sweep.asha.grace`."""

import math

import pytest

import orchestrator
from orchestrator import Experiment
from orchestrator.runs.journal import read_state
from orchestrator.search.first_rung import choose_grace, needs_rows
from orchestrator.storage import Folder
from tests.jobs.project import Project
from tests.runs.record import experiment_of
from tests.search.test_planner import RATES, play


@pytest.mark.parametrize(
    ("train", "counts_rows", "grace"),
    [
        ({}, False, 2),
        ({"epochs": 1}, False, 1),
        ({"epochs": 27}, False, 6),
        ({"epochs": 36, "eval_every": "2ep"}, False, 4),
        ({"epochs": 2, "eval_every": "0.1ep"}, False, 4),
        ({"max_steps": 999, "eval_every": "5%"}, False, 4),
        ({"max_steps": 4000, "eval_every": 100}, False, 8),
        ({"epochs": 1000, "patience": 7}, False, 7),
        ({"epochs": 3, "eval_every": 4}, True, 6),  # An epoch has 40 updates.
        ({"max_steps": 1000}, True, 5),
        ({"max_steps": 400, "epochs": 100}, True, 2),
    ],
)
def test_it_is_a_fifth_of_the_validations(train, counts_rows, grace):
    experiment = experiment_of(train=train)
    assert needs_rows(experiment) == counts_rows
    assert choose_grace(experiment, 40 * 32 if counts_rows else None) == grace


def test_the_shortest_trial_decides_and_a_script_has_no_known_length():
    assert (
        choose_grace(experiment_of(sweep={"space": {"train.epochs": {"randint": [20, 90]}}})) == 4
    )
    assert choose_grace(Experiment.from_dict({"run": ["true"]})) == 3


def test_a_slow_starter_wins_by_default_and_is_lost_after_one_validation(tmp_path):
    def curve(trial):
        rate = math.log10(trial.params["optimizer.lr"])
        return [1 - rate] + [(5 + rate) / epoch for epoch in range(2, 11)]

    def picked_and_lowest(name, **sweep):
        state, winner = play(tmp_path / name, curve, search="random", **sweep)
        return winner.draw, min((t.draw for t in state.searched), key=lambda d: d["optimizer.lr"])

    picked, lowest = picked_and_lowest("default", asha={})
    assert picked == lowest
    assert picked_and_lowest("first", asha={"grace": 1})[0] != lowest


def test_a_job_counts_its_rows_and_keeps_its_choice(tmp_path, empty_mlflow_store):
    space = RATES | {"train.max_steps": {"choice": [50]}}
    sweep = {"trials": 4, "search": "random", "space": space}
    project, run = Project(tmp_path / "project", empty_mlflow_store), tmp_path / "run"
    experiment = project.experiment(train={"epochs": 100}, sweep=sweep, tracking=False)
    first = orchestrator.sweep(experiment, run, quiet=True, in_process=True)
    longer = ["sweep.space.train.max_steps={choice: [20]}", "sweep.trials=9"]
    result = orchestrator.resume(run, longer, quiet=True, in_process=True)

    # An epoch has 5 updates, so the first trials have 10 validations, and the later ones 4.
    assert min(trial.steps for trial in first.trials) == 10
    assert min(trial.steps for trial in result.trials[4:]) == 10
    assert read_state(Folder.at(run)).grace == 2
    page = (run / "report.html").read_text()
    assert "at validation 6" in page and "at validation 1" not in page
