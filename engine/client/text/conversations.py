"""Which conversations the text helper keeps, so that each is sent once for all of its choices."""

import asyncio
import itertools
import weakref
from contextlib import suppress
from dataclasses import replace

from expertd.engine.client.text.link import Link
from expertd.engine.client.text.parser import Ask
from expertd.engine.protocol.text import Chat, Forget, Keep, Open, Prepare, Prompt

_numbers = itertools.count()  # shared, so that one helper cannot mistake another's prompt for its own


class Conversations:
    """The helper keeps a conversation for as long as its Prompt lives here, however the request ends."""

    def __init__(self) -> None:
        self._links: dict[int, Link] = {}  # the process that has each

    async def prepare(self, ask: Ask, chat: Chat) -> Prompt:
        conversation = next(_numbers)

        def message_for(link: Link) -> Prepare:
            self._links[conversation] = link
            return Prepare(conversation, chat)

        try:
            made: Prompt = await ask(message_for)
            prompt = replace(made, conversation=conversation, message_count=len(chat.messages))
        except BaseException:
            self._forget(conversation)
            raise
        weakref.finalize(prompt, self._forget_soon, asyncio.get_running_loop(), conversation)
        return prompt

    def open(self, conversation: int | None, link: Link, opening: Open) -> None:
        """Opens a reply, and sends its conversation only to a process that lacks it."""
        if conversation is not None and conversation in self._links:
            if self._links[conversation] is not link:
                link.tell(Keep(conversation, opening.render_request))
                self._links[conversation] = link
            opening = replace(opening, render_request=None, conversation=conversation)
        link.tell(opening)

    def _forget_soon(self, loop: asyncio.AbstractEventLoop, conversation: int) -> None:
        """A finalizer can run on any thread."""
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._forget, conversation)

    def _forget(self, conversation: int) -> None:
        if link := self._links.pop(conversation, None):
            link.tell(Forget(conversation))
