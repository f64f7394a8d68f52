"""The one actor between the driver, the workers and Tune's relays."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

DRIVER = "driver"


class Mailbox:
    """Named queues. It opens no item, so it imports neither torch nor the user's code.

    Idle ranks wait here rather than in a collective, which would time out.
    """

    def __init__(self) -> None:
        self._queues: defaultdict[Hashable, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def put(self, items: Iterable[tuple[Hashable, Any]]) -> None:
        for name, item in items:
            self._queues[name].put_nowait(item)

    async def get(self, name: Hashable, after: Iterable[tuple[Hashable, Any]] = ()) -> Any:
        """Put the items `after`, then wait for one."""
        await self.put(after)
        return await self._queues[name].get()

    async def get_all(self, name: Hashable) -> list[Any]:
        first, queue = await self.get(name), self._queues[name]
        return [first, *(queue.get_nowait() for _ in range(queue.qsize()))]
