"""Naming Tune's components in the settings, and what a resume tells a searcher."""

import contextlib
import functools
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest
from ray.tune.search import ConcurrencyLimiter, Repeater
from ray.tune.search.optuna import OptunaSearch

from orchestrator import Experiment, InputError, RunError
from orchestrator.config.resolved import resolved
from orchestrator.jobs.preflight import preflight
from orchestrator.search.components import build_scheduler, build_searcher
from tests.runs.record import experiment_of, open_journal
from tests.search.test_planner import bowl, play, story

MINE = str(Path(__file__).with_name("user_components.py"))
OPTUNA = "ray.tune.search.optuna.OptunaSearch"
MEDIAN = "ray.tune.schedulers.MedianStoppingRule"
PBT = {"name": "ray.tune.schedulers.PopulationBasedTraining"}


@pytest.mark.parametrize(
    ("sweep", "said"),
    [
        ({"search": "tpee"}, "sweep.search: should be random, bayes, tpe, grid or a class"),
        ({"search": {"name": "tpe", "seed": 1}}, "sweep.search: tpe takes no arguments"),
        ({"scheduler": "median"}, "sweep.scheduler: should be asha, pbt or a class"),
        ({"scheduler": MEDIAN, "asha": {"grace": 2}}, "sweep.asha would have no effect"),
        ({"scheduler": MEDIAN[:-4]}, "Did you mean 'MedianStoppingRule'?"),
        ({"scheduler": {"name": MEDIAN, "grace": 1}}, "sweep.scheduler.grace: MedianStoppingRule"),
        ({"scheduler": {"name": MEDIAN, "mode": "up"}}, "MedianStoppingRule cannot be built"),
        ({"scheduler": {"name": MEDIAN, "metric": "val/accuracy"}}, "sweep.scheduler.mode: say"),
        ({"scheduler": OPTUNA}, "sweep.scheduler: OptunaSearch is no TrialScheduler"),
        ({"scheduler": PBT | {"hyperparam_mutations": {"a": [1]}}}, "may only stop or pause"),
        ({"search": "ray.tune.search.BasicVariantGenerator"}, "is no Searcher of Ray Tune"),
        ({"search": lambda: Repeater(OptunaSearch(), 2)}, "Use sweep.confirm"),
        ({"search": OptunaSearch()}, "sweep.search: give a class with plain arguments"),
        ({"search": {"name": OPTUNA, "sampler": object()}}, "or a function that builds"),
        ({"callbacks": [f"{MINE}:Diary"]}, "sweep.callbacks.file: Diary needs this argument"),
        ({"callbacks": "nowhere.Logger"}, "sweep.callbacks: there is no module 'nowhere'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_by_name_before_ray_starts(sweep, said):
    with pytest.raises(InputError, match=re.escape(said)):
        preflight(experiment_of(sweep=sweep), "sweep")


def test_overrides_reach_the_arguments_and_the_stored_settings_load_again():
    settings = {"model": "mlp", "data": {"train": "builtin:digits"}, "sweep": {"scheduler": MEDIAN}}
    given = Experiment.from_dict(settings, ["sweep.scheduler.grace_period=7"])
    for experiment in (given, Experiment.from_dict(resolved(given))):
        built = build_scheduler(experiment.sweep, {"val/accuracy": "max"})
        assert (built._grace_period, built.metric, built._mode) == (7, "val/accuracy", "max")


def searcher_for(search, seed, **keywords):
    sweep = experiment_of(sweep={"search": search}).sweep
    return build_searcher(sweep, seed, {"val/loss": "min"}, **keywords)


def without_its_library(monkeypatch, name):
    """Tune's class with its real parameters. Building it only keeps the arguments."""
    searcher = pkgutil.resolve_name(name)

    @functools.wraps(searcher.__init__)
    def keep(self, **arguments):
        self.arguments = arguments

    monkeypatch.setattr(searcher, "__init__", keep)


@pytest.mark.parametrize(
    ("name", "parameter"),
    [
        ("hyperopt.HyperOptSearch", "random_state_seed"),
        ("hebo.HEBOSearch", "random_state_seed"),
        ("bayesopt.BayesOptSearch", "random_state"),
        ("bohb.TuneBOHB", "seed"),
        ("optuna.OptunaSearch", "seed"),
        ("ax.AxSearch", "random_seed"),
    ],
)
def test_each_searcher_gets_the_seed_by_the_argument_that_it_takes(monkeypatch, name, parameter):
    without_its_library(monkeypatch, name := f"ray.tune.search.{name}")
    ranking = {"metric": "val/loss", "mode": "min"}
    assert searcher_for(name, 7).arguments == ranking | {parameter: 7}
    assert searcher_for({"name": name, parameter: 3}, 7).arguments == ranking | {parameter: 3}
    as_it_began = {"seed": 7} if parameter == "seed" else {}
    assert searcher_for(name, 7, format=2).arguments == ranking | as_it_began


@pytest.mark.parametrize("name", ["nevergrad.NevergradSearch", "zoopt.ZOOptSearch"])
def test_a_searcher_that_takes_no_seed_finds_numpy_seeded(monkeypatch, name):
    without_its_library(monkeypatch, name := f"ray.tune.search.{name}")
    searcher_for(name, 7)
    assert np.random.random() == np.random.RandomState(7).random()


@pytest.mark.parametrize("die_after", [1, 17, 40])
def test_a_killed_sweep_with_a_seeded_searcher_goes_on_as_the_unbroken_one(tmp_path, die_after):
    unbroken, _ = play(tmp_path / "a", bowl, trials=16, search=OPTUNA)
    assert play(tmp_path / "b", bowl, die_after, trials=16, search=OPTUNA) is None
    assert story(play(tmp_path / "b", bowl, trials=16, search=OPTUNA)[0]) == story(unbroken)


def test_a_failed_trial_that_is_tried_again_does_not_put_the_searcher_out_of_step(tmp_path):
    def limited(seed):
        return ConcurrencyLimiter(OptunaSearch(seed=seed), 1)

    def rates(state):
        return [trial.params["optimizer.lr"] for trial in state.searched]

    play(tmp_path / "a", lambda t: bowl(t) if t.number else "no disk", trials=3, search=limited)
    with contextlib.closing(open_journal(tmp_path / "a", experiment_of())) as journal:
        journal.record("reopened", trial="0")
    state, _ = play(tmp_path / "a", bowl, trials=6, search=limited)
    assert state.searched[0].score("val/loss") is not None
    assert rates(state) == rates(play(tmp_path / "b", bowl, trials=6, search=limited)[0])


def test_a_searcher_without_a_seed_is_given_the_earlier_scores(tmp_path):
    built = []

    def unseeded():
        built.append(OptunaSearch())
        return built[-1]

    play(tmp_path, bowl, trials=5, search=unseeded, asha=False)
    state, _ = play(tmp_path, bowl, trials=7, search=unseeded, asha=False)
    known = [(t.params, t.value) for t in built[-1]._ot_study.trials if t.value is not None]
    assert known == [(trial.params, bowl(trial)[-1]) for trial in state.searched]


def test_a_searcher_that_cannot_take_the_earlier_scores_says_so(tmp_path):
    def listed(*rates):
        return {"name": f"{MINE}:Listed", "settings": [{"optimizer.lr": rate} for rate in rates]}

    play(tmp_path, bowl, trials=1, search=listed(0.1))
    state, _ = play(tmp_path, bowl, trials=2, search=listed(0.2, 0.3))
    assert [trial.params["optimizer.lr"] for trial in state.searched] == [0.1, 0.3]
    assert "goes on without the earlier scores" in state.notices[0]


def test_a_searcher_sees_and_suggests_the_values_as_they_were_written(tmp_path):
    schedules = ["cosine", {"name": "one_cycle", "warmup_pct": 0.2}]
    space = {"schedule": {"choice": schedules}, "model.hidden_size": {"randint": [1, 2]}}
    with pytest.warns(UserWarning, match="categorical"):  # Optuna's, of a mapping
        state, _ = play(tmp_path, lambda _: [1.0], trials=10, search=OPTUNA, space=space)
    for trial in state.searched:
        assert schedules[trial.draw["schedule"]] == trial.params["schedule"]
    assert {trial.draw["schedule"] for trial in state.searched} == {0, 1}
    assert {repr(trial.params["model.hidden_size"]) for trial in state.searched} == {"1", "2"}


@pytest.mark.parametrize("setting", [{"optimizer.lr": 2}, {"optimizer.lr": "1"}, {"lr": 0.1}])
def test_a_suggestion_outside_the_space_is_not_trained(tmp_path, setting):
    with pytest.raises(RunError, match=r"sweep\.search suggested .*optimizer\.lr"):
        play(tmp_path, bowl, search={"name": f"{MINE}:Listed", "settings": [setting]})


def test_a_metric_that_a_component_cannot_find_is_named(tmp_path):
    searcher = {"name": OPTUNA, "metric": "val/los", "mode": "min"}
    with pytest.raises(InputError, match=r"sweep\.search\.metric: .*Did you mean 'val/loss'"):
        play(tmp_path, bowl, search=searcher)
