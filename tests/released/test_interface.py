"""The release's names, commands, settings and seeds mean today what they meant then."""

import pytest

import orchestrator
from orchestrator.search.samplers import Observation
from orchestrator.search.searchers import open_sampler
from tests.released import observations
from tests.released.recorded import SAME_DRAW, assert_matches, recorded


def test_every_released_name_can_be_imported():
    for name in recorded("interface")["names"]:
        assert name in orchestrator.__all__ and getattr(orchestrator, name).__name__ == name


def test_every_released_command_and_flag_exists():
    def spelled_out(flags):
        return {f"{command} {flag}" for command in flags for flag in flags[command]}

    assert spelled_out(recorded("interface")["flags"]) <= spelled_out(observations.flags())


def test_every_released_setting_exists():
    assert set(recorded("interface")["settings"]) <= set(observations.setting_keys())


@pytest.mark.parametrize("case", [case for case in recorded("draws") if "tpe" not in case])
def test_a_seed_draws_the_same_trials(case):
    """Those of `tpe` are Optuna's to decide."""
    search, seed = case.split()
    draws = observations.draws(
        open_sampler, search, int(seed), lambda draw, score: Observation(draw, (score,))
    )
    assert_matches(draws, recorded("draws")[case], SAME_DRAW)
