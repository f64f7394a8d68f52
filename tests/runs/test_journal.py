import io
import json
import math
import random

import pytest

import orchestrator
from orchestrator import InputError
from orchestrator.cli.main import run
from orchestrator.report.console import Progress, open_console
from orchestrator.runs import lock
from orchestrator.runs.journal import FORMAT, Cursor, read_events, read_state
from orchestrator.storage import Folder
from tests.runs.record import begin_trial, end_trial, experiment_of, log, open_journal


@pytest.fixture
def journal(tmp_path):
    journal = open_journal(tmp_path, experiment_of())
    yield journal
    journal.close()


def test_a_line_cut_short_by_a_kill_is_passed_over(tmp_path, journal):
    begin_trial(journal, 0)
    log(journal, 0, [1, 2, 3])
    journal.close()
    [segment] = (tmp_path / "journal").iterdir()
    segment.write_bytes(segment.read_bytes()[:-9])
    again = open_journal(tmp_path, experiment_of())
    log(again, 0, [2, 3, 4])
    again.close()
    assert [p.step for p in read_state(Folder.at(tmp_path)).trials["0"].points] == [1, 2, 3, 4]


def test_a_cursor_waits_for_the_end_of_a_line_and_tells_of_damage_once(tmp_path, journal):
    [segment] = (tmp_path / "journal").iterdir()
    cursor = Cursor(Folder.at(tmp_path))

    def after(content):
        with segment.open("ab") as file:
            file.write(content)
        return [event["text"] for event in cursor.new_events()]

    assert [event["event"] for event in cursor.new_events()] == ["job", "opened"]
    assert after(b'{"event": "notice", "te') == []
    assert after(b'xt": "a", "time": 0}\n{"event": "no') == ["a"]
    [damage] = after(b"\0\0\0\n")
    assert "zero bytes after line 3" in damage
    assert after(b"") == []
    open_journal(tmp_path, experiment_of()).close()
    assert [event["event"] for event in cursor.new_events()] == ["opened"]


@pytest.mark.parametrize("place", ["disk", "s3://bucket/run"])
@pytest.mark.parametrize("share", [0.05, 0.9])
def test_a_cursor_gives_each_event_once_however_segments_are_merged(
    tmp_path, writable_bucket, monkeypatch, place, share
):
    monkeypatch.setattr("orchestrator.runs.segments._OPEN_BYTES", 300)
    folder, draw = Folder.at(tmp_path / place if place == "disk" else place), random.Random(0)
    cursor, seen = Cursor(folder), []
    for _ in range(3):
        journal = open_journal(str(folder), experiment_of())
        for number in range(60):
            journal.record("notice", text="é" * draw.randrange(20) + str(number))
            journal.sync()
            if draw.random() < share:
                seen += cursor.new_events()
        journal.close()
    seen += cursor.new_events()
    assert len(seen) == 184 and seen == list(read_events(folder))
    monkeypatch.delattr(Folder, "read")
    assert list(cursor.new_events()) == []


def test_a_newer_format_is_refused(tmp_path, journal):
    [segment] = (tmp_path / "journal").iterdir()
    segment.write_text(segment.read_text().replace(f'"format": {FORMAT}', '"format": 99'))
    with pytest.raises(InputError, match="newer"):
        orchestrator.status(tmp_path)


def test_status_tells_a_running_job_from_a_killed_one(tmp_path, journal):
    begin_trial(journal, 0)
    journal.sync()
    with lock.drive(Folder.at(tmp_path)):
        running = orchestrator.status(tmp_path)
        with pytest.raises(InputError, match="Another process"):
            orchestrator.resume(tmp_path)
    killed = orchestrator.status(tmp_path)
    assert (running.status, running.trials[0].status) == ("running", "running")
    assert (killed.status, killed.trials[0].status) == ("interrupted", "pending")


def test_status_prints_strict_json_and_no_password(tmp_path, capsys):
    uri = "postgresql://me:hunter2@db/mlflow"
    journal = open_journal(tmp_path, experiment_of(tracking={"uri": uri}), uri=uri)
    for number, loss in enumerate([math.nan, 0.25]):
        begin_trial(journal, number, **{"optimizer.lr": 0.1})
        end_trial(journal, number, loss=loss)
    journal.close()
    assert run(["status", str(tmp_path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    best = {"trial": 1, "step": 10, "params": {"optimizer.lr": 0.1}, "metrics": {"val/loss": 0.25}}
    assert (result["format"], result["best"]) == (1, best)
    assert result["mlflow"]["tracking_uri"] == "postgresql://me:***@db/mlflow"
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*.jsonl"))


def test_users_text_is_not_markup_in_the_leaderboard(tmp_path, journal, capsys):
    begin_trial(journal, 0, **{"model.tag": "[/bold]\x1b[2J:smile:"})
    end_trial(journal, 0)
    journal.sync()
    assert run(["status", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "[/bold] [2J:smile:" in shown and "\x1b" not in shown


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_a_live_board_on_a_terminal_and_plain_lines_in_a_pipe(journal, monkeypatch, stream):
    now = [0.0]
    monkeypatch.setattr("orchestrator.report.console.time.monotonic", lambda: now[0])
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    out = stream()
    progress = Progress(journal.state, open_console(out), open_console(out))
    journal.listeners.append(progress.on_event)
    for number in range(6):
        begin_trial(journal, number, **{"optimizer.lr": 0.125})
        now[0] += 10
        end_trial(journal, number, "stopped", loss=0.375)
    progress.tick()
    progress.close()
    shown = out.getvalue()
    assert all(text in shown for text in ["0.125", "0.375", "stopped", "about 3 min 0 s left"])
    assert ("\x1b[" in shown) == ("6 of 24 trials" in shown) == (stream is Terminal)
