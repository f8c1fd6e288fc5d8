"""When the KV cache and the compute buffers take the expert cache's memory, and when they give it back."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, sqrt
from typing import NamedTuple

from expertd.engine.placement.allocation import Allocation
from expertd.engine.placement.costs import Costs
from expertd.engine.protocol.placement import round_up

REPLY_TOKENS = 250  # about the median of a coding agent's replies
TURN_TOKENS = 2000  # about the mean of what each of its turns adds
LASTING_TOKENS = 4 * REPLY_TOKENS  # until the next long prompt gains by memory that was lost for good
BATCHES_AT_REST = 2  # with no experts to upload, a prompt of so few gains less than two moves cost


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
        if not self.costs:
            return self.most.chunk > self.least.chunk and tokens > BATCHES_AT_REST * self.least.chunk
        return min(tokens, self.most.chunk) > self.least.chunk or self._pipelines(tokens)

    def for_prompts(
        self, held: Sizes, cells: int, stages: tuple[int, ...], largest: int, cache_keeps: float
    ) -> Sizes:
        """The sizes that get through the prompts soonest, and back to rest after them.

        Each stage is tokens that may share a batch. No batch has more than `largest`.
        """
        rest = self._with_cells(held.cells) if cells <= held.cells else self._grown(held, cells)
        longest = min(max(stages), largest, self.most.chunk)
        if not self.may_borrow(longest):
            return held if cells <= held.cells else rest
        if cells <= held.cells and longest <= held.chunk and held.lookahead >= self._pipelines(longest):
            return held
        options = [held] * (cells <= held.cells) + [rest]
        like = rest._replace(chunk=max(round_up(longest), rest.chunk))
        if not self.costs:  # nothing else has a use for the memory
            options += self._even_chunks(like, max(stages), 0)[:1]
            return min(options, key=lambda sizes: ceil(max(stages) / min(sizes.chunk, largest)))
        costs, now, at_rest = self.costs, self._cache(held), self._cache(rest)

        def seconds(sizes: Sizes) -> float:
            then, left = self._cache(sizes), self.divide(rest, sizes).cache  # the scratch memory stays
            moves = costs.move_seconds * ((sizes != held) + (sizes != rest)) + costs.refill(
                min(now, costs.filled) - then
            )
            lasting = costs.decode(LASTING_TOKENS, left) - costs.decode(LASTING_TOKENS, at_rest)
            return costs.prompts(stages, min(sizes.chunk, largest), then, sizes.lookahead) + moves + lasting

        for lookahead in {False, self._pipelines(longest)}:
            like = like._replace(lookahead=lookahead)
            options += self._even_chunks(like, max(stages), min(cache_keeps, at_rest))
        return min(options, key=seconds)

    def for_replies(self, held: Sizes, cells: int, steps: int) -> Sizes:
        """With no prompt to serve. A loan goes back at once, and spare cells once that pays for two moves.

        The last prompt was `steps` decode steps ago, and a reply's worth are taken to follow.
        """
        if cells > held.cells:
            return self._grown(held, cells)
        kept, rest = self._with_cells(held.cells), self._with_spare(cells)
        if held.cells <= rest.cells + self.step:  # it shrinks only by two steps or more
            return kept
        if not self.costs:
            return rest
        now, then, tokens = self._cache(kept), self._cache(rest), steps + REPLY_TOKENS
        gain = self.costs.decode(tokens, now) - self.costs.decode(tokens, then)
        return rest if now == then or gain > 2 * self.costs.resize(now) else kept

    def _cache(self, sizes: Sizes) -> float:
        return self.divide(sizes, None).cache

    def _with_cells(self, cells: int) -> Sizes:
        return Sizes(min(max(cells, self.least.cells), self.most.cells), self.least.chunk)

    def _with_spare(self, cells: int) -> Sizes:
        return self._with_cells(round_up(cells + self.step // 2, self.step)) if self.step else self.least

    def _grown(self, held: Sizes, cells: int) -> Sizes:
        """By more steps at once where a growth costs much, and the cache misses its memory little."""
        grown, costs = self._with_spare(cells), self.costs
        if not costs or (now := self._cache(self._with_cells(held.cells))) <= (then := self._cache(grown)):
            return grown
        cell_seconds = (costs.decode(REPLY_TOKENS, then) - costs.decode(REPLY_TOKENS, now)) / (
            grown.cells - held.cells
        )
        if cell_seconds <= 0 or then <= 0:
            return grown
        # A turn pays for its part of a growth, and for half of the spare cells. This many make the sum least.
        best = sqrt(2 * costs.resize(then) * min(TURN_TOKENS, self.step / 2) / cell_seconds)
        larger = self._with_cells(grown.cells + max(0, int(best / self.step) - 1) * self.step)
        return larger if self._cache(larger) > then / 2 else grown

    def _splits(self, tokens: int) -> bool:
        return bool(self.costs and tokens < self.costs.pipeline_from)

    def _pipelines(self, tokens: int) -> bool:
        return self.most.lookahead and not self._splits(tokens)

    def _even_chunks(self, largest: Sizes, tokens: int, cache_keeps: float) -> list[Sizes]:
        """Those that cut the tokens evenly into the fewest batches that fit, or into one or two more."""

        def even(batches: int) -> Sizes:
            exact = ceil(tokens / batches)
            # Rounding must not take it to a size that has the experts copied into its buffers.
            chunk = round_up(exact) if self._splits(round_up(exact)) == self._splits(exact) else exact
            chunk = min(max(chunk, self.least.chunk), self.most.chunk)
            return Sizes(largest.cells, chunk, largest.lookahead and not self._splits(chunk))

        def fits(batches: int) -> bool:
            return self.divide(even(batches), None).room >= cache_keeps

        counts = range(ceil(tokens / largest.chunk), ceil(tokens / self.least.chunk) + 1)
        first = 0 if fits(counts[0]) else bisect_left(counts, True, key=fits)
        return [even(batches) for batches in counts[first : first + 3]]
