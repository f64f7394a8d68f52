"""An ordinary module. It imports nothing from the orchestrator."""

from torch import nn


class Net(nn.Module):
    def __init__(self, data, width=64, dropout=0.1):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(data.input_shape[0], width),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(width, data.output_size),
        )

    def forward(self, inputs):
        return self.layers(inputs)
