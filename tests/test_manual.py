"""The manual's own examples, taken from its pages and run."""

import re
import shutil
from pathlib import Path

import pandas
import pytest
import torch
from torch import nn

import orchestrator
from orchestrator.cli.main import run
from orchestrator.config import yaml_io
from tests.inference.helpers import customers, train
from tests.manual import ROOT, blocks, commands, make_data

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]


@pytest.fixture
def here(tmp_path, monkeypatch, empty_mlflow_store):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    shutil.copy(empty_mlflow_store, tmp_path / "runs" / "mlflow.db")
    return tmp_path


def without_ray(command):
    return [*command, "--in-process"] if command[0] in ("train", "sweep", "resume") else command


def outside_the_queue(command):
    if "--priority" in command:
        option = command.index("--priority")
        command = command[:option] + command[option + 2 :]
    return without_ray(command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)(?:#([\w-]+))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_the_tutorial_leads_from_a_table_to_an_exported_model(here):
    shutil.copytree(ROOT / "examples", "examples")
    make_data()
    try:
        for command in commands("docs/tutorial.md"):
            if command[0] == "submit":
                break  # tests/cluster/test_two_nodes.py goes on from here
            if command[0] in ("ui", "dashboard"):
                continue  # They serve until Ctrl-C.
            if "--detach" in command:
                command = outside_the_queue(command)  # Its process would start a second Ray.
            assert run(command) == 0, command
    finally:
        run(["stop", "runs/wide"])  # A failure must not leave the long sweep running.
    assert orchestrator.status("runs/urgent").status == "finished"
    assert orchestrator.status("runs/wide").status == "interrupted"
    first, swept, script = (orchestrator.status(f"runs/{n}") for n in ("first", "churn", "script"))
    assert first.best.metrics["test/auc"] > 0.85 and swept.best.metrics["test/auc"] > 0.85
    assert len(swept.trials) == 14 and script.best.metrics["val/loss"] < 0.2
    assert len(pandas.read_csv("predictions.csv")) == 5
    for file in ("runs/churn/report.html", "comparison.html", "model/MLmodel"):
        assert Path(file).exists()


def test_the_readme_leads_from_a_table_to_right_predictions(here):
    for file, seed in {"churn.csv": 0, "holdout.csv": 2}.items():
        customers(300, seed).rename(columns={"churn": "churned"}).to_csv(file, index=False)
    new = customers(50, seed=1)
    new.drop(columns="churn").to_csv("new.csv", index=False)
    for command in commands("README.md"):
        if command[0] != "export" and "runs/script" not in command:  # The tutorial's test has them.
            assert run(without_ray(command)) == 0, command
    assert (pandas.read_csv("predictions.csv")["prediction"] == new["churn"]).mean() > 0.85


def test_the_readmes_commands_are_among_the_tutorials():
    shown = commands("README.md")
    assert len(shown) == 5 and all(command in commands("docs/tutorial.md") for command in shown)


def test_the_example_projects_learn(here):
    shutil.copytree(ROOT / "examples", here / "examples")
    for command in commands("docs/own-models.md"):
        assert run(without_ray(command)) == 0, command
    [swept], [trained] = (here.glob(f"runs/{name}-*") for name in ("plain-module", "custom-task"))
    assert orchestrator.status(swept).best.metrics["test/auc"] > 0.95
    metrics = orchestrator.status(trained).best.metrics
    assert metrics["val/accuracy"] > 0.9 and metrics["val/rebuild_error"] < 1


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_the_python_example_runs_as_a_notebook_cell(here):
    cell = {"__name__": "__main__"}
    exec(blocks("docs/own-models.md", "python")[0], cell)
    assert len(cell["result"].to_pandas()) == 6
    assert (cell["predictions"]["prediction"] == cell["frame"]["target"]).mean() > 0.9


def test_the_callback_example_stops_a_run(tmp_path):
    (tmp_path / "hooks.py").write_text(blocks("docs/training.md", "python")[0])
    callback = {"name": f"{tmp_path}/hooks.py:StopAt", "accuracy": 0.9}
    settings = {"data": {"train": "builtin:wine"}, "train": {"epochs": 50, "callbacks": [callback]}}
    _, outcome = train(tmp_path, **settings)
    assert outcome.steps < 50 and outcome.metrics["val/error"] <= 0.1


def test_the_own_loop_example_learns():
    torch.manual_seed(0)
    model, inputs = nn.Linear(2, 2), torch.randn(40, 32, 2)
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1.0)}
    names["loader"] = list(zip(inputs, inputs.argmax(-1), strict=True))
    exec(blocks("docs/training.md", "python")[1], names)
    assert (model(inputs).argmax(-1) == inputs.argmax(-1)).float().mean() > 0.95


@pytest.mark.parametrize(
    "page", ["docs/experiments.md", "docs/sweeps.md", "docs/data.md", "docs/pretrained.md"]
)
def test_the_first_settings_on_a_page_are_valid(page):
    shown = yaml_io.parse(blocks(page, "yaml")[0], page)
    experiment = orchestrator.Experiment.from_dict(
        {"model": "mlp", "data": {"train": "builtin:digits"}} | shown
    )
    assert set(shown) <= experiment.model_fields_set
