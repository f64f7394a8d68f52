"""Stopping, killing and damaging a run, and going on."""

import errno
import itertools
import json
import shutil

import pytest
import safetensors.torch
import torch
from pyarrow import fs
from torch import nn

from orchestrator import InputError, RunError
from orchestrator.checkpoint import state_tree
from orchestrator.storage import Folder
from orchestrator.training.loop import Trainer
from orchestrator.training.saved_model import load_model
from tests.training.helpers import (
    FEATURES,
    Recorder,
    assert_same,
    checkpoints,
    contents,
    experiment,
    run,
    saved,
    table,
)
from tests.training.kernels import interpret_kernels
from tests.training.tasks import Restless, Scripted, Stopper

DATA = table()
SCRIPTED = experiment({"name": Scripted, "losses": [0.5, 0.3, 0.4, 0.2, 0.6]}, epochs=5)


def history(path):
    entries = json.loads((path / "history.json").read_text())["history"]
    measured = ("train/rows_per_s", "train/memory_mb")
    return [{k: v for k, v in entry.items() if k not in measured} for entry in entries]


def assert_same_run(path, expected):
    assert contents(checkpoints(path)[-1]) == contents(checkpoints(expected)[-1])
    for name in ("best", "last"):
        assert contents(path / name) == contents(expected / name)
    assert history(path) == history(expected)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """The folder of an uninterrupted run of `SCRIPTED`."""
    run(SCRIPTED, DATA, path := tmp_path_factory.mktemp("scripted"))
    return path


@pytest.fixture(scope="module")
def restless(tmp_path_factory):
    """The settings, the outcome and the folder of an uninterrupted run with every kind of state."""
    schedule = {"name": "cosine", "warmup_steps": 3}
    train = {"epochs": 3, "precision": "fp16", "ema_decay": 0.9, "grad_accum_steps": 2}
    settings = experiment(Restless, None, schedule, log_every=3, **train)
    path = tmp_path_factory.mktemp("restless")
    return settings, run(settings, DATA, path)[0], path


class Killed(BaseException):
    pass


def fail_write(monkeypatch, fails, error):
    write = Folder.write_together

    def failing(self, files):
        """One by one, as in an object store."""
        for name, content in files.items():
            if fails(f"{self}/{name}"):
                raise error
            write(self, {name: content})

    monkeypatch.setattr(Folder, "write_together", failing)


@pytest.mark.parametrize("after", range(1, 12))
def test_stopping_at_any_step_gives_an_identical_checkpoint(tmp_path, restless, after):
    settings, whole, expected = restless
    first, _ = run(settings, DATA, tmp_path / "before", Recorder(interrupt_after=after))
    assert (first.status, first.steps) == ("interrupted", after)
    (tmp_path / "before").rename(tmp_path / "moved")
    resumed, heard = run(settings, DATA, tmp_path / "moved")
    assert (resumed, heard.start) == (whole, after)
    assert_same_run(tmp_path / "moved", expected)


def test_two_workers_that_are_paused_at_a_validation_go_on_exactly(pool, tmp_path, restless):
    settings = restless[0]
    whole, heard = pool(2, run, settings, DATA, tmp_path / "whole")[0]
    at = min(heard.validations)
    paused = pool(2, run, settings, DATA, tmp_path / "paused", Recorder(pause_at=at))
    assert [(outcome.status, outcome.steps) for outcome, _ in paused] == [("interrupted", at)] * 2
    resumed, heard = pool(2, run, settings, DATA, tmp_path / "paused")[0]
    assert (resumed, heard.start) == (whole, at)
    assert_same_run(tmp_path / "paused", tmp_path / "whole")


def test_a_kill_before_any_write_is_made_good(tmp_path, monkeypatch):
    whole, _ = run(SCRIPTED, DATA, tmp_path / "whole")
    for moment in itertools.count():
        path, writes = tmp_path / str(moment), itertools.count()
        with monkeypatch.context() as patch:
            fail_write(patch, lambda _, writes=writes, at=moment: next(writes) == at, Killed())
            try:
                run(SCRIPTED, DATA, path)
                break
            except Killed:
                pass
        early, _ = run(SCRIPTED, DATA, path, Recorder(interrupt_after=min(moment, 1)))
        assert early.best_step is None or load_model(Folder.at(path / "best")).step <= early.steps
        assert run(SCRIPTED, DATA, path)[0] == whole
        assert_same_run(path, tmp_path / "whole")
    assert moment > 20


