"""A model's queue: how many requests it takes, and how much RAM they may hold."""

import asyncio
from collections.abc import Callable
from typing import Any

from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.text import BadInput
from expertd.server.api.core.exceptions import Overloaded
from expertd.server.limits import Limits

QUEUED_BODIES, LEAST_QUEUE_MIB = 16, 512  # for an automatic --max-queue-mib
SMALL_REQUEST_BYTES = 256 << 10  # such a request has room whatever the large ones hold


class Admission:
    def __init__(self, limits: Limits, parallel: int, abandoned_bytes: Callable[[], int]) -> None:
        """`abandoned_bytes` is what the engine still holds for requests that have left."""
        self._limits, self._abandoned_bytes = limits, abandoned_bytes
        self._queue_mib = limits.max_queue_mib or max(LEAST_QUEUE_MIB, QUEUED_BODIES * limits.max_body_mib)
        self._capacity = parallel + limits.max_queue
        self._admitted: dict[asyncio.Task[Any] | None, int] = {}  # the bytes that each has reserved

    @property
    def _reserved_bytes(self) -> int:
        return sum(self._admitted.values()) + self._abandoned_bytes()

    def admit(self) -> None:
        """Takes a place until the calling task ends. Each request has its own, so no place can leak."""
        self.check_backlog(len(self._admitted))
        task = asyncio.current_task()
        assert task
        self._admitted[task] = 0
        task.add_done_callback(self._admitted.pop)

    def check_backlog(self, running_or_waiting: int) -> None:
        if running_or_waiting >= self._capacity:
            raise Overloaded(f"The queue is full, at {self._limits.max_queue} requests (--max-queue).")

    def reserve(self, count: int, fix: str = "shorten it", param: str | None = None) -> None:
        """Counts more bytes against the RAM that all requests share, until the calling task ends.

        Call it before they are taken: a small body can stand for far more than its size.
        """
        task, budget = asyncio.current_task(), self._queue_mib * MIB
        own, limit = self._admitted.get(task, 0) + count, f"{self._queue_mib:,} MiB (--max-queue-mib)"
        if own > budget:
            raise BadInput(f"This request would hold more RAM than the limit of {limit}: {fix}.", param)
        if own > SMALL_REQUEST_BYTES and count + self._reserved_bytes > budget:
            raise Overloaded(f"The queue is full, at {limit}.")
        if task in self._admitted:
            self._admitted[task] = own
