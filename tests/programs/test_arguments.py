"""A parameter arrives as the value that is recorded, or the job is refused before it starts."""

import sys

import psutil
import pytest

import orchestrator
from orchestrator.cli.main import run
from orchestrator.jobs.preflight import preflight
from orchestrator.programs import probing
from orchestrator.programs.probe.forms import arranged
from orchestrator.programs.probing import describe_script
from tests.programs.delivery import project  # noqa: F401

# ruff: noqa: F811

ARGPARSE = """
import argparse, json, pathlib
def name_or_none(text):
    return None if text.lower() == "none" else text
def truth(text):
    return {"yes": True, "no": False}[text]
parser = argparse.ArgumentParser()
add = parser.add_argument
add("data", nargs="?", default="here")
add("--batch-size", type=int, default=8)
add("--learning-rate", type=float, dest="lr")
add("--bounds", type=float, nargs="+")
add("--sizes", type=int, nargs="*", default=[1])
add("--augment", action="append", default=[])
add("--tags", action="append", default=["base"])
add("--pairs", action="append", nargs=2, type=int)
add("--flag", action="store_true")
add("--always", action="store_true", default=True)
add("--no-cuda", action="store_false", dest="cuda")
add("--either", action=argparse.BooleanOptionalAction, default=True)
add("--typed", type=bool, default=True)
add("--asked", type=truth, default=True)
add("--untyped", default=True)
add("--worded", choices=["true", "false"], default="true")
add("--half", action="store_const", const=16, default=32, dest="bits")
add("-v", "--verbose", action="count", default=0)
add("--norm", type=name_or_none, choices=["batch", "layer", None], default="batch")
add("--depth", type=int, default=7)
add("--rounded", type=lambda text: int(float(text)))
add("--widths", type=lambda text: [int(part) for part in text.split(",")])
add("--more", type=json.loads)
add("--note")
add("--save", type=pathlib.Path)
print(json.dumps(vars(parser.parse_args()), default=str))
"""


def only(found, wanted):
    return {name: found[name.replace("-", "_")] for name in wanted}


@pytest.mark.parametrize("style", ["auto", "options", "equals"])
@pytest.mark.parametrize("on", [True, False])
def test_argparse_finds_each_value(project, style, on):
    project.write("train.py", ARGPARSE)
    params = dict.fromkeys(["flag", "cuda", "either", "typed", "asked"], on)
    params |= {"bounds": [-1e-5, 0.1], "data": "a b", "batch_size": 16, "lr": -1e-7, "sizes": []}
    params |= {"augment": ["flip", "-crop"], "tags": ["base", "x"], "pairs": [[1, -2], [3, 4]]}
    params |= {"bits": 16 if on else 32, "verbose": 2, "norm": None, "widths": [4, 2]}
    params |= {"more": {"a": [1, None]}, "note": "--two 'words'" if on else "", "depth": 3.0}
    assert only(project.received(params, arguments=style), params) == params


def test_a_parameter_may_be_named_after_the_flag(project):
    project.write("train.py", ARGPARSE)
    found = project.received({"no_cuda": True, "half": True, "learning-rate": 2, "worded": False})
    assert (found["cuda"], found["bits"], found["lr"], found["worded"]) == (False, 16, 2, "false")


