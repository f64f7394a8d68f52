"""FastGRNN's time loop, with a backward pass of its own.

The matrices are small, so the cost lies in the number of operations. Autograd would run some
twenty for each step going back; here all but three are done for every step at once.
"""

from typing import Any

import torch
from torch import Tensor


def run_cell(
    projected: Tensor,  # [time, rows, hidden]: W·x
    recurrent: Tensor,  # [hidden, hidden]: Uᵀ
    biases: Tensor,  # [2, hidden]: b_z and b_h
    zeta: Tensor,  # []
    nu: Tensor,  # []
) -> Tensor:
    """The states [1 + time, rows, hidden], from the zero state on, in the weights' precision."""
    inputs = (projected.to(biases.dtype), recurrent.to(biases.dtype), biases, zeta, nu)
    states: Tensor = _Cell.apply(*inputs)  # type: ignore[no-untyped-call]
    return states


class _Cell(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, recurrent: Tensor, biases: Tensor, zeta: Tensor, nu: Tensor
    ) -> Tensor:
        gate_bias, candidate_bias = biases
        ceiling = zeta + nu
        state = projected.new_zeros(projected.shape[1:])
        states, gates, candidates = [state], [], []
        with torch.autocast(projected.device.type, enabled=False):
            for step in projected.unbind():
                mixed = torch.addmm(step, state, recurrent)
                gate = (mixed + gate_bias).sigmoid_()
                candidate = mixed.add_(candidate_bias).tanh_()
                # (ζ(1−z) + ν)·h̃ + z·h = (ζ+ν)·h̃ + z·(h − ζ·h̃)
                kept = torch.addcmul(state, zeta, candidate, value=-1)
                state = torch.addcmul(ceiling * candidate, gate, kept)
                states.append(state)
                gates.append(gate)
                candidates.append(candidate)
        stacked = torch.stack(states)
        ctx.save_for_backward(
            stacked, torch.stack(gates), torch.stack(candidates), recurrent, zeta, nu
        )
        return stacked

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, ...]:
        states, gates, candidates, recurrent, zeta, nu = ctx.saved_tensors
        before, opening = states[:-1], 1 - gates
        # How each new state moves with the argument of the sigmoid, and of the tanh.
        by_gate = torch.addcmul(before, zeta, candidates, value=-1).mul_(gates).mul_(opening)
        by_candidate = torch.addcmul(nu, zeta, opening).mul_(1 - candidates.square())
        d_mixed = by_gate + by_candidate
        d_states = incoming.clone(memory_format=torch.contiguous_format)

        # In place, last step first: d_mixed turns from slopes into gradients.
        totals, slopes, keeps = d_states.unbind(), d_mixed.unbind(), gates.unbind()
        back = recurrent.T
        for t in reversed(range(len(slopes))):
            slopes[t].mul_(totals[t + 1])
            totals[t].addcmul_(totals[t + 1], keeps[t]).addmm_(slopes[t], back)

        d_after = d_states[1:]
        d_recurrent = before.flatten(0, 1).T @ d_mixed.flatten(0, 1)
        d_biases = torch.stack([by.mul_(d_after).sum((0, 1)) for by in (by_gate, by_candidate)])
        d_weight = d_after * candidates  # the weight is ζ(1−z) + ν
        return d_mixed, d_recurrent, d_biases, opening.mul_(d_weight).sum(), d_weight.sum()
