"""The chance that a drafted token is accepted, once those before it have been. Pure."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass

HALF_LIFE = 32  # steps
PRIOR = 0.8  # the chance to expect with no evidence
LEAST_EVIDENCE = 0.05  # tokens: as it fades below this, the chance returns to the prior
CONFIDENCES = (0.2, 0.4, 0.6, 0.8, 0.92)  # the edges of the bands
BAND_FADE = 0.99  # with each token of the band
MOST = 0.99


@dataclass
class _Ratio:
    part: float
    whole: float

    def fade(self, by: float) -> None:
        self.part, self.whole = self.part * by, self.whole * by

    def add(self, part: float, whole: float) -> None:
        self.part, self.whole = self.part + part, self.whole + whole


class Acceptance:
    """A head's confidence is its own probability for a token. How far to believe that is learnt."""

    def __init__(self) -> None:
        self._first, self._later = _Ratio(2 * PRIOR, 2), _Ratio(0, 0)
        middles = [(low + high) / 2 for low, high in zip((0, *CONFIDENCES), (*CONFIDENCES, 1), strict=True)]
        # By band: tokens accepted, over those that the usual chance foresaw. At first the head is believed.
        self._lifts = [_Ratio(4 * middle, 4 * PRIOR) for middle in middles]
        self._counts = [0.0] * len(middles)  # of recent first tokens

    @property
    def overall(self) -> float:
        part, whole = self._first.part + self._later.part, self._first.whole + self._later.whole
        return (part + LEAST_EVIDENCE * PRIOR) / (whole + LEAST_EVIDENCE)

    def chance(self, index: int, confidence: float | None = None) -> float:
        """For the token at that index of a draft."""
        usual = (self._first.part + LEAST_EVIDENCE * PRIOR) / (self._first.whole + LEAST_EVIDENCE)
        if index:
            usual = (self._later.part + usual) / (self._later.whole + 1)
        return usual if confidence is None else self._lifted(usual, bisect(CONFIDENCES, confidence))

    def first_chances(self) -> list[tuple[float, float]]:
        """Each that a first token has lately had, with how often."""
        usual, total = self.chance(0), sum(self._counts)
        return [
            (self._lifted(usual, band), count / total) for band, count in enumerate(self._counts) if count
        ]

    def fade(self) -> None:
        """Call it at each step."""
        self._first.fade(0.5 ** (1 / HALF_LIFE))
        self._later.fade(0.5 ** (1 / HALF_LIFE))

    def record(self, drafted: int, accepted: int, confidences: Sequence[float] = ()) -> None:
        """A guess that was dropped counts as its chance, or only the sure ones would be seen."""
        if confidences:
            self._counts = [count * BAND_FADE for count in self._counts]
            self._counts[bisect(CONFIDENCES, confidences[0])] += 1
        for index in range(min(accepted + 1, max(drafted, len(confidences)))):
            right = float(index < accepted) if index < drafted else self.chance(index, confidences[index])
            if index < min(drafted, len(confidences)):
                lift = self._lifts[bisect(CONFIDENCES, confidences[index])]
                lift.fade(BAND_FADE)
                lift.add(right, self.chance(index))
            (self._later if index else self._first).add(right, 1)

    def _lifted(self, usual: float, band: int) -> float:
        return min(usual * self._lifts[band].part / self._lifts[band].whole, max(usual, MOST))
