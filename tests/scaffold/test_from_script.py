"""`init SCRIPT` writes a file that runs as it is."""

import json
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest

import orchestrator
from orchestrator.cli.main import run
from orchestrator.config import yaml_io
from orchestrator.scaffold.script.folders import shared_folders
from orchestrator.scaffold.script.scores import scores_of
from orchestrator.scaffold.script.source import Source
from orchestrator.scaffold.script.space import space_for

EXAMPLES = Path(__file__).parents[2] / "examples"
AROUND_A_TENTH = {"loguniform": [0.01, 1.0]}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))


def init(*arguments):
    assert run(["init", *(arguments or ["train.py"])]) == 0
    return yaml_io.read(Path("experiment.yaml"))


def result_of(command, *overrides, file="experiment.yaml"):
    assert run([command, file, "tracking=false", *overrides, "--in-process", "--out", "../r"]) == 0
    return orchestrator.status("../r")


def circle():
    points = np.random.default_rng(0).normal(size=(1200, 2))[1000:]
    return points, np.linalg.norm(points, axis=1) > 1.2


def log_loss(logits, labels):
    return np.mean(np.log1p(np.exp(np.where(labels, -logits, logits))))


def test_the_hydra_example_is_swept_from_the_file_that_init_writes():
    shutil.copytree(EXAMPLES / "hydra_project", ".", dirs_exist_ok=True)
    written = init()
    assert (written["run"], written["arguments"]) == ("train.py", "hydra")
    assert list(written["sweep"]["space"]) == ["params.optim.lr", "params.optim.weight_decay"]
    result = result_of("sweep", "sweep.trials=2")
    assert len({trial.metrics["val/loss"] for trial in result.trials}) == 2
    for file in ("conf/model/fourier.yaml", "classifiers/logistic.py"):
        assert list(Path("../r/code").rglob(file))

    points, labels = circle()
    random = np.random.default_rng(0)
    features = np.cos(points @ random.normal(size=(2, 64)) + random.uniform(0, 2 * np.pi, 64)) / 4
    loss = log_loss(features @ np.load("../r/best/weights.npy"), labels)
    assert loss == pytest.approx(result.best.metrics["val/loss"], abs=1e-4)


def test_the_config_file_example_is_swept_from_the_file_that_init_writes():
    shutil.copytree(EXAMPLES / "config_script", ".", dirs_exist_ok=True)
    written = init()
    assert written["run"] == ["train.py", "--config", "{trial.config}"]
    assert (written["config_file"], written["shared"]) == ("config.toml", ["data"])
    result = result_of("sweep", "sweep.trials=2")
    assert len({trial.metrics["val/loss"] for trial in result.trials}) == 2
    assert Path("data/points.npy").exists() and not Path("weights.npy").exists()

    points, labels = circle()
    logits = np.column_stack([points**2, np.ones(200)]) @ np.load("../r/best/weights.npy")
    assert log_loss(logits, labels) == pytest.approx(result.best.metrics["val/loss"], abs=1e-4)
    assert np.mean((logits > 0) == labels) == result.best.metrics["val/accuracy"]


@pytest.mark.parametrize(
    ("path", "flags"),
    [
        ('parse("-c").c', ["-c"]),
        ('parse("-f", "--config-file", required=True).config_file', ["--config-file"]),
        ('parse("--cfg", default="configs/small.json").cfg', ["--cfg"]),
        ('parse("config").config', []),
        ("sys.argv[1]", []),
    ],
)
def test_a_config_file_is_found_however_the_script_is_given_it(path, flags):
    script = f"""
    import argparse, json, sys
    def parse(*flags, **options):
        parser = argparse.ArgumentParser()
        parser.add_argument(*flags, **options)
        return parser.parse_args()
    print("val loss", json.load(open({path}))["optim"]["lr"])
    """
    config = json.dumps({"optim": {"lr": 0.1, "min_lr": 0.001}})
    write({"train.py": script, "configs/small.json": config, "labels.json": '{"cat": 0}'})
    written = init()
    assert written["run"] == ["train.py", *flags, "{trial.config}"]
    assert written["config_file"] == "configs/small.json"
    assert written["sweep"]["space"] == {"params.optim.lr": AROUND_A_TENTH}


def test_a_config_file_that_cannot_be_found_is_asked_for(capsys):
    script = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--config", required=True)
    parser.parse_args()
    """
    write({"train.py": script, "far/away.yaml": "lr: 0.1"})
    assert run(["init", "train.py"]) == 2
    assert "init train.py config_file=FILE" in capsys.readouterr().err
    written = init("train.py", "config_file=far/away.yaml")
    assert written["sweep"]["space"] == {"params.lr": AROUND_A_TENTH}


def test_globals_get_the_config_whose_data_is_prepared():
    script = """
    import os
    dataset = "web"
    learning_rate = 6e-4
    min_lr = 6e-5
    exec(open("configurator.py").read())
    floor = float(open(os.path.join("data", dataset, "val.bin")).read())
    for count in (0, 250, 500):
        print(f"step {count}: train loss {0:.4f}, val loss {floor + learning_rate - count:.4f}")
    """
    configurator = """
    import ast, sys
    for word in sys.argv[1:]:
        if "=" in word:
            key, value = word[2:].split("=")
            globals()[key] = ast.literal_eval(value)
        else:
            exec(open(word).read())
    """
    write({"train.py": script, "configurator.py": configurator})
    write({"config/train_char.py": "dataset = 'char'\nlearning_rate = 0.1"})
    write({"data/web/prepare.py": "", "data/char/val.bin": "502"})
    written = init()
    assert written["run"] == ["train.py", "config/train_char.py", "{trial.args}"]
    assert (written["arguments"], written["shared"]) == ("equals", ["data"])
    assert written["sweep"]["space"] == {"params.learning_rate": AROUND_A_TENTH}
    best = result_of("train", "params.learning_rate=0.25").best
    assert (best.metrics["val/loss"], best.step) == (2.25, 500)


CLICK = """
import click
@click.command()
@click.option("--learning-rate", default=0.1)
@click.option("--out-dir", required=True)
def main(learning_rate, out_dir):
    click.echo(f"val loss {learning_rate}")
