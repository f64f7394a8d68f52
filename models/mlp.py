"""A multi-layer perceptron: the baseline, and an example of a plain module."""

import math

from torch import Tensor, nn

from orchestrator import DataInfo

from .checks import check_counts, check_fraction
from .shapes import check_labelled, output_shape, zero_padding


class MLP(nn.Module):
    """Flattens each row, then applies `num_layers` hidden ReLU layers and a linear output."""

    def __init__(
        self, data: DataInfo, hidden_size: int = 128, num_layers: int = 1, dropout: float = 0.0
    ) -> None:
        super().__init__()
        check_counts(hidden_size=hidden_size, num_layers=num_layers)
        check_fraction("dropout", dropout)
        check_labelled("mlp", data)
        self.model_size = hidden_size
        self.output_shape = output_shape(data)
        widths = [math.prod(data.input_shape)] + [hidden_size] * (num_layers - 1)
        self.layers = nn.Sequential(*(_hidden(width, hidden_size, dropout) for width in widths))
        self.head = nn.Linear(hidden_size, math.prod(self.output_shape))

    def forward(self, inputs: Tensor, lengths: Tensor | None = None) -> Tensor:
        rows = zero_padding(inputs, lengths).unsqueeze(-1).flatten(1).float()
        outputs: Tensor = self.head(self.layers(rows))
        return outputs.view(-1, *self.output_shape)


def _hidden(inputs: int, outputs: int, dropout: float) -> nn.Sequential:
    layer = nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU())
    return layer.append(nn.Dropout(dropout)) if dropout else layer
