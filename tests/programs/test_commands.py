"""`init`, `check` and `train --in-process`, none of which starts Ray."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import orchestrator
from orchestrator import Experiment, InputError
from orchestrator.cli.main import run
from orchestrator.config import yaml_io
from orchestrator.jobs.submission.bundle import Bundle
from tests.inference.helpers import customers

EXAMPLES = Path(__file__).parents[2] / "examples"
MAIN = "def main(lr, width=3):\n    return lr"
PARSER = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--lr")
parser.parse_args()
"""
SPACE = {"space": {"params.lr": {"uniform": [0, 1]}}}


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        (MAIN, {"run": "cod.py"}, "there is no file .*cod.py. Did you mean 'code.py'"),
        (MAIN, {"run": ["./absent"]}, "there is no program"),
        (MAIN, {"run": "python code.py"}, r"write a list: \[python, code.py\]"),
        (MAIN, {"run": "code.py:main", "params": {"widht": 1}}, "params.widht: main takes no such"),
        (PARSER, {"params": {"lrr": 1}}, "code.py has no --lrr. Did you mean 'lr'"),
        ("raise SystemExit(2)", {"run": "code.py:main"}, "exits as it is imported"),
        ("def (", {}, "line 1"),
        (MAIN, {"run": ["echo", "{lrr}"]}, "has no 'lrr'. Did you mean 'lr'"),
        (MAIN, {"run": ["echo", "1"]}, "params.lr would have no effect"),
        (MAIN, {"run": ["echo", {"lr": None}]}, 'Write "{lr}"'),
        (MAIN, {"metrics": {"val/loss": "loss"}}, "needs one group"),
        (MAIN, {"metrics": {"val/loss": "("}}, "no regular expression"),
        (MAIN, {"optimizer": {"lr": 1}}, "optimizer would have no effect beside `run`"),
        (MAIN, {"workdir": "nowhere"}, "workdir: there is no folder"),
        (MAIN, {"sweep": {}}, "sweep.space is empty"),
        (MAIN, {"sweep": {"space": {"train.epochs": {"choice": [1]}}}}, "a key is params.NAME"),
        (
            MAIN,
            {"sweep": SPACE | {"scheduler": "ray.tune.schedulers.HyperBandScheduler"}},
            "pauses",
        ),
    ],
)
def test_a_mistake_gets_one_line_before_anything_starts(write, tmp_path, source, settings, words):
    with pytest.raises(InputError, match=words) as raised:
        orchestrator.sweep(write(source, **{"sweep": SPACE} | settings), tmp_path / "run")
    assert "\n" not in str(raised.value) and not (tmp_path / "run").exists()


def test_params_need_run():
    with pytest.raises(InputError, match="params would have no effect without `run`"):
        Experiment.from_file("mlp", ["params.lr=1"])


def test_check_goes_as_far_as_the_first_report(write, capsys):
    source = "from orchestrator import trial\ndef main(lr):\n    trial.report(lr + 2)\n    1 / 0"
    write(source, "code.py:main", sweep=SPACE)
    assert run(["check", write.file]) == 0
    assert capsys.readouterr().out == "First report: val/loss=2\nThe experiment is ready to run.\n"
    assert run(["check", write.file, "--verbose"]) == 0
    assert "\nscaling:\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("call", "said"),
    [("pass", "val/loss=1"), ("ray.train.get_context().get_world_rank()", "call of Ray Train")],
)
def test_check_gives_a_function_for_several_workers_a_group(write, capsys, call, said):
    source = f"import ray.train, torch\ndef main():\n {call}\n"
    source += " return torch.distributed.get_world_size()"
    write(source, "code.py:main", scaling={"workers": 2})
    assert run(["check", write.file]) == 0
    assert said in capsys.readouterr().out


def test_a_metric_whose_name_gives_no_direction_is_refused(write, tmp_path):
    experiment = write("def main(): return 1", "code.py:main", sweep={"metric": "merit"})
    with pytest.raises(orchestrator.InputError, match=r"Set sweep\.mode .* 'merit'"):
        orchestrator.train(experiment, tmp_path / "run", in_process=True)


def test_submit_knows_the_files_that_stay_behind(write):
    (write.folder / "config.yaml").touch()
    (write.folder / "weights.pt").touch()
    params = {"config": "config.yaml", "start": "weights.pt", "name": "other", "empty": ""}
    experiment = write("", params=params)
    (bundle := Bundle()).take_project(experiment)
    assert bundle.left_behind == ["weights.pt"]


