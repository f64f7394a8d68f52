"""What a `Result` holds and shows."""

import dataclasses
import io
import itertools
import json
import pickle
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

import orchestrator
from orchestrator.cli.main import run
from orchestrator.runs.result import result_of
from orchestrator.storage import Folder
from tests.runs.record import begin_trial, experiment_of, open_journal

SCRIPT = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float)
x = parser.parse_args().x
for loss in (3, 1, 2):
    print("train", 10 * loss * x)
    print("val", loss * x)
print("test", x / 10, "in", 77)
"""
PATTERNS = {"train/loss": r"train (\S+)", "val/loss": r"val (\S+)", "test/accuracy": r"test (\S+)"}


@pytest.fixture
def journal(tmp_path):
    journal = open_journal(tmp_path, experiment_of())
    yield journal
    journal.close()


@pytest.fixture
def clock(monkeypatch):
    """Each event is one second after the one before."""
    seconds = itertools.count(2_000_000_000)
    monkeypatch.setattr("orchestrator.runs.journal.time", type("", (), {"time": seconds.__next__}))


def result_in(journal):
    return result_of(journal.state, Folder.at("run"))


def validate(journal, number, losses, first=1, **others):
    for step, loss in enumerate(losses, first):
        best = loss <= min(losses[: step - first + 1])
        fields = {"step": step, "metrics": {"val/loss": loss} | others, "best": best}
        journal.record("validated", trial=str(number), proceed=True, **fields)


def curve(result, trial, metric):
    rows = result.history().query("trial == @trial and metric == @metric")
    return list(zip(rows["step"], rows["value"], strict=True))


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_what_a_script_prints_after_training_is_kept(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fit.py").write_text(SCRIPT)
    sweep = {"search": "grid", "asha": False, "space": {"params.x": {"choice": [2, 4]}}}
    settings = {"run": "fit.py", "params": {"x": 2}, "sweep": sweep, "tracking": False}
    settings["metrics"] = PATTERNS | {"seconds": r" in (\S+)"}
    (tmp_path / "e.yaml").write_text(json.dumps(settings))
    assert run([command, "e.yaml", "--in-process", "--out", "run"]) == 0

    stored = json.loads((tmp_path / "run/result.json").read_text())
    expected = {"val/loss": 2, "train/loss": 20, "test/accuracy": 0.2, "seconds": 77}
    assert stored["best"]["metrics"] == stored["trials"][0]["metrics"] == expected
    assert 0 < stored["trials"][0]["seconds"] <= stored["seconds"]
    assert "test/accuracy=0.2" in capsys.readouterr().out
    assert (
        "accuracy" in (tmp_path / "run/report.html").read_text().partition('id="winner"')[2][:999]
    )

    shutil.move("run", "moved")
    result = orchestrator.status("moved")
    shutil.rmtree("moved")
    frame = result.to_pandas()
    assert list(frame["test/accuracy"]) == [0.2, 0.4][: len(frame)]
    assert (frame["seconds"][0], frame["metrics.seconds"][0]) == (result.trials[0].seconds, 77)
    assert list(result.history()) == ["trial", "step", "metric", "value"]
    assert curve(result, 0, "val/loss") == [(1, 6), (2, 2), (3, 4)]
    assert [value for _, value in curve(result, 0, "test/accuracy")] == [0.2]


def test_a_scripts_own_steps_are_those_shown(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fit.py").write_text(
        "for i in range(0, 1001, 250):\n"
        "    print(f'iter {i} val {abs(i - 500)}' if i % 500 == 0 else f'iter {i} train 7')\n"
        "print('test 0.5')\n"
    )
    settings = {"run": "fit.py", "metrics": PATTERNS | {"step": r"iter (\d+)"}, "tracking": False}
    (tmp_path / "e.yaml").write_text(json.dumps(settings))
    assert run(["train", "e.yaml", "--in-process", "--out", "run"]) == 0
    said, points = capsys.readouterr().out, [(0, 500), (500, 0), (1000, 500)]
    assert all(f"step {step}  val/loss={loss}" in said for step, loss in points)
    assert curve(orchestrator.status("run"), 0, "val/loss") == points
    page = (tmp_path / "run/report.html").read_text()
    assert "at step 500" in page and "at update" not in page and "A test split would" not in page


@pytest.mark.parametrize("folds", [None, 2])
def test_our_loop_has_a_column_for_all_that_it_logged(tmp_path, sidecars_in_thread, folds):
    rows = [f"{i % 7},{i * i % 11},{'ab'[i % 7 > 3]}" for i in range(60)]
    for name, part in {"train.csv": rows[:50], "test.csv": rows[50:]}.items():
        (tmp_path / name).write_text("\n".join(["x,y,kind", *part]))
    data = {"train": str(tmp_path / "train.csv"), "test": str(tmp_path / "test.csv")}
    data |= {"target": "kind", "folds": folds}
    settings = {"data": data, "train": {"epochs": 4}, "optimizer": {"lr": 0.5}}
    experiment = experiment_of(**settings, tracking=False)
    result = orchestrator.train(experiment, tmp_path / "run", quiet=True, in_process=True)
    [row, *fold_rows], history = result.to_pandas().to_dict("records"), result.history()
    assert [own["val/loss"] for own in fold_rows] == [
        row[f"fold{number}/val/loss"] for number in range(1, (folds or 0) + 1)
    ]
    assert {"test/accuracy", "train/rows_per_s"} <= set(history["metric"]) <= set(row)
    assert row["test/loss"] == result.best.metrics["test/loss"]
    assert "train/rows_per_s" not in result.trials[0].metrics
    if folds:
        assert row["val/loss"] == pytest.approx((row["fold1/val/loss"] + row["fold2/val/loss"]) / 2)
    else:
        assert row["val/loss"] == min(value for _, value in curve(result, 0, "val/loss"))


def test_a_score_of_another_validation_does_not_stand_in(journal):
    begin_trial(journal, 0)
    validate(journal, 0, [1.0])
    fields = {"step": 2, "metrics": {"val/loss": 2.0, "val/auc": 0.9}, "best": False}
    journal.record("validated", trial="0", proceed=True, **fields)
    journal.record("logged", trial="0", step=2, metrics={"sparsity": 0.3})
    assert result_in(journal).best.metrics == {"val/loss": 1.0, "sparsity": 0.3}


def test_no_metric_takes_the_place_of_another_column(journal):
    begin_trial(journal, 0, seed=5)
    validate(journal, 0, [1.0], **{"trial": 7, "steps": 8, "metrics.steps": 9, "seed": 10})
    [row] = result_in(journal).to_pandas().drop(columns="seconds").to_dict("records")
    own = {"trial": 0, "status": "running", "steps": 1, "seed": 5, "val/loss": 1}
    renamed = {"metrics.trial": 7, "metrics.metrics.steps": 8, "metrics.seed": 10}
    assert row == own | renamed | {"metrics.steps": 9}


def test_a_retry_doubles_no_point_and_no_wait_counts_as_time(clock, journal):
    begin_trial(journal, 0)
    validate(journal, 0, [9, 8, 7, 6])
    journal.record("paused", trial="0", reason=None, lost=True)
    journal.record("notice", text="It waits.")
    journal.record("leased", trial="0")
    validate(journal, 0, [5, 4], first=2)
    assert curve(result_in(journal), 0, "val/loss") == [(1, 9), (2, 5), (3, 4)]
    validate(journal, 0, [3, 2], first=4)
    result = result_in(journal)
    assert curve(result, 0, "val/loss") == [(1, 9), (2, 5), (3, 4), (4, 3), (5, 2)]
    assert result.trials[0].seconds == 6 + 4
    assert pickle.loads(pickle.dumps(result)).history().equals(result.history())
    assert dataclasses.replace(result, status="failed").history().equals(result.history())


def test_a_job_without_trials_has_empty_tables_and_a_figure(journal):
    result = result_in(journal)
    assert result.history().shape == result.to_pandas().shape == (0, 4)
    assert result.plot()._repr_png_().startswith(b"\x89PNG")
    assert "running, 0 trials, no score" in repr(result) and "no score" in result._repr_html_()


def test_the_figure_has_every_curve_and_a_wild_trial_does_not_set_its_scale(journal):
    odd = r"val/$\nosuch{$"
    curves = [[n + 3.0, n + 2.0, n + 1.0] for n in range(19, -1, -1)] + [[50, 1e30], [30.0]]
    for number, losses in enumerate(curves):
        begin_trial(journal, number)
        validate(journal, number, losses, **{odd: 1, "val/rows": 40})
    result = result_in(journal)
    figure = result.plot()
    assert [axes.get_ylabel() for axes in figure.axes] == ["val/loss", odd]
    lines = {line.get_label(): line for line in figure.axes[0].lines}
    assert [list(lines[f"trial {n}"].get_ydata()) for n in range(22)] == curves
    assert lines["trial 21"].get_marker() == "o"
    low, high = figure.axes[0].get_ylim()
    assert low < 1 and 50 < high < 60
    names = [text.get_text() for text in figure.legends[0].get_texts()]
    assert names == ["trial 19 (best)", *(f"trial {n}" for n in range(18, 11, -1)), "14 more"]
    figure.savefig(io.BytesIO(), format="svg")
    assert [axes.get_ylabel() for axes in result.plot("val/rows").axes] == ["val/rows"]
    with pytest.raises(orchestrator.InputError, match=r"val/los'.*val/loss"):
        result.plot("val/los")


def test_looking_at_a_run_loads_no_table_library_and_plotting_no_pyplot(tmp_path, journal):
    begin_trial(journal, 0)
    validate(journal, 0, [2, 1])
    journal.sync()
    script = f"""
