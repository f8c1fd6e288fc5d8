"""A request in the engine, and its part of a batch."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.messages import Generate, Timings
from expertd.engine.protocol.senders import Sender
from expertd.engine.worker.batching.segments import NO_SEGMENTS, Segment, Segments

PADDING = -1  # at the end of a draft, to make it as long as the others: no guess, and never accepted


@dataclass(eq=False, slots=True)
class Request:
    id: int
    generate: Generate
    tokens: list[int]  # the prompt, then the reply so far
    end: int  # the length at which the reply is cut
    submitted_at: float
    started_at: float | None = None
    first_token_at: float | None = None
    cached: int = 0
    prefilled: int = 0
    drafted: int = 0
    accepted: int = 0
    stats: CacheStats = field(default_factory=CacheStats)
    last_turn: int = 0
    scored: int = 0  # positions of the prompt whose logits have been read
    segments: Segments = NO_SEGMENTS

    @property
    def sender(self) -> Sender:
        return self.generate.sender

    @property
    def rank(self) -> tuple[bool, int, int]:
        """Among its sender's, the lowest is the first to start and the last to give up its place."""
        return self.generate.background, self.generate.priority, self.id

    @property
    def unscored(self) -> range:
        """The positions whose logits must yet score the prompt's next token."""
        return range(self.scored, len(self.generate.prompt) - 1 if self.generate.scores_prompt else 0)

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from a known prefix, which has no logits."""
        most = self.scored if self.unscored else len(self.tokens) - 1
        return most if self.generate.reuses_prefix or self.first_token_at else min(most, self.prefilled)

    def timings(self) -> Timings:
        now = time.monotonic()
        started, first_token = self.started_at or now, self.first_token_at or now
        return Timings(
            cached_tokens=self.cached,
            prefilled_tokens=self.prefilled,
            generated_tokens=len(self.tokens) - len(self.generate.prompt),
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
            queue_seconds=started - self.submitted_at,
            prefill_seconds=first_token - started,
            decode_seconds=now - first_token,
            cache=self.stats,
        )


class Chunk(NamedTuple):
    """One request's part of a batch."""

    request: Request
    sequence: int
    start: int
    tokens: list[int]
    draft: Sequence[int] = ()  # a guess at the tokens that follow, computed along with them

    @property
    def with_draft(self) -> list[int]:
        return [*self.tokens, *(self.tokens[-1] if guess == PADDING else guess for guess in self.draft)]

    @property
    def position(self) -> int:
        return self.request.segments.position(self.start)

    @property
    def segment(self) -> Segment | None:
        """The one that it is a part of. Such a chunk is alone in its batch."""
        return self.request.segments.at(self.start)

    @property
    def wants_token(self) -> bool:
        return self.start + len(self.tokens) == len(self.request.tokens) < self.request.end

    @property
    def unscored(self) -> range:
        wanted = self.request.unscored
        return range(max(wanted.start, self.start), min(wanted.stop, self.start + len(self.tokens)))


class Batch(NamedTuple):
    phase: Literal["prefill", "decode"]
    chunks: list[Chunk]
