"""Disks that fill up, object stores that go away, and journals after a power cut."""

import errno
import json
import time
from collections import Counter
from pathlib import Path

import pytest
from pyarrow import fs

from orchestrator import RunError, storage
from orchestrator.data.io.files import File
from orchestrator.failure import Failure
from orchestrator.jobs.recovery import discard_unrecorded_work
from orchestrator.jobs.start import start_job
from orchestrator.runs import lock
from orchestrator.runs.folders import refuse_taken
from orchestrator.runs.journal import Journal, read_state
from orchestrator.storage import Folder
from tests.runs.record import begin_trial, end_trial, experiment_of, log, open_journal


class Store:
    """Stands before a file system, counts its requests, and refuses the next `away` of them."""

    def __init__(self, root):
        self._inner = fs.SubTreeFileSystem(str(root), fs.LocalFileSystem())
        self.requests, self.away, self.error = Counter(), 0, "AWS Error NETWORK_CONNECTION"

    def __getattr__(self, name):
        def request(*arguments, **options):
            self.requests[name] += 1
            if self.away:
                self.away -= 1
                raise OSError(self.error)
            if name == "open_output_stream":
                self._inner.create_dir(arguments[0].rpartition("/")[0])
            return getattr(self._inner, name)(*arguments, **options)

        return request


@pytest.fixture
def store(tmp_path, monkeypatch):
    store = Store(tmp_path)
    monkeypatch.setattr(storage, "_filesystem", lambda root: store)
    monkeypatch.setattr(storage, "_reached", set())
    return store


@pytest.fixture
def waited(monkeypatch):
    """Time passes only by sleeping, and at once."""
    pauses = []
    clock = type("Clock", (), {"sleep": pauses.append, "monotonic": lambda: sum(pauses)})
    monkeypatch.setattr(storage, "time", clock)
    return pauses


def test_an_outage_is_waited_out_for_minutes_and_then_ends_in_one_line(store, waited):
    run = Folder("s3://bucket/run")
    run.write("a", b"1")
    store.away = 20
    run.write("a", b"2")
    assert run.read("a") == b"2" and sum(waited) > 120
    store.away = 10_000
    with pytest.raises(OSError) as raised:
        run.write("a", b"3")
    failure = Failure.of(raised.value)
    assert failure.cause == "storage" and "\n" not in str(failure) and "s3://bucket" in str(failure)


def test_a_store_that_never_answered_or_that_refuses_is_not_waited_for(store, waited):
    run = Folder("s3://bucket/run")
    for store.error in ("AWS Error NETWORK_CONNECTION", "AWS Error ACCESS_DENIED"):
        store.away = 1
        with pytest.raises(OSError):
            run.write("a", b"1")
        run.write("a", b"1")
    assert not waited


@pytest.mark.parametrize(
    ("uri", "path"),
    [
        ("abfs://box@account.dfs.core.windows.net/runs/a", "box/runs/a/f"),
        ("abfss://account.blob.core.windows.net/box/runs/a", "box/runs/a/f"),
        ("s3://key:secret@bucket/runs/a?region=us-east-1", "bucket/runs/a/f"),
    ],
)
def test_the_path_in_a_store_is_the_one_that_arrow_finds(store, uri, path):
    assert Folder(uri).arrow("f")[1] == path == f"{fs.FileSystem.from_uri(uri)[1]}/f"


def test_a_long_journal_in_a_store_is_read_in_few_requests(store, monkeypatch):
    monkeypatch.setattr("orchestrator.runs.segments._OPEN_BYTES", 1000)
    for first in range(1, 3000, 1000):
        journal = open_journal("s3://bucket/run", experiment_of())
        if first == 1:
            begin_trial(journal, 0)
        for step in range(first, first + 1000):
            log(journal, 0, [step])
            journal.sync()
        journal.close()
    store.requests.clear()
    points = read_state(Folder("s3://bucket/run")).trials["0"].points
    assert [point.step for point in points] == list(range(1, 3001))
    assert store.requests.total() <= 12


def test_a_kill_while_segments_are_merged_repeats_no_event(store, monkeypatch):
    monkeypatch.setattr("orchestrator.runs.segments._OPEN_BYTES", 1)
    monkeypatch.setattr(Folder, "remove", lambda *_: None)
    journal = open_journal("s3://bucket/run", experiment_of())
    for number in range(20):
        journal.notice(str(number))
        journal.sync()
    assert read_state(Folder("s3://bucket/run")).notices == list(map(str, range(20)))


