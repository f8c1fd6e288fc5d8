"""When the engine may give its memory back, and when it is wanted again."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class Sleep:
    """The engine is in use from each `hold` to its `release`. Nothing else counts as use."""

    def __init__(self, idle_seconds: float | None) -> None:
        self.wanted = asyncio.Event()
        self.on_asleep: Callable[[], None] = lambda: None  # once the process has ended, and nobody waits
        self._idle_seconds = idle_seconds or math.inf
        self._holds = 0
        self._used_at = 0.0
        self._up = asyncio.Event()
        self.end()

    @property
    def asleep(self) -> bool:
        """Until the engine has loaded again, or failed to."""
        return not self._up.is_set()

    @property
    def seconds_left(self) -> float:
        """The least time before it is due."""
        return self._idle_seconds - (0 if self._holds else time.monotonic() - self._used_at)

    def begin(self) -> None:
        self._up.clear()

    def end(self) -> None:
        self._used_at = time.monotonic()
        self._up.set()

    def hold(self) -> None:
        self._holds += 1
        self.wanted.set()

    def release(self) -> None:
        self._holds -= 1
        self._used_at = time.monotonic()
        if not self._holds:
            self.wanted.clear()

    @asynccontextmanager
    async def keep_awake(self) -> AsyncIterator[None]:
        """Wakes the engine, and keeps it awake for the block."""
        self.hold()
        try:
            await self._up.wait()
            yield
        finally:
            self.release()
