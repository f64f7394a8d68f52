"""The queue's actor without Ray, and what commands show of a job that waits."""

import json
from types import SimpleNamespace

import pytest

import orchestrator
from orchestrator import InputError
from orchestrator.cli.main import run
from orchestrator.cluster.resources import Capacity
from orchestrator.control.events import ClusterMeasured
from orchestrator.control.loop import EarlyClaim
from orchestrator.control.queueing import actor
from orchestrator.control.queueing.claims import EVERYTHING, Grant
from orchestrator.control.sizing import Sizing
from orchestrator.report.listing import queue_lines
from orchestrator.runs import lock
from orchestrator.storage import Folder
from tests.control.test_queue_policy import ONE_CPU, claim, cpus
from tests.runs.record import experiment_of, open_journal


def test_a_claim_that_is_not_renewed_expires(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(actor, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(actor, "nodes_by_id", lambda: cpus(n=2))
    queue = actor.Queue()
    assert queue.renew("killed", claim(2, "nn", priority=1), "its entry") == EVERYTHING
    assert queue.entries() is None
    clock.now = 7
    assert queue.renew("next", claim(2), "the next entry").slots == 0
    assert queue.entries() == ["its entry", "the next entry"]
    clock.now = 9
    assert queue.renew("next", claim(2), "the next entry") == EVERYTHING
    assert queue.entries() == ["the next entry"]


def test_a_job_that_prepares_its_data_claims_room_once_the_users_tasks_need_it(tmp_path):
    journal = open_journal(tmp_path, experiment_of())
    nodes, posted, sent = [{"CPU": 2}], [], []
    sizing = Sizing(ONE_CPU, 2, Capacity(nodes))
    backend = SimpleNamespace(
        sizing=sizing, now=lambda: 0.0, receive=lambda timeout: posted, execute=sent.extend
    )
    early = EarlyClaim(backend, journal)
    early.tick()
    posted += [ClusterMeasured(nodes, spare_a_cpu=True), Grant(0, reason="Others come first.")]
    early.tick()
    journal.close()
    assert [demand.wanted for demand in sent] == [0, 1]
    assert (journal.state.status, journal.state.reason) == ("waiting", "Others come first.")
    assert sizing.first_grant == posted[-1]


def test_commands_say_why_a_job_waits_until_it_is_killed(tmp_path, capsys):
    def printed(*arguments):
        assert run([*arguments, str(tmp_path)]) == 0
        return capsys.readouterr().out

    journal = open_journal(tmp_path, experiment_of())
    journal.record("waiting", reason="Others come first.", queued=True)
    journal.sync()
    journal.close()
    with lock.drive(Folder.at(tmp_path)):
        for command in ("status", "runs"):
            assert "waiting" in printed(command) and "Others come first." in printed(command)
        [listed], status = (json.loads(printed(name, "--json")) for name in ("runs", "status"))
    for shown in (listed, status):
        assert (shown["status"], shown["reason"]) == ("waiting", "Others come first.")
    killed = orchestrator.status(tmp_path)
    assert (killed.status, killed.reason) == ("interrupted", None)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"priority": 1, "in_process": True}, "joins no queue"),
        ({"priority": "high"}, "whole number"),
        ({"priority": 0.5}, "whole number"),
    ],
)
def test_a_priority_that_cannot_work_is_refused(tmp_path, options, said):
    with pytest.raises(InputError, match=said):
        orchestrator.train(experiment_of(), tmp_path / "run", **options)
    with pytest.raises(InputError, match=said):
        orchestrator.resume(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_the_queue_of_a_machine_without_ray_is_empty(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    assert run(["queue", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == []
    assert run(["queue", "--address", "local"]) == run(["queue", "--address", "auto"]) == 2


def test_an_owners_name_cannot_add_a_line_to_the_queue():
    job = {"folder": "/runs/x", "status": "running", "owner": "a\nb\x1b[2J", "reason": None}
    [_, line] = queue_lines([job | {"priority": -1, "slots": 2, "wanted": 3}])
    assert "\n" not in line and "\x1b" not in line and line.split()[-3:] == ["-1", "2", "3"]