import sys, orchestrator
result = orchestrator.status({str(tmp_path)!r})
result._repr_html_()
assert not {{"pandas", "matplotlib", "torch"}} & set(sys.modules)
import matplotlib
result.plot()._repr_png_()
assert "matplotlib.pyplot" not in sys.modules
assert matplotlib.get_backend(auto_select=False) is None
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_a_notebook_shows_the_leaders_and_users_text_as_text(journal):
    class Cells(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.add(tag)

        def handle_data(self, data):
            texts.append(data)

    wide = {f"params.key{n}": "long" * 1000 for n in range(60)}
    for number in range(40):
        begin_trial(journal, number, **{"<i>key": "<script>alert(1)</script>"}, **wide)
        validate(journal, number, [100.0 - number], **{"val/<img src=x>": 1})
    result, tags, texts = result_in(journal), set(), []
    Cells().feed(page := result._repr_html_())
    assert tags == {"div", "p", "table", "thead", "tbody", "tr", "th", "td", "code"}
    assert {"<i>key", "<script>alert(1)</script>", "val/<img src=x>"} <= set(texts)
    assert [texts[n - 1] for n, text in enumerate(texts) if text == "running"] == [
        str(number) for number in range(39, 29, -1)
    ]
    assert len(page) < 20_000
    assert repr(result).endswith("running, 40 trials, best val/loss=61 (trial 39, step 1)>")
