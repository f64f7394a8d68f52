"""The update on its own, as a user's loop calls it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from orchestrator import InputError, Step
from orchestrator.training.update import MOST_SKIPS
from orchestrator.training.updater import Updater
from tests.training.helpers import assert_same

ROWS = [torch.tensor([[6.0, 8.0]])] * 2  # The gradient of mean(w·x) has norm 10.


def linear():
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def overflow(model):
    def loss_of(rows):
        outputs = model(rows)
        outputs.register_hook(lambda grad: grad * torch.inf)
        return outputs.float().mean()

    return loss_of


def test_gradients_are_unscaled_once_and_then_clipped():
    model = linear()
    updater = Updater(model, optim.SGD(model.parameters(), lr=1), precision="fp16", loss_scale=1024)
    update = updater.update(lambda rows: model(rows).float().mean(), ROWS)
    assert update.grad_norm == pytest.approx(10)
    assert model.weight[0].tolist() == pytest.approx([-0.6, -0.8])


@pytest.mark.parametrize(("loss_scale", "factor"), [("dynamic", 0.5), (64, 1)])
def test_an_infinite_gradient_changes_only_the_scale_and_the_step(loss_scale, factor):
    model = linear()
    optimizer = optim.AdamW(model.parameters(), lr=0.1, fused=True)
    options = {"ema_decay": 0.9, "schedule": "linear", "total_steps": 4}
    updater = Updater(model, optimizer, precision="fp16", loss_scale=loss_scale, **options)
    assert not updater.update(lambda rows: model(rows).float().mean() / 100, ROWS).skipped

    def state():
        stored = updater.state_dict()
        return copy.deepcopy([model.state_dict(), stored["optimizer"]["state"], stored["ema"]])

    before, scale = state(), updater.precision.loss_scale
    update = updater.update(overflow(model), ROWS)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (update.skipped, updater.step, updater.divergence()) == (True, 2, None)
    assert updater.precision.loss_scale == scale * factor
    assert updater.update(lambda rows: model(rows).float().mean() / 100, ROWS).lr == 0.05


def test_a_long_run_of_skips_is_divergence():
    model = linear()
    updater = Updater(model, optim.SGD(model.parameters()), precision="fp16")
    for _ in range(MOST_SKIPS):
        assert updater.divergence() is None
        updater.update(overflow(model), ROWS)
    assert "overflowed" in updater.divergence()


def test_uneven_and_empty_micro_batches_make_one_batch():
    torch.manual_seed(0)
    model, inputs, labels = nn.Linear(4, 3), torch.randn(10, 4), torch.randint(3, (10,))
    expected = copy.deepcopy(model)
    loss = F.cross_entropy(expected(inputs), labels)
    loss.backward()
    optim.SGD(expected.parameters(), lr=1).step()
    updater = Updater(model, optim.SGD(model.parameters(), lr=1), grad_clip=None)
    parts = list(zip(inputs.split([6, 0, 3, 1]), labels.split([6, 0, 3, 1]), strict=True))
    update = updater.update(lambda part: F.cross_entropy(model(part[0]), part[1]), parts)
    assert update.loss == pytest.approx(loss.item())
    assert_same(model.state_dict(), expected, 1e-6)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_batch_in_which_nothing_counts_changes_nothing(precision):
    model = linear()
    updater = Updater(model, optim.SGD(model.parameters(), lr=1), precision=precision)
    updater.update(lambda rows: Step(model(rows).sum() / 0, count=torch.tensor(0)), ROWS)
    assert (model.weight.tolist(), updater.divergence()) == ([[0, 0]], None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "fp8"}, "fp32, bf16, fp16"),
        ({"loss_scale": "fixed"}, "loss_scale"),
        ({"grad_clip": 0}, "grad_clip"),
        ({"ema_decay": 1}, "ema_decay"),
        ({"schedule": "cosine"}, "total_steps"),
        ({"schedule": "cosin", "total_steps": 5}, "Did you mean 'cosine'"),
        ({"schedule": {"name": "linear", "min_lr": 1}, "total_steps": 5}, "no effect"),
        ({"schedule": {"warmup_steps": "1ep"}, "total_steps": 5}, "in an epoch"),
    ],
)
def test_wrong_arguments_are_refused(arguments, message):
    model = linear()
    with pytest.raises(InputError, match=message):
        Updater(model, optim.SGD(model.parameters()), **arguments)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda y: y.expand(3, 1), "one number"),
        (lambda y: y.detach(), "no trainable"),
        (str, "Step"),
    ],
)
def test_a_loss_that_cannot_train_is_refused(result, message):
    model = linear()
    with pytest.raises(InputError, match=message):
        Updater(model, optim.SGD(model.parameters())).update(lambda x: result(model(x)), ROWS)
