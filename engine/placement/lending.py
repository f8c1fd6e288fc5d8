"""When the KV cache and the compute buffers take the expert cache's memory, and when they give it back."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from expertd.engine.placement.prefill import MISS_EXPONENT
from expertd.engine.protocol.placement import round_up

USUAL_CHUNK = 1024  # tokens: three of four of a coding agent's turns add no more
REPLY_TOKENS = 250  # about the median of a coding agent's replies
LASTING_TOKENS = 4 * REPLY_TOKENS  # until the next long prompt gains by memory that was lost for good
HALF_COVERAGE = 2.5  # in real routing, a batch uses half of the experts at this many choices for each
LAYER_SECONDS = 0.5e-3  # of a move, to lay out each layer's graph again
UPLOADED_AGAIN = 1 / 3  # of a cache that changes size: one of its three banks makes room for the others
DEVICE_SPEED = 8e12  # bytes of experts that a card applies in a second of prefill, counted for each token
PINNING_SECONDS = 0.3e-9  # for each byte of the host's compute buffer


class Sizes(NamedTuple):
    cells: int  # of the KV cache
    chunk: int  # tokens in the largest batch
    lookahead: bool = False  # memory for uploading a layer's experts while the one before computes


class Outlook(NamedTuple):
    """What some sizes would mean, in bytes."""

    cache: float  # what the cache would have; below 0 where they do not fit even without it
    host_buffers: int


@dataclass(frozen=True)
class UploadCosts:
    """Estimates in seconds, for a cache of some bytes. They count uploads, which are what memory saves."""

    n_layer: int
    all_bytes: int  # of the experts on the host
    token_bytes: int  # of those that one token uses
    link: float  # bytes a second
    pipeline_from: int  # tokens in a batch

    def batch(self, tokens: int, cache: float, lookahead: bool) -> float:
        """What the device waits for its experts."""
        whole = self._uncached(cache) * self.all_bytes / self.link
        if lookahead and tokens >= self.pipeline_from:
            return max(0.0, whole - tokens * self.token_bytes / DEVICE_SPEED)
        choices = tokens * self.token_bytes / self.all_bytes
        return whole * choices / (choices + HALF_COVERAGE)

    def prompts(self, stages: tuple[int, ...], chunk: int, cache: float, lookahead: bool) -> float:
        full = self.batch(chunk, cache, lookahead)
        return sum(tokens // chunk * full + self.batch(tokens % chunk, cache, lookahead) for tokens in stages)

    def decode(self, tokens: int, cache: float) -> float:
        """The CPU takes about half of the misses."""
        return tokens * self._uncached(cache) ** MISS_EXPONENT * self.token_bytes / self.link / 2

    def move(self, before: Outlook, after: Outlook) -> float:
        kept = min(before.cache, after.cache)
        uploaded = after.cache - kept + UPLOADED_AGAIN * kept * (before.cache != after.cache)
        return self.n_layer * LAYER_SECONDS + uploaded / self.link + after.host_buffers * PINNING_SECONDS

    def _uncached(self, cache: float) -> float:
        return max(0.0, 1 - cache / self.all_bytes)


@dataclass(frozen=True)
class Lending:
    least: Sizes  # at rest
    most: Sizes
    step: int  # cells; 0 where the KV cache has one size
    costs: UploadCosts | None  # None where there are no experts to cache
    outlook: Callable[[Sizes], Outlook]
    lost: Callable[[Sizes], float]  # bytes of the cache at rest, which the backend keeps as scratch memory

    def may_borrow(self, tokens: int) -> bool:
        """Whether a batch of this size has a use for more than the buffers at rest."""
        return bool(self.costs) and (
            min(tokens, self.most.chunk) > self.least.chunk or self._pipelines(tokens)
        )

    def for_prompts(
        self, held: Sizes, cells: int, stages: tuple[int, ...], largest: int, cache_keeps: float
    ) -> Sizes:
        """The sizes that get through the prompts soonest, and back to rest after them.

        Each stage is tokens that may share a batch. No batch has more than `largest`.
        """
        rest = self._rest(held, cells)
        longest = min(max(stages), largest, self.most.chunk)
        if not self.costs or not self.may_borrow(longest):
            return held if cells <= held.cells else rest
        if cells <= held.cells and longest <= held.chunk and held.lookahead >= self._pipelines(longest):
            return held
        costs, at_rest = self.costs, self.outlook(rest)

        def seconds(sizes: Sizes) -> float:
            then = self.outlook(sizes)
            there = costs.move(self.outlook(held), then) * (sizes != held)
            kept = costs.decode(REPLY_TOKENS, then.cache) - costs.decode(REPLY_TOKENS, at_rest.cache)
            left = at_rest.cache - self.lost(sizes)
            lasting = costs.decode(LASTING_TOKENS, left) - costs.decode(LASTING_TOKENS, at_rest.cache)
            back = min(costs.move(then, at_rest), kept) + lasting
            return (
                there + costs.prompts(stages, min(sizes.chunk, largest), then.cache, sizes.lookahead) + back
            )

        options = [held] * (cells <= held.cells) + [rest]
        for lookahead in {False, self._pipelines(longest)}:
            like = rest._replace(chunk=max(round_up(longest), rest.chunk), lookahead=lookahead)
            options += self._even_chunks(like, max(stages), min(cache_keeps, at_rest.cache))
        return min(options, key=seconds)

    def for_replies(self, held: Sizes, cells: int, steps: int) -> Sizes:
        """With no prompt to serve. What is not needed goes back once keeping it costs more than two moves.

        A prompt last used it `steps` decode steps ago, and a reply's worth are taken to follow.
        """
        rest = self._rest(held, cells)
        if rest == held or cells > held.cells or not self.costs:
            return rest
        usual = rest._replace(chunk=max(rest.chunk, min(held.chunk, USUAL_CHUNK)))
        wanted = rest if self._should_return(usual, rest, steps) else usual
        return wanted if self._should_return(held, wanted, steps) else held

    def _should_return(self, held: Sizes, rest: Sizes, steps: int) -> bool:
        assert self.costs
        now, then, tokens = self.outlook(held), self.outlook(rest), steps + REPLY_TOKENS
        gain = self.costs.decode(tokens, now.cache) - self.costs.decode(tokens, then.cache)
        return now.cache == then.cache or gain > self.costs.move(now, then) + self.costs.move(then, now)

    def _rest(self, held: Sizes, cells: int) -> Sizes:
        """The KV cache gets half a step to spare, and shrinks only by two steps or more."""
        if not self.step:
            return self.least
        wanted = min(max(round_up(cells + self.step // 2, self.step), self.least.cells), self.most.cells)
        stays = cells <= held.cells <= wanted + self.step
        return Sizes(held.cells if stays else wanted, self.least.chunk)

    def _pipelines(self, tokens: int) -> bool:
        return bool(self.costs and self.most.lookahead and tokens >= self.costs.pipeline_from)

    def _even_chunks(self, largest: Sizes, tokens: int, cache_keeps: float) -> list[Sizes]:
        """Those that cut the tokens evenly into the fewest batches that fit, or into one or two more."""

        def even(batches: int) -> Sizes:
            chunk = min(max(round_up(ceil(tokens / batches)), self.least.chunk), self.most.chunk)
            return largest._replace(chunk=chunk)

        def fits(batches: int) -> bool:
            return self.outlook(even(batches)).cache >= cache_keeps

        counts = range(ceil(tokens / largest.chunk), ceil(tokens / self.least.chunk) + 1)
        first = 0 if fits(counts[0]) else bisect_left(counts, True, key=fits)
        return [even(batches) for batches in counts[first : first + 3]]
