"""The Gaussian process against scikit-learn's, and the search on made-up scores."""

import itertools
import math

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from orchestrator.config.space import Dimension
from orchestrator.search.bayes import BayesSearch
from orchestrator.search.gaussian_process import GaussianProcess
from orchestrator.search.samplers import Observation
from tests.search.test_planner import bowl, play, story

BRANCHED = {
    "optimizer.name": {"choice": ["adamw", "sgd"]},
    "optimizer.momentum": {"uniform": [0.5, 0.99], "when": {"optimizer.name": "sgd"}},
    "optimizer.lr": {"loguniform": [1e-4, 1]},
    "train.batch_size": {"lograndint": [16, 512]},
}


def fitted():
    points = np.random.default_rng(0).random((30, 3))
    return points, np.sin(5 * points[:, 0]), GaussianProcess(points, np.sin(5 * points[:, 0]))


def test_the_posterior_is_scikit_learns_at_the_same_lengths():
    points, targets, model = fitted()
    kernel = model._variance * kernels.Matern(model._lengths, nu=1.5)
    theirs = GaussianProcessRegressor(kernel, alpha=model._noise, optimizer=None)
    new = np.random.default_rng(1).random((9, 3))
    expected = theirs.fit(points, targets).predict(new, return_std=True)
    np.testing.assert_allclose(model.predict(new), expected, atol=1e-7)
    assert model._lengths[0] < model._lengths[1:].min()


def test_the_gradient_is_that_of_finite_differences():
    model, logs = fitted()[2], np.array([-0.5, 0.2, 0.1, 0.3, -2])
    expected = approx_fprime(logs, lambda x: model._loss(x)[0], 1e-6)
    np.testing.assert_allclose(model._loss(logs)[1], expected, atol=1e-3)


def test_it_closes_in_on_the_optimum_though_most_trials_are_stopped(tmp_path):
    def near(search):
        state, _ = play(tmp_path / search, bowl, trials=60, search=search)
        assert sum(trial.status == "stopped" for trial in state.searched) > 30
        return sum(abs(math.log10(t.params["optimizer.lr"]) + 2) < 0.2 for t in state.searched[15:])

    assert near("bayes") > 3 * near("random")


def test_a_finite_space_is_spent_without_a_duplicate_and_the_sweep_ends(tmp_path):
    space = BRANCHED | {"optimizer.lr": {"choice": [0.1, 0.01, 0.001]}}
    space |= {"train.batch_size": {"lograndint": [1, 3]}}
    space["optimizer.momentum"] = {"choice": [0.5, 0.9], "when": {"optimizer.name": "sgd"}}
    state, _ = play(tmp_path, bowl, trials=100, search="bayes", space=space)
    assert len({str(trial.params) for trial in state.searched}) == len(state.searched) == 27


def test_settings_that_are_running_are_not_drawn_again():
    search = BayesSearch(dict.fromkeys("ab", Dimension(choice=list(range(6)))), seed=0)
    history = [Observation({"a": a, "b": b}, (a + b,)) for a in range(2, 6) for b in range(2, 6)]
    running = []
    for number in range(16, 36):
        running.append(search.suggest(number, history, running))
    assert len({tuple(draw.values()) for draw in [*running, *(o.draw for o in history)]}) == 36


@pytest.mark.parametrize("search", ["random", "tpe", "bayes"])
def test_a_key_is_absent_unless_its_condition_holds_also_after_a_kill(tmp_path, search):
    sweep = {"trials": 30, "search": search, "space": BRANCHED}
    state, _ = play(tmp_path / "a", bowl, **sweep)
    found = {(t.params["optimizer.name"], "optimizer.momentum" in t.params) for t in state.searched}
    assert found == {("adamw", False), ("sgd", True)}
    sizes = [trial.params["train.batch_size"] for trial in state.searched]
    assert all(type(size) is int and 16 <= size <= 512 for size in sizes)
    late = sum(trial.steps for trial in state.searched[:22]) + 1
    assert play(tmp_path / "b", bowl, late, **sweep) is None
    assert story(play(tmp_path / "b", bowl, **sweep)[0]) == story(state)


def test_a_grid_has_each_branch_once(tmp_path):
    space = {"optimizer.name": {"choice": ["adamw", "sgd"]}, "optimizer.lr": {"choice": [0.1, 1]}}
    space["optimizer.momentum"] = {"choice": [0.5, 0.9], "when": {"optimizer.name": "sgd"}}
    state, _ = play(tmp_path, bowl, search="grid", space=space)
    expected = {("adamw", lr) for lr in (0.1, 1)}
    expected |= {("sgd", lr, momentum) for lr in (0.1, 1) for momentum in (0.5, 0.9)}
    assert sorted(tuple(t.params.values()) for t in state.searched) == sorted(expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "rate", [{"loguniform": [1e-4, 6e-3]}, {"uniform": [1e-3, 6e-3]}, {"lograndint": [10, 6000]}]
)
def test_no_trial_is_a_near_copy_though_the_best_value_lies_at_an_edge(rate, seed):
    space = {"rate": Dimension(**rate), "schedule": Dimension(choice=["constant", "cosine"])}
    search, history = BayesSearch(space, seed), []
    for number in range(24):
        draw = search.suggest(number, history)
        history.append(Observation(draw, (draw["schedule"] - math.log(draw["rate"]),)))
    best = sorted(o.draw["rate"] for o in history if o.draw["schedule"] == 0)
    assert best[-1] > 0.85 * space["rate"].bounds[1]
    assert min(higher / lower for lower, higher in itertools.pairwise(best)) > 1.008


def test_a_running_trial_has_no_near_copy_and_a_crowded_range_still_has_room():
    search, running = BayesSearch({"x": Dimension(uniform=(0, 1))}, seed=0), []
    for number in range(200):
        running.append(search.suggest(number, [], running))
    values = [draw["x"] for draw in running]
    assert np.diff(sorted(values[:12])).min() >= 0.02
    assert np.diff(sorted(values)).min() >= 0.25 / 200
