"""The one actor between the driver, the workers and Tune's relays."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

DRIVER = "driver"
Letter = tuple[Hashable, Any]
"""The name of a queue, and an item for it."""


class Mailbox:
    """Named queues, each with one reader. It opens no item, and so never imports the user's code.

    Idle ranks wait here rather than in a collective, which would time out.
    """

    def __init__(self) -> None:
        self._queues: defaultdict[Hashable, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def put(self, letters: Iterable[Letter]) -> None:
        for name, item in letters:
            self._queues[name].put_nowait(item)

    async def get(self, name: Hashable, after: Iterable[Letter] = ()) -> Any:
        """Put the letters `after`, then wait for an item."""
        await self.put(after)
        queue = self._queues[name]
        item = await queue.get()
        if queue.empty():  # Each trial has had a queue of its own.
            self._queues.pop(name, None)
        return item

    async def get_all(self, name: Hashable) -> list[Any]:
        queue = self._queues[name]
        first = await queue.get()
        return [first, *(queue.get_nowait() for _ in range(queue.qsize()))]