def test_best_and_history_go_back_with_the_checkpoint(tmp_path):
    run(SCRIPTED, DATA, tmp_path / "short", Recorder(interrupt_after=13))
    run(SCRIPTED, DATA, tmp_path / "long", Recorder(interrupt_after=16))
    shutil.rmtree(checkpoints(tmp_path / "long")[-1])
    outcome, _ = run(SCRIPTED, DATA, tmp_path / "long", Recorder(interrupt_after=13))
    assert outcome.best_step == 8
    assert contents(tmp_path / "long/best") == contents(tmp_path / "short/best")
    assert history(tmp_path / "long") == history(tmp_path / "short")


def truncate(file):
    file.write_bytes(file.read_bytes()[:-20])


def edit(file):
    file.write_text(file.read_text().replace('"stale": 1', '"stale": 0'))


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("state.safetensors", truncate),
        ("best.safetensors", truncate),
        ("checkpoint.json", truncate),
        ("checkpoint.json", edit),
        ("checkpoint.json", lambda file: file.unlink()),
        ("state.safetensors", lambda file: file.unlink()),
    ],
)
def test_a_damaged_checkpoint_is_announced_and_passed_over(tmp_path, scripted, file, damage):
    run(SCRIPTED, DATA, tmp_path / "cut", Recorder(interrupt_after=12))
    damage(checkpoints(tmp_path / "cut")[-1] / file)
    _, heard = run(SCRIPTED, DATA, tmp_path / "cut")
    [notice] = heard.notices
    assert heard.start == 8
    assert "step-00000012 is damaged" in notice and "from step-00000008" in notice
    assert_same_run(tmp_path / "cut", scripted)


@pytest.mark.parametrize("after", [2, 12])
def test_with_no_good_checkpoint_there_is_no_fresh_start(tmp_path, after):
    run(SCRIPTED, DATA, tmp_path, Recorder(interrupt_after=after))
    found = checkpoints(tmp_path)
    for checkpoint in found:
        truncate(checkpoint / "state.safetensors")
    with pytest.raises(RunError, match=r"No checkpoint in .* is usable"):
        run(SCRIPTED, DATA, tmp_path)
    assert checkpoints(tmp_path) == found


def test_a_newer_format_is_refused_and_kept(tmp_path):
    run(SCRIPTED, DATA, tmp_path, Recorder(interrupt_after=12))
    for file in (checkpoints(tmp_path)[-1] / "checkpoint.json", tmp_path / "best/model.json"):
        file.write_text(file.read_text().replace('"format": 1', '"format": 3'))
    with pytest.raises(InputError, match="has format 3"):
        run(SCRIPTED, DATA, tmp_path)
    with pytest.raises(InputError, match="has format 3"):
        load_model(Folder.at(tmp_path / "best"))
    assert len(checkpoints(tmp_path)) == 2


@pytest.mark.parametrize("file", ["16/state.safetensors", "16/checkpoint.json", "last/model.json"])
def test_a_full_disk_is_a_clear_error_and_the_run_resumes(tmp_path, scripted, monkeypatch, file):
    with monkeypatch.context() as patch:
        full = OSError(errno.ENOSPC, "No space left on device")
        fail_write(patch, lambda name: name.endswith(file), full)
        with pytest.raises(RunError, match=r"Cannot write .*No space left on device.*resume"):
            run(SCRIPTED, DATA, tmp_path / "cut")
    assert len(checkpoints(tmp_path / "cut")) == 2
    assert run(SCRIPTED, DATA, tmp_path / "cut")[1].notices == []
    assert_same_run(tmp_path / "cut", scripted)


@pytest.mark.parametrize(("keep", "steps"), [(2, [6, 8]), (1, [8]), ("all", [3, 4, 6, 8]), (0, [])])
def test_only_as_many_checkpoints_are_kept_as_asked_and_none_is_a_pickle(tmp_path, keep, steps):
    run(experiment(keep_checkpoints=keep, save_every=3 if keep else None), DATA, tmp_path)
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("checkpoints/*")) == steps
    assert saved(tmp_path, "best")
    assert {file.suffix for file in tmp_path.rglob("*.*")} == {".json", ".safetensors"}


@pytest.mark.parametrize(
    ("train", "stop_at", "status"),
    [
        ({}, None, "completed"),
        ({"keep_checkpoints": 0}, None, "completed"),
        ({"patience": 1}, None, "completed"),
        ({"callbacks": [{"name": Stopper, "at": 3}]}, None, "completed"),
        ({}, 8, "stopped"),
        ({"epochs": 4}, None, "diverged"),
    ],
)
def test_a_finished_folder_gives_the_same_outcome_again(tmp_path, train, stop_at, status):
    model = {"name": Scripted, "losses": [0.5, 0.6, 0.4, "nan"]}
    settings = experiment(model, **{"epochs": 3, **train})
    first, _ = run(settings, DATA, tmp_path, Recorder(stop_at))
    before = contents(tmp_path / "best"), history(tmp_path)
    again, heard = run(settings, DATA, tmp_path)
    assert (first.status, again, heard.logs) == (status, first, {})
    assert (contents(tmp_path / "best"), history(tmp_path)) == before


