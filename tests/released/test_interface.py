"""The release's names, commands, settings and seeds mean today what they meant then."""

import ast
import runpy
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.search.planner import open_search
from orchestrator.search.samplers import Observation
from tests.released import observations
from tests.released.recorded import SAME_DRAW, assert_matches, recorded

PROGRAM = Path(__file__).with_name("program.py")


def test_the_program_uses_every_released_name():
    used = {
        node.attr
        for node in ast.walk(ast.parse(PROGRAM.read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "orchestrator"
    }
    assert used == set(recorded("interface")["names"])


def test_every_released_name_can_be_imported():
    for name in recorded("interface")["names"]:
        assert name in orchestrator.__all__ and getattr(orchestrator, name).__name__ == name


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_the_program_runs(tmp_path, monkeypatch, capsys, empty_mlflow_store):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    shutil.copy(empty_mlflow_store, tmp_path / "runs" / "mlflow.db")
    runpy.run_path(str(shutil.copy(PROGRAM, tmp_path)), run_name="__main__")
    assert capsys.readouterr().out.endswith("All is as documented.\n")


def test_every_released_command_and_flag_exists():
    def spelled_out(flags):
        return {f"{command} {flag}" for command in flags for flag in flags[command]}

    assert spelled_out(recorded("interface")["flags"]) <= spelled_out(observations.flags())


def test_every_released_setting_exists():
    assert set(recorded("interface")["settings"]) <= set(observations.setting_keys())


@pytest.mark.parametrize("case", recorded("draws"))
def test_a_seed_draws_the_same_trials(case):
    search, seed = case.split()
    draws = observations.draws(
        open_search, search, int(seed), lambda draw, score: Observation(draw, (score,))
    )
    assert_matches(draws, recorded("draws")[case], SAME_DRAW)
