"""Population-based training, against hand-written loops and unbroken runs."""

import contextlib
import json
import random
import textwrap
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import orchestrator
from orchestrator import Experiment, InputError
from orchestrator.control.simulated_backend import Workload
from orchestrator.jobs.preflight import preflight
from orchestrator.report.lineage import stages_of
from orchestrator.runs.journal import read_events
from orchestrator.runs.state import JobState
from orchestrator.storage import Folder
from tests.control.simulation import DriverKilled, Turn, bowl, sweep_of
from tests.control.test_schedules import strike

PBT = {"name": "pbt", "population": 4, "every": 1}
SPACE = {
    "optimizer.lr": {"loguniform": [1e-4, 3e-3]},
    "optimizer.weight_decay": {"uniform": [0, 0.5]},
}


def digits(sweep=None, **settings):
    return Experiment.from_dict(
        {
            "model": {"name": "mlp", "hidden_size": 16},
            "data": {"train": "builtin:digits"},
            "train": {"epochs": 4, "batch_size": 256},
            "tracking": False,
            "sweep": {"scheduler": PBT, "space": SPACE} | (sweep or {}),
        }
        | settings
    )


def state_of(folder):
    state = JobState()
    for event in read_events(Folder.at(folder)):
        state.apply(event)
    return state


def rates_of(trial):
    return {point.step: point.value for point in trial.points if point.metric == "train/lr"}