def test_values_between_those_that_were_tried_arrive_too(project):
    project.write("train.py", ARGPARSE)
    space = {name: {"uniform": [-1, 1]} for name in ("lr", "more.a")}
    space |= {"verbose": {"randint": [0, 5]}, "flag": {"choice": [True, False]}}
    drawn = {"lr": -3e-9, "more.a": 0.25, "verbose": 3, "flag": True}
    params = {"save": "{trial.folder}/m.pt", "depth": "{trial.seed}"}
    found = project.received(params, space, drawn)
    wanted = {"lr": -3e-9, "more": {"a": 0.25}, "verbose": 3, "flag": True, "depth": 5}
    assert only(found, wanted) == wanted and found["save"] == f"{project.out}/m.pt"


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("depth", {"choice": [1, None]}, "its default is 7"),
        ("depth", {"uniform": [1, 8]}, "invalid literal for int"),
        ("rounded", {"choice": [1, 2.5]}, "it would arrive as 2"),
        ("norm", {"choice": ["layer", "group"]}, "invalid choice: 'group'"),
        ("always", {"choice": [True, False]}, "the default is True"),
        ("untyped", {"choice": [True, False]}, "its default is True"),
        ("typed", {"choice": ["no"]}, "it would arrive as True"),
        ("tags", {"choice": [["x"]]}, "only adds to its default"),
        ("batchsize", {"choice": [1]}, "Did you mean 'batch-size'?"),
    ],
)
def test_any_value_of_the_space_that_would_not_arrive_is_refused(project, name, values, words):
    project.write("train.py", ARGPARSE)
    message = project.refusal(space={name: values})
    assert message.startswith(f"params.{name}: train.py") and words in message


@pytest.mark.parametrize(
    ("option", "value", "loss", "expected"),
    [
        ("action='append', default=[]", ["a", "b"], "len(x)", 2),
        ("type=lambda t: None if t == 'null' else t, default='b'", None, "3 * (x is None)", 3),
        ("type=float, nargs='+'", [-1e-5, 0.1], "x[0]", -1e-5),
    ],
)
def test_the_command_gives_values_to_the_script_s_own_parser(
    project, option, value, loss, expected
):
    project.write(
        "prepare.py",
        """
        import argparse
        if __name__ == "__main__":
            parser = argparse.ArgumentParser()
            parser.add_argument("source")
            parser.add_argument("--the-value")
        """,
    )
    project.write(
        "train.py",
        f"""
        import argparse, prepare
        parser = argparse.ArgumentParser()
        parser.add_argument("--the_value", {option})
        x = parser.parse_args().the_value
        print("loss", {loss})
        """,
    )
    assert project.loss({"the_value": value}) == expected
    described = describe_script([str(project.folder / "train.py")], str(project.folder))
    assert [option.name for option in described.options] == ["the_value"]


LENIENT = """
import argparse, json
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
args, rest = parser.parse_known_args()
"""


def test_parse_known_args_does_not_hide_a_key_that_the_script_lacks(project, capsys):
    project.write("train.py", LENIENT + "print('loss 1')")
    project.experiment(space={"lrr": {"uniform": [0, 1]}})
    assert run(["check", project.file]) == 2
    assert "train.py has no --lrr. Did you mean 'lr'?" in capsys.readouterr().err


@pytest.mark.parametrize("again", ["", "parser = argparse.ArgumentParser()\n"])
def test_a_second_parser_may_know_more(project, again):
    source = LENIENT + again + "parser.add_argument('--deep', type=bool, default=True)\n"
    source += f"more = parser.parse_args({'rest' if again else ''})\n"
    project.write("train.py", source + "print(json.dumps([args.lr, more.deep]))")
    assert project.received({"lr": 0.5, "deep": False}) == [0.5, False]
    assert "Did you mean 'deep'?" in project.refusal({"lr": 0.5, "depe": False})


def test_subcommands_are_followed(project):
    project.write(
        "train.py",
        """
        import argparse, json
        argparse.ArgumentParser().parse_args([])
        parser = argparse.ArgumentParser()
        parser.add_argument("--seed", type=int)
        commands = parser.add_subparsers(dest="mode", required=True)
        commands.add_parser("score").add_argument("--weights")
        commands.add_parser("fit").add_argument("--bias", type=bool, default=True)
        print(json.dumps(vars(parser.parse_args())))
        """,
    )
    params = {"bias": False, "seed": 1}
    wanted = params | {"mode": "fit"}
    assert project.received(wanted) == wanted
    for start in ([], [sys.executable, "-u"]):
        assert project.received(params, run=[*start, "train.py", "fit", "{trial.args}"]) == wanted
    assert 'run: [train.py, fit, "{trial.args}"]' in project.refusal(params)


