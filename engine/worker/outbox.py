"""What the engine has yet to tell the front end."""

import os
import time

from expertd.engine.protocol.messages import Event, Token
from expertd.engine.protocol.routing import CacheCheckpoint, Step

LONGEST_WAIT_SECONDS = 0.1


class Outbox:
    """Where the engine's threads fill every processor, each report stalls all of them while the front end
    and the text helper wake. There, a stream's tokens go out ten times a second instead of one by one.
    """

    def __init__(self, threads: int) -> None:
        self._seconds = LONGEST_WAIT_SECONDS if threads >= len(os.sched_getaffinity(0)) else 0.0
        self._events: list[tuple[int, Event]] = []
        self._routing: list[Step | CacheCheckpoint] = []
        self._sent_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._events or self._routing)

    @property
    def can_wait(self) -> bool:
        return all(isinstance(event, Token) for _, event in self._events)

    @property
    def due(self) -> bool:
        return not self.can_wait or time.monotonic() - self._sent_at >= self._seconds

    def add(self, events: list[tuple[int, Event]], routing: list[Step | CacheCheckpoint]) -> None:
        self._events += events
        self._routing += routing

    def take(self) -> tuple[list[tuple[int, Event]], list[Step | CacheCheckpoint]]:
        taken = self._events, self._routing
        self._events, self._routing, self._sent_at = [], [], time.monotonic()
        return taken
