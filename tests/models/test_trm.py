import math

import pytest
import torch
import torch.nn.functional as F

from orchestrator import DataInfo, InputError
from orchestrator.models.trm_layers import stablemax_logits
from tests.models.cases import classes, random_rows, values
from tests.models.trm_helpers import TOKENS, tiny_trm

POOLED = classes((6,), kind="tokens", vocab_size=7)


def normed(h):
    return h / (h.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def swiglu(layer, h):
    gate = h @ layer.gate.weight.T
    return (gate * gate.sigmoid() * (h @ layer.up.weight.T)) @ layer.down.weight.T


def attention(layer, h):
    """Head by head, with rotary positions as products of complex numbers."""
    size = h.shape[1] // layer.heads
    angles = [[t / 10_000 ** (2 * i / size) for i in range(size // 2)] for t in range(len(h))]
    turn = torch.exp(1j * torch.tensor(angles))
    q, k, v = (part.split(size, 1) for part in (h @ layer.qkv.weight.T).chunk(3, 1))
    heads = []
    for head in range(layer.heads):
        a, b = (torch.complex(*part[head].chunk(2, 1)) * turn for part in (q, k))
        heads.append(((a @ b.conj().T).real / math.sqrt(size)).softmax(1) @ v[head])
    return torch.cat(heads, 1) @ layer.out.weight.T


def by_hand(task, tokens, steps):
    """(logits, q, z_H) of one row, from the equations."""

    def f(h):
        for mix, channels in task.network:
            h = (
                normed(h + attention(mix, h))
                if hasattr(mix, "qkv")
                else normed(h.T + swiglu(mix, h.T)).T
            )
            h = normed(h + swiglu(channels, h))
        return h

    x = math.sqrt(task.model_size) * torch.cat([task.prefix, task.embedding.weight[tokens]])
    high, low = task.start_high.expand_as(x), task.start_low.expand_as(x)
    for _ in range(steps * task.h_cycles):
        high, low = high.detach(), low.detach()
        for _ in range(task.l_cycles):
            low = f(low + high + x)
        high = f(high + low)
    answer = high[len(task.prefix) :]
    return answer @ task.head.weight.T, high[0] @ task.halt.weight[0] + task.halt.bias[0], answer


@pytest.mark.parametrize("mixer", ["attention", "mlp"])
@pytest.mark.parametrize("info", [TOKENS, POOLED], ids=["tokens", "pooled"])
def test_predictions_follow_the_equations_through_every_step(mixer, info):
    task = tiny_trm(info, mixer=mixer, layers=2, l_cycles=2, prefix_length=2, max_steps=2).eval()
    torch.nn.init.constant_(task.halt.bias, 5.0)  # Evaluation does not halt.
    inputs = random_rows(info, 2)["inputs"]
    outputs, embeddings = task.predict({"inputs": inputs})
    for row, tokens in enumerate(inputs):
        logits, _, high = by_hand(task, tokens, steps=2)
        expected = logits if info.label_shape else logits.mean(0)
        torch.testing.assert_close(outputs[row], expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(embeddings[row], high.mean(0), atol=1e-4, rtol=1e-4)


def test_the_steps_of_an_evaluation_can_be_set_and_changed():
    task = tiny_trm(eval_steps=5).eval()
    batch = random_rows(TOKENS, 1)
    for steps in (5, 1):
        expected, _, _ = by_hand(task, batch["inputs"][0], steps)
        torch.testing.assert_close(task.predict(batch).outputs[0], expected, atol=1e-3, rtol=1e-3)
        task.eval_steps = 1


@pytest.mark.parametrize("mixer", ["attention", "mlp"])
@pytest.mark.parametrize("stablemax", [False, True])
def test_the_loss_and_its_gradient_through_the_last_cycle_alone(mixer, stablemax):
    task = tiny_trm(mixer=mixer, l_cycles=2, stablemax=stablemax)
    torch.nn.init.normal_(task.halt.weight)
    batch = random_rows(TOKENS, 3)
    batch["labels"][0] = by_hand(task, batch["inputs"][0], 1)[0].argmax(1)
    batch["labels"][0, :2] = batch["labels"][1, 0] = -100

    losses = []
    for tokens, labels in zip(batch["inputs"], batch["labels"], strict=True):
        logits, q, _ = by_hand(task, tokens, 1)
        logits, labels = logits[labels != -100], labels[labels != -100]
        scores = (1 + logits.abs()) ** logits.sign() if stablemax else logits.exp()
        right = scores[range(len(labels)), labels] / scores.sum(1)
        verdict = q.sigmoid() if (logits.argmax(1) == labels).all() else 1 - q.sigmoid()
        losses.append(-right.log() - 0.5 * verdict.log())
    expected = torch.cat(losses).mean()

    step = task.step(batch)
    assert step.count == 15
    torch.testing.assert_close(step.loss, expected)
    weights = list(task.parameters())
    gradients = [torch.autograd.grad(loss, weights) for loss in (step.loss, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_autocast_does_not_keep_weights_from_the_cycles_without_gradients():
    task = tiny_trm()
    with torch.autocast("cpu", torch.bfloat16):
        loss = task.step(random_rows(TOKENS, 2)).loss
    loss.backward()
    assert all(weight.grad.any() for weight in task.parameters())


def test_accuracy_counts_tokens_and_exact_accuracy_counts_rows_with_labels():
    task = tiny_trm().eval()
    inputs = random_rows(TOKENS, 4)["inputs"]
    labels = task.predict({"inputs": inputs}).outputs.argmax(-1)
    labels[1, 2] = (labels[1, 2] + 1) % 3
    labels[2, :4] = labels[3] = -100
    metrics = task.step({"inputs": inputs, "labels": labels}).metrics
    assert float(metrics["accuracy"]) == pytest.approx(13 / 14)
    assert [float(x) for x in metrics["exact_accuracy"]] == pytest.approx([2 / 3, 3])


def test_a_batch_without_a_counted_label_has_a_zero_gradient():
    task = tiny_trm()
    task.step(
        {"inputs": torch.ones(2, 6).long(), "labels": torch.full((2, 6), -100)}
    ).loss.backward()
    assert not any(weight.grad.any() for weight in task.parameters())


def test_stablemax_and_its_gradient_where_the_unused_branch_has_a_pole():
    v = torch.tensor([-3.0, -1.0, 0.0, 1.0, 3.0], requires_grad=True)
    s = torch.tensor([1 / 4, 1 / 2, 1, 2, 4])
    logits = stablemax_logits(v)
    torch.testing.assert_close(F.softmax(logits, 0), s / s.sum())
    logits.sum().backward()
    torch.testing.assert_close(v.grad, 1 / (1 + v.detach().abs()))


def test_a_new_model_does_not_halt_and_its_starting_states_are_saved_but_not_trained():
    task = tiny_trm()
    assert by_hand(task, torch.arange(6), 1)[1] == -5
    assert task.state_dict().keys() - dict(task.named_parameters()) == {"start_high", "start_low"}
    assert [name for name in task.state_dict() if "bias" in name] == ["halt.bias"]


@pytest.mark.parametrize(
    ("key", "arguments"),
    [
        ("mixer", {"mixer": "conv"}),
        ("hidden_size", {"hidden_size": 20}),
        ("heads", {"heads": 0}),
        ("heads", {"mixer": "mlp", "heads": 2}),
        ("layers", {"layers": 0}),
        ("prefix_length", {"prefix_length": 0}),
        ("h_cycles", {"h_cycles": 1.5}),
        ("l_cycles", {"l_cycles": True}),
        ("max_steps", {"max_steps": 0}),
        ("eval_steps", {"eval_steps": 0}),
        ("expansion", {"expansion": "wide"}),
        ("exploration", {"exploration": 1.5}),
        ("stablemax", {"stablemax": "no"}),
        ("vocab_size", {"vocab_size": 6}),
    ],
)
def test_a_bad_argument_is_named(key, arguments):
    with pytest.raises(InputError, match=rf"model\.{key}"):
        tiny_trm(**arguments)


@pytest.mark.parametrize(
    ("info", "message"),
    [
        (classes((6,), kind="arrays"), "data.kind: tokens"),
        (classes((2, 3), kind="dataset"), "flat sequence"),
        (classes((6,), (5,), kind="dataset"), "6 tokens"),
        (classes((6,), kind="dataset", named_inputs={"mask": (6,)}), "mask"),
        (classes((6,), kind="dataset"), "model.vocab_size"),
        (values((6,), kind="dataset"), "class labels"),
        (DataInfo(kind="dataset", input_shape=(6,)), "class labels"),
    ],
)
def test_data_that_does_not_fit_is_refused(info, message):
    with pytest.raises(InputError, match=message):
        tiny_trm(info)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (torch.ones(2, 6), "integer tokens"),
        (torch.ones(2, 5, dtype=torch.int64), "one length"),
        (torch.full((2, 6), 7), "model.vocab_size"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(inputs, message):
    with pytest.raises(InputError, match=message):
        tiny_trm().step({"inputs": inputs, "labels": torch.zeros(2, 6, dtype=torch.int64)})


def test_a_dataset_may_have_narrow_integers():
    task = tiny_trm(classes((6,), (6,), kind="dataset"), vocab_size=7).eval()
    batch = random_rows(TOKENS, 2)
    narrow = {name: rows.to(torch.uint8) for name, rows in batch.items()}
    assert task.step(narrow).loss == task.step(batch).loss
