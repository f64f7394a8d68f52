"""Seeds, variants and their table, with made-up scores in place of workers."""

import csv
import html
import io
import math

import numpy as np
import pytest
from scipy import stats

from orchestrator.cli.main import run
from orchestrator.report.ablation import ablation, overview
from orchestrator.report.curves import bands
from orchestrator.report.job import JobView
from orchestrator.report.table_formats import as_csv, as_lines, as_markdown, as_tex
from orchestrator.runs.result import result_of
from orchestrator.storage import Folder
from tests.search.test_planner import bowl, play, story

TWO = {"base": {}, "wide": {"model.hidden_size": 64}}


def noisy(trial):
    return [score + trial.repeat / 100 for score in bowl(trial)]


def play_scores(path, scores, **sweep):
    """`scores` has, for each variant, the curve of each seed."""
    sweep = {"variants": {name: {} for name in scores}, "space": {}} | sweep
    seeds = len(next(iter(scores.values())))
    return play(path, lambda trial: scores[trial.variant][trial.repeat], seeds=seeds, **sweep)


def test_the_mean_wins_and_no_run_is_cut_short(tmp_path):
    scores = [[0.1, 0.9, 0.8], [0.5, 0.4, 0.3], [0.6, 0.6, 0.6]]
    state, winner = play(tmp_path, lambda t: [2, 1, scores[t.number][t.repeat]], trials=3, seeds=3)
    assert winner.key == "1"
    assert [trial.steps for trial in state.trials.values()] == [3] * 9
    assert list(state.trials)[:4] == ["0", "0-seed1", "0-seed2", "1"]


@pytest.mark.parametrize("promote", [False, True])
def test_with_asha_only_trials_that_reach_their_end_get_more_seeds(tmp_path, promote):
    state, winner = play(tmp_path, noisy, trials=12, seeds=3, asha={"grace": 1, "promote": promote})
    groups = result_of(state, Folder.at(tmp_path)).groups
    assert {(g.status, len(g.trials)) for g in groups} == {("completed", 3), ("stopped", 1)}
    for group in (group for group in groups if group.status == "completed"):
        assert [state.trials[str(name)].steps for name in group.trials] == [9, 9, 9]
    assert winner is min(state.searched, key=lambda trial: bowl(trial)[-1])


def test_a_configuration_that_lost_a_seed_ranks_last_and_says_so(tmp_path):
    scores = {"frail": [[0.1], "It broke.", [0.2]], "sound": [[0.5], [0.6], [0.7]]}
    state, winner = play_scores(tmp_path, scores)
    assert winner.variant == "sound"
    assert ablation(state).rows()[0] == ["frail", "2 of 3 (failed)", "0.1500 ± 0.0707"]


@pytest.mark.parametrize("search", ["random", "bayes", "tpe"])
def test_each_variant_is_searched_as_it_would_be_alone_across_a_kill(tmp_path, search):
    def curve(trial):
        shift = 1 if trial.variant == "wide" else 0
        return [abs(math.log10(trial.params["optimizer.lr"]) + 2 + shift) + trial.repeat / 9]

    sweep = {"trials": 12, "seeds": 2, "search": search}
    assert play(tmp_path / "both", curve, die_after=43, variants=TWO, **sweep) is None
    both, _ = play(tmp_path / "both", curve, variants=TWO, **sweep)
    assert len(both.trials) == 48
    for name in TWO:
        alone, _ = play(tmp_path / name, curve, variants={name: TWO[name]}, **sweep)
        own = [entry[1:] for entry in story(both) if both.trials[entry[0]].variant == name]
        assert own == [entry[1:] for entry in story(alone)]


def test_a_key_that_a_variant_sets_is_not_searched_for_it(tmp_path):
    space = {"model.hidden_size": {"choice": [8, 16]}, "optimizer.lr": {"choice": [0.1, 0.01]}}
    state, _ = play(tmp_path, bowl, search="grid", space=space, variants=TWO)
    tried = {(t.variant, t.params["model.hidden_size"]) for t in state.searched}
    assert (len(state.searched), tried) == (6, {("base", 8), ("base", 16), ("wide", 64)})
    best = ablation(state, best=True).groups
    assert [(g.name, g.params["optimizer.lr"]) for g in best] == [("base", 0.01), ("wide", 0.01)]


