"""A split that stays on a GPU from trial to trial, so that a batch is only an index into it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.loader.examples import Examples
from orchestrator.data.loader.order import EpochSlice

MOST_OF_CARD = 0.02
"""Of its memory, for one split. The model comes first, and other trials may share the card."""


@dataclass
class Resident:
    rows: dict[str, Tensor]
    starts: Tensor
    examples: Examples

    @classmethod
    def of(
        cls, rows: Block, starts: Array, examples: Examples, device: torch.device
    ) -> "Resident | None":
        """None if it is too large."""
        first = examples.widen({name: values[:1] for name, values in rows.items()})
        size = sum(first[name].nbytes * len(values) for name, values in rows.items())
        if size > MOST_OF_CARD * memory_of(device):
            return None
        placed = {k: torch.from_numpy(v).to(device) for k, v in examples.widen(rows).items()}
        return cls(placed, torch.from_numpy(starts).to(device), examples)

    def batches(self, wanted: EpochSlice) -> Iterator[dict[str, Tensor]]:
        count, device, info = len(self.starts), self.starts.device, self.examples.info
        order = self.starts[torch.from_numpy(wanted.order(count)).to(device)]
        steps = torch.arange(self.examples.span, device=device)
        for span in wanted.spans(count):
            chosen = order[span.start : span.stop]
            if info.kind != "series":
                yield {name: values.index_select(0, chosen) for name, values in self.rows.items()}
                continue
            window, horizon = (chosen[:, None] + steps).tensor_split([info.input_shape[0]], 1)
            yield {
                name: values[window if name == "inputs" else horizon]
                for name, values in self.rows.items()
            }


def memory_of(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)
