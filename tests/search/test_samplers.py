import itertools
import random

import numpy as np
import optuna
import pytest
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.search.variant_generator import generate_variants

from orchestrator.config.space import Dimension
from orchestrator.config.sweep import AshaConfig
from orchestrator.search.asha import Asha
from orchestrator.search.idle_keys import keys_that_changed_no_score
from orchestrator.search.searchers import open_sampler
from tests.runs.record import experiment_of, open_journal
from tests.search.test_planner import bowl, play


def test_a_huge_grid_is_drawn_lazily():
    space = {"b": Dimension(randint=(1, 10**9)), "a": Dimension(choice=["x", "y"])}
    assert open_sampler("grid", space, 0).suggest(2 * 10**8 + 1, []) == {"a": 1, "b": 10**8 + 1}


def test_random_draws_are_those_of_tunes_own_samplers():
    space = {
        "z": Dimension(loguniform=(1e-4, 1)),
        "a": Dimension(choice=["x", "y", "z"]),
        "n": Dimension(lograndint=(2, 500)),
        "u": Dimension(uniform=(-1, 3)),
        "i": Dimension(randint=(3, 9)),
    }
    domains = {"z": tune.loguniform(1e-4, 1), "a": tune.choice([0, 1, 2])}
    domains |= {"n": tune.lograndint(2, 501), "u": tune.uniform(-1, 3), "i": tune.randint(3, 10)}
    for number in range(200):
        generator = np.random.default_rng([7, number])
        _, expected = next(generate_variants(domains, random_state=generator))
        assert open_sampler("random", space, 7).suggest(number, []) == pytest.approx(
            expected, 1e-12
        )


def test_tpe_is_optunas_own(tmp_path):
    state, _ = play(tmp_path, bowl, seed=5, trials=16, search="tpe", asha=False)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=5, constant_liar=True))
    rates = {"optimizer.lr": optuna.distributions.FloatDistribution(1e-4, 1, log=True)}
    for trial in state.searched:
        asked = study.ask(rates)
        assert trial.params == asked.params
        study.tell(asked, bowl(trial)[-1])


@pytest.mark.parametrize(("grace", "factor"), [(1, 3), (2, 2), (1, 1.5), (3, 2.5)])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_asha_decides_as_tunes_does(grace, factor, mode):
    ours = Asha(AshaConfig(grace=grace, reduction_factor=factor), {"score": mode}, {})
    theirs = tune.schedulers.ASHAScheduler(
        metric="score",
        mode=mode,
        grace_period=grace,
        reduction_factor=factor,
        max_t=10**9,
        stop_last_trials=False,
    )
    chance, running = random.Random(0), {}
    for number in range(80):
        running[trial := Trial("relay", trial_id=str(number), stub=True)] = 0
        theirs.on_trial_add(None, trial)
    while running:
        trial = chance.choice(list(running))
        running[trial] += 1
        result = {"score": chance.randrange(40) / 8, "training_iteration": running[trial]}
        goes_on = ours.lets_continue(trial.trial_id, result)
        assert goes_on == (theirs.on_trial_result(None, trial, result) == "CONTINUE")
        if not goes_on or running[trial] == 30:
            del running[trial]


@pytest.mark.parametrize(
    ("curve", "named"),
    [
        (lambda a, b: [a, 1], ["b"]),
        (lambda a, b: [1, 1], ["a", "b"]),
        (lambda a, b: [a, a * b], []),
    ],
)
def test_the_keys_that_changed_no_score_are_found(tmp_path, curve, named):
    journal = open_journal(tmp_path, experiment_of())
    for number, (a, b) in enumerate(itertools.product(range(2), repeat=2)):
        journal.record("trial", number=number, repeat=0, draw={"a": a, "b": b}, params={})
        for step, loss in enumerate(curve(a, b), 1):
            found = {"step": step, "metrics": {"val/loss": loss}, "best": True, "proceed": True}
            journal.record("validated", trial=str(number), **found)
        ending = {"status": "completed", "steps": 2, "best_step": 2, "metrics": {}, "reason": None}
        journal.record("ended", trial=str(number), **ending)
    assert keys_that_changed_no_score(journal.state) == named
