"""What a decode step costs, by the length of its drafts. Pure."""

import math
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from expertd.engine.protocol.counters import MAX_CACHED_BATCH

# The logarithm of a step's time is a sum of terms: its level, one for building a graph, and one for each
# doubling of a stream's tokens. Their guesses, and how far each may be off, are in the same unit.
_DOUBLINGS = np.arange(math.ceil(math.log2(MAX_CACHED_BATCH)))
_GUESSES = np.array([0, 0, *np.full(len(_DOUBLINGS), 0.25)])
_DOUBT = np.diag(np.array([10, 0.3, *np.zeros(len(_DOUBLINGS))]) ** 2)
_DOUBT[2:, 2:] = 0.2**2 + 0.1**2 * np.minimum.outer(_DOUBLINGS, _DOUBLINGS)  # each is much like the last
_DRIFT = 4e-4 * _DOUBT  # in one step
_DRIFT[0, 0] = 0.02**2
_PROMPT_DRIFT = 0.3**2  # of the level: a prompt changes the text, the context and the cache
_LEAST_NOISE = 0.02**2
_NOISE_WEIGHT = 0.05
_OUTLIER = 3  # standard deviations


def _terms(length: float, built: bool = False) -> list[float]:
    doublings = math.log2(1 + length)
    return [1, built, *(min(max(doublings - each, 0), 1) for each in range(len(_DOUBLINGS)))]


_BY_LENGTH = np.array([_terms(length) for length in range(MAX_CACHED_BATCH)])


class _Fit:
    """A Kalman filter. The level moves quickly, so steps of one length keep the others' costs up to date."""

    def __init__(self) -> None:
        self.guesses, self.doubt = _GUESSES.copy(), _DOUBT.copy()
        self._noise = 0.15**2

    def add(self, terms: NDArray[np.float64], measured: float) -> None:
        self.doubt += _DRIFT
        spread = self.doubt @ terms
        unsure = float(terms @ spread)
        variance = unsure + self._noise
        most = _OUTLIER * math.sqrt(variance)
        error = min(max(measured - float(terms @ self.guesses), -most), most)
        gain = spread / variance
        self.guesses += gain * error
        self.doubt -= gain[:, None] * spread
        self._noise = max(_LEAST_NOISE, self._noise * (1 + _NOISE_WEIGHT * (error**2 / variance - 1)))


class StepCosts:
    """The model's own part of a step: drafting is not in it."""

    def __init__(self) -> None:
        self._fits: dict[int, _Fit] = defaultdict(_Fit)  # by streams

    def by_length(self, streams: int) -> list[float]:
        """Seconds, with a draft of that length in each stream. Empty until a step has been timed."""
        return np.exp(_BY_LENGTH @ self._fits[streams].guesses).tolist() if streams in self._fits else []

    def record(self, streams: int, drafted: int, seconds: float, *, built: bool = False) -> None:
        """A step that `built` a graph took longer than the next of its size will."""
        self._fits[streams].add(np.array(_terms(drafted / streams, built)), math.log(seconds))

    def note_prompt(self) -> None:
        for fit in self._fits.values():
            fit.doubt[0, 0] = max(fit.doubt[0, 0], _PROMPT_DRIFT)
