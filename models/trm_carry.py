"""What each place of the global batch holds from one update to the next."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, distributed


class Carry:
    """Named tensors with one row for each place of the global batch.

    A worker reads and writes only its own places. Beside the caller's tensors each place has
    `busy`, which says that it keeps its example, and `visit`, the last update to write it,
    counted from 1.
    """

    def __init__(self) -> None:
        self._held: dict[str, Tensor] = {}

    def exchange(self, incoming: Mapping[str, Tensor], offset: int) -> dict[str, Tensor]:
        """For the places from `offset` on: what a busy one holds, else its row of `incoming`."""
        if not self._held:
            return dict(incoming)
        some = next(iter(incoming.values()))
        places = slice(offset, offset + len(some))
        self._make_room(places.stop, some.device)
        busy = self._held["busy"][places]
        return {
            name: torch.where(busy.view(-1, *[1] * (new.ndim - 1)), self._held[name][places], new)
            for name, new in incoming.items()
        }

    def keep(self, values: Mapping[str, Tensor], busy: Tensor, offset: int, update: int) -> None:
        """Write the places from `offset` on, cut off from their gradients."""
        visit = torch.full_like(busy, update + 1, dtype=torch.int64)
        places = torch.arange(offset, offset + len(busy), device=busy.device)
        self._write({**values, "busy": busy, "visit": visit}, places, offset + len(busy))

    def state(self) -> dict[str, Tensor]:
        """The rows that have been written, and their `places`."""
        if not self._held:
            return {}
        places = self._held["visit"].nonzero()[:, 0]
        return {"places": places} | {name: held[places] for name, held in self._held.items()}

    def load(self, states: Sequence[Mapping[str, Tensor]]) -> None:
        """Take up the `state` of every worker that saved, given in the order of their ranks."""
        if distributed.is_initialized() and distributed.get_world_size() == len(states):
            states = [states[distributed.get_rank()]]
        # With another number of workers each takes every place, not knowing which will be its own.
        # Its copies of the others then grow stale, so the latest visit decides between copies.
        self._held = {}
        for state in filter(None, states):
            places, size = state["places"], int(state["places"].max()) + 1
            newer = torch.ones_like(places, dtype=torch.bool)
            if self._held:
                self._make_room(size, places.device)
                newer = state["visit"] > self._held["visit"][places]
            rows = {name: rows[newer] for name, rows in state.items() if name != "places"}
            self._write(rows, places[newer], size)

    def _write(self, values: Mapping[str, Tensor], places: Tensor, size: int) -> None:
        if not self._held:
            self._held = {name: rows.detach()[:0] for name, rows in values.items()}
        self._make_room(size, places.device)
        for name, rows in values.items():
            self._held[name][places] = rows.detach()

    def _make_room(self, size: int, device: torch.device) -> None:
        """Have at least `size` places, on `device`. New ones are idle."""
        for name, held in self._held.items():
            if len(held) < size:
                held = torch.cat([held, held.new_zeros(size - len(held), *held.shape[1:])])
            self._held[name] = held.to(device)
