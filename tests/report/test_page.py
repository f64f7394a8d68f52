"""The page of a job in each state, and the winner's file and command."""

import base64
import math
import shlex
import subprocess
import sys

import pytest
from pyarrow import fs

from orchestrator import Experiment, storage
from orchestrator.config import yaml_io
from orchestrator.report import outputs
from orchestrator.report.job import JobView
from orchestrator.report.winner import write_winner
from orchestrator.storage import Folder
from tests.report.jobs import Page, bowl, play
from tests.runs.record import begin_trial, experiment_of, log, open_journal
from tests.search.test_planner import STOPPING


def test_a_moved_folder_is_reported_without_ray_torch_or_mlflow(tmp_path):
    play(tmp_path / "before", trials=12)
    moved = (tmp_path / "before").rename(tmp_path / "after")
    code = """if True:
        import sys
        from orchestrator.report.page import write_report
        from orchestrator.storage import Folder
        from orchestrator.runs.journal import read_state
        run = Folder.at(sys.argv[1])
        write_report(read_state(run), run)
        assert not {"ray", "torch", "mlflow"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code, moved], check=True, timeout=120)
    assert f"orchestrator train {moved}/winner.yaml" in (moved / "report.html").read_text()


def test_a_run_behind_a_uri_is_reported_without_its_password(tmp_path, monkeypatch):
    job = play(tmp_path / "bucket" / "run", trials=3)
    store = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    monkeypatch.setattr(storage, "_filesystem", lambda root: store)
    page = Page(JobView(job.state, Folder.at("s3://key:secret@bucket/run")))
    assert page["command"] == "orchestrator train winner.yaml"
    assert "secret" not in page.source and "s3://key:***@bucket/run" in page["record"]


@pytest.mark.parametrize("kind", ["train", "sweep"])
def test_a_job_that_has_only_begun_has_no_score_yet(tmp_path, kind):
    journal = open_journal(tmp_path, experiment_of(), kind)
    journal.close()
    page = Page(JobView(journal.state, Folder.at(tmp_path)))
    assert page["winner"] == "No score yet" and "leaderboard" not in page


def test_a_running_run_shows_its_loss_before_any_validation(tmp_path):
    journal = open_journal(tmp_path, experiment_of(), "train")
    begin_trial(journal, 0)
    log(journal, 0, range(1, 5000))
    journal.close()
    page = Page(JobView(journal.state, Folder.at(tmp_path)))
    assert "train/loss" in page["history"] and len(page.source) < 30_000


def test_a_single_run_has_no_parts_of_a_search(tmp_path):
    (tmp_path / "experiment.yaml").touch()
    page = Page(play(tmp_path, lambda trial: [0.5, 0.25, 0.3], kind="train"))
    assert page["winner"].startswith("Best model at update 20 val/loss 0.25")
    assert page["command"] == f"orchestrator train {tmp_path}/experiment.yaml"
    assert not any(part in page for part in ("leaderboard", "importance", "parameters"))


def test_an_interrupted_sweep_has_no_winner_yet(tmp_path):
    text = Page(play(tmp_path, trials=3, status="interrupted"))["winner"]
    assert text.startswith("Best so far") and "orchestrator resume" in text


def test_failures_are_grouped_by_cause_and_hide_passwords(tmp_path):
    def curve(trial):
        if trial.number == 0:
            return [math.nan]
        return f"ValueError: row {trial.number} of db://me:secret@host/x"

    job = play(tmp_path, curve, trials=4, status="failed")
    job.state.error = "No trial gave a score from db://me:secret@host/x"
    page = Page(job)
    assert page["winner"] == "No trial has a score" and "No trial gave" in page["error"]
    assert "trials 1, 2, 3 ValueError: row 1 of" in page["failures"]
    assert "Diverged : trial 0 The loss is nan at step 10." in page["failures"]
    assert "secret" not in page.source


def test_failures_are_pointed_to_beside_the_winner(tmp_path):
    job = play(tmp_path / "some", lambda t: "boom" if t.number < 2 else bowl(t), trials=4)
    assert "2 trials did not end well" in Page(job)["winner"]
    assert "did not end well" not in Page(play(tmp_path / "none", trials=4))["winner"]


def test_versions_commit_and_data_are_on_the_page(tmp_path):
    job = play(tmp_path, trials=2)
    job.state.provenance = {"torch_version": "2.13.0", "git_commit": "abc123-dirty"}
    data = {"rows": {"train": 1438}, "columns": [["age", "number"]], "notes": ["Dropped 'id'."]}
    job.state.apply(
        {"event": "data", "time": 0, "fingerprint": "f00d", "first_trial": None, **data}
    )
    page = Page(job)
    assert "torch version 2.13.0 git commit abc123-dirty" in page["record"]
    assert "train rows 1,438 fingerprint f00d Dropped 'id'." in page["data"]
    assert "age number" in page["data"]


def test_the_best_models_pictures_are_embedded_within_a_budget(tmp_path):
    job = play(tmp_path, lambda trial: [0.5, 0.25, 0.3], trials=1)
    files = {f"artifacts/eye-{step:08d}.png": b"at %d" % step for step in (10, 20, 30)}
    files |= {"artifacts/big.gif": bytes(outputs.MOST_BYTES), "artifacts/notes.html": b"<p>"}
    for name, content in files.items():
        job.folder(job.best).write(name, content)
    job.best.artifacts += [*files, "artifacts/deleted.png"]
    assert outputs.pictures(job) == [
        (
            "artifacts/eye-00000020.png",
            f"data:image/png;base64,{base64.b64encode(b'at 20').decode()}",
        ),
        ("artifacts/big.gif", None),
    ]
    assert "Too large to embed" in Page(job)["pictures"]


@pytest.mark.parametrize(
    ("content", "said"), [(b'{"format": 2}', "newer orchestrator"), (b"{", "damaged")]
)
def test_unreadable_sample_outputs_cost_only_their_section(tmp_path, content, said):
    job = play(tmp_path, trials=2)
    job.folder(job.best).write("showcase.json", content)
    page = Page(job)
    assert said in page["outputs"] and "leaderboard" in page


def test_the_command_survives_a_shell_and_loads_the_winners_settings(tmp_path):
    job = play(tmp_path / "it's $(a) run", trials=6)
    shell = ["sh", "-c", f'printf "%s\\n" {Page(job)["command"]}']
    words = subprocess.run(shell, capture_output=True, text=True, timeout=30).stdout.splitlines()
    assert words == ["orchestrator", "train", f"{job.run}/winner.yaml"]
    again, params = Experiment.from_file(words[2]), job.best.params
    assert again.optimizer.lr == params["optimizer.lr"]
    assert again.model.arguments == {"hidden_size": params["model.hidden_size"]}
    assert again.schedule.name == params["schedule"]
    assert "sweep" not in yaml_io.read(job.run.local / "winner.yaml")


@pytest.mark.parametrize(("given", "split"), [({}, 7), ({"seed": 3}, 3)])
def test_a_winner_from_a_fresh_seed_is_repeated_on_the_sweeps_split(tmp_path, given, split):
    def curve(trial):
        if trial.repeat:
            return [10.0 - trial.number - (trial.repeat == 2)] * 2
        return [1.0 + trial.number, bowl(trial)[0] + 5]

    settings = {"seed": 7, "data": {"train": "builtin:digits", **given}}
    job = play(tmp_path, curve, settings=settings, trials=2, confirm=True, asha=STOPPING)
    assert job.state.winner == "1-seed2"
    _, _, file, *overrides = shlex.split(Page(job)["command"])
    again = Experiment.from_file(file, overrides)
    assert (again.seed, again.data.seed) == (9, split)


def test_settings_that_served_only_other_trials_are_left_out(tmp_path):
    space = {
        "train.precision": {"choice": ["fp32", "fp16"]},
        "schedule.name": {"choice": ["constant", "cosine"]},
    }
    experiment = experiment_of(
        train={"loss_scale": 128, "max_steps": 50},
        schedule={"name": "cosine", "min_lr": 1e-5},
        sweep={"space": space},
    )
    winner = experiment._with({"train.precision": "fp32", "schedule.name": "constant"})
    write_winner(winner, Folder.at(tmp_path))
    again = Experiment.from_file(tmp_path / "winner.yaml")
    assert (again.train.loss_scale, again.schedule.min_lr) == ("dynamic", None)
    assert (again.train.max_steps, again.train.epochs) == (50, winner.train.epochs)
