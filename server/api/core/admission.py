"""A model's queue: how many requests it takes, and how much RAM they may hold."""

import asyncio
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from expertd.engine.client.generations import Generation
from expertd.engine.client.turnstile import key_name
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.text import BadInput
from expertd.server.api.core.exceptions import Overloaded
from expertd.server.api.core.room import has_room
from expertd.server.limits import Limits

QUEUED_BODIES, LEAST_QUEUE_MIB = 16, 512  # for an automatic --max-queue-mib
SMALL_REQUEST_BYTES = 256 << 10  # such a request has room whatever the large ones hold


class Admission:
    """Keys share each limit as `has_room` says."""

    def __init__(self, limits: Limits, parallel: int, generations: Collection[Generation]) -> None:
        """`generations` is a view of the engine's: one for each choice, until it has ended there."""
        self._limits, self._generations = limits, generations
        self._queue_mib = limits.max_queue_mib or max(LEAST_QUEUE_MIB, QUEUED_BODIES * limits.max_body_mib)
        self._capacity = parallel + limits.max_queue
        self._admitted: dict[asyncio.Task[Any] | None, tuple[str, int]] = {}  # its key, and reserved bytes

    def admit(self) -> None:
        """Takes a place until the calling task ends. Each request has its own, so no place can leak."""
        check_queue((key for key, _ in self._admitted.values()), self._capacity, self._limits.max_queue)
        task = asyncio.current_task()
        assert task
        self._admitted[task] = key_name.get(), 0
        task.add_done_callback(self._admitted.pop)

    def check_backlog(self) -> None:
        """Counts choices, each of which keeps a copy of its prompt."""
        keys = (each.submit.generate.sender.key for each in self._generations)
        check_queue(keys, self._capacity, self._limits.max_queue)

    def reserve(self, count: int, fix: str = "shorten it", param: str | None = None) -> None:
        """Counts more bytes against the RAM that all requests share, until the calling task ends.

        Call it before they are taken: a small body can stand for far more than its size.
        """
        task, budget = asyncio.current_task(), self._queue_mib * MIB
        key, own = self._admitted.get(task, ("", 0))
        own, limit = own + count, f"{self._queue_mib:,} MiB (--max-queue-mib)"
        if own > budget:
            raise BadInput(f"This request would hold more RAM than the limit of {limit}: {fix}.", param)
        if own > SMALL_REQUEST_BYTES and not has_room(self._held_bytes(), count, budget):
            raise Overloaded(f"The queue is full, at {limit}.")
        if task in self._admitted:
            self._admitted[task] = key, own

    def _held_bytes(self) -> Iterator[tuple[str, int]]:
        """The engine holds a cancelled request until its step ends."""
        yield from self._admitted.values()
        abandoned = (each.submit.generate for each in self._generations if each.cancelled)
        yield from ((each.sender.key, each.size) for each in abandoned)


def check_queue(keys: Iterable[str], capacity: int, max_queue: int) -> None:
    """Raises Overloaded. `keys` has a name for each place that is taken."""
    if not has_room(((key, 1) for key in keys), 1, capacity):
        raise Overloaded(f"The queue is full, at {max_queue} requests (--max-queue).")
