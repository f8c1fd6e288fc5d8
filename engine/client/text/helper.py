"""Messages to token ids and back, done by a helper process that can be killed when a template hangs."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from expertd.engine.client.text.conversations import Conversations
from expertd.engine.client.text.link import HELLO, Crashed, Link, Lost, OutOfMemory, Stalled
from expertd.engine.client.text.parser import Parser
from expertd.engine.client.turnstile import Turnstile
from expertd.engine.client.watched_files import FILE_CHANGED, ModelChanged, WatchedFiles
from expertd.engine.protocol.errors import EngineUnavailable, UserError
from expertd.engine.protocol.text import BadInput, Chat, Open, Pieces, Prompt, Raw, TextInfo, TextSetup
from expertd.engine.protocol.tokens import Infill, InfillPrompt, TokenRequest
from expertd.engine.system.child import Child

_log = logging.getLogger(__name__)

_PREPARED_AT_ONCE = 4, 6  # for one key, and for all. The others wait here, where no timeout runs.
_MANY_IMAGES = 8  # requests with more are prepared one at a time, so that they cannot fill those places
# Some templates read the whole history again at each turn. So a long chat gets several timeouts.
_MESSAGES_A_TIMEOUT, _MOST_TIMEOUTS = 250, 10
_LOAD_SECONDS = 120.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 5.0
# How many helpers in a row a call must lose to be blamed. A crash hits every call, so it proves the least.
_LOSSES_TO_BLAME = {Crashed: 3, Stalled: 2, OutOfMemory: 2, TimeoutError: 1}


class TextHelper:
    """Every call raises EngineUnavailable when the helper is stopped or cannot be started again.

    A call gets BadInput only for what a helper that is known to be well cannot do.
    """

    info: TextInfo  # set by `start`

    def __init__(self, setup: TextSetup, files: WatchedFiles, timeout: float) -> None:
        """`files` are the engine's, so that the two never load different ones."""
        self.failure: str | None = None  # why it cannot be started again, in words for a client
        self._setup, self._files, self._timeout = setup, files, timeout
        self._link: Link | None = None
        self._restarting: asyncio.Task[None] | None = None
        self._tried = asyncio.Event()  # clear during the first try to replace a helper, for which calls wait
        self._tried.set()
        self._running = False
        self._preparing = Turnstile(*_PREPARED_AT_ONCE)
        self._many_images = Turnstile()
        self._decoding_small, self._decoding_large = Turnstile(), Turnstile()
        self._suspects = asyncio.Lock()
        self._replies = itertools.count()
        self._conversations = Conversations()

    @property
    def pid(self) -> int | None:
        return self._link.child.pid if self._link and self._link.alive else None

    @property
    def loaded(self) -> bool:
        """From the end of `start` until `stop`, restarts included."""
        return self._running

    async def start(self) -> None:
        """Raises UserError for a model or a template that does not load."""
        await self._spawn()
        self._running = True
        self._replace_if_ended()

    async def stop(self) -> None:
        self._running = False
        self._tried.set()
        if self._restarting:
            self._restarting.cancel()
            await asyncio.wait([self._restarting])
        self.failure = self._restarting = None
        if self._link:
            await self._link.stop()

    async def prepare(self, request: Chat | Raw) -> Prompt:
        """Raises BadInput."""
        has_many = self._setup.vision and isinstance(request, Chat) and request.image_count > _MANY_IMAGES
        async with self._many_images.turn() if has_many else nullcontext(), self._preparing.turn():
            if isinstance(request, Chat):
                ask = partial(self._ask, param="messages", message_count=len(request.messages))
                return await self._conversations.prepare(ask, request)
            prompt: Prompt = await self._ask(lambda _: request, "prompt")
        return prompt

    async def check_images(self, prompt: Prompt) -> bool:
        """Raises BadInput. False asks for the prompt to be prepared again, without a broken image.

        Requests take turns, an image at a time, and no small one waits for a large.
        """
        are_whole = True
        for check in prompt.unchecked:
            async with (self._decoding_large if check.image.is_large else self._decoding_small).turn():
                are_whole &= await self._ask(lambda _: check, "messages")  # noqa: B023
        return are_whole

    async def tokenize(self, request: TokenRequest) -> list[list[int]]:
        """Raises BadInput."""
        async with self._preparing.turn():
            tokens: list[list[int]] = await self._ask(lambda _: request)
        return tokens

    async def infill(self, request: Infill) -> InfillPrompt:
        """Raises BadInput."""
        async with self._preparing.turn():
            prompt: InfillPrompt = await self._ask(lambda _: request)
        return prompt

    async def pieces(self, tokens: Iterable[int]) -> dict[int, bytes]:
        """Each token's bytes, which need not be whole UTF-8."""
        ids = list(set(tokens))
        return dict(zip(ids, await self._ask_own(lambda _: Pieces(ids)), strict=True))

    async def detokenize(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map((await self.pieces(tokens)).__getitem__, tokens))

    def parser(self, prompt: Prompt) -> Parser:
        opening = Open(
            next(self._replies), prompt.render_request, prompt.stop, shows_control=prompt.shows_control
        )
        ask = partial(self._ask_own, message_count=prompt.message_count)  # it may have to render them again
        return Parser(ask, opening, partial(self._conversations.open, prompt.conversation))

    async def _ask(
        self, message_for: Callable[[Link], object], param: str | None = None, message_count: int = 0
    ) -> Any:
        """Asks again when the process is lost. After a crash, calls take turns to show which caused it."""
        losses: Counter[type[Exception]] = Counter()
        seconds = self._timeout * min(1 + message_count // _MESSAGES_A_TIMEOUT, _MOST_TIMEOUTS)
        while True:
            try:
                async with self._suspects if losses else nullcontext():
                    link = await self._live_link()
                    return await link.ask(message_for(link), seconds)
            except (Crashed, TimeoutError) as error:
                losses[kind := type(error)] += 1
                if losses[kind] == _LOSSES_TO_BLAME[kind]:
                    raise BadInput(f"This request {_charge(error, seconds)}.", param) from None
            except Lost:
                pass  # for another call's sake
            except RecursionError:
                raise BadInput("The request is nested too deeply.", param) from None

    async def _ask_own(self, message_for: Callable[[Link], object], message_count: int = 0) -> Any:
        """For work that holds no input of the client's, so that no failure of it is the client's."""
        try:
            return await self._ask(message_for, message_count=message_count)
        except BadInput as error:
            _log.error("The text helper cannot read a reply. %s", error)
            raise EngineUnavailable(
                "The text helper failed to read the reply: see the server's log."
            ) from None

    async def _live_link(self) -> Link:
        while not self._tried.is_set():
            await self._tried.wait()
        if self.failure or not self._running or not self._link:
            raise EngineUnavailable(self.failure or "The text helper is not running.")
        return self._link

    def _replace_if_ended(self) -> None:
        """It waits for no request: a server that says it is unwell may be sent none."""
        if self._running and not self._restarting and self.pid is None:
            self._tried.clear()
            self._restarting = asyncio.create_task(self._restart())

    async def _restart(self) -> None:
        delay_seconds, logged = _FIRST_RETRY_SECONDS, None
        while True:
            try:
                await self._spawn()
                await self._try_out()
                break
            except ModelChanged:  # the log has told of it
                self.failure = FILE_CHANGED
            except Exception as error:  # whatever it is, nothing else would start the helper again
                self.failure = "The text helper does not start again: see the server's log."
                if logged != (logged := str(error)):
                    unexpected = not isinstance(error, UserError | OSError)
                    _log.error("The text helper does not start again: %s", error, exc_info=unexpected)
            self._tried.set()
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, _LONGEST_RETRY_SECONDS)
        if self.failure:
            _log.info("The text helper is ready again")
        self.failure = self._restarting = None
        self._tried.set()
        self._replace_if_ended()

    async def _try_out(self) -> None:
        """What fails on a new helper that has passed this is the request's own doing."""
        assert self._link
        try:
            with suppress(BadInput):  # some templates want more than one message
                await self._link.ask(HELLO, self._timeout)
        except (Lost, TimeoutError):
            raise UserError(
                'it hangs, crashes or runs out of memory on the message "hello". Free some RAM, raise '
                "--template-seconds, or give another template with --chat-template-file."
            ) from None

    async def _spawn(self) -> None:
        if self._link:
            await self._link.stop()
        try:
            async with self._files.unchanged():
                # Each of glibc's arenas, one a thread by default, would keep the memory of its largest
                # request. llama.cpp prints the grammars that it rejects, and those are clients' text.
                child = await Child.spawn(
                    "expertd.engine.text.process", env={"MALLOC_ARENA_MAX": "1"}, stderr_level=logging.DEBUG
                )
                self._link = Link(child, self._replace_if_ended)
                info = await self._link.ask(self._setup, _LOAD_SECONDS)
            self.info = info
        except BaseException as error:
            if self._link:
                await self._link.stop()
            if isinstance(error, Lost | TimeoutError):
                raise UserError(
                    f"Reading the tokenizer and chat template of {self._setup.path} hangs or crashes: "
                    "check the file, or give another template with --chat-template-file."
                ) from None
            raise


def _charge(error: Exception, seconds: float) -> str:
    fix = "shorten it or simplify its schemas"
    if isinstance(error, OutOfMemory):
        return f"takes the chat template or the grammar too much memory: {fix}"
    if isinstance(error, Stalled | TimeoutError):
        return f"takes the chat template or the grammar over {seconds:g} seconds: {fix}"
    return "crashes the chat template or the grammar: simplify it"
