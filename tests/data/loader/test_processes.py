import os
import random

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from orchestrator import InputError
from tests.data.helpers import assert_same, everything, experiment, joined, numbered
from tests.training import helpers


class Noisy:
    """Only item 41 draws, so the batches before it are made without seeds."""

    def __len__(self):
        return 60

    def __getitem__(self, index):
        draws = [random.random(), np.random.rand(), torch.rand(())] if index == 41 else [0, 0, 0]
        return torch.tensor([index, *draws], dtype=torch.float32), index % 2


def test_processes_give_the_same_batches_from_any_start_and_leave_no_trace(make):
    plain, forked = (make(train=Noisy(), validation=0, loader_workers=n) for n in (0, 2))
    assert plain.fingerprint == forked.fingerprint
    state, children = torch.get_rng_state(), psutil.Process().children()
    for place in ({}, {"epoch": 1, "start": 3}, {"rank": 2, "workers": 3}):
        each = [joined(own.open().train.batches(7, **place)) for own in (plain, forked)]
        assert_same(*each)
    draws = [everything(plain.open().train, epoch=epoch)["inputs"].sum(0)[1:] for epoch in (0, 1)]
    assert (draws[0] != draws[1]).all()
    unfinished = forked.open().train.batches(7)
    next(unfinished)
    unfinished.close()
    assert torch.get_rng_state().equal(state) and set(psutil.Process().children()) <= set(children)


class Scaled:
    def __init__(self):
        self.inner = torch.utils.data.Subset(TensorDataset(torch.ones(8, 1)), range(8))

    def __len__(self):
        return 8

    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name)

    def __getitem__(self, index):
        return self.inner[index][0] * 100


def test_a_wrapper_is_not_passed_over_for_the_batched_fetch_of_what_it_wraps(make):
    assert everything(make(train=Scaled(), validation=0).open().train)["inputs"].min() == 100


def with_pid(inputs):
    return torch.tensor([float(os.getpid())])


def test_the_work_is_done_in_that_many_other_processes(make):
    prepared = make(train=numbered([0, 1] * 40), target="y", transform=with_pid, loader_workers=3)
    pids = set(joined(prepared.open().train.batches(8))["inputs"].ravel())
    assert len(pids) == 3 and os.getpid() not in pids


def test_a_run_resumes_exactly_with_other_processes(make, tmp_path):
    settings = helpers.experiment("mlp", batch_size=8)
    held_out = TensorDataset(-torch.rand(12, 4), torch.arange(12) % 2)
    data = [make(train=Noisy(), validation=held_out, loader_workers=n).open() for n in (0, 2)]
    helpers.run(settings, data[0], tmp_path / "whole")
    helpers.run(settings, data[1], tmp_path, helpers.Recorder(interrupt_after=4))
    helpers.run(settings, data[1], tmp_path)
    helpers.assert_same(helpers.saved(tmp_path), helpers.saved(tmp_path / "whole"), 0)


def test_an_error_arrives_as_it_was_raised(make):
    with pytest.raises(InputError, match=r"^data.train: The data's 'inputs' is a str[^\n]*$"):
        make(train=[("text", 0)].copy, loader_workers=1)


def test_a_dataloader_is_refused_with_what_to_write(make):
    loader = DataLoader(TensorDataset(torch.ones(9, 2)), 4, num_workers=1, collate_fn=with_pid)
    advice = "dataset.*batch_size: 4, data.loader_workers: 1, data.collate: FILE.py:with_pid"
    for source in (loader, lambda: loader):
        with pytest.raises(InputError, match=advice):
            make(train=source)
    with pytest.raises(InputError, match="loader_workers would have no effect"):
        experiment(train="builtin:wine", loader_workers=2)
