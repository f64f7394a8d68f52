"""What a worker makes of its GPU and of errors, with the GPU's answers stood in for."""

import os

import pytest
import torch

from orchestrator import InputError
from orchestrator.cluster.resources import Shape
from orchestrator.control.slots import reason_for_loss
from orchestrator.inference.streaming import _Actor
from orchestrator.worker import diagnosis


def test_a_booked_gpu_that_torch_cannot_use_is_refused_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"A GPU is booked.*train\.device: cpu"):
        diagnosis.require_gpu("auto")
    diagnosis.require_gpu("cpu")


def test_a_users_error_that_speaks_of_gloo_is_their_own():
    with pytest.raises(RuntimeError) as raised:
        raise RuntimeError("[/x/gloo/transport/tcp/pair.cc:5] my igloo has melted")
    assert not diagnosis.is_collective(raised.value)


@pytest.mark.parametrize("works", [True, False])
def test_the_gpu_is_tried_after_any_error(monkeypatch, works):
    def ones(*shape, device):
        if not works:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")
        return torch.full(shape, 1.0)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    assert diagnosis.needs_restart(RuntimeError("cuBLAS")) != works


@pytest.mark.parametrize(("silence", "words"), [(61, "scaling.timeout"), (5, "a worker died")])
def test_a_worker_that_nccl_ended_after_the_timeout_has_not_just_died(silence, words):
    assert words in reason_for_loss([], silence, Shape(workers=2, cpus=1, gpus=1), 60)


@pytest.mark.parametrize(("booked", "seen"), [([], ""), (["1"], "1")])
def test_a_predicting_actor_sees_no_gpu_that_it_has_not_booked(monkeypatch, booked, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setattr("ray.get_gpu_ids", lambda: booked)
    _Actor(print, print)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == seen
