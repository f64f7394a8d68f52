import functools
import math

import pytest
import torch

from orchestrator import InputError
from orchestrator.models.fastgrnn import FastGRNN
from orchestrator.task import Position
from orchestrator.training.contract import TrialData
from tests.models.cases import LENGTHS, classes, random_rows, values
from tests.models.running import after_each_update, scores_on_new_rows
from tests.training.helpers import Recorder, TensorRows, experiment, run, saved


def by_the_paper(model, sequence):
    """The last state of one sequence, [time, features]."""
    w = functools.reduce(torch.matmul, model.w)
    h = torch.zeros(w.shape[1], dtype=w.dtype)
    for x in sequence:
        m = x @ w + (h @ functools.reduce(torch.matmul, model.u) if model.u else 0)
        z, candidate = torch.sigmoid(m + model.biases[0]), torch.tanh(m + model.biases[1])
        h = (model.zeta.sigmoid() * (1 - z) + model.nu.sigmoid()) * candidate + z * h
    return h


@pytest.mark.parametrize(
    ("info", "arguments"),
    [
        (classes((7, 3)), {}),
        (classes((7, 3), **LENGTHS), {"w_rank": 2, "u_rank": 3}),
        (values((3,), (2,), kind="table"), {}),
    ],
)
def test_values_and_gradients_are_those_of_the_papers_equations(info, arguments):
    torch.manual_seed(0)
    model, batch = FastGRNN(info, hidden_size=5, **arguments).double(), random_rows(info, 6)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    sequences = batch["inputs"].double().view(6, -1, 3).clone()
    if "lengths" in batch:
        batch["lengths"][:2] = torch.tensor([0, 7])
        sequences = [row[:length] for row, length in zip(sequences, batch["lengths"], strict=True)]
        batch["inputs"][torch.arange(7) >= batch["lengths"][:, None]] = math.nan

    states = torch.stack([by_the_paper(model, sequence) for sequence in sequences])
    expected, got = model.head(states), model.predict(batch)
    torch.testing.assert_close(tuple(got), (expected, states))
    gradients = [
        torch.autograd.grad(outputs.sin().sum(), list(model.parameters()))
        for outputs in (got.outputs, expected)
    ]
    torch.testing.assert_close(*gradients)


def test_it_starts_as_published_and_low_rank_saves_weights():
    torch.manual_seed(0)
    model = FastGRNN(classes((5, 40)), hidden_size=50, u_rank=10)
    assert [tuple(matrix.shape) for matrix in model.matrices()] == [(40, 50), (50, 10), (10, 50)]
    assert [m.std().item() for m in model.matrices()] == pytest.approx([0.1] * 3, abs=0.01)
    assert (model.zeta, model.nu, model.biases.unique().tolist()) == (1, -4, [1])


def test_it_learns_an_order_that_no_single_step_and_no_sum_shows(tmp_path):
    def rows(count, seed):  # Did the first of two pulses come on channel 0 or on channel 1?
        random = torch.Generator().manual_seed(seed)
        times = torch.rand(count, 7, generator=random).argsort(1)[:, None, :2]
        inputs = torch.zeros(count, 8, 2).scatter_(1, times, 1)
        return {"inputs": inputs, "labels": (times[:, 0, 0] < times[:, 0, 1]).long()}

    info = classes((8, 2), count=2)
    metrics = scores_on_new_rows(tmp_path, "fastgrnn", info, rows, steps=150, lr=0.03)
    assert metrics["val/accuracy"] > 0.98
    assert metrics["val/auc"] > 0.99


def test_it_learns_from_soft_targets_alone(tmp_path):
    info = classes((3, 2), count=2)

    def rows(count, seed):
        inputs = random_rows(info, count, seed)["inputs"]
        logits = 5 * inputs[:, -1]
        if seed == 0:  # The training labels are all wrong.
            return {"inputs": inputs, "labels": logits.argmin(1), "soft_logits": logits}
        return {"inputs": inputs, "labels": logits.argmax(1)}

    settings = {"steps": 60, "lr": 0.03, "distill": {"alpha": 1}}
    assert scores_on_new_rows(tmp_path, "fastgrnn", info, rows, **settings)["val/accuracy"] > 0.9


def sparse_run(path, observer=None, **train):
    """150 updates, at a rate so high that the largest weights keep changing."""
    info = classes((4, 5))
    rows = TensorRows(True, **random_rows(info, 64))
    model = {"name": "fastgrnn", "hidden_size": 8, "u_rank": 5, "sparsity": 0.25}
    settings = experiment(model, {"lr": 0.3}, max_steps=150, eval_every=25, **train)
    return run(settings, TrialData(info, rows, rows), path, observer)


def test_sparsity_goes_from_dense_through_reselection_to_a_fixed_support(tmp_path):
    zeros = {}

    def note(run):
        zeros[run.step] = torch.stack([(m == 0).flatten() for m in run.model.matrices()])

    _, heard = sparse_run(tmp_path, callbacks=[after_each_update(note)])
    for step, mask in zeros.items():  # Each of the three matrices has 40 entries.
        assert mask.sum(1).tolist() == [10 * (step > 50)] * 3
    changes = [step for step in range(2, 151) if not torch.equal(zeros[step], zeros[step - 1])]
    assert changes == [51, 66, 81, 96]
    assert heard.bests[0] == 125


def test_the_weights_that_are_kept_are_the_largest():
    model = FastGRNN(classes((2,), kind="table"), hidden_size=2, sparsity=0.5)
    model.position = Position(update=2, total_updates=3)
    with torch.no_grad():
        model.w[0].copy_(torch.tensor([[-3.0, 1.0], [-0.5, 2.0]]))
        model.after_update(None)
    assert model.w[0].tolist() == [[-3, 0], [0, 2]]


def test_the_saved_average_is_sparse_too(tmp_path):
    sparse_run(tmp_path, ema_decay=0.99)
    for which in ("best", "last"):
        weights = saved(tmp_path, which)
        assert [(weights[name] == 0).sum() for name in ("w.0", "u.0", "u.1")] == [10] * 3


def test_a_resumed_run_reselects_at_the_same_updates(tmp_path):
    sparse_run(tmp_path / "whole")
    for step in (60, 110, None):
        sparse_run(tmp_path, Recorder(interrupt_after=step))
    torch.testing.assert_close(saved(tmp_path), saved(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("info", "arguments", "message"),
    [
        (classes((5, 4)), {"hidden_size": -1}, "model.hidden_size"),
        (classes((5, 4)), {"sparsity": 1}, "model.sparsity"),
        (classes((5, 4)), {"u_rank": 0}, "model.u_rank"),
        (classes((5, 4)), {"w_rank": 5}, "model.w_rank: a 4x32 matrix"),
        (classes((4,), kind="table"), {"u_rank": 2}, "model.u_rank has no effect"),
        (classes((1, 8, 8), kind="images"), {}, r"model.name.*not \[1, 8, 8\]"),
        (classes((5, 4), (5,)), {}, "model.name.*one class per row"),
    ],
)
def test_what_it_cannot_use_is_refused(info, arguments, message):
    with pytest.raises(InputError, match=message):
        FastGRNN(info, **arguments)
