"""The front end's link to one life of the text helper: calls that overlap, each with a time limit."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from expertd.engine.protocol.text import BadInput, Chat
from expertd.engine.system.child import Child

_log = logging.getLogger(__name__)

HELLO = Chat([{"role": "user", "content": "hello"}])  # a helper that cannot do this is itself at fault


class Lost(Exception):
    """The process ended before it answered."""


class Crashed(Lost):
    """It ended by itself, so this call may be the cause."""


class Stalled(Crashed):
    """It did not answer this call in time, nor a plain one beside it."""


class OutOfMemory(Crashed):
    """This call found no memory, which earlier ones may have used up."""


class Link:
    def __init__(self, child: Child, on_end: Callable[[], None]) -> None:
        self.child, self.alive = child, True
        self._on_end = on_end
        self._ids = itertools.count()
        self._last_greeted = -1  # the id of the newest HELLO that was answered
        self._waiting: dict[int, tuple[asyncio.Future[Any], asyncio.TimerHandle]] = {}
        self._listener = asyncio.create_task(self._listen())

    def tell(self, message: object) -> None:
        self.child.send((None, message))

    def ask(self, message: object, seconds: float) -> asyncio.Future[Any]:
        """The time limit holds even if the caller gives up: the work would still be running.

        Past it, the answer is TimeoutError if the process is otherwise well, and Stalled if not.
        """
        loop, call = asyncio.get_running_loop(), next(self._ids)
        answer = loop.create_future()
        if self.alive:
            self.child.send((call, message))
            self._waiting[call] = answer, loop.call_later(seconds / 2, self._greet, call, seconds / 2)
        else:
            answer.set_exception(Lost())
        return answer

    async def stop(self) -> None:
        self._abandon(Lost)
        await asyncio.shield(self._listener)

    async def _listen(self) -> None:
        try:
            with suppress(EOFError):
                while self.alive:
                    self._settle(*await self.child.receive())
            if self.alive:
                _log.warning("The text helper has ended unexpectedly.")
        finally:
            self._abandon(Crashed)
            await self.child.stop()

    def _settle(self, call: int, result: object) -> None:
        if call not in self._waiting:
            if isinstance(result, BadInput) or not isinstance(result, Exception):
                self._last_greeted = max(self._last_greeted, call)
            return
        answer, timer = self._waiting.pop(call)
        timer.cancel()
        if isinstance(result, MemoryError):
            _log.warning("The text helper has run out of memory: ending it.")
            self._abandon(Lost)
            result = OutOfMemory()
        if answer.cancelled():
            return
        if isinstance(result, Exception):
            answer.set_exception(result)
        else:
            answer.set_result(result)

    def _greet(self, call: int, seconds_left: float) -> None:
        """Halfway to a call's limit, finds out whether the call is slow or the whole process."""
        self.child.send((greeting := next(self._ids), HELLO))
        timer = asyncio.get_running_loop().call_later(seconds_left, self._expire, call, greeting)
        self._waiting[call] = self._waiting[call][0], timer

    def _expire(self, call: int, greeting: int) -> None:
        is_well = self._last_greeted >= greeting
        cause = "A chat template or a grammar hangs" if is_well else "Nothing is answered in time"
        _log.warning("%s: ending the text helper.", cause)
        self._settle(call, TimeoutError() if is_well else Stalled())
        self._abandon(Lost)

    def _abandon(self, reason: type[Lost]) -> None:
        was_alive, self.alive = self.alive, False
        self.child.kill()
        for call in list(self._waiting):
            self._settle(call, reason())
        if was_alive:
            self._on_end()
