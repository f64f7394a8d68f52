"""The loop against PyTorch written out by hand."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import optim

from orchestrator import InputError
from tests.training.helpers import (
    assert_same,
    by_hand,
    experiment,
    net,
    run,
    saved,
    seeded,
    table,
    token_net,
    tokens,
)
from tests.training.tasks import Branching, Scored

OPTIMIZERS = [
    ({"name": "adamw"}, optim.AdamW, {"weight_decay": 0.01}),
    ({"name": "adamw", "weight_decay": 0.5, "betas": [0, 0.9]}, optim.AdamW, {"betas": (0.0, 0.9)}),
    ({"name": "adam", "weight_decay": 0.1}, optim.Adam, {}),
    ({"name": "sgd"}, optim.SGD, {}),
    ({"name": "sgd", "momentum": 0.9, "nesterov": True}, optim.SGD, {}),
    ({"name": "adagrad", "lr_decay": 0.1}, optim.Adagrad, {}),
    ({"name": "torch.optim.RMSprop", "alpha": 0.8}, optim.RMSprop, {}),
]


@pytest.mark.parametrize(("section", "kind", "extra"), OPTIMIZERS)
def test_weights_equal_a_hand_written_loops(tmp_path, section, kind, extra):
    data, section = table(), {**section, "lr": 0.02}
    run(experiment(optimizer=section), data, tmp_path)
    model = seeded(net, data)
    arguments = {key: value for key, value in section.items() if key != "name"} | extra
    by_hand(model, kind(model.parameters(), **arguments), data)
    assert_same(saved(tmp_path), model)


@pytest.mark.parametrize("clip", [None, 0.05])
@pytest.mark.parametrize("parts", [1, 3, 40])
def test_micro_batches_change_neither_clipping_nor_schedule_nor_logs(tmp_path, clip, parts):
    data = table()
    settings = experiment(
        optimizer={"name": "sgd", "lr": 0.5},
        schedule={"name": "cosine", "warmup_steps": 2},
        grad_clip=clip,
        grad_accum_steps=parts,
        log_every=1,
    )
    _, heard = run(settings, data, tmp_path)
    model = seeded(net, data)
    optimizer = optim.SGD(model.parameters())
    rates = [0, 0.25] + [0.25 * (1 + math.cos(math.pi * u / 6)) for u in range(6)]
    record = by_hand(
        model,
        optimizer,
        data,
        clip=clip,
        before=lambda t: optimizer.param_groups[0].update(lr=rates[t]),
    )
    assert_same(saved(tmp_path), model)
    losses, norms = zip(*record, strict=True)
    for name, expected in {"lr": rates, "loss": losses, "grad_norm": norms}.items():
        expected = dict(enumerate(expected, 1))
        assert heard.series(f"train/{name}") == pytest.approx(expected, rel=1e-4)


def test_micro_batches_are_weighted_by_their_counted_labels(tmp_path):
    data = tokens()
    run(experiment(token_net, {"name": "sgd", "lr": 0.5}, grad_accum_steps=16), data, tmp_path)
    model = seeded(token_net, data)

    def loss(outputs, batch):
        return F.cross_entropy(outputs.transpose(1, 2), batch["labels"], ignore_index=0)

    by_hand(model, optim.SGD(model.parameters(), lr=0.5), data, loss=loss)
    assert_same(saved(tmp_path), model)


@pytest.mark.parametrize(
    ("train", "function"),
    [
        ({}, F.mse_loss),
        ({"loss": "mae"}, F.l1_loss),
        ({"loss": "huber", "huber_delta": 0.3}, lambda a, b: F.huber_loss(a, b, delta=0.3)),
    ],
)
def test_regression_losses_and_errors_in_the_targets_units(tmp_path, train, function):
    data = table(classes=0)
    _, heard = run(experiment(**train), data, tmp_path)
    model = seeded(net, data)
    optimizer = optim.AdamW(model.parameters(), lr=0.02)
    by_hand(model, optimizer, data, loss=lambda outputs, batch: function(outputs, batch["labels"]))
    assert_same(saved(tmp_path), model)
    outputs, labels = model(data.validation.tensors["inputs"]), data.validation.tensors["labels"]
    errors = (outputs - labels) * torch.tensor([2.0, 10.0])
    assert heard.validations[8] == pytest.approx(
        {
            "val/loss": function(outputs, labels).item(),
            "val/mse": errors.square().mean().item(),
            "val/mae": errors.abs().mean().item(),
            "val/rows": 21,
            "model/parameters": sum(map(torch.numel, model.parameters())),
        },
        rel=1e-4,
    )


@pytest.mark.parametrize("distill", [None, {"temperature": 2, "alpha": 0.8}])
@pytest.mark.parametrize("outputs", [1, 2])
def test_distillation_trains_on_soft_logits_and_validates_on_labels(tmp_path, distill, outputs):
    data = table(classes=2)
    for rows in (data.train, data.validation):
        rows.tensors["soft_logits"] = 3 * rows.tensors["inputs"][:, :2]
    _, heard = run(experiment({"name": net, "outputs": outputs}, distill=distill), data, tmp_path)
    heat, alpha = (2, 0.8) if distill else (3, 0.5)

    def margin(logits):
        return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]

    def hard(logits, batch):
        return F.binary_cross_entropy_with_logits(margin(logits), batch["labels"].float())

    def loss(logits, batch):
        p, q = (margin(batch["soft_logits"]) / heat).sigmoid(), (margin(logits) / heat).sigmoid()
        divergence = p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()
        return (1 - alpha) * hard(logits, batch) + alpha * heat**2 * divergence.mean()

    model = seeded(net, data, outputs=outputs)
    record = by_hand(model, optim.AdamW(model.parameters(), lr=0.02), data, loss=loss)
    assert_same(saved(tmp_path), model, 1e-4)
    sizes = [16, 16, 16, 2]
    mean = sum(size * value for size, (value, _) in zip(sizes, record[4:], strict=True)) / 50
    assert heard.logs[8]["train/loss"] == pytest.approx(mean, rel=1e-4)
    expected = hard(model(data.validation.tensors["inputs"]), data.validation.tensors)
    assert heard.validations[8]["val/loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("decay", [0.3, 0.999])
def test_the_ema_warms_up_and_is_what_is_validated_and_saved(tmp_path, decay):
    data = table()
    _, heard = run(
        experiment({"name": net, "norm": True}, {"name": "sgd", "lr": 0.3}, ema_decay=decay),
        data,
        tmp_path,
    )
    model = seeded(net, data, norm=True)
    average = copy.deepcopy(model).eval()

    def blend(n):
        kept = min(decay, (1 + n) / (10 + n))
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data = kept * old.data + (1 - kept) * new.data
        for old, new in zip(average.buffers(), model.buffers(), strict=True):
            old.copy_(new)

    by_hand(model, optim.SGD(model.parameters(), lr=0.3), data, after=blend)
    assert_same(saved(tmp_path), average)
    rows = data.validation.tensors
    expected = F.cross_entropy(average(rows["inputs"]), rows["labels"]).item()
    assert heard.validations[8]["val/loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_a_lower_precision_is_autocast_over_fp32_weights(tmp_path, precision, dtype):
    data = table()
    scale = {"loss_scale": 1} if precision == "fp16" else {}
    settings = experiment(optimizer={"name": "sgd", "lr": 0.5}, precision=precision, **scale)
    run(settings, data, tmp_path)
    model, exact = seeded(net, data), seeded(net, data)
    model.forward = torch.autocast("cpu", dtype)(model.forward)
    for each in (model, exact):
        optimizer = optim.SGD(each.parameters(), lr=0.5)
        by_hand(each, optimizer, data, loss=lambda o, b: F.cross_entropy(o.float(), b["labels"]))
    assert_same(saved(tmp_path), model, 1e-5)
    assert (saved(tmp_path)["0.weight"] - exact[0].weight).abs().max() > 2e-5


class Grouped(Scored):
    def parameter_groups(self):
        return [
            {"params": [self.net[0].bias], "weight_decay": 0.0},
            {"params": self.net[4].parameters(), "lr_scale": 3.0},
        ]


def test_the_models_groups_combine_with_the_users_scales_and_frozen_parameters(tmp_path):
    data = table()
    section = {"name": "adamw", "lr": 0.02, "weight_decay": 1.0}
    settings = experiment(Grouped, section, lr_scales={"*.4.bias": 0.1}, freeze=["net.0.w*"])
    run(settings, data, tmp_path)
    task = seeded(Grouped, data)
    task.net[0].weight.requires_grad_(False)
    groups = [
        {"params": [task.net[0].bias], "weight_decay": 0.0},
        {"params": [task.net[4].weight], "lr": 0.06},
        {"params": [task.net[4].bias], "lr": 0.006},
    ]
    by_hand(task.net, optim.AdamW(groups, lr=0.02, weight_decay=1.0), data)
    assert_same(saved(tmp_path), task)


@pytest.mark.parametrize("optimizer", ["adamw", "adagrad", {"name": "sgd", "momentum": 0.9}])
def test_a_parameter_that_is_never_used_is_left_alone(tmp_path, optimizer):
    data = table()
    run(experiment(Branching, optimizer), data, tmp_path)
    start = seeded(Branching, data)
    assert torch.equal(saved(tmp_path)["idle.weight"], start.idle.weight)
    assert not torch.equal(saved(tmp_path)["odd.weight"], start.odd.weight)


def test_sparse_gradients_are_clipped_like_dense_ones(tmp_path):
    for sparse in (False, True):
        model = {"name": token_net, "sparse": sparse}
        settings = experiment(model, {"name": "sgd", "lr": 0.5}, grad_clip=0.1)
        run(settings, tokens(), tmp_path / str(sparse))
    assert_same(saved(tmp_path / "True"), saved(tmp_path / "False"))


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"name": "torch.optim.RMSprop", "alpah": 1}, r"optimizer\.alpah.*'alpha'"),
        ({"name": "adam", "betas": [2, 0.9]}, "adam refuses"),
        ("torch.optim.LBFGS", "several times"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused(tmp_path, optimizer, message):
    with pytest.raises(InputError, match=message):
        run(experiment(optimizer=optimizer), table(), tmp_path)
