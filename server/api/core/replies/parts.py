"""What the Responses and Messages replies share: a list of parts, streamed one at a time in named events."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from fastapi import Response
from pydantic_core import from_json

from expertd.engine.protocol.text import Content, Delta, Json, Reasoning, ToolCall
from expertd.server.api.core.exceptions import Fault
from expertd.server.api.core.replies.choice import Reason
from expertd.server.api.core.replies.delivery import EventStream, WholeReply, event
from expertd.server.api.core.replies.run import Answer, InferenceRun
from expertd.server.api.core.replies.timings import figures_of
from expertd.server.api.core.requests.generation import GenerationRequest


@dataclass
class Part:
    """A thought, a text or a tool call."""

    index: int
    first: Delta
    text: str = ""  # of a call, its arguments
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    def continues(self, delta: Delta) -> bool:
        return type(delta) is type(self.first) and not (isinstance(delta, ToolCall) and delta.id)


def arguments_of(text: str, partial: Literal["on", "trailing-strings"] = "on") -> Json:
    """As much of a call's arguments as is there: the token limit can fall inside them."""
    with suppress(ValueError):
        if isinstance(arguments := from_json(text, allow_partial=partial), dict):
            return arguments
    return {}


class PartsReply(ABC):
    """A dialect says what the whole looks like, and which events mark each moment of a stream."""

    def __init__(self, run: InferenceRun, request: GenerationRequest) -> None:
        self.run = run
        self.parts: list[Part] = []
        self.reason: Reason | None = None  # None until the end
        self._request = request

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def started(self) -> Iterable[Json]: ...

    @abstractmethod
    def opened(self, part: Part) -> Iterable[Json]: ...

    @abstractmethod
    def grown(self, part: Part, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, part: Part) -> Iterable[Json]: ...

    @abstractmethod
    def ended(self) -> Iterable[Json]: ...

    @abstractmethod
    def heartbeat(self) -> Json: ...

    @abstractmethod
    def failed(self, fault: Fault) -> Json: ...

    def encode(self, data: Json) -> bytes:
        return event(data, data["type"])

    def response(self) -> Response:
        if self._request.stream:
            return EventStream(self.run, self._events(), lambda fault: self.encode(self.failed(fault)))
        return WholeReply(self.run, self._whole)

    def _whole(self, answers: list[Answer]) -> Json:
        (answer,) = answers
        texts: list[Delta] = [
            delta for delta in (Reasoning(answer.reasoning), Content(answer.content)) if delta.text
        ]
        for _ in self._advance([*texts, *answer.tool_calls.values()], answer.reason):
            pass  # the stream's own way, so that the two cannot differ
        return self.whole()

    async def _events(self) -> AsyncGenerator[bytes, None]:
        yield b"".join(map(self.encode, self.started()))
        while not self.run.done:
            update = await self.run.receive(self._request.heartbeat_seconds())
            if not update:
                yield self.encode(self.heartbeat())
                continue
            events = [self.heartbeat()] if update.progress else self._advance(update.deltas, update.reason)
            figures = figures_of(self.run, update, self._request.timings_per_token)
            yield b"".join(self.encode(data | figures) for data in events)

    def _advance(self, deltas: list[Delta], reason: Reason | None) -> Iterator[Json]:
        parts = self.parts
        if parts and isinstance(parts[-1].first, ToolCall):  # text can follow a call, but not split it
            deltas = sorted(deltas, key=parts[-1].continues, reverse=True)
        for delta in deltas:
            if not parts or not parts[-1].continues(delta):
                yield from self._close(cut=False)
                parts.append(Part(len(parts), delta))
                yield from self.opened(parts[-1])
            if text := delta.arguments if isinstance(delta, ToolCall) else delta.text:
                parts[-1].text += text
                yield from self.grown(parts[-1], text)
        if reason:
            yield from self._close(cut=reason == "length")
            self.reason = reason
            yield from self.ended()

    def _close(self, cut: bool) -> Iterator[Json]:
        if self.parts:
            self.parts[-1].status = "incomplete" if cut else "completed"
            yield from self.closed(self.parts[-1])
