"""Where a prompt has images' embeddings in place of tokens, and the positions that follow from that."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

FILLER = 0  # the token that drafts see at each position of an image


class Segment(NamedTuple):
    """One run of embeddings. It shares a batch with nothing, and is reused whole or not at all."""

    start: int
    length: int
    positions: int  # fewer than `length` where positions have several axes
    image: int = 0  # of the request's
    piece: int = 0  # of that image's
    whole: bool = False  # it must be one batch

    @property
    def end(self) -> int:
        return self.start + self.length


class Segments:
    def __init__(self, segments: Sequence[Segment] = ()) -> None:
        self._all = segments
        self._ends = [each.end for each in segments]
        self._lags = [0, *accumulate(each.length - each.positions for each in segments)]

    def __bool__(self) -> bool:
        return bool(self._all)

    @property
    def edges(self) -> set[int]:
        return {*self._ends, *(each.start for each in self._all)}

    def at(self, index: int) -> Segment | None:
        segment = self._from(index)
        return segment if segment and segment.start <= index else None

    def position(self, length: int) -> int:
        """That of the token after this many. Within a segment, its positions are spread evenly."""
        if not self._all:
            return length
        lag = self._lags[bisect_right(self._ends, length)]
        if segment := self.at(length):
            return segment.start - lag + (length - segment.start) * segment.positions // segment.length
        return length - lag

    def floor(self, length: int) -> int:
        """The longest prefix within `length` that cuts no segment."""
        return segment.start if (segment := self.at(length)) else length

    def ceiling(self, length: int) -> int:
        return segment.end if (segment := self.at(length - 1)) else length

    def run(self, start: int, wanted: int) -> int:
        """How many of `wanted` tokens from `start` one batch takes. A whole segment may be more."""
        if not (segment := self._from(start)):
            return wanted
        if start < segment.start:
            return min(wanted, segment.start - start)
        return segment.length if segment.whole else min(wanted, segment.end - start)

    def text(self, tokens: Sequence[int]) -> list[int]:
        """The prompt's, less the segments."""
        return [token for token in tokens if token >= 0] if self._all else list(tokens)

    def by_position(self, tokens: list[int], start: int, end: int) -> list[int]:
        """A token for each position of tokens[start:end]."""
        result: list[int] = []
        while (segment := self._from(start)) and start < end and segment.start < end:
            first, last = max(start, segment.start), min(end, segment.end)
            result += tokens[start:first] + [FILLER] * (self.position(last) - self.position(first))
            start = last
        return result + tokens[start:end]

    def _from(self, index: int) -> Segment | None:
        """The first that ends after `index`."""
        found = bisect_right(self._ends, index)
        return self._all[found] if found < len(self._all) else None


NO_SEGMENTS = Segments()
