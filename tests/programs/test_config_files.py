"""`config_file` and `{trial.config}`."""

import json
import random
import tomllib

import pytest
import yaml

import orchestrator
from orchestrator.programs.config_file import merged_text
from tests.programs.delivery import project  # noqa: F401

# ruff: noqa: F811

RUN = ["train.py", "--config", "{trial.config}"]
CONFIGS = {
    "c.yaml": "# mine\noptim:\n  lr: 0.1  # rate\n  name: adam\nlog.every: 5\nlayers: [1, 2]\n",
    "c.json": '{"optim": {"lr": 0.1, "name": "adam"}, "log.every": 5, "layers": [1, 2]}',
    "c.toml": '# mine\n"log.every" = 5\nlayers = [1, 2]\n[optim]\nlr = 0.1\nname = "adam"\n',
}
READERS = {"c.yaml": yaml.safe_load, "c.json": json.loads, "c.toml": tomllib.loads}
SCRIPT = """
import json, sys, tomllib, yaml
path = sys.argv[2]
read = {"yaml": yaml.safe_load, "json": json.loads, "toml": tomllib.loads}[path[-4:]]
config = read(open(path).read())
print("loss", config["optim"]["lr"] * 2)
"""


@pytest.mark.parametrize("name", CONFIGS)
def test_each_trial_gets_a_copy_with_its_params(project, name):
    project.write(name, CONFIGS[name])
    project.write("train.py", SCRIPT)
    space = {"optim.lr": {"choice": [1e-5, 0.5]}}
    settings = {"run": RUN, "config_file": name, "sweep": {"search": "grid", "asha": False}}
    assert project.command("sweep", {"log.every": 7, "layers.1": 3}, space, **settings) == 0
    assert orchestrator.status(project.out).best.metrics["val/loss"] == 2e-5
    kept = sorted(project.out.glob(f"trials/*/trial-config.{name[2:]}"))
    found = sorted((READERS[name](file.read_text()) for file in kept), key=str)
    assert found == [
        {"optim": {"lr": lr, "name": "adam"}, "log.every": 7, "layers": [1, 3]}
        for lr in (0.5, 1e-5)
    ]
    assert ("# mine" in kept[0].read_text()) == ("# mine" in CONFIGS[name])
    assert str(kept[0]) in (kept[0].parent / "command.txt").read_text()
    assert (project.folder / name).read_text() == CONFIGS[name]


@pytest.mark.parametrize("name", CONFIGS)
def test_any_value_is_read_back_as_it_was_given(project, name):
    project.write(name, CONFIGS[name])
    generator = random.Random(0)
    values = [generator.uniform(-1, 1) * 10 ** generator.randint(-20, 20) for _ in range(10)]
    values += [1e-5, 1e22, 2.0, False, "no", "1e3", "1:30", "", "a: b #c", "é\n", [1e-5, "on"], []]
    for value in [*values, {"a": {"b": 1e-5}}, {}]:
        text = merged_text(project.folder / name, {"optim": {"name": value}})
        assert repr(READERS[name](text)["optim"]) == repr({"lr": 0.1, "name": value})


def test_the_rest_of_a_yaml_file_reads_as_before(project):
    text = """
    base: &base {lr: 1.0e-3, inner: {width: 1}}
    actor: *base
    critic:
      <<: *base
      depth: 2
    odd: [1e-3, 5.e-4, 0.10000000000000002, yes, 'no', 010, 1_000, 2024-01-31, ~, "${x}", 1:30]
    shape: !!python/tuple [1, 2]
    classes: {0: cat, 1: dog}
    """
    project.write("c.yaml", text)
    params = {"actor.lr": 2, "critic": {"inner": {"width": 3}}, "classes.1": None}
    wanted = yaml.full_load(text)
    wanted["actor"] = wanted["actor"] | {"lr": 2}
    wanted["critic"]["inner"] = {"width": 3}
    wanted["classes"][1] = None
    assert yaml.full_load(merged_text(project.folder / "c.yaml", params)) == wanted
    wanted = yaml.full_load(text)
    wanted["base"] = {"lr": 1e-3, "inner": {"width": 5}}
    assert yaml.full_load(merged_text(project.folder / "c.yaml", {"base.inner.width": 5})) == wanted


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"space": {"optim.rl": {"choice": [1]}}},
            "c.toml has no optim.rl. Did you mean 'optim.lr'",
        ),
        ({"space": {"lr": {"choice": [1]}}}, "Did you mean 'optim.lr'"),
        ({"params": {"layer": [1]}}, "Did you mean 'layers'"),
        ({"space": {"optim.name": {"choice": ["a", None]}}}, "params.optim.name: TOML has no null"),
        ({"params": {"layers": [None]}}, "params.layers: c.toml cannot hold it"),
        ({"params": {"optim.lr.start": 1}}, "optim.lr is no section"),
        ({"config_file": "d.toml"}, "Did you mean 'c.toml'"),
        ({"config_file": "broken.json"}, "broken.json is not valid"),
        ({"config_file": None}, "needs `config_file`"),
        ({"run": "train.py"}, "config_file would have no effect"),
        ({"arguments": "equals"}, "arguments would have no effect"),
        ({"run": [*RUN, "-x{trial.args}"]}, "must be one by itself"),
    ],
)
def test_a_mistake_is_refused(project, settings, words):
    project.write("c.toml", CONFIGS["c.toml"])
    project.write("broken.json", "{")
    project.write("train.py", SCRIPT)
    assert words in project.refusal(**{"run": RUN, "config_file": "c.toml"} | settings)


def test_a_config_finds_its_base_and_options_take_the_other_params(project):
    project.write("conf/base.json", '{"depth": 4}')
    project.write("conf/small/c.json", '{"base": "../base.json", "lr": 1}')
    project.write(
        "train.py",
        """
        import argparse, json, pathlib
        parser = argparse.ArgumentParser()
        parser.add_argument("--config", type=pathlib.Path)
        parser.add_argument("--epochs", type=int)
        args = parser.parse_args()
        config = json.loads(args.config.read_text())
        base = json.loads((args.config.parent / config.pop("base")).read_text())
        print(json.dumps([base | config, args.epochs]))
        """,
    )
    settings = {"run": [*RUN, "{trial.args}"], "config_file": "conf/small/c.json"}
    assert project.received({"lr": 2, "epochs": 3}, **settings) == [{"depth": 4, "lr": 2}, 3]


def test_a_failure_shows_the_config_and_only_the_script_sees_its_secrets(project):
    project.write("c.yaml", "lr: 1\nwandb:\n  api_key: hunter2hunter2\n")
    project.write("train.py", "import sys\nsys.exit(3 + open(sys.argv[2]).read().count('hunter'))")
    assert project.command("train", {"lr": 0.25}, run=RUN, config_file="c.yaml") == 1
    error = orchestrator.status(project.out).trials[0].error
    assert "exited with" in error and error.rstrip(".").endswith("5")
    for text in (
        error,
        *((project.out / n).read_text() for n in ("output.log", "trial-config.yaml")),
    ):
        assert "lr: 0.25" in text and "hunter" not in text


def test_a_secret_in_a_comment_is_not_kept(project):
    project.write("train.py", "import sys\nprint('loss', open(sys.argv[1]).read().count('hunter'))")
    project.write("cfg.yaml", "lr: 1  # was: 2\n# password: hunter22\n")
    assert project.loss(run=["train.py", "{trial.config}"], config_file="cfg.yaml") == 1
    assert (project.out / "trial-config.yaml").read_text() == "lr: 1  # was: 2\n# password: ***\n"