CLICK = """
import click, json
@click.group()
@click.option("--seed", type=int, default=0)
def cli(seed):
    global SEED
    SEED = seed
@cli.command()
@click.argument("data")
@click.option("--lr", type=click.FloatRange(-1, 1, clamp=True), default=0.1)
@click.option("--bias/--no-bias", default=True)
@click.option("--amp", is_flag=True)
@click.option("--typed", type=bool, default=True)
@click.option("--sizes", type=int, multiple=True, default=[9])
@click.option("--betas", type=float, nargs=2)
@click.option("--batch-size", default=7)
def fit(**values):
    print(json.dumps(values | {"seed": SEED}))
cli()
"""
TYPER = """
import json, typer
from typing import Annotated
app = typer.Typer()
@app.callback()
def main(seed: int = 0):
    global SEED
    SEED = seed
@app.command()
def fit(
    data: str, lr: Annotated[float, typer.Option(min=-1, max=1, clamp=True)] = 0.1,
    bias: bool = True, amp: Annotated[bool, typer.Option("--amp")] = False, typed: bool = True,
    sizes: list[int] = [9], betas: tuple[float, float] = (0, 0), batch_size: int = 7,
):
    print(json.dumps(locals() | {"seed": SEED}))
app()
"""


@pytest.mark.parametrize("source", [CLICK, TYPER], ids=["click", "typer"])
def test_click_and_typer(project, source):
    project.write("train.py", source)
    command = ["train.py", "fit", "{trial.args}"]
    params = {"lr": -1e-5, "bias": False, "amp": False, "typed": False, "sizes": [1, 2], "seed": 3}
    params |= {"betas": [0.9, 0.99], "batch_size": 2, "data": "rows"}
    assert project.received(params, run=command) == params
    for wrong, words in [({"lr": 2}, "arrive as 1"), ({"batch_size": None}, "params.batch_size")]:
        assert words in project.refusal(params | wrong, run=command)
    described = describe_script([str(project.folder / "train.py"), "fit"], str(project.folder))
    found = {option.name: (option.type, option.default) for option in described.options}
    assert (found["lr"], found["bias"]) == (("float", 0.1), ("bool", True))


def test_dataclasses_of_transformers(project):
    project.write(
        "train.py",
        """
        from dataclasses import dataclass, field
        from transformers import HfArgumentParser

        @dataclass
        class Options:
            lowercase: bool = True
            widths: list[int] = field(default_factory=lambda: [8])

        (options,) = HfArgumentParser(Options).parse_args_into_dataclasses()
        print("loss", sum(options.widths) + 100 * options.lowercase)
        """,
    )
    assert project.loss({"lowercase": False, "widths": [4, 2]}) == 6


def test_lightning_s_cli(project):
    project.write(
        "train.py",
        """
        import lightning
        from lightning.pytorch.cli import LightningCLI

        OLDER = {"load_from_checkpoint_support": False}  # That needs jsonargparse 4.

        class Net(lightning.LightningModule):
            def __init__(self, residual: bool = True):
                super().__init__()
                print("loss", 1 + residual)

        LightningCLI(Net, trainer_defaults={"logger": False}, run=False, **OLDER)
        """,
    )
    assert project.loss({"model": {"residual": False}, "trainer": {"max_epochs": 1}}) == 1


def test_jsonargparse_with_subcommands_and_subclasses(project):
    project.write(
        "train.py",
        """
        import json, jsonargparse

        class Net:
            def __init__(
                self, residual: bool = True, norm: str | None = "batch", lr: float = 1.0,
                widths: list[int] = [8], weights: dict[str, int] = {},
            ): ...

        fit = jsonargparse.ArgumentParser()
        fit.add_argument("--config", action="config")
        fit.add_class_arguments(Net, "model")
        fit.add_subclass_arguments(Net, "teacher", required=False)
        parser = jsonargparse.ArgumentParser()
        parser.add_subcommands().add_subcommand("fit", fit)
        found = parser.parse_args().fit.as_dict()
        print(json.dumps([found["model"], found["teacher"]["init_args"]["residual"]]))
        """,
    )
    command = ["train.py", "fit", "{trial.args}"]
    model = {"residual": False, "norm": None, "lr": 1e-5, "widths": [4, 2], "weights": {"a": 1}}
    params = {"model": model, "teacher": {"class_path": "Net", "init_args": {"residual": False}}}
    project.write("c.yaml", "model: {lr: 3}")
    assert project.received(params | {"config": "c.yaml"}, run=command) == [model, False]
    assert "'model.residual'?" in project.refusal({"model": {"residul": True}}, run=command)
    assert "params.model.lr" in project.refusal({"model": {"lr": None}}, run=command)


