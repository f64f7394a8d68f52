"""The warning about a swept key that changes no score."""

import json

import pytest

from orchestrator.cli.main import run
from orchestrator.search.idle_keys import keys_that_changed_no_score
from tests.runs.record import experiment_of, open_journal

SCRIPT = """
from orchestrator import trial
first = {1: 0.8, 2: 0.1, 3: 0.1}[trial.params["lr"]]
for epoch in range(4):
    trial.report({"val/accuracy": first + epoch * trial.params["lr"] / 100})
"""
GOOD = ("completed", [0.8, 0.9, 0.95])
POOR = ("stopped", [0.1])


@pytest.mark.parametrize(
    ("metric", "trials", "named"),
    [
        ("val/accuracy", [((0, 0), GOOD), ((1, 1), POOR), ((2, 2), POOR)], []),
        ("val/accuracy", [((0, 0), GOOD), ((1, 1), POOR), ((1, 2), POOR)], []),
        ("val/accuracy", [((0, 0), GOOD), ((0, 1), ("stopped", [0.8]))], []),
        ("val/accuracy", [((0, 0), GOOD), ((1, 1), GOOD), ((2, 2), ("completed", [0.7]))], []),
        ("val/accuracy", [((0, 0), GOOD), ((0, 1), GOOD), ((1, 2), POOR), ((1, 3), POOR)], ["b"]),
        ("val/accuracy", [((0, 0), GOOD), ((1, 1), GOOD), ((2, 2), GOOD)], ["a", "b"]),
        ("val/loss", [((0, 0), GOOD), *(((1, b), ("stopped", [2.3])) for b in (1, 2))], []),
        ("val/loss", [((0, 0), GOOD), *(((1, b), ("stopped", [2.31742])) for b in (1, 2))], ["b"]),
    ],
)
def test_only_a_tie_that_chance_does_not_explain_counts(tmp_path, metric, trials, named):
    journal = open_journal(tmp_path, experiment_of())
    for number, ((a, b), (status, scores)) in enumerate(trials):
        journal.record("trial", number=number, repeat=0, draw={"a": a, "b": b}, params={})
        for step, score in enumerate(scores, 1):
            found = {"step": step, "metrics": {metric: score}, "best": True, "proceed": True}
            journal.record("validated", trial=str(number), **found)
        ending = {"steps": step, "best_step": step, "metrics": {}, "reason": None}
        journal.record("ended", trial=str(number), status=status, **ending)
    journal.close()
    assert keys_that_changed_no_score(journal.state) == named


def test_a_sweep_names_its_unused_key_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fit.py").write_text(SCRIPT)
    space = {"params.lr": {"choice": [1, 2, 3]}, "params.unused": {"choice": [1, 2]}}
    sweep = {"search": "grid", "metric": "val/accuracy", "space": space, "asha": {"grace": 1}}
    settings = {"run": "fit.py", "sweep": sweep, "tracking": False}
    (tmp_path / "e.yaml").write_text(json.dumps(settings))
    assert run(["sweep", "e.yaml", "--in-process", "--out", "run"]) == 0
    said = capsys.readouterr().out
    [warning] = [line for line in said.splitlines() if "is swept" in line]
    assert "params.unused" in warning and "stopped at step 1" in said