@pytest.fixture(scope="module")
def population(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pbt") / "run"
    orchestrator.sweep(digits(schedule="linear"), folder, quiet=True, in_process=True)
    return folder


def test_a_copy_trains_at_its_new_rate_under_the_schedule(population):
    state = state_of(population)
    assert [trial.status for trial in state.searched] == ["completed"] * 4
    assert state.generation == 3 and sum(len(trial.copies) for trial in state.searched) == 3
    for trial in state.searched:
        for step, rate in rates_of(trial).items():
            copies = [copy for copy in trial.copies if copy.step < step]
            params = copies[-1].params if copies else trial.first_params
            assert rate == pytest.approx(params["optimizer.lr"] * (1 - (step - 1) / trial.steps))


def test_a_lineage_trained_in_one_go_has_the_members_weights(population, tmp_path):
    state = state_of(population)
    member = max(state.searched, key=lambda trial: len(stages_of(state, trial)))
    stages = stages_of(state, member)
    assert len(stages) > 1

    class Replay(orchestrator.Callback):
        def on_update(self, run, loss):
            step = run.step
            for stage in stages:
                if stage.start <= step < stage.end:
                    group = run.optimizer.param_groups[0]
                    group["lr"] = stage.params["optimizer.lr"] * (1 - step / member.steps)
                    group["weight_decay"] = stage.params["optimizer.weight_decay"]

    first = {key.partition(".")[2]: value for key, value in stages[0].params.items()}
    train = {"epochs": 4, "batch_size": 256, "callbacks": [Replay]}
    experiment = digits(optimizer=first, train=train)
    orchestrator.train(experiment, tmp_path / "run", quiet=True, in_process=True)
    torch.testing.assert_close(
        load_file(population / f"trials/{member.key}/best/model.safetensors"),
        load_file(tmp_path / "run/best/model.safetensors"),
    )


def test_each_model_has_its_score_and_the_report_has_the_lineage(population):
    state = state_of(population)
    for trial in state.searched:
        model = json.loads((population / f"trials/{trial.key}/best/model.json").read_text())
        assert (model["step"], model["metrics"]["val/loss"]) == (
            trial.best_step,
            trial.metrics["val/loss"],
        )
    scores = [p.value for t in state.searched for p in t.points if p.metric == "val/loss"]
    assert state.best.metrics["val/loss"] == min(scores)
    section = (population / "report.html").read_text().split('id="lineage"')[1]
    section = section.split("</section>")[0]
    assert section.count("<tr><td>") == len(stages_of(state, state.best))
    assert "<figcaption>train/lr" in section


@pytest.mark.parametrize(("event", "count"), [("generation", 1), ("paused", 6)])
def test_a_population_that_is_cut_off_ends_as_an_unbroken_one(
    population, tmp_path, monkeypatch, event, count
):
    """Before a generation's copies are made, and between a checkpoint and its record."""
    from orchestrator.runs.journal import Journal

    append, seen = Journal.append, []

    def cut_off(journal, entry):
        seen.append(entry["event"])
        is_cut = entry["event"] == event and seen.count(event) == count
        if not is_cut or event == "generation":
            append(journal, entry)
        if is_cut:
            raise DriverKilled

    with monkeypatch.context() as patch, pytest.raises(DriverKilled):
        patch.setattr(Journal, "append", cut_off)
        orchestrator.sweep(digits(schedule="linear"), tmp_path / "run", quiet=True, in_process=True)
    orchestrator.resume(tmp_path / "run", quiet=True, in_process=True)
    resumed, unbroken = state_of(tmp_path / "run"), state_of(population)
    for one, other in zip(resumed.searched, unbroken.searched, strict=True):
        assert (one.copies, one.metrics["val/loss"]) == (other.copies, other.metrics["val/loss"])
    weights = [run / "best/model.safetensors" for run in (tmp_path / "run", population)]
    assert weights[0].read_bytes() == weights[1].read_bytes()


def test_no_schedule_of_faults_loses_a_member_or_a_generation():
    scaling = {"timeout": 1.5, "max_failures": 100, "cpus_per_worker": 1}
    experiment = sweep_of(scaling, scheduler=PBT | {"population": 6})
    for seed in range(20):
        chance, kept = random.Random(seed), []
        workload = Workload(bowl, lambda _, chance=chance: chance.uniform(0.01, 0.05))
        for faults in (6, 3, 1, 0):
            turn = Turn(experiment, kept, workload, nodes=3)
            for _ in range(faults):
                turn.backend.after(chance.uniform(0, 0.7), partial(strike, turn, chance, True))
            with contextlib.suppress(DriverKilled):
                turn.run()
        assert not turn.state.unfinished and len(turn.state.searched) == 6, seed
        for member in turn.state.searched:
            if not member.stop_requested:
                assert (member.status, list(member.verdicts)) == ("completed", [1, 2, 3, 4, 5])
            for copy in member.copies:
                assert copy.step >= copy.generation and copy.params != copy.donor_params


def test_a_generation_that_is_longer_than_the_training_is_pointed_out():
    state = Turn(sweep_of(scheduler=PBT | {"every": 5}), [], Workload(bowl)).run()
    assert "Lower sweep.scheduler.every" in state.notices[-1]


CODE = """
import json
from orchestrator import trial

def main(lr):
    file = trial.folder / "state.json"
    state = json.loads(file.read_text()) if file.exists() else {"rates": []}
    for epoch in range(len(state["rates"]) + 1, 7):
        state["rates"].append(RATE)
        trial.report(1 / sum(state["rates"]), step=epoch)
        file.write_text(json.dumps(state))
"""


def own_code(folder, rate="lr", **settings):
    (folder / "code.py").write_text(textwrap.dedent(CODE).replace("RATE", rate))
    sweep = {"scheduler": PBT | {"every": 2}, "space": {"params.lr": {"loguniform": [0.01, 10]}}}
    settings = {
        "run": "code.py:main",
        "resumable": True,
        "tracking": False,
        "sweep": sweep,
    } | settings
    (folder / "e.yaml").write_text(json.dumps(settings))
    return Experiment.from_file(folder / "e.yaml")


def test_resumable_code_goes_on_from_its_donors_files(tmp_path):
    orchestrator.sweep(own_code(tmp_path), tmp_path / "run", quiet=True, in_process=True)
    state = state_of(tmp_path / "run")
    assert sum(len(trial.copies) for trial in state.searched) == 2 and not state.notices
    for trial in state.searched:
        stages = stages_of(state, trial)
        expected = [s.params["params.lr"] for s in stages for _ in range(s.start, s.end)]
        saved = tmp_path / f"run/trials/{trial.key}/files/state.json"
        assert json.loads(saved.read_text())["rates"] == expected
        assert trial.metrics["val/loss"] == 1 / sum(expected)
    best = json.loads((tmp_path / "run/best/state.json").read_text())
    assert 1 / sum(best["rates"]) == state.best.metrics["val/loss"]


def test_a_member_that_diverges_is_replaced_and_keeps_in_step(tmp_path):
    experiment = own_code(tmp_path, rate='lr if lr != 7 else float("nan")')
    experiment = experiment._with({"sweep.start_from": [{"params.lr": 7.0}]})
    orchestrator.sweep(experiment, tmp_path / "run", quiet=True, in_process=True)
    state = state_of(tmp_path / "run")
    assert [(trial.status, trial.steps) for trial in state.searched] == [("completed", 6)] * 4
    member = state.searched[0]
    assert (member.copies[0].step, list(member.verdicts)) == (2, [3, 4, 5, 6])
    assert state.notices == [f"Trial 0 has diverged, and goes on from {member.copies[0].donor}."]
    events = read_events(Folder.at(tmp_path / "run"))
    assert {event["steps"] for event in events if event["event"] == "paused"} == {2, 4}


def test_code_that_keeps_its_donors_rate_is_found_out(tmp_path):
    experiment = own_code(tmp_path, rate='state.setdefault("lr", lr)')
    orchestrator.sweep(experiment, tmp_path / "run", quiet=True, in_process=True)
    notices = " ".join(state_of(tmp_path / "run").notices)
    assert "with another params.lr get the very same scores" in notices


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ({"space": {"model.hidden_size": {"choice": [8, 16]}}}, "cannot change model.hidden_size"),
        ({"space": {"train.batch_size": {"choice": [8, 16]}}}, "cannot change train.batch_size"),
        (
            {"space": {"optimizer.name": {"choice": ["sgd", "adam"]}}},
            "cannot change optimizer.name",
        ),
        ({"space": {"schedule": {"choice": ["plateau", "cosine"]}}}, "cannot change schedule"),
        ({"start_from": [{"model.hidden_size": 8}]}, "start_from: model.hidden_size"),
        ({"scheduler": PBT | {"population": 1}}, "sweep.scheduler.population"),
        ({"scheduler": PBT | {"evry": 1}}, "sweep.scheduler.evry"),
        ({"trials": 5}, "sweep.trials is 5"),
        ({"asha": True}, "sweep.asha would have no effect"),
        ({"seeds": 2}, "sweep.seeds cannot"),
        ({"confirm": True}, "sweep.confirm"),
    ],
)
def test_what_a_population_cannot_do_is_refused_by_name(sweep, words):
    with pytest.raises(InputError, match=words):
        preflight(digits(sweep), "sweep")


def test_code_must_be_resumable_and_vary_real_numbers(tmp_path):
    with pytest.raises(InputError, match="resumable: true"):
        preflight(own_code(tmp_path, resumable=False), "sweep")
    sweep = {"scheduler": "pbt", "space": {"params.lr": {"randint": [1, 9]}}}
    with pytest.raises(InputError, match=r"cannot change params\.lr"):
        preflight(own_code(tmp_path, sweep=sweep), "sweep")
