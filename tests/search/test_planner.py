"""Search, ASHA and confirmation, with made-up scores in place of workers."""

import contextlib
import itertools
import math

import numpy as np
import pytest
from scipy import stats

from orchestrator.search.planner import rank_by_repeats
from orchestrator.storage import Folder
from tests.runs.record import experiment_of, open_journal
from tests.search.offline import Killed, Offline

RATES = {"optimizer.lr": {"loguniform": [1e-4, 1]}}
STOPPING = {"grace": 1, "promote": False}


def bowl(trial):
    """Best at a rate of 0.01, and better with every validation."""
    return [abs(math.log10(trial.params["optimizer.lr"]) + 2) + 1 / k for k in range(1, 10)]


def play(path, curve, die_after=math.inf, seed=0, seconds=0.001, **sweep):
    experiment = experiment_of(seed=seed, sweep={"space": RATES, "search": "random", **sweep})
    with contextlib.closing(open_journal(path, experiment)) as journal, contextlib.suppress(Killed):
        return journal.state, Offline(
            experiment, journal, Folder.at(path), curve, 1, die_after, seconds
        ).run()
    return None


def story(state):
    return [(t.key, t.params, t.status, t.steps, t.metrics) for t in state.trials.values()]


def test_asha_stops_the_trials_that_the_algorithm_says(tmp_path):
    state, _ = play(tmp_path, bowl, trials=30, asha=STOPPING)
    rungs, expected = {1: [], 3: []}, []
    for trial in state.searched:
        stop = 9
        for rung, earlier in rungs.items():
            score = bowl(trial)[rung - 1]
            poor = bool(earlier) and score > np.quantile(earlier, 1 / 3)
            earlier.append(score)
            if poor:
                stop = rung
                break
        expected.append(stop)
    assert [trial.steps for trial in state.searched] == expected
    assert set(expected) == {1, 3, 9}


def test_grace_and_switching_asha_off(tmp_path):
    graced, _ = play(tmp_path / "a", bowl, trials=12, asha={"grace": 2, "reduction_factor": 2})
    assert {2, 9} <= {trial.steps for trial in graced.searched} <= {2, 4, 8, 9}
    whole, _ = play(tmp_path / "b", bowl, trials=12, asha=False)
    assert {trial.steps for trial in whole.searched} == {9}


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_score_that_is_no_number_neither_wins_nor_spoils_the_cutoff(tmp_path, bad):
    curves = [[bad] * 3, [0.2] * 3, [0.9] * 3, [0.1] * 3]
    state, winner = play(tmp_path, lambda trial: curves[trial.number], trials=4, asha={"grace": 1})
    assert [trial.steps for trial in state.searched] == [1, 3, 1, 3]
    assert winner.number == 3


def test_a_trial_may_have_more_than_100_validations(tmp_path):
    state, _ = play(tmp_path, lambda _: [1 / k for k in range(1, 151)], trials=1)
    assert (state.searched[0].status, state.searched[0].steps) == ("completed", 150)


@pytest.mark.parametrize("search", ["random", "tpe", "bayes"])
@pytest.mark.parametrize("die_after", [1, 17, 40])
def test_a_killed_sweep_goes_on_as_the_unbroken_one(tmp_path, search, die_after):
    unbroken, _ = play(tmp_path / "a", bowl, trials=16, search=search)
    assert play(tmp_path / "b", bowl, die_after, trials=16, search=search) is None
    resumed, _ = play(tmp_path / "b", bowl, trials=16, search=search)
    assert story(resumed) == story(unbroken)


@pytest.mark.parametrize("search", ["random", "tpe", "bayes"])
def test_an_extended_sweep_equals_one_that_was_that_long(tmp_path, search):
    sweep = {"search": search, "asha": STOPPING}
    play(tmp_path / "a", bowl, trials=11, **sweep)
    extended, _ = play(tmp_path / "a", bowl, trials=14, **sweep)
    assert story(extended) == story(play(tmp_path / "b", bowl, trials=14, **sweep)[0])
    assert len({trial.params["optimizer.lr"] for trial in extended.searched}) == 14


def test_the_seed_fixes_the_suggestions(tmp_path):
    a, b, c = (play(tmp_path / str(i), bowl, seed=s, trials=4)[0] for i, s in enumerate([1, 1, 2]))
    assert story(a) == story(b) != story(c)


def test_random_draws_follow_their_distributions(tmp_path):
    space = RATES | {"model.hidden_size": {"randint": [1, 3]}, "model.dropout": {"uniform": [0, 1]}}
    state, _ = play(tmp_path, lambda _: [1.0], trials=200, space=space, asha=False)
    drawn = {key: [trial.params[key] for trial in state.searched] for key in space}
    assert stats.kstest(np.log10(drawn["optimizer.lr"]), stats.uniform(-4, 4).cdf).pvalue > 0.01
    assert stats.kstest(drawn["model.dropout"], stats.uniform(0, 1).cdf).pvalue > 0.01
    assert set(drawn["model.hidden_size"]) == {1, 2, 3}


def test_tpe_closes_in_on_the_optimum(tmp_path):
    def distance(search):
        state, _ = play(tmp_path / search, bowl, trials=40, search=search)
        return np.median([bowl(trial)[0] - 1 for trial in state.searched[20:]])

    assert distance("tpe") < distance("random") / 2


def test_a_grid_has_every_combination_as_the_user_wrote_it(tmp_path):
    schedules = ["cosine", {"name": "one_cycle", "warmup_pct": 0.2}, "rates.py:mine"]
    space = {"schedule": {"choice": schedules}, "model.hidden_size": {"randint": [1, 9]}}
    state, _ = play(tmp_path / "a", lambda _: [1.0], search="grid", space=space)
    tried = [(t.params["schedule"], t.params["model.hidden_size"]) for t in state.searched]
    assert sorted(tried, key=str) == sorted(itertools.product(schedules, range(1, 10)), key=str)
    capped, _ = play(tmp_path / "b", lambda _: [1.0], search="grid", space=space, trials=5)
    assert len(capped.searched) == 5


def test_the_time_budget_ends_the_search(tmp_path):
    state, winner = play(tmp_path, bowl, seconds=1, trials=100, time_budget="12s", asha=False)
    assert [trial.status for trial in state.searched] == ["completed", "stopped"]
    assert winner is not None


def test_confirmation_overrules_a_lucky_winner(tmp_path):
    searched, fresh = [0.1, 0.2, 0.3, 0.4], {0: 0.5, 1: 0.25, 2: 0.26}

    def curve(trial):
        return [fresh[trial.number] + trial.repeat / 50 if trial.repeat else searched[trial.number]]

    state, winner = play(tmp_path, curve, trials=4, confirm={"top": 3, "seeds": 3})
    assert winner.key == "1"
    ranking = state.confirmation["ranking"]
    assert [entry["trial"] for entry in ranking] == [1, 2, 0]
    assert (ranking[0]["mean"], ranking[0]["std"]) == pytest.approx((0.29, 0.02))
    assert state.confirmation["tied_with"] == [2]


def test_a_setting_that_diverges_on_a_fresh_seed_comes_last():
    ranked = rank_by_repeats({0: [0.99, None], 1: [0.5, 0.6]}, "max")
    assert [entry["trial"] for entry in ranked["ranking"]] == [1, 0]
    assert ranked["tied_with"] == []
