"""The free CPUs and cards of a cluster's nodes, and where a slot fits among them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.cluster.resources import WHOLE_CARD, Node, Place, Shape

_ROUNDING_ERROR = 1e-6


class Spot(NamedTuple):
    """What one worker takes."""

    node: str
    cpus: int
    card: int
    """The card's index on the node, if `fraction` is not 0."""
    fraction: int


class Room:
    """Cards are counted one by one, since halves of two cards hold no worker that needs a whole."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self.cpus = {name: int(node.get("CPU", 0)) for name, node in nodes.items()}
        self._cards = {name: [WHOLE_CARD] * int(node.get("GPU", 0)) for name, node in nodes.items()}
        self._card_ids: dict[str, list[str]] = {}
        self._candidates: dict[Shape, list[str]] = {}
        """For each shape, the nodes that have not been found full. The next to try is last."""

    def suits(self, node: str, shape: Shape) -> bool:
        """Whether the node has the kind of card that a worker needs, free or not."""
        if shape.accelerator and not self._nodes[node].get(f"accelerator_type:{shape.accelerator}"):
            return False
        return bool(self._cards[node]) or not shape.gpus

    def occupy(self, shape: Shape, places: Sequence[Place]) -> list[Spot]:
        """Take the room of a slot that exists. A worker on a node that has been lost takes none."""
        spots = []
        fraction = _fraction_of(shape)
        for place in places:
            if place.node not in self._nodes:
                continue
            if fraction and self._cards[place.node]:
                spot = Spot(place.node, shape.cpus, self._card_at(place, fraction), fraction)
            else:
                spot = Spot(place.node, shape.cpus, 0, 0)
            self.take([spot])
            spots.append(spot)
        return spots

    def find(self, shape: Shape) -> list[Spot] | None:
        """Return where one more slot fits, without taking the room."""
        if shape not in self._candidates:
            suitable = [node for node in self._nodes if self.suits(node, shape)]
            self._candidates[shape] = suitable[::-1]
        candidates = self._candidates[shape]
        spots: list[Spot] = []
        for index in reversed(range(len(candidates))):
            found = self._spots_on(candidates[index], shape, shape.workers - len(spots))
            if not found:
                del candidates[index]
            spots += found
            if len(spots) == shape.workers:
                return spots
        return None

    def take(self, spots: Sequence[Spot]) -> None:
        for node, cpus, card, fraction in spots:
            self.cpus[node] -= cpus
            if fraction:
                self._cards[node][card] -= fraction

    def take_if_free(self, spots: Sequence[Spot]) -> bool:
        self.take(spots)
        for node, _, card, fraction in spots:
            if self.cpus[node] < 0 or (fraction and self._cards[node][card] < 0):
                self.give_back(spots)
                return False
        return True

    def give_back(self, spots: Sequence[Spot]) -> None:
        for node, cpus, card, fraction in spots:
            self.cpus[node] += cpus
            if fraction:
                self._cards[node][card] += fraction
            for shape, candidates in self._candidates.items():
                if node not in candidates and self.suits(node, shape):
                    candidates.append(node)

    def _spots_on(self, node: str, shape: Shape, most: int) -> list[Spot]:
        count = min(most, self.cpus[node] // shape.cpus)
        if not shape.gpus:
            return [Spot(node, shape.cpus, 0, 0)] * count
        fraction, cards = _fraction_of(shape), list(self._cards[node])
        spots = []
        for _ in range(count):
            card = _fullest_card(cards, fraction)
            if card is None:
                break
            cards[card] -= fraction
            spots.append(Spot(node, shape.cpus, card, fraction))
        return spots

    def _card_at(self, place: Place, fraction: int) -> int:
        """Until its worker has started, a slot is taken to be where Ray would put it."""
        cards = self._cards[place.node]
        if place.card is None:
            return _fullest_card(cards, fraction) or 0
        ids = self._card_ids.setdefault(place.node, [])
        if place.card not in ids:
            ids.append(place.card)
        return min(ids.index(place.card), len(cards) - 1)


def _fraction_of(shape: Shape) -> int:
    return int(shape.gpus * WHOLE_CARD + _ROUNDING_ERROR)


def _fullest_card(cards: Sequence[int], fraction: int) -> int | None:
    """Return the fullest of the cards on which the fraction fits."""
    fitting = [free for free in cards if free >= fraction]
    return cards.index(min(fitting)) if fitting else None
