"""One generation, from the engine's tokens to text."""

import time
from array import array
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Literal

from expertd.engine.client.generations import Generation
from expertd.engine.client.text.helper import TextHelper
from expertd.engine.client.text.parser import Parser
from expertd.engine.protocol.messages import (
    Event,
    Failed,
    Finished,
    Generate,
    PromptProgress,
    PromptScores,
    Started,
    Timings,
    Token,
)
from expertd.engine.protocol.text import Content, Delta, Prompt, Reasoning, ToolCall
from expertd.server.api.core.exceptions import GenerationFailed
from expertd.server.api.core.replies.lines import LineLimits
from expertd.server.api.core.replies.logprobs import LOWEST_LOGPROB, Logprob
from expertd.server.monitoring.request_metrics import Meter

_SCORED_AT_ONCE = 128  # tokens: the other streams wait while their logprobs are written

Reason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Update:
    """What is new in a choice. Its last update has a `reason`."""

    choice: int
    deltas: list[Delta] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    reason: Reason | None = None
    progress: PromptProgress | None = None


class Choice:
    def __init__(
        self, index: int, prompt: Prompt, request: Generate, text: TextHelper, meter: Meter, stream: bool
    ) -> None:
        """Without `stream`, all of the text comes in the last update, read once from the whole reply."""
        self.index = index
        self.prompt = prompt
        self.request = request
        self.generated = 0  # the reply's tokens: the engine may run past a stop string
        self.tokens = array("i")  # their ids
        self.line_limits: LineLimits | None = None  # for a reply that is plain text
        self.reasoning_tokens = 0  # of those, once it has ended
        self.stop: str | None = None  # the stop string that ended it
        self.timings = Timings()  # as seen from here until it has ended, and then the engine's
        self.is_finished = False
        self.shows_shared_figures = True
        self.shows_reasoning = True
        self.shown_stops: Sequence[str] = ()  # the stop strings that stay at the end of the text
        self.scored_at_once = _SCORED_AT_ONCE
        self._text = text
        self._meter = meter
        self._stream = stream
        self._ended = False  # at an end token, with no stop string before it
        self._started_at = 0.0

    async def follow(self, generation: Generation) -> AsyncGenerator[Update, None]:
        """Raises GenerationFailed."""
        called = False
        end: Finished | Failed | None = None
        with closing(self._text.parser(self.prompt)) as parser:
            while end is None:
                events = await generation.receive()
                if isinstance(events[0], Started):
                    self._meter.started(len(self.prompt.tokens), events[0].cached_tokens)
                    self.timings, self._started_at = Timings(events[0].cached_tokens), time.monotonic()
                if isinstance(events[-1], Finished | Failed):
                    end = events[-1]
                for event in events:
                    if isinstance(event, PromptProgress):
                        computed = event.processed_tokens - event.cached_tokens
                        self.timings = Timings(event.cached_tokens, computed, prefill_seconds=event.seconds)
                        yield Update(self.index, progress=event)
                for scores in self._slices(self._prompt_scores(events)):
                    yield Update(self.index, logprobs=await self._score(scores))
                tokens = [event for event in events if isinstance(event, Token)]
                last = tokens[-1] if tokens and isinstance(end, Finished) and end.reason == "stop" else None
                for some in self._slices(tokens):
                    if self._stopped:
                        break
                    update = await self._read(parser, some, ended=some[-1] is last)
                    if self._stopped:
                        generation.cancel()
                    called = called or _has_call(update.deltas)
                    if update.deltas or update.logprobs:
                        yield update
            if isinstance(end, Failed):
                if not self._stopped:
                    raise GenerationFailed(end.message)
                end = Finished("cancelled", Timings())  # the engine had run past the end of the reply
            rest = self._shown(await parser.finish())

        if not self.request.max_tokens and end.reason == "length":
            self._meter.computed(len(self.prompt.tokens))
        self.timings, self.reasoning_tokens = end.timings, parser.reasoning_tokens
        self.is_finished = True
        if self.stop and self.stop in self.shown_stops:
            rest.append(Content(self.stop))
        reason = self._reason(end, called or _has_call(rest))
        self._meter.finished(reason)
        yield Update(self.index, rest, reason=reason)

    @property
    def _stopped(self) -> bool:
        return self.stop is not None or bool(self.line_limits and self.line_limits.reached)

    def _shown(self, deltas: list[Delta]) -> list[Delta]:
        if not (limits := self.line_limits):
            return [delta for delta in deltas if self.shows_reasoning or not isinstance(delta, Reasoning)]
        text = limits.keep("".join(delta.text for delta in deltas if isinstance(delta, Content)))
        return [Content(text)] if text else []

    def _prompt_scores(self, events: list[Event]) -> list[Token]:
        opens = self.request.scores_prompt and isinstance(events[0], Started)
        scores = [token for event in events if isinstance(event, PromptScores) for token in event.tokens]
        return [Token(self.prompt.tokens[0]), *scores] if opens else scores

    def _slices(self, tokens: list[Token]) -> Iterator[list[Token]]:
        size = self.scored_at_once if self.request.top_logprobs is not None else max(len(tokens), 1)
        return (tokens[start : start + size] for start in range(0, len(tokens), size))

    async def _read(self, parser: Parser, tokens: list[Token], ended: bool) -> Update:
        """`ended` says that the last token is one that ends a reply, and so is no part of its text."""
        ids = [token.token for token in tokens]
        # The model's own are for the parser to see, unless it would show them.
        unread = ended and (ids[-1] in self.request.stop_tokens or self.prompt.shows_control)
        parsed = await parser.feed(ids[:-1] if unread else ids, parse=self._stream or bool(self.line_limits))
        deltas = self._shown(parsed.deltas)
        self.stop = parsed.stop
        counted = parsed.counted + (unread and parsed.stop is None)
        self._ended = ended and counted == len(tokens)
        self._count(counted)
        self.tokens.extend(ids[:counted])
        if self.request.top_logprobs is None:
            return Update(self.index, deltas)
        # Those who score a prompt find its end by counting back the tokens that they asked for.
        scored = tokens[:-1] if ended and not self.request.scores_prompt else tokens
        return Update(self.index, deltas, await self._score(scored[:counted]))

    def _count(self, tokens: int) -> None:
        first = bool(tokens) and not self.generated
        if first:
            self._meter.prefilled(self.index, len(self.prompt.tokens))
        self._meter.decoded(self.index, tokens - first)
        self.generated += tokens
        seconds, timings = time.monotonic() - self._started_at, self.timings
        if first:
            computed = len(self.prompt.tokens) - timings.cached_tokens
            timings = replace(timings, prefilled_tokens=computed, prefill_seconds=seconds)
        decoding = seconds - timings.prefill_seconds
        self.timings = replace(timings, generated_tokens=self.generated, decode_seconds=max(decoding, 0.0))

    async def _score(self, tokens: list[Token]) -> list[Logprob]:
        pieces = await self._text.pieces(
            [token.token for token in tokens] + [rival for token in tokens for rival, _ in token.top]
        )

        def score(token: int, logprob: float | None, top: Sequence[tuple[int, float]] = ()) -> Logprob:
            finite = LOWEST_LOGPROB if logprob is None else max(LOWEST_LOGPROB, logprob)
            return Logprob(pieces[token], finite, [score(*rival) for rival in top], token)

        return [score(token.token, token.logprob, token.top) for token in tokens]

    def _reason(self, end: Finished, called: bool) -> Reason:
        if self.line_limits and self.line_limits.reached:
            return "length"
        if self.stop is not None and not self._ended:
            return "stop"
        if end.reason == "cancelled":
            raise GenerationFailed("The server stopped before the reply was complete.")
        return "tool_calls" if called and end.reason == "stop" else end.reason


def _has_call(deltas: list[Delta]) -> bool:
    return any(isinstance(delta, ToolCall) for delta in deltas)