@pytest.fixture
def hydra_project(project):
    project.write("conf/optim/adam.yaml", "{lr: 0.1, betas: [0.9, 0.99]}")
    project.write("conf/optim/sgd.yaml", "{lr: 0.2, momentum: 0.9}")
    project.write(
        "conf/all.yaml", "{defaults: [optim: adam, _self_], amp: true, norm: b, notes: 1}"
    )
    project.write(
        "train.py",
        """
        import hydra, json, omegaconf

        @hydra.main(version_base=None, config_path="conf", config_name="all")
        def main(config):
            print("loss", config.optim.lr)
            print(json.dumps(omegaconf.OmegaConf.to_container(config)))

        main()
        """,
    )
    return project


def test_hydra_gets_overrides(hydra_project):
    texts = ["a, b", 'it\'s "so"', "x=[1]", "1e3", "true", "null", "", "c:\\d\\", "\\'", "é (x)"]
    params = {"optim": "sgd", "amp": False, "norm": None, "notes": [texts, {"k": -1e-5}], "+new": 2}
    space = {"optim.momentum": {"uniform": [0, 1]}}
    assert hydra_project.received(params, space, {"optim.momentum": 1e-5}) == {
        "optim": {"lr": 0.2, "momentum": 1e-5},
        "amp": False,
        "norm": None,
        "notes": params["notes"],
        "new": 2,
    }


def test_hydra_through_the_command(hydra_project):
    space = {"optim": {"choice": ["adam", "sgd"]}, "optim.betas.0": {"uniform": [0, 1]}}
    assert "train.py has no optim.betas.0" in hydra_project.refusal(space=space)
    assert "Did you mean 'optim.lr'?" in hydra_project.refusal({"lr": 1})
    assert "Could not find 'optim/lion'" in hydra_project.refusal({"optim": "lion"})
    assert not (hydra_project.folder / "outputs").exists()
    assert hydra_project.loss({"optim": {"lr": 0.5}}) == 0.5


def test_globals_are_replaced_as_in_nanogpt(project):
    project.write("small.py", "layers = 2")
    project.write(
        "configurator.py",
        """
        import sys
        from ast import literal_eval
        for word in sys.argv[1:]:
            if "=" not in word:
                assert not word.startswith("--")
                exec(open(word).read())
                continue
            name, text = word[2:].split("=")
            try:
                new = literal_eval(text)
            except (SyntaxError, ValueError):
                new = text
            assert type(new) == type(globals()[name])
            globals()[name] = new
        """,
    )
    project.write(
        "train.py",
        """
        import json
        compile, dropout, layers, title, betas, out = True, 0.1, 12, "gpt", (0.9, 0.95), "out"
        exec(open("configurator.py").read())
        print("loss", 1 + compile)
        print(json.dumps([compile, dropout, layers, title, betas, out]))
        """,
    )
    params = {"compile": False, "title": "124", "betas": [0.5, 0.6], "out": "lr=1"}
    command = ["train.py", "small.py", "{trial.args}"]
    found = project.received(params, {"dropout": {"randint": [0, 2]}}, {"dropout": 1}, run=command)
    assert found == [False, 1.0, 2, "124", [0.5, 0.6], "lr=1"]
    assert "Did you mean 'layers'?" in project.refusal({"layer": 1})
    assert "the type of its default, 12" in project.refusal({"layers": None})
    assert project.loss({"compile": False}) == 1


