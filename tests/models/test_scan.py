import pytest
import torch

from orchestrator.models.scan import selective_scan


def recurrence(u, delta, a, b, c):
    state = u.new_zeros(len(u), *u.shape[2:], b.shape[-1])
    outputs = []
    for t in range(u.shape[1]):
        written = torch.einsum("rh,rhw,rs->rhws", delta[:, t], u[:, t], b[:, t])
        state = (delta[:, t] * a).exp()[..., None, None] * state + written
        outputs.append(torch.einsum("rhws,rs->rhw", state, c[:, t]))
    return torch.stack(outputs, 1)


def draw(time, largest_delta=0.1, dtype=torch.float64):
    torch.manual_seed(time)
    u, b, c = torch.randn(2, time, 3, 4), torch.randn(2, time, 5), torch.randn(2, time, 5)
    delta, a = largest_delta * torch.rand(2, time, 3), torch.tensor([-0.1, -1.0, -16.0])
    return [tensor.to(dtype).requires_grad_() for tensor in (u, delta, a, b, c)]


def with_gradients(scan, inputs):
    outputs = scan(*inputs)
    return outputs, *torch.autograd.grad(outputs.sin().sum(), inputs)


@pytest.mark.parametrize("time", [1, 7, 32, 33, 64, 131])
def test_values_and_gradients_are_those_of_the_recurrence(time):
    inputs = draw(time)
    got, expected = (with_gradients(scan, inputs) for scan in (selective_scan, recurrence))
    torch.testing.assert_close(got, expected)


def test_a_decay_that_underflows_leaves_values_and_gradients_right():
    inputs = draw(70, largest_delta=5, dtype=torch.float32)  # exp(−1,000) within a chunk
    exact = with_gradients(recurrence, [tensor.double() for tensor in inputs])
    for got, expected in zip(with_gradients(selective_scan, inputs), exact, strict=True):
        assert (got - expected).norm() < 1e-3 * expected.norm()


def test_an_impulse_decays_by_the_closed_form_across_chunks():
    u, ones = torch.zeros(1, 100, 1, 1), torch.ones(1, 100, 1)
    u[0, 0] = 1
    y = selective_scan(u, 0.5 * ones, torch.tensor([-0.1]), 2 * ones, 3 * ones)
    torch.testing.assert_close(y.flatten(), 0.5 * 2 * 3 * (-0.05 * torch.arange(100)).exp())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_does_not_lower_the_precision(dtype):
    u, delta, a, b, c = draw(70, dtype=torch.float32)
    u, b, c = (tensor.to(dtype) for tensor in (u, b, c))
    with torch.autocast("cpu", dtype):
        got = selective_scan(u, delta, a, b, c)
    assert torch.equal(got, selective_scan(u.float(), delta, a, b.float(), c.float()))