main()
"""
TYPER = """
import typer
app = typer.Typer()
@app.command()
def export(): pass
@app.command()
def train(lr: float = 0.1):
    typer.echo(f"val loss {lr}")
app()
"""
ARGPARSE = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--train-file", required=True, type=open)
parser.add_argument("--lr", default="1e-1", type=float)
print("val loss", parser.parse_args().lr)
"""
FUNCTION = "def main(lr=0.1):\n    return lr"


@pytest.mark.parametrize(
    "script", [ARGPARSE, CLICK, TYPER, FUNCTION], ids=["argparse", "click", "typer", "function"]
)
def test_other_scripts_run_with_their_own_defaults(script):
    write({"train.py": script, "data/train.csv": "x"})
    assert list(init()["sweep"]["space"].values()) == [AROUND_A_TENTH]
    assert result_of("train").best.metrics["val/loss"] == 0.1


def test_lightning_cli_gets_its_subcommand_its_config_and_the_models_score():
    model = """
    import lightning
    class Net(lightning.LightningModule):
        def __init__(self, lr: float):
            super().__init__()
        def validation_step(self, batch):
            self.log("train_loss", 1.0)
            self.log("val_acc", 1.0)
    """
    write({"train.py": "from lightning.pytorch.cli import LightningCLI\nLightningCLI()"})
    write({"net.py": model, "configs/a.yaml": "model: {class_path: net.Net, init_args: {lr: 0.1}}"})
    written = init()
    assert written["run"] == ["train.py", "fit", "--config", "configs/a.yaml", "{trial.args}"]
    assert written["params"] == {"model": {"init_args": {"lr": 0.1}}}
    assert written["sweep"]["space"] == {"params.model.init_args.lr": AROUND_A_TENTH}
    assert written["sweep"]["metric"] == "val_acc"


@pytest.mark.parametrize("name, metric", [("lightning", "val_loss"), ("transformers", "eval_loss")])
def test_a_librarys_score_needs_no_pattern(name, metric):
    scores = scores_of(Source(EXAMPLES / f"{name}_script/train.py", Path.cwd()))
    assert (scores.metric, scores.patterns) == (metric, {})


@pytest.mark.parametrize("split", ["train", "test"])
def test_the_user_must_choose_a_score_that_is_no_validation(split, capsys):
    write({"train.py": f"loss = 0.5\nprint(f'{split} loss {{loss}}')"})
    assert list(init()["metrics"]) == [f"{split}/loss"]
    assert run(["check", "experiment.yaml"]) == 2
    assert "sweep.metric: is not chosen yet" in capsys.readouterr().err
    best = result_of("train", f"sweep.metric={split}/loss").best
    assert best.metrics == {f"{split}/loss": 0.5}


def test_a_script_in_another_folder_still_finds_its_files():
    write({"sub/train.py": "print('val loss', open('score.txt').read())", "sub/score.txt": "0.5"})
    init("sub/train.py")
    assert result_of("train").best.metrics["val/loss"] == 0.5


def test_the_space_is_about_the_rate_and_what_the_script_has_switched_on():
    values = {"lr": 0.1, "min_lr": 0.01, "lr_decay": 0.5, "head_lr": 0.3, "val_split": 0.2}
    values |= {"weight_decay": 0.0, "net.dropout": 0.4, "decay_lr": True}
    assert space_for(values) == {"lr": AROUND_A_TENTH, "net.dropout": {"uniform": [0.0, 0.6]}}
    assert list(space_for({"val_split": 0.2, "alpha": 0.1})) == ["alpha"]
    assert list(space_for({"lr_g": 0.1, "lr_d": 0.1})) == ["lr_g", "lr_d"]


@pytest.mark.parametrize(
    ("script", "values", "shared"),
    [
        ("MNIST('./mnist', download=True)", {}, ["mnist"]),
        ("MNIST('../data', download=True); MNIST('.', download=True)", {}, ["../data"]),
        ("CIFAR10(root=args.where, download=True)", {"where": "sets/cifar"}, ["sets/cifar"]),
        ("load_dataset('glue', cache_dir='hf')", {}, ["hf"]),
        ("os.makedirs('cache')", {"dataset": "org/name", "out_dir": "out"}, ["cache"]),
        ("", {"paths.data_dir": "${paths.root_dir}/data/"}, ["data"]),
        ("", {"data_dir": "data", "save_dir": "data/models"}, []),
        ("import corpus.reader", {"data_dir": "corpus"}, []),
    ],
)
def test_data_and_caches_are_shared_but_never_code_or_results(script, values, shared):
    write({"train.py": script, "corpus/reader.py": ""})
    assert shared_folders(Source(Path("train.py").absolute(), Path.cwd()), values) == shared
