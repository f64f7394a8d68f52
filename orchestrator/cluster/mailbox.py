"""The one actor between the driver and all the workers."""

import asyncio
import itertools
from collections import defaultdict
from typing import Any


class Mailbox:
    """Carries opaque parcels, so that it imports neither torch nor the user's code.

    Idle ranks wait here rather than in a collective, which would time out.
    """

    def __init__(self) -> None:
        self._orders: defaultdict[tuple[int, int], asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        self._letters: asyncio.Queue[tuple[int, int, int, bytes]] = asyncio.Queue()
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._tickets = itertools.count()

    async def order(self, slot: int, workers: int, parcel: Any) -> None:
        for rank in range(workers):
            self._orders[slot, rank].put_nowait(parcel)

    async def next_order(self, slot: int, rank: int) -> Any:
        return await self._orders[slot, rank].get()

    async def send(self, slot: int, rank: int, letter: bytes) -> bytes:
        """Returns the driver's answer."""
        ticket = next(self._tickets)
        answer = self._answers[ticket] = asyncio.Future[bytes]()
        self._letters.put_nowait((ticket, slot, rank, letter))
        return await answer

    async def exchange(self, answers: dict[int, bytes]) -> list[tuple[int, int, int, bytes]]:
        """Hand out the driver's answers, then wait for letters: (ticket, slot, rank, letter)."""
        for ticket, answer in answers.items():
            self._answers.pop(ticket).set_result(answer)
        letters = [await self._letters.get()]
        while not self._letters.empty():
            letters.append(self._letters.get_nowait())
        return letters