def test_init_writes_a_file_that_check_accepts(tmp_path, monkeypatch, capsys):
    shutil.copy(EXAMPLES / "script/train.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert run(["init", "train.py"]) == run(["check", "experiment.yaml"]) == 0
    written = yaml_io.read(tmp_path / "experiment.yaml")
    assert written["run"] == "train.py"
    assert written["params"] == {"lr": 0.01, "width": 32, "epochs": 9}
    assert written["sweep"]["space"] == {"params.lr": {"loguniform": [0.001, 0.1]}}
    assert "First report: val/loss=0." in capsys.readouterr().out


@pytest.mark.parametrize("target", ["code.py", "code.py:main"])
def test_a_breakpoint_stops_in_the_calling_process_and_ray_is_never_loaded(write, tmp_path, target):
    source = """
    import sys
    from orchestrator import trial

    def main():
        answer = 6 * 7
        breakpoint()
        (trial.folder / "kept").write_text(str("ray" in sys.modules))
        print("loss", answer)

    if __name__ == "__main__":
        main()
    """
    write(source, target, metrics={"val/loss": r"loss (\S+)"})
    command = [sys.executable, "-m", "orchestrator", "train", write.file, "--in-process"]
    command += ["--out", tmp_path / "run"]
    done = subprocess.run(command, input="p answer + 1\nc\n", capture_output=True, text=True)
    assert done.returncode == 0 and "(Pdb) 43" in done.stdout, done
    assert orchestrator.status(tmp_path / "run").best.metrics == {"val/loss": 42}
    assert (tmp_path / "run/best/kept").read_text() == "False"
    assert "val/loss" in (tmp_path / "run/report.html").read_text()


def test_a_run_that_never_reports_keeps_its_files_and_status_shows_its_log(write, tmp_path, capsys):
    source = "from orchestrator import trial\n(trial.folder / 'dear').touch()\nprint('all done')"
    with pytest.raises(InputError, match="ended without reporting val/loss"):
        orchestrator.train(write(source), tmp_path / "run", in_process=True, quiet=True)
    assert (tmp_path / "run/files/dear").exists()
    capsys.readouterr()
    assert run(["status", str(tmp_path / "run")]) == 0
    assert "all done" in capsys.readouterr().out


def test_commands_that_need_our_format_say_so(tmp_path, capsys):
    experiment = Experiment.from_dict({"run": lambda x: x, "params": {"x": 2}, "tracking": False})
    assert orchestrator.train(experiment, tmp_path / "run", in_process=True).status == "finished"
    folder = str(tmp_path / "run")
    for words in (["evaluate", folder, "a.csv"], ["export", folder, "--format=onnx", "-o", "m"]):
        assert run(words) == 2
        assert "needs a model in our format" in capsys.readouterr().err


OWN = """
import pandas, torch, orchestrator

def rows(count, slope=1.0):
    return pandas.DataFrame({"a": torch.arange(count), "b": slope * torch.arange(count) % 7})

def scaled(inputs, by, training):
    return by * inputs

def stacked(items, shift):
    return torch.stack(items) + shift

class Echo(orchestrator.Task):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(2))

    def step(self, batch):
        assert list(batch) == ["inputs"]
        return orchestrator.Step((batch["inputs"] - self.bias).square().mean())

    def predict(self, batch):
        return batch["inputs"]
"""


def test_data_functions_take_arguments_and_a_task_needs_no_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN)
    data = {"train": {"name": "own.py:rows", "count": 50}, "kind": "table", "normalize": False}
    data |= {"transform": "own.py:scaled", "collate": {"name": "own.py:stacked", "shift": 1}}
    settings = {"model": "own.py:Echo", "data": data, "train": {"epochs": 1}, "tracking": False}
    experiment = Experiment.from_dict(settings, ["data.transform.by=2", "data.train.count=40"])
    result = orchestrator.train(experiment, "run", in_process=True, quiet=True)
    assert result.best.metrics["val/rows"] == 8
    assert orchestrator.resume("run", in_process=True, quiet=True).best == result.best
    new = customers(1).assign(a=3, b=4.0)
    assert orchestrator.load("run").predict(new)["prediction"][0].tolist() == [7, 9]
    assert json.loads(Path("run/result.json").read_text())["status"] == "finished"
    with pytest.raises(InputError, match=r"data\.transform\.bye: scaled takes no such argument"):
        orchestrator.train(Experiment.from_dict(settings, ["data.transform.bye=2"]), "other")
