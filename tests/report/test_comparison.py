"""`compare`."""

import re

import pytest

from orchestrator.cli.main import run
from orchestrator.report.comparison import Comparison, overlaid_curves
from tests.report.jobs import play


def single(path, scores, **settings):
    return play(path, lambda _: scores, "train", settings)


@pytest.mark.usefixtures("writable_bucket")
def test_the_table_has_the_scores_and_only_what_differs(bucket, capsys):
    model = {"name": "mlp", "db": "postgresql://me:hunter2@host/db", "note": "[red]x\x1b[2J"}
    single(bucket / "a", [0.9, 0.5, 0.7], optimizer={"lr": 0.0100001}, train={"batch_size": 64})
    single(bucket / "b", [0.8, 0.25], optimizer={"lr": 0.01}, model=model)
    page = "s3://bucket/pages/c.html"
    assert run(["compare", str(bucket / "a"), "s3://bucket/b", "-o", page]) == 0
    out = capsys.readouterr().out
    rows = {name: rest for name, *rest in (re.split(r"\s\s+", x.strip()) for x in out.split("\n"))}
    assert rows["val/loss"] == ["0.5", "0.25"]
    assert rows["optimizer.lr"] == ["0.0100001", "0.01"]
    assert rows["model.note"] == ["–", "[red]x [2J"]
    assert "train.epochs" not in rows and "model.name" not in rows
    assert "hunter2" not in out + (bucket / "pages/c.html").read_text()


@pytest.mark.parametrize(
    ("score", "settings", "best"),
    [
        (0.84, {}, (1,)),
        (0.84999999, {}, ()),
        (0.84, {"train": {"class_weights": "balanced"}}, ()),
        (0.84, {"data": {"train": "builtin:digits", "validation": 0.1}}, ()),
        (0.84, {"data": {"train": "builtin:digits", "seed": 5}}, ()),
    ],
)
def test_only_a_real_lead_is_marked(tmp_path, score, settings, best):
    jobs = [single(tmp_path / "a", [0.85]), single(tmp_path / "b", [score], **settings)]
    assert {row.name: row.best for row in Comparison(jobs).scores()}["val/loss"] == best


def test_a_sweep_stands_for_its_winner(tmp_path):
    sweep = play(tmp_path / "x/run", trials=5)
    again = single(tmp_path / "y/run", [9.0], optimizer={"lr": sweep.best.params["optimizer.lr"]})
    failed = play(tmp_path / "z/run", lambda _: "boom", status="failed", trials=2)
    cells = {row.name: row.cells for row in Comparison([sweep, again]).settings()}
    assert cells["model.hidden_size"] == [str(sweep.best.params["model.hidden_size"]), "–"]
    assert not [key for key in cells if key.startswith(("optimizer.lr", "sweep."))]
    all_three = Comparison([sweep, again, failed])
    cells = {row.name: row.cells for row in all_three.settings()}
    assert cells["sweep.trials"] == ["5", "–", "2"] and cells["optimizer.lr"][2] == "swept"
    assert [row.best for row in all_three.scores()] == [(0,)]
    assert len(set(all_three.labels)) == 3


def test_a_poor_run_stays_on_the_chart(tmp_path):
    good = single(tmp_path / "good", [1 + 1 / k for k in range(1, 40)])
    [chart] = overlaid_curves(Comparison([good, single(tmp_path / "poor", [15.0, 12.0])]))
    assert [dot.style for dot in chart.dots] == ["run0", "run1"]
    assert 0 < chart.dots[1].y < chart.dots[0].y < 100


@pytest.mark.parametrize(
    ("words", "said"),
    [("a", "two run folders"), ("a b", "no run in"), ("a a -o a/result.json", ".html")],
)
def test_bad_input_is_named(tmp_path, monkeypatch, capsys, words, said):
    monkeypatch.chdir(tmp_path)
    single(tmp_path / "a", [1.0])
    assert run(["compare", *words.split()]) == 2
    assert said in capsys.readouterr().err
