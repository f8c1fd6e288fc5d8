"""The requests that the engine has yet to finish, as the front end keeps them across its restarts."""

import asyncio
import itertools
import time
from collections.abc import Callable

from expertd.engine.client.sleep import Sleep
from expertd.engine.protocol.messages import (
    Event,
    Failed,
    Finished,
    Generate,
    Started,
    Submit,
    Timings,
    Token,
)


class Generation:
    """One request's events."""

    def __init__(self, submit: Submit, on_cancel: Callable[[int], None]) -> None:
        self.submit = submit
        self.started = self.cancelled = False
        self.generated = 0
        self._on_cancel = on_cancel
        self._events: list[Event] = []
        self._arrived = asyncio.Event()

    def cancel(self) -> None:
        """A terminal event still follows. Does nothing to a request that has ended."""
        if not self.cancelled:
            self.cancelled = True
            self._on_cancel(self.submit.id)

    async def receive(self) -> list[Event]:
        """All the events that have piled up, at least one. Cancelling the wait loses none."""
        await self._arrived.wait()
        self._arrived.clear()
        events, self._events = self._events, []
        return events

    def put(self, event: Event) -> None:
        self.started = self.started or isinstance(event, Started)
        self.generated += isinstance(event, Token)
        self._events.append(event)
        self._arrived.set()


class Generations:
    """A request stays here, and keeps the engine awake, until its one terminal event."""

    def __init__(self, sleep: Sleep, on_cancel: Callable[[int], None]) -> None:
        self.open: dict[int, Generation] = {}  # by request id
        self._sleep, self._on_cancel = sleep, on_cancel
        self._ids = itertools.count()

    @property
    def any_started(self) -> bool:
        return any(each.started for each in self.open.values())

    def add(self, generate: Generate) -> Generation:
        submit = Submit(next(self._ids), generate, time.monotonic())
        generation = self.open[submit.id] = Generation(submit, self._on_cancel)
        self._sleep.hold()
        return generation

    def emit(self, id: int, event: Event) -> None:
        self.open[id].put(event)
        if isinstance(event, Finished | Failed):
            del self.open[id]
            self._sleep.release()

    def fail(self, message: str, *, queued_too: bool) -> None:
        for id, generation in list(self.open.items()):
            if generation.cancelled:
                self.emit(id, Finished("cancelled", Timings()))
            elif generation.started or queued_too:
                self.emit(id, Failed(message))