@pytest.mark.parametrize(
    ("style", "words"),
    [
        ("options", ["--lr", "0.1", "--amp", "False", "--opt.norm", "None", "--to", "[1, 2]"]),
        ("equals", ["--lr=0.1", "--amp=False", "--opt.norm=None", "--to=[1, 2]"]),
        ("hydra", ["lr=0.1", "amp=false", "opt.norm=null", "to=[1,2]"]),
    ],
)
def test_a_script_that_reads_its_words_by_hand_needs_a_style_for_false(project, style, words):
    project.write("train.py", "import json, sys\nprint(json.dumps(sys.argv[1:]))")
    params = {"lr": 0.1, "amp": False, "opt": {"norm": None}, "to": [1, 2]}
    assert project.received(params, arguments=style) == words
    command = ["train.py", "{lr}", "{trial.args}", "end"]
    rest = words[2 if style == "options" else 1 :]
    assert project.received(params, arguments=style, run=command) == ["0.1", *rest, "end"]
    assert "params.amp: false might not arrive" in project.refusal(params)
    assert project.received({"lr": 0.1, "amp": True}) == ["--lr", "0.1", "--amp"]


@pytest.mark.parametrize(
    "work",
    [
        "open('model.pt', 'w').write('new')",
        "open(os.path.dirname(__file__) + '/model.pt', 'w').write('new')",
        "time.sleep(600)",
    ],
)
def test_asking_leaves_no_process_and_changes_no_file(project, tmp_path, monkeypatch, work):
    monkeypatch.setattr(probing, "OWN_SECONDS", 0.3)
    project.write("model.pt", "old")
    project.write(
        "train.py",
        f"""
        import argparse, os, subprocess, time
        child = subprocess.Popen(["sleep", "600"])
        open({str(tmp_path / "pids")!r}, "w").write(f"{{os.getpid()}} {{child.pid}}")
        {work}
        time.sleep(600)
        """,
    )
    project.checked({"lr": 1})
    assert {path.name for path in project.folder.iterdir()} == {"e.yaml", "train.py", "model.pt"}
    assert (project.folder / "model.pt").read_text() == "old"
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        try:
            psutil.Process(pid).wait(1)
        except psutil.NoSuchProcess:
            continue
        except psutil.TimeoutExpired:
            assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("settings", [{}, {"workdir": "."}])
def test_a_script_may_open_its_log_before_it_parses(project, settings):
    project.write("train.py", "import os\nos.mkdir('logs')\nopen('logs/1', 'w')\n" + ARGPARSE)
    assert "Did you mean 'depth'?" in project.refusal({"dept": 1}, **settings)
    assert {path.name for path in project.folder.iterdir()} == {"e.yaml", "train.py"}


def test_a_script_may_fill_a_shared_folder_before_it_parses(project):
    project.write("data/rows.csv", "1")
    project.write("train.py", "open('data/cache', 'w')\n" + ARGPARSE)
    assert "Did you mean 'depth'?" in project.refusal({"dept": 1}, shared=["data"])
    assert [path.name for path in (project.folder / "data").iterdir()] == ["rows.csv"]


def test_a_script_may_load_its_data_before_it_parses(project, monkeypatch):
    monkeypatch.setattr(probing, "OWN_SECONDS", 0.1)
    project.write("train.py", "import time\ntime.sleep(0.5)\n" + ARGPARSE)
    assert "Did you mean 'depth'?" in project.refusal({"dept": 1})


@pytest.mark.parametrize(
    "source",
    [
        "import math\nlr = 0.1",
        "from orchestrator import trial\nLR = 1\ntrial.report(LR)",
        ARGPARSE.replace("parse_args()", "parse_args([])"),
    ],
)
def test_a_script_that_cannot_see_its_arguments_is_refused(project, source):
    project.write("train.py", source)
    assert project.refusal({"lr": 0.5}).startswith("params.lr would have no effect: train.py")