def test_a_driver_that_was_replaced_writes_no_more(store, monkeypatch):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.01)
    run = Folder("s3://bucket/run")
    state = open_journal(str(run), experiment_of()).state
    with lock.drive(run) as confirm:
        journal = Journal(run, state, confirm)
        with confirm.__self__._renewing:
            run.write_json(".lock", {"holder": "another", "time": time.time()})
        time.sleep(0.2)
        journal.notice("late")
        with pytest.raises(RunError, match="taken over"):
            journal.sync()
    assert run.read_json(".lock")["holder"] == "another"
    assert not read_state(run).notices


def test_a_driver_that_was_replaced_during_an_outage_writes_no_more(store, waited):
    run = Folder("s3://bucket/run")
    state = open_journal(str(run), experiment_of()).state

    def confirm():
        if waited:
            raise RunError("taken over")

    journal = Journal(run, state, confirm)
    journal.notice("late")
    store.away = 1
    with pytest.raises(RunError, match="taken over"):
        journal.sync()
    assert not read_state(run).notices


@pytest.mark.parametrize("error", ["AWS Error NETWORK_CONNECTION", "ExpiredToken, status 400"])
def test_a_source_in_a_store_that_is_away_is_no_fault_of_the_trial(store, waited, error):
    Folder("s3://bucket/data").write("a.csv", b"1")
    file, store.away = File("s3://bucket/data/a.csv"), 3
    with file.open() as handle:
        assert handle.read() == b"1"
    store.away, store.error = 10_000, error
    with pytest.raises(RunError) as raised, file.open():
        pass
    assert Failure.of(raised.value).cause == "storage"


def test_a_disk_that_is_full_from_the_start_leaves_the_folder_free(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("orchestrator.runs.segments.DiskWriter.write", full)
    monkeypatch.setattr("orchestrator.jobs.start.preflight", lambda experiment, _: experiment)
    with pytest.raises(RunError, match="run the command again"):
        start_job("train", experiment_of(), tmp_path / "run", None, quiet=True)
    refuse_taken(Folder.at(tmp_path / "run"))


def test_files_that_belong_together_are_not_half_replaced(tmp_path, monkeypatch):
    folder, write = Folder.at(tmp_path), Path.write_bytes
    folder.write_together({"weights": b"old", "description": b"old"})

    def fill_up(path, content):
        write(path, content[:1])
        if content == b"second":
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OSError):
        folder.write_together({"weights": b"first", "description": b"second"})
    assert {name: folder.read(name) for name in folder.names()} == dict.fromkeys(
        ["description", "weights"], b"old"
    )


def test_a_journal_goes_on_where_a_full_disk_cut_it_off(tmp_path, monkeypatch):
    journal = open_journal(tmp_path, experiment_of())
    write, room = journal._writer.write, [10]

    def limited(content):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(content[: room.pop()])

    journal.notice("longer than the room")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="free some space"):
        patch.setattr(journal._writer, "write", limited)
        journal.sync()
    journal.close()
    assert read_state(Folder.at(tmp_path)).notices == ["longer than the room"]


def test_zeros_end_a_segment_and_what_is_ahead_of_it_is_done_again(tmp_path):
    journal = open_journal(tmp_path, experiment_of())
    for number in range(2):
        begin_trial(journal, number)
    end_trial(journal, 0)
    journal.sync()
    [file] = (tmp_path / "journal").iterdir()
    whole = file.read_bytes()
    end_trial(journal, 1)
    begin_trial(journal, 2)
    journal.close()
    file.write_bytes(whole + b'{"event": "en' + bytes(50) + file.read_bytes()[len(whole) + 63 :])
    history = json.dumps({"history": [{"step": 10, "val/rows": 3}]}).encode()
    run = Folder.at(tmp_path)
    for key in "012":
        run.write(f"trials/{key}/history.json", history)
    state = read_state(run)
    assert [trial.status for trial in state.searched] == ["completed", "running"]
    assert f"journal/{file.name} has zero bytes after line" in state.damage[0]
    assert sorted(discard_unrecorded_work(state, run)) == ["1", "2"]
    assert (run / "trials").names() == ["0"]
    journal = open_journal(tmp_path, experiment_of())
    end_trial(journal, 1)
    journal.close()
    assert read_state(run).trials["1"].status == "completed"
