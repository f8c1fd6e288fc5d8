"""When the KV cache and the compute buffers take the expert cache's memory, and when they give it back."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from expertd.engine.placement.allocation import Allocation
from expertd.engine.placement.costs import Costs
from expertd.engine.protocol.placement import round_up

USUAL_CHUNK = 1024  # tokens: three of four of a coding agent's turns add no more
REPLY_TOKENS = 250  # about the median of a coding agent's replies
LASTING_TOKENS = 4 * REPLY_TOKENS  # until the next long prompt gains by memory that was lost for good


class Sizes(NamedTuple):
    cells: int  # of the KV cache
    chunk: int  # tokens in the largest batch
    lookahead: bool = False  # memory for uploading a layer's experts while the one before computes


@dataclass(frozen=True)
class Lending:
    least: Sizes  # at rest
    most: Sizes
    step: int  # cells; 0 where the KV cache has one size
    costs: Costs | None  # None where there are no experts to cache
    divide: Callable[[Sizes, Sizes | None], Allocation]  # beside the first, after batches at the second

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
        costs, now, at_rest = self.costs, self._cache(held), self._cache(rest)

        def seconds(sizes: Sizes) -> float:
            then, left = self._cache(sizes), self.divide(rest, sizes).cache  # the scratch memory stays
            there = costs.move(now, then) * (sizes != held)
            kept = costs.decode(REPLY_TOKENS, then) - costs.decode(REPLY_TOKENS, at_rest)
            lasting = costs.decode(LASTING_TOKENS, left) - costs.decode(LASTING_TOKENS, at_rest)
            back = min(costs.move(then, at_rest), kept) + lasting
            return there + costs.prompts(stages, min(sizes.chunk, largest), then, sizes.lookahead) + back

        options = [held] * (cells <= held.cells) + [rest]
        for lookahead in {False, self._pipelines(longest)}:
            like = rest._replace(chunk=max(round_up(longest), rest.chunk), lookahead=lookahead)
            options += self._even_chunks(like, max(stages), min(cache_keeps, at_rest))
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
        now, then, tokens = self._cache(held), self._cache(rest), steps + REPLY_TOKENS
        gain = self.costs.decode(tokens, now) - self.costs.decode(tokens, then)
        return now == then or gain > self.costs.move(now, then) + self.costs.move(then, now)

    def _cache(self, sizes: Sizes) -> float:
        return self.divide(sizes, None).cache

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
            return self.divide(even(batches), None).room >= cache_keeps

        counts = range(ceil(tokens / largest.chunk), ceil(tokens / self.least.chunk) + 1)
        first = 0 if fits(counts[0]) else bisect_left(counts, True, key=fits)
        return [even(batches) for batches in counts[first : first + 3]]
