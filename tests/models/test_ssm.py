import math

import pytest
import torch
from torch.nn import functional

from orchestrator import InputError
from orchestrator.config.model import ModelConfig
from orchestrator.models.ssm import SelectiveSSM
from orchestrator.models.ssm_block import Block
from orchestrator.training.build import build_task
from tests.models.cases import LENGTHS, classes, random_rows, values
from tests.models.running import scores_on_new_rows
from tests.models.test_scan import recurrence


def build(info, **arguments):
    return build_task(ModelConfig(name="ssm", hidden_size=8, **arguments), info).eval()


def outputs(model, inputs):
    return model.predict({"inputs": inputs}).outputs


def series(target_channels=(0, 1, 2)):
    targets = len(target_channels) or 1
    return values((22, 3), (5, targets), kind="series", target_channels=target_channels)


def test_a_block_follows_the_definition():
    torch.manual_seed(0)
    block = Block(size=4, inner=6, heads=2, state_dim=3, dropout=0).double()
    torch.nn.init.normal_(block.d)
    x = torch.randn(2, 40, 4, dtype=torch.float64)

    u, z = (functional.layer_norm(x, [4]) @ block.widen.weight.T).split(6, -1)
    kernel, bias = block.convolution.weight.T[:, None], block.convolution.bias
    u = functional.silu(functional.conv1d(u.mT, kernel, bias, padding=3, groups=6)[..., :40].mT)
    b, c, delta = (u @ block.select.weight.T).split([3, 3, 2], -1)
    delta = functional.softplus(delta + block.delta_bias)
    y = recurrence(u.reshape(2, 40, 2, 3), delta, -block.a_log.exp(), b, c).flatten(2)
    expected = x + ((y + block.d * u) * functional.silu(z)) @ block.narrow.weight.T
    torch.testing.assert_close(block(x), expected)


def test_a_new_block_starts_in_the_published_ranges():
    torch.manual_seed(0)
    block = Block(size=2, inner=400, heads=400, state_dim=1, dropout=0)
    exponents = functional.softplus(block.delta_bias).log10().detach()
    ends = torch.tensor([0, 0.5, 1])
    assert exponents.quantile(ends).tolist() == pytest.approx([-3, -2, -1], abs=0.15)
    assert block.a_log.detach().exp().quantile(ends).tolist() == pytest.approx([1, 8.5, 16], abs=1)
    assert (block.d == 1).all()


def test_only_the_scans_own_parameters_are_spared_weight_decay():
    model = build(classes((6, 2)), num_layers=1)
    [group] = model.parameter_groups()
    names = {name for name, p in model.named_parameters() if any(p is q for q in group["params"])}
    assert names == {"layers.0.a_log", "layers.0.d", "layers.0.delta_bias"}
    assert group["weight_decay"] == 0


def test_a_step_depends_on_all_of_the_past_and_none_of_the_future():
    model = build(values((70, 2), (70, 1)))
    inputs = torch.randn(1, 70, 2, requires_grad=True)
    outputs(model, inputs)[0, 40].backward()
    assert (inputs.grad[0] != 0).all(1).tolist() == [True] * 41 + [False] * 29


def test_it_remembers_further_back_than_its_convolution_sees(tmp_path):
    info = classes((24,), (24,), count=2, kind="tokens", vocab_size=3)

    def rows(count, seed):  # Every step's label is the first token, and the rest are blanks.
        first = torch.randint(2, (count, 1), generator=torch.Generator().manual_seed(seed))
        return {"inputs": functional.pad(first, (0, 23), value=2), "labels": first.repeat(1, 24)}

    model = {"name": "ssm", "hidden_size": 8, "num_layers": 1}
    metrics = scores_on_new_rows(tmp_path, model, info, rows, steps=100, lr=0.03)
    assert metrics["val/accuracy"] > 0.99  # The convolution alone would reach 0.58.


