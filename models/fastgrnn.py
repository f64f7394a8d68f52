"""FastGRNN (Kusupati et al. 2018): a gated recurrent cell whose gate shares the cell's matrices."""

import functools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from orchestrator import DataInfo, InputError, Prediction, Step, Task
from orchestrator.task import Batch

from .checks import check_counts, check_fraction
from .shapes import check_labelled, output_shape, zero_padding

RESELECT_EVERY = 15
"""In the second phase, the weights to keep are chosen anew after this many updates."""

_DENSE_PHASE, _PRUNING_PHASE, _FIXED_PHASE = range(3)


class FastGRNN(Task):
    """Reads [time, features], or a table row as one step, and answers from the last state.

    `sparsity` is the fraction of W and U that ends as zeros. The run then has three equal
    phases: dense; the largest weights only, chosen again and again; that choice fixed.
    """

    def __init__(
        self,
        data: DataInfo,
        hidden_size: int = 32,
        w_rank: int | None = None,
        u_rank: int | None = None,
        sparsity: float = 0.0,
    ) -> None:
        super().__init__()
        check_counts(hidden_size=hidden_size)
        check_fraction("sparsity", sparsity)
        _check_data(data, u_rank)
        self.model_size = hidden_size
        self.sparsity = sparsity
        self.output_shape = output_shape(data)
        self.w = _factors("w_rank", data.input_shape[-1], hidden_size, w_rank)
        # A table row meets only the zero state, so U could never learn.
        recurs = len(data.input_shape) == 2
        self.unrolled_steps = data.input_shape[0] if recurs else 1  # for `train.compile: auto`
        self.u = _factors("u_rank", hidden_size, hidden_size, u_rank) if recurs else None
        self.biases = nn.Parameter(torch.ones(2, hidden_size))  # of the gate and the candidate
        self.zeta = nn.Parameter(torch.tensor(1.0))
        self.nu = nn.Parameter(torch.tensor(-4.0))
        self.head = nn.Linear(hidden_size, math.prod(self.output_shape))
        self._pruned: list[Tensor] = []  # for each matrix, where it is held at zero
        self._pruned_at = 0

    def step(self, batch: Batch) -> Step:
        return self.score(self.predict(batch).outputs, batch)

    def predict(self, batch: Batch) -> Prediction:
        state = self._last_state(batch["inputs"].to(self.biases.dtype), batch.get("lengths"))
        return Prediction(self.head(state).view(-1, *self.output_shape), state)

    def _last_state(self, inputs: Tensor, lengths: Tensor | None) -> Tensor:
        if self.u is None:
            inputs, lengths = inputs[:, None], None
            recurrent = self.biases.new_zeros(self.model_size, self.model_size)
        else:
            recurrent = functools.reduce(torch.matmul, self.u)
        steps = zero_padding(inputs, lengths).transpose(0, 1)  # [time, rows, features]
        projected = functools.reduce(torch.matmul, self.w, steps.contiguous())
        with torch.autocast(inputs.device.type, enabled=False):
            states = self._states(projected.to(self.biases.dtype), recurrent.to(self.biases.dtype))
        if lengths is None:
            return states[-1]
        last = lengths.long()[None, :, None].expand(1, -1, self.model_size)
        return torch.stack(states).gather(0, last)[0]

    def _states(self, projected: Tensor, recurrent: Tensor) -> list[Tensor]:
        """Return the zero state and each after it, given W·x as [time, rows, hidden], and Uᵀ."""
        gate_bias, candidate_bias = self.biases.unbind()
        zeta = self.zeta.sigmoid()
        ceiling = zeta + self.nu.sigmoid()
        states = [projected.new_zeros(projected.shape[1:])]
        for step in projected.unbind():
            mixed = torch.addmm(step, states[-1], recurrent)
            gate = torch.sigmoid(mixed + gate_bias)
            candidate = torch.tanh(mixed + candidate_bias)
            # (ζ(1−z) + ν)·h̃ + z·h = (ζ+ν)·h̃ + z·(h − ζ·h̃)
            kept = torch.addcmul(states[-1], zeta, candidate, value=-1)
            states.append(torch.addcmul(ceiling * candidate, gate, kept))
        return states

    def matrices(self) -> list[Tensor]:
        """Return W and U, or their low-rank factors, which `sparsity` thins out."""
        return [*self.w, *(self.u or [])]

    def after_update(self, average: Task | None) -> None:
        if not self.sparsity or self._phase() == _DENSE_PHASE:
            return
        done = self.position.update
        due = self._phase() == _PRUNING_PHASE and done - self._pruned_at >= RESELECT_EVERY
        if due or not self._pruned:
            self._pruned = [_smallest(matrix, self.sparsity) for matrix in self.matrices()]
            self._pruned_at = done
        for task in (self, average):
            if isinstance(task, FastGRNN):
                for matrix, pruned in zip(task.matrices(), self._pruned, strict=True):
                    matrix.masked_fill_(pruned, 0)

    def may_be_best(self) -> bool:
        return not self.sparsity or self._phase() == _FIXED_PHASE

    def _phase(self) -> int:
        """Return the third of the run, 0 to 2, in which the latest update lies."""
        return min(math.ceil(3 * self.position.update / self.position.total_updates), 3) - 1

    def training_state(self) -> Mapping[str, Tensor]:
        if not self._pruned:
            return {}
        masks = {f"pruned.{index}": mask for index, mask in enumerate(self._pruned)}
        return {**masks, "pruned_at": torch.tensor(self._pruned_at)}

    def load_training_state(self, states: Sequence[Mapping[str, Tensor]]) -> None:
        state = states[0] if states else {}  # Workers have equal weights, so equal masks.
        if state:
            matrices = enumerate(self.matrices())
            self._pruned = [state[f"pruned.{i}"].to(matrix.device) for i, matrix in matrices]
            self._pruned_at = int(state["pruned_at"])


def _check_data(data: DataInfo, u_rank: int | None) -> None:
    check_labelled("fastgrnn", data)
    if len(data.input_shape) not in (1, 2):
        raise InputError(
            "model.name: fastgrnn reads rows of [features] or [time, features], "
            f"not {list(data.input_shape)}."
        )
    if data.problem == "classification" and data.label_shape:
        raise InputError("model.name: fastgrnn gives one class per row, not one per step. Try ssm.")
    if u_rank is not None and len(data.input_shape) == 1:
        raise InputError(
            "model.u_rank has no effect: each row is a single step. "
            "Remove it, or set data.shape to [time, features]."
        )


def _factors(key: str, rows: int, columns: int, rank: int | None) -> nn.ParameterList:
    """Return a matrix, or two thin ones whose product stands for it."""
    shapes = [(rows, columns)]
    if rank is not None:
        check_counts(1, **{key: rank})
        if rank > min(rows, columns):
            raise InputError(f"model.{key}: a {rows}x{columns} matrix cannot have rank {rank}.")
        shapes = [(rows, rank), (rank, columns)]
    return nn.ParameterList(0.1 * torch.randn(shape) for shape in shapes)


def _smallest(matrix: Tensor, fraction: float) -> Tensor:
    """Return a mask of that fraction of the entries, the smallest. One is always spared."""
    count = min(round(fraction * matrix.numel()), matrix.numel() - 1)
    order = matrix.abs().flatten().argsort(stable=True)
    return (order.argsort() < count).view_as(matrix)
