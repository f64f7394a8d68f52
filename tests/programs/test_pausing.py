"""`resumable` code leaves at a pause or an interrupt, and neither loses nor repeats an epoch."""

import contextlib
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import orchestrator
from orchestrator import InputError
from orchestrator.forking.owner import Forker
from orchestrator.programs.contract import Supervisor
from orchestrator.programs.running import run_program
from orchestrator.storage import Folder
from orchestrator.worker.runners import program_of

EXAMPLES = Path(__file__).parents[2] / "examples"
TRACER = sys.gettrace()
KINDS = {"function": "code.py:main", "command": [sys.executable, "code.py"]}
PATTERNS = {"step": r"epoch (\d+)", "val/loss": r"loss (\S+)"}
REPORT = "trial.report({'val/loss': 1 / epoch}, step=epoch)"
PRINT = "print('epoch', epoch, 'loss', 1 / epoch)"
SAVE = "save(epoch)"
LOOP = """
import time
from orchestrator import trial

def save(epoch):
    for name in ("model.bin", "optimizer.bin"):
        with open(trial.folder / name, "w") as file:
            time.sleep({writing})
            file.write(str(epoch))

def main(lr=0):
    saved = [int(file.read_text()) for file in trial.folder.glob("*.bin")]
    assert len(set(saved)) <= 1
    (trial.folder / "config.json").write_text("{{}}")
    for epoch in range({start}, 5):
        time.sleep({training})
        {first}
        print("between")
        {second}

if __name__ == "__main__":
    main()
"""


def loop(first, second, start="max(saved, default=0) + 1", training=0, writing=0):
    return LOOP.format(first=first, second=second, start=start, training=training, writing=writing)


@dataclass
class Judge(Supervisor):
    pause_at: tuple = ()
    interrupt_at: int | None = None
    heard: list = field(default_factory=list)

    def validated(self, step, metrics, best):
        self.heard.append((step, metrics))
        if step == self.interrupt_at:
            self.shared["interrupt"] = True
        return "pause" if step in self.pause_at else "continue"


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(Forker()) as server:
        yield server


@pytest.fixture
def attempts(server, tmp_path):
    """Runs a trial to its end, and returns the steps of each attempt."""

    def attempts(experiment, **judging):
        earlier, steps = [], []
        for _ in range(8):
            program = program_of(experiment, Folder.at(tmp_path / "trial"), list(earlier))
            outcome = run_program(program, judge := Judge(forker=server, **judging))
            earlier += judge.heard
            steps.append([step for step, _ in judge.heard])
            if outcome.status != "interrupted":
                break
        assert (outcome.status, outcome.best_step) == ("completed", 4)
        return steps

    return attempts


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", [(SAVE, REPORT), (REPORT, SAVE)])
def test_code_that_reports_leaves_when_its_round_is_over(write, attempts, kind, order):
    experiment = write(loop(*order), KINDS[kind], resumable=True)
    assert attempts(experiment, pause_at=(1, 3, 4)) == [[1], [2, 3], [4]]


def test_a_loop_over_the_metrics_is_not_taken_for_the_round(write, attempts):
    reports = "for name in ('val/loss', 'val/other'):\n            trial.report({name: 1 / epoch})"
    experiment = write(loop(reports, SAVE), KINDS["function"], resumable=True)
    assert attempts(experiment, pause_at=(1, 3)) == [[1], [2, 3], [4]]
    assert sys.gettrace() is TRACER


@pytest.mark.parametrize("order", [(SAVE, PRINT), (PRINT, SAVE)])
def test_so_does_a_function_that_prints(write, attempts, order):
    experiment = write(loop(*order), KINDS["function"], resumable=True, metrics=PATTERNS)
    assert attempts(experiment, pause_at=(1, 3, 4)) == [[1], [2, 3], [4]]


@pytest.mark.parametrize("order", [(SAVE, PRINT), (PRINT, SAVE)])
def test_a_process_that_prints_is_ended_once_it_has_saved(write, attempts, order):
    source = loop(*order, training=0.3, writing=0.05)
    steps = attempts(
        write(source, KINDS["command"], resumable=True, metrics=PATTERNS), pause_at=[1]
    )
    assert len(steps) == 2 and [*steps[0], *steps[1]] == [1, 2, 3, 4]


@pytest.mark.parametrize("kind", KINDS)
def test_an_interrupt_waits_for_the_save_of_the_last_report(write, attempts, kind):
    experiment = write(loop(REPORT, SAVE, writing=0.02), KINDS[kind], resumable=True)
    assert attempts(experiment, interrupt_at=2) == [[1, 2], [3, 4]]


def test_without_steps_a_score_that_comes_again_is_a_new_validation(write, attempts):
    source = loop(SAVE, "trial.report([9, 9, 9, 1][epoch - 1])")
    steps = attempts(write(source, KINDS["function"], resumable=True), pause_at=[1])
    assert steps == [[1], [2, 3, 4]]


@pytest.mark.parametrize(
    ("first", "second", "sign"),
    [
        (SAVE, REPORT, "come to step 2, and then reported step 1"),
        (SAVE, "trial.report(1 / epoch)", "its first scores again"),
        ("(trial.folder / 'config.json').unlink(missing_ok=True)", REPORT, "no file"),
    ],
)
def test_code_that_starts_over_is_refused(write, attempts, first, second, sign):
    experiment = write(loop(first, second, start=1), KINDS["function"], resumable=True)
    with pytest.raises(InputError, match=f"^resumable: .*{sign}"):
        attempts(experiment, pause_at=[2])


def test_a_sweep_promotes_resumable_code_and_ends_if_it_starts_over(write, tmp_path):
    sweep = {"trials": 4, "space": {"params.lr": {"uniform": [0, 1]}}, "asha": {"grace": 1}}
    report = "trial.report(lr + 1 / epoch, step=epoch)"
    experiment = write(loop(report, SAVE), KINDS["function"], resumable=True, sweep=sweep)
    result = orchestrator.sweep(experiment, tmp_path / "good", in_process=True)
    winner = min(result.trials, key=lambda trial: trial.params["params.lr"])
    assert (result.best.trial, winner.status, winner.steps) == (winner.trial, "completed", 4)
    assert min(trial.steps for trial in result.trials) == 1
    experiment = write(loop(report, SAVE, start=1), KINDS["function"], resumable=True, sweep=sweep)
    with pytest.raises(InputError, match="resumable: the code started over"):
        orchestrator.sweep(experiment, tmp_path / "bad", in_process=True)


@pytest.mark.parametrize(("name", "epoch"), [("lightning_script", 20), ("transformers_script", 16)])
def test_a_library_pauses_after_its_checkpoint_but_not_at_its_end(server, tmp_path, name, epoch):
    overrides = ["resumable=true", "params.lr=0.01"]
    experiment = orchestrator.Experiment.from_file(EXAMPLES / name / "experiment.yaml", overrides)
    earlier, statuses = [], []
    for pause_at in ([epoch], [epoch * (4 if name == "lightning_script" else 3)]):
        judge = Judge(forker=server, pause_at=pause_at, hosts_scripts=True)
        outcome = run_program(program_of(experiment, Folder.at(tmp_path), list(earlier)), judge)
        earlier += judge.heard
        statuses.append((outcome.status, outcome.steps))
    assert statuses == [("interrupted", epoch), ("completed", pause_at[0])]
    assert [step for step, _ in earlier] == list(range(epoch, pause_at[0] + 1, epoch))
