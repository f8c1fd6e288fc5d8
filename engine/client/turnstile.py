"""A semaphore at which API keys take turns."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

key_name = ContextVar("key_name", default="")  # of the request that the task works for


class Turnstile:
    """A key's tasks first queue among themselves, so at most `each` of them stand before another key's."""

    def __init__(self, each: int = 1, total: int | None = None) -> None:
        self._own = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(each))
        self._shared = asyncio.Semaphore(total or each)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self._own[key_name.get()], self._shared:
            yield
