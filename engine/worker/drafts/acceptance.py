"""The chance that a drafted token is accepted, once those before it have been. Pure."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass

FADE = 0.5 ** (1 / 32)  # with each step
LEAST_EVIDENCE = 0.05  # tokens: as it fades below this, a source is believed again
LIKE_FIRST = 5  # tokens' worth of evidence that a draft's later guesses are as good as its first
EDGES = (0.2, 0.4, 0.6, 0.8, 0.92)  # of the bands of confidence
BELIEFS = (0.1, 0.3, 0.5, 0.7, 0.85, 0.9, 0.8)  # by band at first; the last is for a token with no confidence
BELIEF_FADE, COUNT_FADE = 0.99, 0.95  # with each token
MOST = 0.99


@dataclass
class _Ratio:
    part: float
    whole: float

    def add(self, part: float, whole: float, fade: float = 1) -> None:
        self.part, self.whole = self.part * fade + part, self.whole * fade + whole


def _band(confidence: float | None) -> int:
    return len(BELIEFS) - 1 if confidence is None else bisect(EDGES, confidence)


class Acceptance:
    """A head's confidence is its own probability for a token. A token's chance is the product of two factors.

    The belief in its band of confidence is learnt slowly. The trust in the source follows the text: it is
    the tokens lately accepted, over those that the beliefs foresaw. A draft's first token has its own.
    """

    def __init__(self) -> None:
        self._beliefs = [_Ratio(4 * belief, 4) for belief in BELIEFS]
        self._trusts = _Ratio(3, 3), _Ratio(0, 0)
        self._counts = {_band(None): 1e-3}, {_band(None): 1e-3}  # of recent guesses, by band
        self._checked = _Ratio(0, 0)

    @property
    def overall(self) -> float:
        """Of the tokens that were lately checked."""
        return (self._checked.part + LEAST_EVIDENCE * BELIEFS[-1]) / (self._checked.whole + LEAST_EVIDENCE)

    def chance(self, index: int, confidence: float) -> float:
        """For the token at that index of a draft."""
        return self._chance(self._trust(index), _band(confidence))

    def chances(self, index: int) -> list[tuple[float, float]]:
        """Each that a guess at that index has lately had, with how often."""
        trust, counts = self._trust(index), self._counts[index > 0]
        total = sum(counts.values())
        return [(self._chance(trust, band), count / total) for band, count in counts.items()]

    def usual(self, index: int) -> float:
        """For a token that is yet to be guessed."""
        return sum(chance * part for chance, part in self.chances(index))

    def fade(self) -> None:
        """Call it at each step."""
        for ratio in (*self._trusts, self._checked):
            ratio.add(0, 0, FADE)

    def record(self, drafted: int, accepted: int, confidences: Sequence[float] = ()) -> None:
        """The confidences may go on beyond the draft, with a guess that was dropped."""
        for index in range(min(accepted + 1, max(drafted, len(confidences)))):
            band, counts = _band(confidences[index] if confidences else None), self._counts[index > 0]
            counts.update({each: count * COUNT_FADE for each, count in counts.items()})
            counts[band] = counts.get(band, 0) + 1
            if index < drafted:
                right, belief, trust = index < accepted, self._beliefs[band], self._trust(index)
                self._trusts[index > 0].add(right, belief.part / belief.whole)
                self._checked.add(right, 1)
                if confidences:
                    belief.add(right, trust, BELIEF_FADE)

    def _trust(self, index: int) -> float:
        first, later = self._trusts
        trust = (first.part + LEAST_EVIDENCE) / (first.whole + LEAST_EVIDENCE)
        return (later.part + LIKE_FIRST * trust) / (later.whole + LIKE_FIRST) if index else trust

    def _chance(self, trust: float, band: int) -> float:
        return min(trust * self._beliefs[band].part / self._beliefs[band].whole, MOST)
