"""A run folder in a store that takes one write a second to an object, as Google's does."""

import contextlib
import json
import time
from collections import Counter

import fsspec
import pytest
from pyarrow import fs

import orchestrator
from orchestrator import storage
from orchestrator.cli.main import run
from orchestrator.runs.journal import read_state
from orchestrator.storage import Folder
from tests.runs.record import experiment_of, open_journal

RUN = "gs://bucket/run"


class Limited(fs.FSSpecHandler):
    """Keeps its objects in a local folder, and notes each write that came too soon."""

    def __init__(self, root):
        local = fsspec.filesystem("file", auto_mkdir=True)
        super().__init__(fsspec.filesystem("dir", path=str(root), fs=local))
        self.writes, self.too_soon, self._last = Counter(), [], {}

    def open_output_stream(self, path, metadata):
        if time.monotonic() - self._last.get(path, -1) < 1:
            self.too_soon.append(path)
        self._last[path] = time.monotonic()
        self.writes[path] += 1
        return super().open_output_stream(path, metadata)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler = Limited(tmp_path / "store")
    filesystem = fs.PyFileSystem(handler)
    monkeypatch.setattr(storage, "_filesystem", lambda root: filesystem)
    monkeypatch.setattr(storage, "_last_written", {})
    return handler


def test_the_journal_writes_no_name_twice_and_leaves_few_objects(store, monkeypatch):
    monkeypatch.setattr("orchestrator.runs.segments._OPEN_BYTES", 500)
    for first in (0, 100):
        with contextlib.closing(open_journal(RUN, experiment_of())) as journal:
            for number in range(first, first + 100):
                journal.notice(str(number))
                journal.sync()
    assert read_state(Folder(RUN)).notices == [str(number) for number in range(200)]
    assert set(store.writes.values()) == {1}
    assert len(Folder(f"{RUN}/journal").names()) < 8


def test_quick_validations_do_not_rewrite_the_model_or_the_history_each_time(store, tmp_path):
    train = {"epochs": 15, "save_every": "1ep"}
    settings = {"model": "mlp", "data": {"train": "builtin:wine"}, "train": train}
    (tmp_path / "e.yaml").write_text(json.dumps(settings | {"tracking": False}))
    for out in (RUN, "local"):
        assert run(["train", "e.yaml", "--out", out, "--in-process"]) == 0
    assert not store.too_soon
    for name in ("best/model.safetensors", "history.json"):
        assert store.writes[f"bucket/run/{name}"] < 8
    assert orchestrator.status(RUN).best == orchestrator.status("local").best
    local = Folder.at("local")
    assert Folder(RUN).read("best/model.safetensors") == local.read("best/model.safetensors")

    # As a kill leaves it: with a checkpoint, but without what was held back.
    for name in ("best", "history.json"):
        Folder(RUN).remove(name)
    assert run(["resume", RUN, "--in-process"]) == 0
    assert Folder(RUN).read("best/model.safetensors") == local.read("best/model.safetensors")
    remote_steps, local_steps = (
        [entry["step"] for entry in folder.read_json("history.json")["history"]]
        for folder in (Folder(RUN), local)
    )
    assert remote_steps == local_steps and not store.too_soon


def test_a_scripts_files_are_not_uploaded_at_every_quick_report(store, tmp_path):
    (tmp_path / "fit.py").write_text(
        "from orchestrator import trial\n"
        "for epoch in range(30):\n"
        "    print(epoch)\n"
        "    (trial.folder / 'model.pt').write_text(str(epoch))\n"
        "    trial.report({'val/loss': -epoch})\n"
    )
    (tmp_path / "e.yaml").write_text("run: fit.py\ntracking: false")
    assert run(["train", "e.yaml", "--out", RUN, "--in-process"]) == 0
    assert not store.too_soon and store.writes["bucket/run/files/model.pt"] < 8
    assert Folder(RUN).read("best/model.pt") == b"29"