@pytest.mark.parametrize(
    "info",
    [
        classes((9, 2), **LENGTHS),
        classes((9, 2), (9,), **LENGTHS),
        values((9, 2), (9, 2), **LENGTHS),
        classes((9,), kind="tokens", vocab_size=5, **LENGTHS),
    ],
)
def test_a_padded_batch_scores_as_its_rows_do_alone(info):
    model, batch = build(info), random_rows(info, 4)
    losses, weights = [], []
    for row, length in enumerate(batch["lengths"].tolist()):
        inputs, labels = batch["inputs"][row], batch["labels"][row]
        alone = {"inputs": inputs[:length], "labels": labels[:length] if labels.ndim else labels}
        losses.append(model.step({key: value[None] for key, value in alone.items()}).loss.item())
        weights.append(length if labels.ndim else 1)
        inputs[length:] = -1 if info.vocab_size else math.nan
    step = model.step(batch)
    expected = sum(loss * weight for loss, weight in zip(losses, weights, strict=True))
    assert step.loss.item() == pytest.approx(expected / sum(weights), rel=1e-5)
    if info.label_shape:
        assert step.count == sum(weights)


@pytest.mark.parametrize(
    ("info", "shape"),
    [
        (classes((6, 2)), (3,)),
        (classes((6, 2), (6,)), (6, 3)),
        (values((6, 2), (6, 4)), (6, 4)),
        (values((6, 2), (6,), kind="dataset"), (6,)),
        (values((6, 2), (6,), kind="table"), (6,)),
        (series(), (5, 3)),
        (series((2,)), (5, 1)),
        (series(()), (5, 1)),
    ],
)
@pytest.mark.parametrize("rows", [0, 2])
def test_the_output_fits_the_labels(info, shape, rows):
    prediction = build(info).predict(random_rows(info, rows))
    assert prediction.outputs.shape == (rows, *shape)
    assert prediction.embeddings.shape[:-1] == (rows,)


@pytest.mark.parametrize("targets", [(0, 1, 2), (2, 0, 1), (1,)])
def test_a_forecast_follows_the_level_and_scale_of_its_own_column(targets):
    model, windows = build(series(targets), patch_size=4), torch.randn(2, 22, 3)
    scale, level = torch.tensor([2.0, 5.0, 9.0]), torch.tensor([-7.0, 20.0, 3.0])
    expected = outputs(model, windows) * scale[list(targets)] + level[list(targets)]
    moved = outputs(model, windows * scale + level)
    torch.testing.assert_close(moved, expected, atol=1e-3, rtol=0)


def test_without_normalized_windows_the_level_reaches_the_model():
    model, windows = build(series(), normalize_windows=False), torch.randn(2, 22, 3)
    assert not torch.allclose(outputs(model, windows + 5), outputs(model, windows) + 5, atol=0.1)


@pytest.mark.parametrize(
    ("per_channel", "channels"), [(None, [False, False, True]), (False, [True, True, True])]
)
def test_a_forecast_reads_every_step_of_the_columns_it_should(per_channel, channels):
    model = build(series((2, 0, 1)), patch_size=4, per_channel=per_channel, normalize_windows=False)
    windows = torch.randn(2, 22, 3, requires_grad=True)
    outputs(model, windows)[1, :, 0].sum().backward()
    assert (windows.grad[1] != 0).tolist() == [channels] * 22
    assert not windows.grad[0].any()


def test_a_constant_window_is_forecast_as_that_constant():
    forecast = outputs(build(series()), torch.full((1, 22, 3), 4.0))
    torch.testing.assert_close(forecast, torch.full((1, 5, 3), 4.0), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("info", "arguments", "message"),
    [
        (classes((6,), kind="table"), {}, "model.name.*data.shape"),
        (classes((6, 2)), {"num_heads": 5}, "model.num_heads: 5 does not divide"),
        (classes((6, 2)), {"state_dim": 0}, "model.state_dim"),
        (classes((6, 2)), {"patch_size": 2}, "model.patch_size has no effect"),
        (classes((6, 2)), {"per_channel": False}, "model.per_channel has no effect"),
        (series(), {"patch_size": 23}, "model.patch_size: 23 exceeds data.window"),
        (series(), {"per_channel": "no"}, "model.per_channel.*true, false"),
        (series((2,)), {"per_channel": True}, "model.per_channel needs"),
        (series(()), {"normalize_windows": True}, "model.normalize_windows needs"),
    ],
)
def test_what_it_cannot_use_is_refused(info, arguments, message):
    with pytest.raises(InputError, match=message):
        SelectiveSSM(info, **arguments)
