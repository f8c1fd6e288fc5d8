"""What OpenAI's chat and text completion replies share: the frame around the choices, whole or streamed."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from functools import cache
from importlib import metadata
from typing import ClassVar

from fastapi import Response
from fastapi.responses import JSONResponse

from expertd.engine.protocol.text import Json
from expertd.server.api.core.replies.choice import Update
from expertd.server.api.core.replies.delivery import EventStream, WholeReply, event
from expertd.server.api.core.replies.run import Answer, InferenceRun
from expertd.server.api.core.replies.timings import figures_of, timings_of
from expertd.server.api.core.requests.generation import GenerationRequest
from expertd.server.api.openai.errors import openai_envelope
from expertd.server.api.openai.sampling_request import SamplingRequest


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, run: InferenceRun, request: SamplingRequest) -> None:
        self.run = run
        self._request = request

    @abstractmethod
    def whole_choice(self, index: int, answer: Answer) -> Json: ...

    @abstractmethod
    def chunk_choices(self, update: Update) -> Iterable[Json]:
        """One for each chunk, and at least one: an empty update makes the heartbeat."""

    def opening_choices(self) -> Iterable[Json]:
        return ()

    def response(self) -> Response:
        if self._request.stream:
            return EventStream(self.run, self._events(), lambda fault: event(openai_envelope(fault)))
        return WholeReply(self.run, self._whole)

    def _whole(self, answers: list[Answer]) -> Json:
        choices = [self.whole_choice(index, answer) for index, answer in enumerate(answers)]
        return self._frame(self.whole_object, choices) | {
            "usage": _usage(self.run),
            "timings": timings_of(self.run.choices[0]),
        }

    async def _events(self) -> AsyncGenerator[bytes, None]:
        run, with_usage = self.run, self._request.include_usage
        unfinished = set(range(len(run.choices)))
        for choice in self.opening_choices():
            yield event(self._chunk(choice))
        while not run.done:
            # A heartbeat is a chunk, since some clients do not count a comment as a sign of life.
            update = await run.receive(self._request.heartbeat_seconds()) or Update(min(unfinished))
            if update.reason:
                unfinished.remove(update.choice)
            chunks = [self._chunk(choice) for choice in self.chunk_choices(update)]
            chunks[-1] |= figures_of(run, update, self._request.timings_per_token)
            if run.done and not with_usage:
                chunks[-1]["timings"] = timings_of(run.choices[0])
            yield b"".join(map(event, chunks))
        if with_usage:
            totals = {"usage": _usage(run), "timings": timings_of(run.choices[0])}
            yield event(self._frame(self.chunk_object, []) | totals)
        yield b"data: [DONE]\n\n"

    def _chunk(self, choice: Json) -> Json:
        chunk = self._frame(self.chunk_object, [choice])
        if self._request.include_usage:
            chunk["usage"] = _usage(self.run) if self._request.stream_options.continuous_usage_stats else None
        return chunk

    def _frame(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.run.id}",
            "object": kind,
            "created": self.run.created,
            "model": self.run.model_name,
            "system_fingerprint": build_name(),
            **tier_of(self.run, self._request),
            "choices": choices,
        }


@cache
def build_name() -> str:
    return f"expertd-{metadata.version('expertd')}"


def tier_of(run: InferenceRun, request: GenerationRequest) -> Json:
    """A request that asks for a tier is told which it got."""
    tier = run.choices[0].request.sender.tier
    return {"service_tier": tier.name.lower()} if request.service_tier or request.priority else {}


def token_count(request_id: str, tokens: int) -> Response:
    reply = {"object": "response.input_tokens", "input_tokens": tokens}
    return JSONResponse(reply, headers={"X-Request-Id": request_id})


def _usage(run: InferenceRun) -> Json:
    usage = run.usage()
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
