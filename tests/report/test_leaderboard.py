"""The leaderboard on a console."""

import io

import pytest
from rich.console import Console

from orchestrator.cli.main import run
from orchestrator.report.summary import console_leaderboard
from tests.runs.record import begin_trial, end_trial, experiment_of, open_journal


@pytest.fixture
def sweep_of(tmp_path):
    def play(*trials):
        journal = open_journal(tmp_path, experiment_of())
        for number, params in enumerate(trials):
            begin_trial(journal, number, **params)
            end_trial(journal, number, loss=number + 0.125)
        journal.close()
        return journal.state

    return play


def lines_of(state, width):
    console = Console(file=io.StringIO(), width=width)
    console.print(console_leaderboard(state, 10))
    return console.file.getvalue().splitlines()


def test_sixty_keys_give_as_many_whole_columns_as_fit(sweep_of, tmp_path, capsys):
    state = sweep_of(*({f"params.key{k:02}": 1000 * n + k for k in range(60)} for n in (1, 2)))
    assert run(["status", str(tmp_path)]) == 0
    piped = capsys.readouterr().out.splitlines()[2:6]
    for width in (33, 39, 40, 80, 200, 1000):
        head, first, second, *note = piped if width == 200 else lines_of(state, width)
        keys = range(min(60, (width - 33) // 7))
        assert head.split() == [
            "trial",
            "status",
            "steps",
            "val/loss",
            *(f"key{k:02}" for k in keys),
        ]
        assert first.split() == ["0", "completed", "10", "0.125", *(str(1000 + k) for k in keys)]
        assert len(second) <= width
        assert note == (
            [] if width == 1000 else [f"{60 - len(keys)} more keys are in result.json."]
        )
    assert [line.split() for line in lines_of(state, 15)[:2]] == [
        ["trial", "val/loss"],
        ["0", "0.125"],
    ]


def test_keys_are_told_apart_and_one_that_does_not_fit_hides_no_other(sweep_of):
    same = {"params.same": 1, "params.prompt": "long " * 40}
    state = sweep_of(*(same | {"params.g.lr": n, "params.d.lr": "a\nb" * n} for n in (1, 2)))
    head, first, _, note = lines_of(state, 80)
    assert head.split()[4:] == ["g.lr", "d.lr", "same"]
    assert first.split()[4:] == ["1", "a", "b", "1"]
    assert note == "1 more key is in result.json."


def test_failures_that_differ_only_in_their_commands_are_shown_once(tmp_path, capsys):
    journal = open_journal(tmp_path, experiment_of())
    for number, name in enumerate(["relu", "gelu"]):
        begin_trial(journal, number)
        error = f"Command: fit.py --act {name}\nValueError: no data"
        journal.record("failed", trial=str(number), error=error, cause="code")
    journal.close()
    assert run(["status", str(tmp_path)]) == run(["report", str(tmp_path)]) == 0
    for shown in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert shown.count("no data") == shown.count("--act relu") == 1
