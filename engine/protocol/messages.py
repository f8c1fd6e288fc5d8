"""What the front end and the engine process say to each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from expertd.engine.protocol.cache.target import CacheOverrides
from expertd.engine.protocol.config import GIB, CacheSettings, EngineConfig
from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.placement import Placement
from expertd.engine.protocol.routing import CacheCheckpoint, Layout, Step
from expertd.engine.protocol.senders import Sender
from expertd.engine.protocol.text import Grammar, PlacedImage

# In RAM, by CPython's sizes.
TOKEN_BYTES = 48  # in a list, and in a copy of that list
PACKED_TOKEN_BYTES = 16  # in an array: the front end's, the message, and the engine's two
_BIAS_BYTES = 128


@dataclass(frozen=True, slots=True)
class Embed:
    """Asks for Vectors. The prompt is then several inputs, end to end, and best an array."""

    lengths: tuple[int, ...]
    dimensions: int | None = None  # the values to keep of each vector
    normalize: int = 2  # as --embd-normalize


@dataclass(frozen=True, slots=True)
class Generate:
    prompt: Sequence[int]
    max_tokens: int  # with 0, the prompt is only computed
    sampling: dict[str, Any] = field(default_factory=dict)  # as `Sampler` takes it
    top_logprobs: int | None = None  # None: no log-probabilities at all
    turn_starts: tuple[int, ...] = ()  # prompt positions where a later request is likely to branch off
    background: bool = False  # gives way to every other request
    stop_tokens: frozenset[int] = frozenset()  # end the reply as the model's own end tokens do
    reuses_prefix: bool = True
    scores_prompt: bool = False  # asks for PromptScores, with `top_logprobs` alternatives each
    images: tuple[PlacedImage, ...] = ()
    embed: Embed | None = None
    reports_progress: bool = False  # asks for PromptProgress
    owner: str = ""  # nothing that one owner sent is reused for another
    sender: Sender = field(default_factory=Sender)
    priority: int = 0  # among its sender's requests, the lowest starts first

    @property
    def size(self) -> int:
        """About the bytes of the engine's own copy of it."""
        grammar, biases = self.sampling.get("grammar") or Grammar(""), self.sampling.get("logit_bias") or ()
        files = sum(len(image.data) for image in self.images)
        tokens = len(self.prompt) * (PACKED_TOKEN_BYTES if self.embed else TOKEN_BYTES)
        listed = len(self.sampling.get("allowed_token_ids", ())) + sum(
            map(len, self.sampling.get("bad_words", ()))
        )
        return tokens + listed * TOKEN_BYTES + len(grammar.text) + len(biases) * _BIAS_BYTES + files


@dataclass(frozen=True, slots=True)
class Started:
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class PromptProgress:
    """Sent as the request starts, and after each chunk of its prompt."""

    cached_tokens: int
    processed_tokens: int  # with the cached ones
    seconds: float  # since it started


@dataclass(frozen=True, slots=True)
class Token:
    token: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, slots=True)
class PromptScores:
    """The next few of the prompt's tokens, starting with its second: nothing predicts the first."""

    tokens: list[Token]


@dataclass(frozen=True, slots=True)
class Vectors:
    """For each input, little-endian float32: one row, or with no pooling one for each token."""

    vectors: list[bytes]


@dataclass(frozen=True, slots=True)
class Timings:
    cached_tokens: int = 0
    prefilled_tokens: int = 0  # with any computed again after the request gave up its place
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    cache: CacheStats = field(
        default_factory=CacheStats
    )  # summed over the steps that this request was part of


@dataclass(frozen=True, slots=True)
class Finished:
    reason: Literal["stop", "length", "cancelled"]
    timings: Timings


@dataclass(frozen=True, slots=True)
class Failed:
    message: str


# A request's events: Started, any PromptProgress and PromptScores, any Tokens or its Vectors,
# then one Finished or Failed.
# The end-of-generation token is delivered too. A request that ends while queued has no Started.
Event = Started | PromptProgress | PromptScores | Token | Vectors | Finished | Failed


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    kv_used_fraction: float = 0.0  # by running requests: idle prefixes leave when asked
    running_ids: tuple[int, ...] = ()


class Drafting(NamedTuple):
    """Speculative decoding, since the engine process started."""

    drafted: int
    accepted: int
    length: int  # chosen for the last decode step
    acceptance: float  # of a recent drafted token, once those before it were accepted
    step_seconds: dict[tuple[int, int], float]  # by streams and batch size

    def after(self, earlier: "Drafting | None") -> "Drafting":
        """With an earlier process's counts added."""
        if not earlier:
            return self
        return self._replace(
            drafted=earlier.drafted + self.drafted, accepted=earlier.accepted + self.accepted
        )


class VramUse(NamedTuple):
    """Bytes on all devices together, by use."""

    weights: int = 0
    kv: int = 0
    buffers: int = 0
    cache: int = 0
    kv_tokens: int = 0  # that the KV cache has room for just now
    chunk_tokens: int = 0  # that the buffers have room for just now

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.buffers + self.cache


# To the engine: one Setup, then any number of Submit, Cancel, Peek and ChangeCache.


class Setup(NamedTuple):
    config: EngineConfig
    counters_fd: int
    report_routing: bool
    cache: CacheOverrides  # to be fitted to the placement
    limit_mib: int | None  # as in ChangeCache


class Progress(NamedTuple):
    """Of a long part of a load. Any number of them come before Ready."""

    task: str
    done_bytes: int
    total_bytes: int
    seconds: float

    @property
    def over(self) -> bool:
        return self.done_bytes >= self.total_bytes

    @property
    def fraction(self) -> float:
        return self.done_bytes / self.total_bytes

    def __str__(self) -> str:
        size, gibs = f"{self.total_bytes / GIB:.2f} GiB", self.done_bytes / GIB / self.seconds
        if self.over:
            return f"{self.task}: {size} in {self.seconds:.1f} s, at {gibs:.2f} GiB/s"
        return f"{self.task}: {self.fraction:.0%} of {size}, at {gibs:.2f} GiB/s"


class Submit(NamedTuple):
    id: int  # grows with each request, so it orders the queue
    generate: Generate
    submitted_at: float  # time.monotonic(), which processes share


class Cancel(NamedTuple):
    id: int


class ChangeCache(NamedTuple):
    overrides: CacheOverrides
    exact: bool  # a size that does not fit is refused; otherwise the largest that does is taken
    limit_mib: int | None  # what other models leave the cache when the context is full


class Peek:
    """Asks for a Snapshot."""


# From the engine: Ready or a UserError, then StepUpdates, a CacheStatus for each ChangeCache
# and a Snapshot for each Peek.


class CacheStatus(NamedTuple):
    settings: CacheSettings
    largest_mib: int
    checkpoint: CacheCheckpoint | None
    refusal: str | None
    shortfall: str | None = None  # why the cache is smaller than was wanted
    vram: VramUse | None = None


class Snapshot(NamedTuple):
    data: bytes


class Ready(NamedTuple):
    placement: Placement
    layout: Layout | None
    cache: CacheStatus


class StepUpdate(NamedTuple):
    events: list[tuple[int, Event]]  # by request id
    load: Load
    routing: list[Step | CacheCheckpoint]
    cache: CacheSettings  # under `value`, its share and its terms move by themselves
    drafting: Drafting | None = None
    vram: VramUse | None = None  # where it may have changed
