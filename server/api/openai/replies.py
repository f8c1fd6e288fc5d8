"""What OpenAI's chat and text completion replies share: the frame around the choices, whole or streamed."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from typing import ClassVar

from fastapi import Response
from fastapi.responses import JSONResponse

from expertd.engine.protocol.counters import CacheStats, ratio
from expertd.engine.protocol.text import Json
from expertd.server.api.core.replies.choice import Choice, Update
from expertd.server.api.core.replies.delivery import EventStream, WholeReply, event
from expertd.server.api.core.replies.run import Answer, InferenceRun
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
        run, with_usage = self.run, self._request.stream_options.include_usage
        unfinished = set(range(len(run.choices)))
        for choice in self.opening_choices():
            yield event(self._chunk(choice))
        while not run.done:
            # A heartbeat is a chunk, since some clients do not count a comment as a sign of life.
            update = await run.receive(self._request.heartbeat_seconds()) or Update(min(unfinished))
            if update.reason:
                unfinished.remove(update.choice)
            chunks = [self._chunk(choice) for choice in self.chunk_choices(update)]
            chunks[-1] |= progress_of(run, update)
            if run.done and not with_usage:
                chunks[-1]["timings"] = timings_of(run.choices[0])
            yield b"".join(map(event, chunks))
        if with_usage:
            totals = {"usage": _usage(run), "timings": timings_of(run.choices[0])}
            yield event(self._frame(self.chunk_object, []) | totals)
        yield b"data: [DONE]\n\n"

    def _chunk(self, choice: Json) -> Json:
        usage = {"usage": None} if self._request.stream_options.include_usage else {}
        return self._frame(self.chunk_object, [choice]) | usage

    def _frame(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.run.id}",
            "object": kind,
            "created": self.run.created,
            "model": self.run.model_name,
            "choices": choices,
        }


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
    }


def progress_of(run: InferenceRun, update: Update) -> Json:
    """llama-server's field, if the update is about the prompt."""
    if not (progress := update.progress):
        return {}
    return {
        "prompt_progress": {
            "total": len(run.choices[update.choice].prompt.tokens),
            "cache": progress.cached_tokens,
            "processed": progress.processed_tokens,
            "time_ms": round(progress.seconds * 1e3),
        }
    }


def timings_of(choice: Choice) -> Json:
    """llama-server's object, plus the queue and the expert cache.

    It is about one choice: choices share decode steps, so a sum would count a step many times.
    """
    timings = choice.timings
    shared = {
        "draft_n": timings.drafted_tokens,
        "draft_n_accepted": timings.accepted_tokens,
        "moe_cache": _expert_cache(timings.cache),
    }
    return {
        "cache_n": timings.cached_tokens,
        **_speed("prompt", timings.prefilled_tokens, timings.prefill_seconds),
        # The first token comes out of the prefill, so the decode time does not cover it.
        **_speed("predicted", timings.generated_tokens, timings.decode_seconds, untimed=1),
        "queue_ms": timings.queue_seconds * 1e3,
        **(shared if choice.shows_shared_figures else {}),
    }


def _expert_cache(cache: CacheStats) -> Json:
    return {
        "hits": cache.hits,
        "misses": cache.misses,
        "cpu_misses": cache.cpu_misses,
        "hit_rate": cache.hit_rate or 0.0,
        "cpu_share": ratio(cache.cpu_misses, cache.misses) or 0.0,
        "cpu_ms": cache.share_ns / 1e6,
        "cpu_bytes": cache.share_bytes,
        "decode_upload_bytes": cache.decode_upload_bytes,
        "prefill_upload_bytes": cache.prefill_upload_bytes,
    }


def _speed(phase: str, tokens: int, seconds: float, untimed: int = 0) -> Json:
    timed = max(tokens - untimed, 0)
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": seconds * 1e3,
        f"{phase}_per_token_ms": ratio(seconds * 1e3, timed) or 0.0,
        f"{phase}_per_second": ratio(timed, seconds) or 0.0,
    }
