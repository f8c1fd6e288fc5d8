"""A request's choices, run together and cancelled together."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException

from expertd.engine.client.generations import Generation
from expertd.engine.client.supervisor import Engine
from expertd.engine.protocol.text import Content, Reasoning, ToolCall
from expertd.server.api.core.exceptions import fault_of
from expertd.server.api.core.replies.choice import Choice, Reason, Update
from expertd.server.api.core.replies.logprobs import Logprobs
from expertd.server.monitoring.request_metrics import ErrorKind, Meter


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    reasoning_tokens: int


@dataclass
class Answer:
    """A choice's updates, joined."""

    content: str = ""
    reasoning: str = ""
    tool_calls: dict[int, ToolCall] = field(default_factory=dict)
    logprobs: Logprobs = field(default_factory=Logprobs)
    reason: Reason | None = None

    def add(self, update: Update) -> None:
        self.logprobs += update.logprobs
        self.reason = update.reason
        for delta in update.deltas:
            match delta:
                case Content(text):
                    self.content += text
                case Reasoning(text):
                    self.reasoning += text
                case ToolCall(index, arguments) if call := self.tool_calls.get(index):
                    self.tool_calls[index] = ToolCall(index, call.arguments + arguments, call.id, call.name)
                case ToolCall(index):
                    self.tool_calls[index] = delta


class InferenceRun:
    def __init__(self, engine: Engine, model_name: str, meter: Meter, choices: list[Choice], n: int) -> None:
        """Each run of `n` choices has the same prompt."""
        self.id = meter.id
        self.created = int(time.time())
        self.model_name = model_name
        self.choices = choices
        self._engine = engine
        self._meter = meter
        self._n = n
        self._unfinished = len(choices)
        self._error: ErrorKind | None = "disconnected"  # unless it is read to its end, or fails
        # Behind a slow reader, tokens wait as ids and not as text.
        self._updates: asyncio.Queue[Update | Exception] = asyncio.Queue(maxsize=1)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Submits the choices. Leaving cancels whatever is left of them."""
        try:
            with ExitStack() as stack:
                generations = [self._engine.submit(choice.request) for choice in self.choices]
                for choice, generation in zip(self.choices, generations, strict=True):
                    stack.callback(generation.cancel)
                    stack.callback(asyncio.create_task(self._relay(choice, generation)).cancel)
                stack.callback(asyncio.create_task(self._refuse_if_revoked(generations)).cancel)
                yield
        except Exception as error:
            self._error = fault_of(error).kind
            raise
        finally:
            self._meter.close(self._error)

    @property
    def done(self) -> bool:
        return not self._unfinished

    async def receive(self, timeout_seconds: float | None = None) -> Update | None:
        """The next update of any choice, or None after `timeout_seconds` without one."""
        try:
            async with asyncio.timeout(timeout_seconds):
                update = await self._updates.get()
        except TimeoutError:
            return None
        if isinstance(update, Exception):
            raise update
        self._unfinished -= update.reason is not None
        if self.done:
            self._error = None
        return update

    async def answers(self) -> list[Answer]:
        answers = [Answer() for _ in self.choices]
        while not self.done:
            if update := await self.receive():
                answers[update.choice].add(update)
        return answers

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = self.choices[:: self._n]
        return Usage(
            prompt_tokens=sum(len(choice.prompt.tokens) for choice in firsts),
            cached_tokens=sum(choice.timings.cached_tokens for choice in firsts),
            generated_tokens=sum(choice.generated for choice in self.choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
        )

    async def _refuse_if_revoked(self, generations: list[Generation]) -> None:
        """A reply that has begun is finished."""
        await self._meter.caller.revoked.wait()
        if not any(each.started for each in generations):
            await self._updates.put(HTTPException(401, "The API key was revoked while this request waited."))

    async def _relay(self, choice: Choice, generation: Generation) -> None:
        try:
            async with aclosing(choice.follow(generation)) as updates:
                async for update in updates:
                    await self._updates.put(update)
        except Exception as error:
            await self._updates.put(error)
