"""TabM (Gorishniy, Kotelnikov and Babenko 2025): an ensemble of MLPs that share their matrices.

This is the paper's "mini" variant: a member owns only its input scales and its output layer.
"""

import math
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor, nn

from orchestrator import DataInfo, InputError, Prediction, Step, Task
from orchestrator.task import Batch

from .checks import check_counts, check_fraction, check_number
from .shapes import check_labelled
from .tabm_embedding import CategoryEmbedding, PiecewiseLinear, ValueEmbedding

Axes = dict[int, tuple[Sequence[Hashable], str]]
"""Each axis has a name for each position, and says if a new one starts as `zero` or `fresh`."""


class TabM(Task):
    """Each member is trained on its own loss, and the prediction is their mean."""

    number_columns: Tensor
    category_columns: Tensor

    def __init__(
        self,
        data: DataInfo,
        *,
        members: int = 8,
        hidden_size: int = 128,
        num_layers: int = 2,
        dropout: float = 0.1,
        column_dropout: float = 0.0,
        member_scale: float = 1.0,
        bins: int = 64,
        embedding_size: int = 8,
        bin_scale: float = 3.0,
        value_scale: float = 0.0,
        category_scale: float = 5.0,
    ) -> None:
        super().__init__()
        check_counts(members=members, hidden_size=hidden_size, num_layers=num_layers)
        check_counts(bins=bins, embedding_size=embedding_size)
        check_fraction("dropout", dropout)
        check_fraction("column_dropout", column_dropout)
        check_number("member_scale", member_scale, 0.001, 1000)
        check_number("bin_scale", bin_scale, 0.001, 1000)
        check_number("value_scale", value_scale, 0, 1000)
        check_number("category_scale", category_scale, 0.001, 1000)
        _check_data(data)
        self.model_size = hidden_size
        self.members = members
        self.bins = bins
        self.embedding_size = embedding_size
        self.classifies = data.problem == "classification"

        sizes = torch.tensor(data.category_sizes)
        self.register_buffer("number_columns", (sizes == 0).nonzero()[:, 0], persistent=False)
        self.register_buffer("category_columns", sizes.nonzero()[:, 0], persistent=False)
        edges = [data.bin_edges[column] for column in self.number_columns.tolist()]
        codes = sizes[self.category_columns].tolist()
        self.numbers = PiecewiseLinear(edges, bins, embedding_size, bin_scale) if edges else None
        self.values = (
            ValueEmbedding(edges, embedding_size, value_scale) if edges and value_scale else None
        )
        self.categories = (
            CategoryEmbedding(codes, embedding_size, category_scale) if codes else None
        )

        self.drop_columns = nn.Dropout1d(column_dropout)
        self.first = EnsembleLinear(len(sizes), embedding_size, members, hidden_size, member_scale)
        self.layers = nn.Sequential(_activation(dropout))
        for _ in range(num_layers - 1):
            self.layers.append(_activation(dropout).insert(0, nn.Linear(hidden_size, hidden_size)))
        bound, outputs = hidden_size**-0.5, data.output_size
        self.head = nn.Parameter(torch.empty(members, hidden_size, outputs).uniform_(-bound, bound))
        self.head_bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def step(self, batch: Batch) -> Step:
        if not self.training:
            return self.score(self.predict(batch).outputs, batch)
        outputs, _ = self._each_member(batch["inputs"])
        answers = {
            name: rows.expand(self.members, *rows.shape).flatten(0, 1)
            for name, rows in batch.items()
            if name != "inputs"
        }
        return self.score(outputs.flatten(0, 1), answers)

    def predict(self, batch: Batch) -> Prediction:
        outputs, states = self._each_member(batch["inputs"])
        if self.classifies:  # The logarithm of the mean probability.
            mean = outputs.float().log_softmax(-1).logsumexp(0) - math.log(self.members)
        else:
            mean = outputs.float().mean(0)
        return Prediction(mean, states.mean(0))

    def checkpoint_layers(self) -> list[nn.Sequential]:
        return [self.layers]

    def named_axes(
        self, data: DataInfo, inputs: Sequence[Hashable], codes: Mapping[Hashable, list[Hashable]]
    ) -> dict[str, Axes]:
        """For `train.init_from`, say what the tensors' positions would mean with such data."""
        numbers = [column for column in inputs if column not in codes]
        embedded = [(c, index) for c in (*numbers, *codes) for index in range(self.embedding_size)]
        edges = range(max(map(len, data.bin_edges)))
        bins = range(max(1, min(self.bins, len(edges) - 1)))
        by_column: Axes = {0: (numbers, "fresh")}
        by_bin: Axes = {**by_column, 1: (bins, "fresh")}
        return {
            **{f"numbers.{name}": by_bin for name in ("lower", "slope", "share", "steps")},
            "numbers.linear": by_column,
            "values.edges": {**by_column, 1: (edges, "fresh")},
            "values.tolerance": by_column,
            "values.table.weight": {0: ([(c, edge) for c in numbers for edge in edges], "zero")},
            "categories.weight": {
                0: ([code for column in codes.values() for code in column], "zero")
            },
            "first.scales": {2: (embedded, "fresh")},
            "first.shared.weight": {1: (embedded, "zero")},
        }

    def _each_member(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return outputs [members, rows, outputs] and last states [members, rows, width]."""
        states = self.layers(self.first(self._embed(inputs.flatten(1).float()))).transpose(0, 1)
        return torch.baddbmm(self.head_bias, states, self.head), states

    def _embed(self, inputs: Tensor) -> Tensor:
        parts = []
        if self.numbers:
            numbers = inputs.index_select(1, self.number_columns)
            parts.append(self.numbers(numbers) + (self.values(numbers) if self.values else 0))
        if self.categories:
            parts.append(self.categories(inputs.index_select(1, self.category_columns)))
        embedded: Tensor = self.drop_columns(torch.cat(parts, dim=1))
        return embedded.flatten(1)


class EnsembleLinear(nn.Module):
    """One matrix, whose inputs each member scales in its own way: at first, column by column."""

    def __init__(self, columns: int, size: int, members: int, outputs: int, scale: float) -> None:
        super().__init__()
        self.shared = nn.Linear(columns * size, outputs)
        scales = scale * torch.randn(members, 1, columns)
        self.scales = nn.Parameter(scales.repeat_interleave(size, dim=2))

    def forward(self, inputs: Tensor) -> Tensor:  # [rows, inputs] -> [rows, members, outputs]
        # Scaling the matrix costs less than scaling a copy of the rows for each member.
        weight = (self.scales * self.shared.weight).flatten(0, 1)
        outputs = nn.functional.linear(inputs, weight, self.shared.bias.repeat(len(self.scales)))
        return outputs.view(-1, len(self.scales), self.shared.out_features)


def _activation(dropout: float) -> nn.Sequential:
    return nn.Sequential(nn.ReLU(), nn.Dropout(dropout))


def _check_data(data: DataInfo) -> None:
    check_labelled("tabm", data)
    if data.kind != "table":
        raise InputError(f"model.name: tabm reads a table, not data of the kind {data.kind!r}.")
    if not data.bin_edges:
        raise InputError("data.categories: tabm embeds each column, so it needs `ordinal`.")
    if math.prod(data.input_shape) != len(data.bin_edges):
        raise InputError("data.transform: tabm needs the table's columns to stay as they are.")