def test_confirm_repeats_the_best_of_each_variant_and_its_runs_are_rows(tmp_path):
    state, _ = play(tmp_path, noisy, trials=3, variants=TWO, confirm={"top": 1, "seeds": 2})
    result = result_of(state, Folder.at(tmp_path))
    frame = result.to_pandas()
    assert (len(result.trials), len(frame)) == (6, 10)
    fresh = frame[frame["seed"] > 0].groupby("variant")["val/loss"].mean()
    means = {g.name: g.metrics["val/loss"]["mean"] for g in ablation(state, best=True).groups}
    assert means == pytest.approx(fresh.to_dict())


def test_ties_are_those_of_welchs_test(tmp_path):
    generator = np.random.default_rng(0)
    drawn = {f"v{n}": generator.normal(n * 0.4, 0.5, 4) for n in range(5)}
    state, _ = play_scores(tmp_path, {name: own[:, None].tolist() for name, own in drawn.items()})
    groups = result_of(state, Folder.at(tmp_path)).groups
    for group in groups:
        tests = {n: stats.ttest_ind(drawn[group.name], drawn[n], equal_var=False) for n in drawn}
        expected = [n for n, test in tests.items() if n != group.name and test.pvalue >= 0.05]
        assert group.tied_with == expected
    assert 0 < len(groups[0].tied_with) < 4
    said = f"v0 cannot be told apart from {', '.join(groups[0].tied_with)}"
    assert said in " ".join(ablation(state).notes)


def test_a_notebook_shows_the_means_that_rank_the_variants(tmp_path):
    state, _ = play_scores(tmp_path, {"lucky": [[0.125], [0.875]], "steady": [[0.25], [0.5]]})
    page = result_of(state, Folder.at(tmp_path))._repr_html_()
    assert page.index("<td>0.375</td><td>steady</td>") < page.index("<td>0.5</td><td>lucky</td>")


def test_a_band_ends_with_the_shortest_run(tmp_path):
    state, _ = play_scores(tmp_path, {"a": [[4.0, 3.0, 0.5], [2.0, 1.0]]})
    [chart] = bands(JobView(state, Folder.at(tmp_path)), overview(state)).charts
    corners = [(1, 3 - 2**0.5), (2, 2 - 2**0.5), (2, 2 + 2**0.5), (1, 3 + 2**0.5)]
    expected = [(chart.x.position(x) * 10, 1000 - chart.y.position(y) * 10) for x, y in corners]
    drawn = [tuple(map(int, point.split(","))) for point in chart.bands[0].points.split()]
    assert np.allclose(drawn, expected, atol=1)


def test_names_stay_text_in_every_format(tmp_path):
    name = "=1+1 | <b>_x_ & 5% \\input{y}\x1b[0m\nz"
    state, _ = play_scores(tmp_path, {name: [[1.0], [2.0]], "[no_dropout]": [[1.5], [2.0]]})
    table = ablation(state)
    assert [row[0] for row in csv.reader(io.StringIO(as_csv(table)))][1] == f"'{name}"
    assert all(line.isprintable() for line in as_lines(table, 200))

    from markdown_it import MarkdownIt

    page = MarkdownIt().enable("table").render(as_markdown(table))
    shown = name.replace("\x1b", " ").replace("\n", " ")
    assert f">{html.escape(shown)}</td>" in page and "<b>" not in page

    rows = as_tex(table).splitlines()[5:7]
    assert rows[0].startswith(
        r"=1+1 \textbar{} \textless{}b\textgreater{}\_x\_ \& 5\% "
        r"\textbackslash{}input\{y\} {[}0m z &"
    )
    assert rows[1] == r"{[}no\_dropout{]} & 2 & 1.750 $\pm$ 0.354 \\"


@pytest.mark.parametrize("name", ["table.csv", "table.md", "table.tex"])
def test_only_an_earlier_table_is_replaced(tmp_path, name):
    play_scores(tmp_path / "run", {"a": [[1.0], [2.0]]})
    command = ["table", str(tmp_path / "run"), "-o", str(tmp_path / name)]
    assert (run(command), run(command)) == (0, 0)
    (tmp_path / name).write_text("My paper")
    assert (run(command), (tmp_path / name).read_text()) == (2, "My paper")
