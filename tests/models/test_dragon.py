"""Vision Dragon's step, rollout and random draws."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from orchestrator import DataInfo, Step
from orchestrator.models.dragon.block import DragonBlock, attend
from orchestrator.task import Position
from orchestrator.training.activation_checkpointing import ActivationCheckpointing
from tests.models.cases_dragon import images, smooth_rows
from tests.models.dragon_tools import dragon, gradients, part, value

BATCH = smooth_rows(images(), 6)
EVERY_OBJECTIVE = [
    pytest.param({"objectives": names}, id="+".join(names))
    for names in (
        ["supervised"],
        ["lejepa"],
        ["recon"],
        ["saccade"],
        ["supervised", "lejepa", "recon", "probe"],
        ["supervised", "saccade"],
    )
]


def quadratic_attention(q, x):
    scores = q @ q.mT
    return scores / (scores.sum(-1, keepdim=True) + 1e-6) @ x


@pytest.mark.parametrize("tokens", [3, 200], ids=["few tokens", "many tokens"])
def test_attention_has_the_values_and_gradients_of_the_quadratic_form(tokens):
    torch.manual_seed(0)
    q = torch.randn(2, 3, tokens, 8).relu().requires_grad_()
    x = torch.randn(2, tokens, 6, requires_grad=True)
    found, expected = attend(q, q, x), quadratic_attention(q.double(), x.double().unsqueeze(1))
    assert_close(found, expected.float())
    for ours, theirs in zip(
        *(torch.autograd.grad(o.square().sum(), (q, x)) for o in (found, expected)), strict=True
    ):
        assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_attention_takes_linear_time():
    def work(tokens):
        q = torch.rand(1, 2, tokens, 8)
        with FlopCounterMode(display=False) as counter:
            attend(q, q, torch.rand(1, tokens, 8))
        return counter.get_total_flops()

    assert work(1000) == 10 * work(100)


def test_attention_does_not_overflow_fp16_or_divide_by_zero():
    q = torch.full((1, 1, 500, 8), 50.0, dtype=torch.float16)
    q[:, :, 0] = 0
    with torch.autocast("cpu", torch.float16):
        mixed = attend(q, q, torch.ones(1, 500, 4))
    assert_close(mixed[0, 0, :, 0], torch.tensor([0.0] + [1.0] * 499))


def test_a_step_is_the_formula_head_by_head():
    torch.manual_seed(0)
    block, x = DragonBlock(6, 3, 10, dropout=0.0), torch.randn(2, 5, 6)

    def norm(values):
        return F.layer_norm(values, (6,))

    heads = []
    for e, v in zip(block.encoder, block.value_encoder, strict=True):
        q = (x @ e).relu()
        heads.append(q * (norm(quadratic_attention(q, x)) @ v).relu())
    expected = norm(x + norm(torch.cat(heads, dim=-1) @ block.decoder))
    assert_close(block(x), expected)
    assert_close(block(x, first_only=True), expected[:, :1])


def steps_taken(model, seed):
    """For each call of the block, whether it had gradients."""
    calls = []
    hook = model.network.block.register_forward_hook(lambda *a: calls.append(a[2].requires_grad))
    model.position = Position(seed=seed)
    model.step(BATCH)
    hook.remove()
    return tuple(calls)


@pytest.mark.parametrize("objective", ["supervised", "saccade"])
def test_depth_is_drawn_from_the_seed_and_only_the_last_steps_have_gradients(objective):
    model = dragon(objectives=objective, steps=6, min_steps=1, max_steps=4, backprop_steps=2)
    drawn = [steps_taken(model, seed) for seed in range(30)]
    assert set(drawn) == {(True,), (True, True), (False, True, True), (False, False, True, True)}
    assert [steps_taken(model, seed) for seed in range(5)] == drawn[:5]
    assert {len(steps_taken(model.eval(), seed)) for seed in range(5)} == {4}


def test_the_cut_hands_its_gradient_to_the_first_state():
    encoder = dragon(steps=3, backprop_steps=1).network
    start = torch.randn(2, 5, 16, requires_grad=True)
    at_cut = encoder.block(encoder.block(start)).detach().requires_grad_()
    found, expected = encoder.rollout(start, 3), encoder.block(at_cut)
    assert torch.equal(found, expected)
    assert_close(
        torch.autograd.grad(found[..., 0].sum(), start),
        torch.autograd.grad(expected[..., 0].sum(), at_cut),
    )


@pytest.mark.parametrize("objective", ["supervised", "recon"])
def test_gradient_checkpointing_saves_less_for_the_same_gradient(objective):
    def measured(model):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = model.step(BATCH).loss
        return sum(t.numel() for t in saved), gradients(model, loss)

    size, expected = measured(dragon(objectives=objective, steps=4))
    ActivationCheckpointing(model := dragon(objectives=objective, steps=4), 2)
    smaller, found = measured(model)
    assert smaller < size / 3
    assert_close(found, expected)


@pytest.mark.parametrize("arguments", EVERY_OBJECTIVE)
@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "bf16"])
def test_every_parameter_trains_behind_a_cut(arguments, autocast):
    model = dragon(**arguments, steps=3, backprop_steps=2)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = model.step(BATCH).loss
    found = gradients(model, loss)
    assert [name for name, gradient in found.items() if not gradient.any()] == []


@pytest.mark.parametrize("arguments", EVERY_OBJECTIVE)
def test_validation_is_the_same_every_time_and_leaves_global_randomness_alone(arguments):
    model = dragon(**arguments, min_steps=1, dropout=0.5).eval()
    before = torch.get_rng_state()
    first = model.step(BATCH)
    model.position = Position(update=9, validations=3, seed=77)
    second = model.step(BATCH)
    assert_close((first.loss, first.metrics), (second.loss, second.metrics), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("objective", ["supervised", "recon", "saccade"])
def test_uneven_parts_of_a_batch_add_up_to_its_gradient(objective):
    model = dragon(objectives=objective, augment=True, min_steps=1)

    def loss(start, stop):
        model.position = Position(seed=5, batch_size=8, offset=start)
        return model.step(part(BATCH, start, stop)).loss * (stop - start) / 6

    assert_close(gradients(model, loss(0, 5) + loss(5, 6)), gradients(model, loss(0, 6)))


def test_the_probe_teaches_the_network_nothing():
    model = dragon(objectives="recon")
    ours = gradients(model, model.step(BATCH).loss)
    other = gradients(model, model.step({**BATCH, "labels": BATCH["labels"].roll(1)}).loss)
    assert {n for n in ours if not torch.equal(ours[n], other[n])} == {"probe.weight", "probe.bias"}


@pytest.mark.parametrize("objective", ["lejepa", "recon", "saccade"])
def test_probe_metrics_are_those_of_the_predictions_on_labelled_rows(objective):
    model = dragon(objectives=objective).eval()
    labels = torch.tensor([0, 1, 2, 0, -100, -100])
    metrics = model.step({**BATCH, "labels": labels}).metrics
    logits = model.predict({"inputs": BATCH["inputs"][:4]}).outputs.detach()
    assert metrics["probe_acc"] == ((logits.argmax(1) == labels[:4]).float().mean(), 4)
    assert value(metrics["probe_loss"]) == pytest.approx(F.cross_entropy(logits, labels[:4]).item())


def test_objectives_add_up_and_keep_the_trainers_metrics():
    model = dragon(objectives=["supervised", "lejepa", "recon", "probe"])
    model.objective = lambda out, _: Step(out.sum(), {"accuracy": 0.5}, 3, {"auc": (out,)})
    step = model.step(BATCH)
    m = {name: value(metric) for name, metric in step.metrics.items()}
    lejepa = 0.98 * m["inv_loss"] + 0.02 * m["sigreg_loss"]
    expected = lejepa + m["recon_loss"] + m["probe_loss"] + m["supervised_loss"] * 3 / 6
    assert step.loss.item() == pytest.approx(expected, abs=1e-5)
    assert step.metrics["accuracy"] == (0.5, 3)
    assert list(step.observed) == ["auc"]


def test_predict_gives_logits_where_there_are_labels_and_embeddings_always():
    inputs = {"inputs": BATCH["inputs"]}
    labelled = dragon(objectives="lejepa").predict(inputs)
    assert (labelled.outputs.shape, labelled.embeddings.shape) == ((6, 3), (6, 16))
    unlabelled = dragon(images(classes=0))
    assert unlabelled.couples_rows and unlabelled.model_size == 16
    assert torch.equal(*unlabelled.predict(inputs))


def test_a_dataset_with_numeric_targets_gets_one_output_for_each():
    info = DataInfo(kind="dataset", input_shape=(1, 8, 8), problem="regression", label_shape=(2,))
    assert dragon(info).predict(BATCH).outputs.shape == (6, 2)


def test_a_compiled_step_is_not_compiled_again_for_each_update():
    model, graphs, counts = dragon(objectives="recon", augment=True, steps=1), [], []
    step = torch.compile(model.step, backend=lambda graph, _: graphs.append(graph) or graph)
    for update in range(3):
        model.position = Position(update=update, seed=update)
        assert_close(step(BATCH).loss, model.step(BATCH).loss)
        counts.append(len(graphs))
    assert counts[0] == counts[2] > 0
