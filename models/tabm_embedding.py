"""A vector for each column of a table: [rows, columns] -> [rows, columns, size]."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

Edges = Sequence[Sequence[float]]


class PiecewiseLinear(nn.Module):
    """Linear within each bin, and flat beyond the last (Gorishniy, Rubachev and Babenko 2022).

    It starts as a linear function of the number's rank, to which weight decay draws it back.
    """

    lower: Tensor
    slope: Tensor
    share: Tensor

    def __init__(self, edges: Edges, bins: int, size: int, scale: float) -> None:
        super().__init__()
        bins = max(1, min(bins, max(map(len, edges)) - 1))
        lower, slope, share = (torch.zeros(len(edges), bins) for _ in range(3))
        for column, column_edges in enumerate(edges):
            indices = (
                torch.linspace(0, len(column_edges) - 1, min(len(column_edges), bins + 1))
                .round()
                .long()
            )
            kept = torch.tensor(column_edges, dtype=torch.float32)[indices]
            used = len(kept) - 1
            lower[column, :used] = kept[:-1]
            slope[column, :used] = 1 / kept.diff().clamp(min=1e-30)
            share[column, :used] = 2 / max(used, 1)
        self.register_buffer("lower", lower)
        self.register_buffer("slope", slope)
        self.register_buffer("share", share[..., None])
        self.linear = nn.Parameter(torch.empty(len(edges), 1, size).uniform_(-1, 1))
        self.steps = nn.Parameter(torch.zeros(len(edges), bins, size))
        self.scale = scale

    def forward(self, numbers: Tensor) -> Tensor:
        filled = ((numbers[..., None] - self.lower) * self.slope).clamp(0, 1) - 0.5
        weights = self.share * self.linear + self.share.sqrt() * self.scale * self.steps
        return torch.einsum("rcb,cbs->rcs", filled, weights)


class CategoryEmbedding(nn.Module):
    """One table for all columns. It starts at zero, where an unknown category stays.

    A row of it is seldom trained, so `scale` lets it learn that many times as fast.
    """

    offsets: Tensor

    def __init__(self, sizes: Sequence[int], size: int, scale: float) -> None:
        super().__init__()
        self.register_buffer("offsets", torch.tensor([0, *sizes[:-1]]).cumsum(0), persistent=False)
        self.weight = nn.Parameter(torch.zeros(sum(sizes), size))
        self.scale = scale

    def forward(self, codes: Tensor) -> Tensor:
        return nn.functional.embedding(codes.long() + self.offsets, self.weight) * self.scale


class ValueEmbedding(nn.Module):
    """A vector for each number that lies on a bin's edge, as all its common values do.

    One price, one code or the stand-in for a missing cell may mean something that its neighbours
    do not. A tree cuts it out in two splits, and a smooth function learns that only slowly.
    """

    edges: Tensor
    tolerance: Tensor

    def __init__(self, edges: Edges, size: int, scale: float) -> None:
        super().__init__()
        column_edges = [torch.tensor(each, dtype=torch.float32) for each in edges]
        gaps = [each.diff().min() if len(each) > 1 else torch.zeros(()) for each in column_edges]
        largest = torch.finfo(torch.float32).max
        self.register_buffer(
            "edges", pad_sequence(column_edges, batch_first=True, padding_value=largest)
        )
        self.register_buffer("tolerance", torch.stack(gaps) / 100)
        self.table = CategoryEmbedding([self.edges.shape[1]] * len(edges), size, scale)

    def forward(self, numbers: Tensor) -> Tensor:
        below = self.edges[:, :-1] < (numbers - self.tolerance)[..., None]
        indices = below.sum(-1, dtype=torch.int32).long()
        distances = numbers - self.edges.flatten()[indices + self.table.offsets]
        vectors: Tensor = self.table(indices)
        return vectors * (distances.abs() <= self.tolerance)[..., None]