def test_patience_and_callbacks_remember_across_a_resume(tmp_path):
    model = {"name": Scripted, "losses": [0.1, 0.2, 0.3, 0.4, 0.5]}
    for index, train in enumerate([{"patience": 2}, {"callbacks": {"name": Stopper, "at": 12}}]):
        settings = experiment(model, epochs=5, **train)
        run(settings, DATA, tmp_path / str(index), Recorder(interrupt_after=9))
        assert run(settings, DATA, tmp_path / str(index))[0].steps == 12


def test_a_run_resumes_on_storage_without_renames(tmp_path, scripted, monkeypatch):
    (tmp_path / "bucket").mkdir()
    store = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())

    class ObjectStore:
        get_file_info, open_input_stream = store.get_file_info, store.open_input_stream
        delete_file, delete_dir = store.delete_file, store.delete_dir

        def open_output_stream(self, path, compression):
            store.create_dir(path.rpartition("/")[0])
            return store.open_output_stream(path, compression=compression)

    monkeypatch.setattr("orchestrator.storage._filesystem", lambda root: ObjectStore())
    for observer in (Recorder(interrupt_after=10), None):
        Trainer(SCRIPTED, DATA, Folder.at("mock://bucket/run"), observer).run()
    assert_same_run(tmp_path / "bucket/run", scripted)


class Awkward(nn.Module):
    """Tied weights, a channels-last kernel, and optionally slices of one buffer."""

    def __init__(self, sliced=False):
        super().__init__()
        self.first, self.second = nn.Linear(FEATURES, FEATURES), nn.Linear(FEATURES, FEATURES)
        self.second.weight = self.first.weight
        self.module = nn.Conv2d(2, 3, (3, 1)).to(memory_format=torch.channels_last)
        flat = torch.randn(6)
        self.gain, self.shift = (nn.Parameter(x if sliced else x.clone()) for x in flat.split(3))

    def forward(self, inputs):
        hidden = self.second(self.first(inputs).tanh())
        return self.module(hidden.view(-1, 2, 3, 1)).flatten(1) * self.gain + self.shift


@pytest.mark.parametrize("sliced", [False, True])
def test_ties_layouts_and_slices_survive(tmp_path, sliced):
    settings = experiment({"name": Awkward, "sliced": sliced}, ema_decay=0.5)
    run(settings, DATA, tmp_path / "whole")
    for observer in (Recorder(interrupt_after=3), None):
        run(settings, DATA, tmp_path / "cut", observer)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    model = load_model(Folder.at(tmp_path / "cut/last")).task.module
    assert model.second.weight is model.first.weight
    assert model.module.weight.is_contiguous(memory_format=torch.channels_last)
    assert (model.shift.data_ptr() - model.gain.data_ptr() == 12) == sliced
    weights = saved(tmp_path / "whole")
    assert_same({**weights, "second.weight": weights["first.weight"]}, model, 0)


def run_compiled(settings, path):
    """The trace is what could change names. Inductor would only add a C++ compiler's time."""
    with pytest.MonkeyPatch.context() as patch:
        graphs = interpret_kernels(patch)
        return run(settings, DATA, path)[1].notices, len(graphs)


def test_a_compiled_ddp_model_loads_strictly_into_the_plain_one(pool, tmp_path):
    settings = experiment(Awkward, compile="cuda_graphs")
    notices, graphs = pool(2, run_compiled, settings, tmp_path / "compiled")[0]
    assert 1 <= graphs <= 3
    assert "without CUDA graphs" in notices[0]
    model = Awkward()
    safetensors.torch.load_model(model, tmp_path / "compiled/last/model.safetensors", strict=True)
    run(experiment(Awkward), DATA, tmp_path / "plain")
    assert_same(saved(tmp_path / "compiled"), saved(tmp_path / "plain"), 1e-4)


def test_any_state_of_tensors_and_json_survives_without_a_pickle():
    state = {"a": {0: (1, None), "$tuple": [float("inf"), "x"]}, "b/c": 1.5, "b": {"c": True}}
    tensors = {}
    stored = state_tree.split([state, {"x/y": torch.ones(1), "x": {"y": torch.zeros(1)}}], tensors)
    plain, nested = state_tree.join(json.loads(json.dumps(stored, allow_nan=False)), tensors)
    assert (plain, nested["x/y"], nested["x"]["y"]) == (state, 1, 0)
    with pytest.raises(InputError, match="a/b is a set"):
        state_tree.split({"a": {"b": {1}}}, {})
