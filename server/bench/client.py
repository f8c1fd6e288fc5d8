"""One timed completion. Plain completions give a prompt the length asked for, under any chat template."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic

from pydantic import BaseModel, ValidationError

from expertd.server.bench import prompts
from expertd.server.bench.clock import Clock, T
from expertd.server.bench.endpoint import SEE_LOG, Endpoint, ServerError, fix_for, message_of

# Spelled out, because the servers' defaults differ. Greedy text would loop, and flatter a cache.
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1.0}
USUAL_CHARACTERS_PER_TOKEN = 4.0


@dataclass(frozen=True)
class TimedReply(Generic[T]):
    text: str
    prompt: T  # until the first token
    decode: T
    prompt_tokens: int | None  # None where the server does not say, as is the next
    cached_tokens: int | None
    timings: Mapping[str, Any]  # the server's own


class _Details(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Choice(BaseModel):
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(BaseModel):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    timings: dict[str, Any] | None = None
    error: object = None


class Client(Generic[T]):
    sample_characters = 3000  # of the prompt that shows how long a token is

    def __init__(self, endpoint: Endpoint, clock: Clock[T], fields: Mapping[str, object] = {}) -> None:
        """`fields` go into every request."""
        self._endpoint, self.clock, self._fields = endpoint, clock, {**SAMPLING, **fields}
        self._seeds = itertools.count()
        self.on_answer: Callable[[TimedReply[T]], object] = lambda answer: None

    @cached_property
    def characters_per_token(self) -> float:
        sample = self.write(-1, self.sample_characters)
        tokens = self.complete(sample, 1).prompt_tokens
        return len(sample) / tokens if tokens else USUAL_CHARACTERS_PER_TOKEN

    def write(self, seed: int, characters: int) -> str:
        return prompts.source_code(seed, characters)

    def text(self, seed: int, tokens: int) -> str:
        return self.write(seed, round(tokens * self.characters_per_token))

    def next_text(self, tokens: int) -> str:
        return self.text(next(self._seeds), tokens)

    def new_prompt(self) -> prompts.Text | prompts.Ids:
        return prompts.Text(self.next_text, prompts.opening())

    def complete(self, prompt: str | Sequence[int], tokens: int, alone: bool = True) -> TimedReply[T]:
        """Raises ServerError unless the reply has that many tokens."""
        request = {"prompt": prompt, "max_tokens": tokens, "seed": 0, "ignore_eos": True, **self._fields}
        request |= {"stream": True, "stream_options": {"include_usage": True}}
        request["sse_ping_interval"] = -1  # a heartbeat would pass for the first token
        events: list[bytes] = []  # parsed afterwards, to leave the cores to the server
        self.clock.awaits_token = alone
        sent = first = self.clock.read()
        with self._endpoint.events("/v1/completions", request) as arriving:
            for event in arriving:
                if not events:
                    first, self.clock.awaits_token = self.clock.read(), False
                events.append(event)
        last = self.clock.read()
        self.on_answer(answer := _answer(events, tokens, first - sent, last - first))
        return answer


class IdsClient(Client[T]):
    def new_prompt(self) -> prompts.Ids:
        return prompts.Ids()


def _answer(events: Sequence[bytes], tokens: int, prompt: T, decode: T) -> TimedReply[T]:
    chunks = [_chunk(event) for event in events if event != b"[DONE]"]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    if not choices:
        raise ServerError("sent no stream of tokens: it must be able to stream POST /v1/completions")
    usage = next((chunk.usage for chunk in reversed(chunks) if chunk.usage), _Usage())
    reason = next((choice.finish_reason for choice in choices if choice.finish_reason), None)
    _check_length(tokens, usage.completion_tokens, reason)
    return TimedReply(
        "".join(choice.text or "" for choice in choices),
        prompt,
        decode,
        usage.prompt_tokens,
        (usage.prompt_tokens_details or _Details()).cached_tokens,
        next((chunk.timings for chunk in reversed(chunks) if chunk.timings), {}),
    )


def _chunk(event: bytes) -> _Chunk:
    try:
        chunk = _Chunk.model_validate_json(event.decode(errors="replace"))
    except ValidationError:
        raise ServerError(f"sent {message_of(event)}, which is no part of a completion") from None
    if chunk.error:
        said = message_of(event)
        raise ServerError(f"ended a reply early, with the error {said}: {fix_for(said)}")
    return chunk


def _check_length(wanted: int, counted: int | None, reason: str | None) -> None:
    """A short reply would look fast. A server that does not count is taken at its word."""
    if counted == wanted or (counted is None and reason == "length"):
        return
    if counted is not None and counted > wanted:
        raise ServerError(f"sent {counted} tokens for a max_tokens of {wanted}, so it cannot be timed")
    if reason == "length":
        cause = "Its context or its limit on replies is too small: raise it, or give shorter --turns"
    elif reason == "stop":
        cause = "It does not obey ignore_eos: cut the replies with --reply-tokens, so that they end in time"
    else:
        cause = f"Its stream broke off: {SEE_LOG}"
    reached = "before its" if counted is None else f"after {counted} of"
    raise ServerError(f"ended a reply early, {reached} {wanted} tokens. {cause}")