@pytest.mark.parametrize(
    "source",
    ["import fire", "import sys\nsys.argv", "from orchestrator import trial as t\nt.params"],
)
def test_a_script_that_may_see_its_arguments_is_given_them(project, source):
    project.write("train.py", f"lr = 0.1\n{source}")
    spelling = project.checked({"lr": 0.5})._spelling
    assert arranged([], spelling.placed({"lr": 0.5}), []) == ["--lr", "0.5"]


@pytest.mark.parametrize("words", [["--typed={on}"], ["--depth", "{n}", "--typed", "{on}"]])
def test_a_placeholder_s_false_may_not_become_true(project, words):
    project.write("train.py", ARGPARSE)
    run = ["train.py", *words, "{trial.args}"]
    message = project.refusal({"n": 1}, {"on": {"choice": [True, False]}}, run=run)
    assert message.startswith("params.on: train.py would take `--typed false` for true")


def test_a_placeholder_s_false_arrives_where_the_script_reads_that_text(project):
    project.write("train.py", ARGPARSE)
    found = project.received({"on": False}, run=["train.py", "--more={on}", "--worded", "{on}"])
    assert (found["more"], found["worded"]) == (False, "false")


def test_a_file_to_open_and_the_remaining_words_arrive(project):
    project.write(
        "train.py",
        """
        import argparse, json
        parser = argparse.ArgumentParser()
        parser.add_argument("--log", type=argparse.FileType("w"))
        parser.add_argument("opts", nargs=argparse.REMAINDER)
        arguments = parser.parse_args()
        print(json.dumps({"opts": arguments.opts, "log": arguments.log.name}))
        """,
    )
    params = {"opts": ["SOLVER.LR", "0.1"], "log": "log.txt"}
    assert project.received(params) == params


def test_a_script_for_several_workers_is_asked_as_the_only_rank(project):
    project.write("train.py", "import os\nos.environ['LOCAL_RANK']\n" + ARGPARSE)
    assert "Did you mean 'depth'?" in project.refusal({"dept": 1}, scaling={"workers": 2})


def test_a_job_of_format_2_goes_on_without_what_never_arrived(project):
    project.write("train.py", ARGPARSE)
    params = {"depth": None, "norm": None, "batch_size": 2}
    resumed = preflight(project.experiment(params), "train", format=2, new=False)
    assert arranged([], resumed._spelling.placed(params), []) == ["--batch-size", "2"]


def test_a_job_asks_once_and_so_does_its_resume(project, tmp_path):
    project.write(
        "train.py",
        f"""
        import argparse, sys
        print("--help" in sys.argv, file=open({str(tmp_path / "starts")!r}, "a"), flush=True)
        parser = argparse.ArgumentParser()
        parser.add_argument("--x", type=float)
        parser.add_argument("--no-bias", action="store_false", dest="bias")
        print("loss", 1 + parser.parse_args().bias)
        """,
    )
    space = {"x": {"uniform": [0, 1]}}
    assert project.command("sweep", {"bias": False}, space, sweep={"trials": 2}) == 0
    project.write("train.py", "raise SystemExit('edited')")
    result = orchestrator.resume(project.out, ["sweep.trials=4"], in_process=True, quiet=True)
    assert [trial.metrics["val/loss"] for trial in result.trials] == [1] * 4
    assert (tmp_path / "starts").read_text().split() == ["True", "False", "False"] * 2


def test_a_failure_shows_the_command_without_its_secrets(project, capsys):
    project.write("train.py", "import sys\nsys.exit(3)")
    assert project.command("train", {"note": "a b", "api_key": "hunter2hunter2"}) == 1
    words = f"{project.folder}/train.py --note 'a b' --api_key '***'"
    kept = [(project.out / name).read_text() for name in ("command.txt", "output.log")]
    for text in [*kept, "".join(capsys.readouterr())]:
        assert "hunter2" not in text
    assert all(words in text for text in kept)
    assert words in orchestrator.status(project.out).trials[0].error
