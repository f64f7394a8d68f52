"""What the report concludes from a sweep."""

import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from orchestrator.report import curves, next_space, search_results
from orchestrator.report.certainty import wilson
from orchestrator.report.chart import Axis
from orchestrator.report.search_results import importance
from tests.report.jobs import EPOCH, SPACE, Page, bowl, play


def test_savings_count_only_what_asha_cut_off(tmp_path):
    def curve(trial):
        return [0.1, math.nan, *[1] * 7] if trial.number == 20 else bowl(trial)

    job = play(tmp_path, curve, trials=21)
    trials = job.state.searched
    left = [9 * EPOCH - trial.steps for trial in trials if trial.status == "stopped"]
    assert trials[20].status == "diverged" and left
    share = sum(left) / (sum(left) + sum(trial.steps for trial in trials))
    assert curves.savings(job).share == pytest.approx(share)
    assert f"Compute saved by ASHA {share:.0%}" in Page(job)["savings"]


def test_without_asha_no_savings_are_claimed(tmp_path):
    page = Page(play(tmp_path, trials=3, asha=False))
    assert "savings" not in page and "ASHA" not in page["curves"]


@pytest.mark.parametrize("asha", [{"grace": 1}, {"grace": 2, "reduction_factor": 1.5}])
def test_stopped_trials_end_on_the_lines_that_mark_the_rungs(tmp_path, asha):
    chart = curves.sweep_curves(play(tmp_path, trials=30, asha=asha))
    rungs = {int(line.points.split(",")[0]) for line in chart.lines if line.style == "guide"}
    stops = {round(dot.x * 10) for dot in chart.dots if dot.style == "stopped"}
    assert len(stops) > 1 and stops <= rungs
    assert chart.dots[-1].style == "winner"


@pytest.mark.parametrize(("metric", "sign"), [("val/loss", 1), ("val/accuracy", -1)])
def test_importance_finds_the_one_parameter_that_matters(tmp_path, capfd, metric, sign):
    job = play(tmp_path, lambda trial: [sign * bowl(trial)[0]], trials=80, metric=metric)
    found = importance(job)
    assert found.shares["optimizer.lr"] > 0.6
    assert sum(found.shares.values()) == pytest.approx(1)
    assert "best 8 of 80" in found.note
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("sweep", "said"),
    [
        ({"trials": 11}, "Too few trials to tell: 11 have a result"),
        ({"trials": 12, "curve": lambda trial: [1.0]}, "same score"),
        ({"trials": 12, "space": {"optimizer.lr": SPACE["optimizer.lr"]}}, "fewer than two"),
    ],
)
def test_importance_says_when_it_cannot_tell(tmp_path, sweep, said):
    text = Page(play(tmp_path, **sweep))["importance"]
    assert said in text and "%" not in text


@pytest.mark.parametrize(
    ("dimension", "aim", "side"),
    [
        ({"loguniform": [1e-4, 1]}, 1, "upper"),
        ({"loguniform": [1e-4, 1]}, 1e-4, "lower"),
        ({"loguniform": [1e-4, 1]}, 1e-3, None),  # an edge only on a linear scale
        ({"uniform": [0, 1]}, 0, None),
        ({"randint": [1, 4]}, 4, "upper"),
        ({"randint": [1, 2]}, 2, None),
        ({"choice": [0.1, 0.3, 0.2]}, 0.3, "upper"),
        ({"choice": [0.1, 0.3, 0.2]}, 0.2, None),
    ],
)
def test_a_best_value_at_the_edge_of_its_range_is_pointed_out(tmp_path, dimension, aim, side):
    key = "optimizer.weight_decay"
    job = play(tmp_path, lambda t: [abs(t.params[key] - aim)], trials=60, space={key: dimension})
    warnings = next_space.edge_warnings(job)
    assert [f"the {side} edge" in text for text in warnings] == [True] * bool(side)
    assert ("edge of its range" in Page(job)["winner"]) == bool(side)


def test_each_trial_is_drawn_at_its_value_and_its_score(tmp_path):
    job = play(tmp_path, lambda trial: bowl(trial)[:1], trials=9)
    chart = search_results.parameter_charts(job)[0]
    trials = [job.state.trials[dot.tip.split()[1].rstrip(",")] for dot in chart.dots]
    decades = [math.log10(trial.params["optimizer.lr"]) for trial in trials]
    losses = [trial.metrics["val/loss"] for trial in trials]
    assert len(trials) == 9
    assert stats.pearsonr(decades, [dot.x for dot in chart.dots]).statistic > 0.9999
    assert stats.pearsonr(losses, [dot.y for dot in chart.dots]).statistic < -0.9999
    assert [label for _, label in chart.x.ticks] == ["1e-4", "0.001", "0.01", "0.1", "1"]


@pytest.mark.parametrize(("noise", "said"), [(1e-6, "beats the other"), (5, "cannot be told")])
def test_fresh_seeds_say_how_sure_the_winner_is(tmp_path, noise, said):
    def curve(trial):
        return [bowl(trial)[0] + noise * trial.repeat]

    assert said in Page(play(tmp_path, curve, trials=5, confirm=True))["certainty"]


def test_one_seed_confirms_nothing(tmp_path):
    job = play(tmp_path, lambda trial: [[0.5, 0.25, 0.75][trial.number]], trials=3)
    assert "Not confirmed: trial 1 leads trial 0 by 0.25" in Page(job)["certainty"]


@pytest.mark.parametrize(("right", "rows"), [(0, 5), (355, 359), (50, 50)])
def test_the_interval_of_an_accuracy_is_wilsons(right, rows):
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert wilson(right / rows, rows) == pytest.approx(tuple(expected))


def test_one_wild_score_does_not_flatten_the_others():
    axis = Axis.of_scores("loss", [*(0.3 + i / 100 for i in range(20)), 1e12], "min")
    assert axis.position(0.49) - axis.position(0.3) > 80 and axis.position(1e12) == 100


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False)), st.sampled_from(["min", "max"]))
@example([1e275, 1e-301], "min")
def test_any_scores_get_an_axis(scores, mode):
    axis = Axis.of_scores("score", scores, mode)
    places = [axis.position(score) for score in sorted(scores)]
    assert places == sorted(places) and all(0 <= place <= 100 for place in places)
    assert 1 <= len({label for _, label in axis.ticks}) == len(axis.ticks) <= 8
