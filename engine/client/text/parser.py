"""The front end's half of reading a reply: from the text helper's readings to deltas."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from expertd.engine.client.text.deltas import Sent
from expertd.engine.client.text.link import Link
from expertd.engine.protocol.text import Close, Delta, Open, Parsed, Read, Reading

Ask = Callable[[Callable[[Link], object]], Awaitable[Any]]  # the message depends on which process is asked


class Parser:
    """Turns one choice's tokens into deltas. Its calls must not overlap.

    It keeps the tokens and what it has given out, so a new helper process can take over at any point.
    """

    def __init__(self, ask: Ask, opening: Open, open_on: Callable[[Link, Open], None]) -> None:
        self._ask, self._opening, self._open_on = ask, opening, open_on
        self._link: Link | None = None  # the one that has read all of `_tokens`
        self._tokens: list[int] = []
        self._sent = Sent()
        self.reasoning_tokens = 0  # set by `finish`

    async def feed(self, tokens: Sequence[int], parse: bool = True) -> Parsed:
        """Takes all the tokens that have piled up, the end-of-generation token included.

        Without `parse` it only looks for stop strings, and leaves the text for later.
        """
        before = len(self._tokens)
        reading = await self._read(list(tokens), final=False, parse=parse)
        return Parsed(self._sent.add(reading.message), max(reading.counted - before, 0), reading.stop)

    async def finish(self) -> list[Delta]:
        """What was held back. Call it once, however the generation ended."""
        reading = await self._read([], final=True)
        self.reasoning_tokens = reading.reasoning_tokens
        return self._sent.add(reading.message, final=True)

    def close(self) -> None:
        """Frees the helper's side. Safe at any time, and more than once."""
        if self._link:
            self._link.tell(Close(self._opening.reply))
            self._link = None

    async def _read(self, tokens: list[int], final: bool, parse: bool = True) -> Reading:
        def message_for(link: Link) -> Read:
            if link is self._link:
                return Read(self._opening.reply, tokens, final, parse)
            self._link = link
            self._open_on(link, self._opening)
            return Read(self._opening.reply, self._tokens + tokens, final, parse)

        try:
            reading: Reading = await self._ask(message_for)
        except BaseException:
            self.close()  # there is no knowing whether it has read these tokens
            raise
        self._tokens += tokens
        return reading
