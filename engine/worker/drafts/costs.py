"""What a decode step costs, by the length of its drafts. Pure."""

import math

import numpy as np
from numpy.typing import NDArray

from expertd.engine.protocol.counters import MAX_CACHED_BATCH

# The logarithm of a step's time is a sum of terms: its level, and one for each doubling of a stream's tokens.
_DOUBLINGS = np.arange(math.ceil(math.log2(MAX_CACHED_BATCH)))
_GUESSES = np.array([0, *np.full(len(_DOUBLINGS), 0.25)])
_DOUBT = np.diag([100.0, *np.zeros(len(_DOUBLINGS))])  # the guesses' covariance
_DOUBT[1:, 1:] = 0.15**2 + 0.1**2 * np.minimum.outer(_DOUBLINGS, _DOUBLINGS)  # each is much like the last
_DRIFT = 6e-4 * _DOUBT  # in one step
_DRIFT[0, 0] = 0.015**2
_PROMPT_DRIFT = 0.3**2  # of the level: a prompt changes the text, the context and the cache
_FIRST_NOISE, _LEAST_NOISE, _NOISE_WEIGHT = 0.15**2, 0.02**2, 0.1
_OUTLIER = 2.5  # standard deviations
_AT_ONCE = 4  # steps of one size, since a filter's update takes as long as sampling a token
_MOST_BUILDS = 3  # in a row; from then on, building a graph is taken to be a part of each step


def _terms(length: float) -> NDArray[np.float64]:
    return np.array([1, *np.clip(math.log2(1 + length) - _DOUBLINGS, 0, 1)])


_BY_LENGTH = np.array([_terms(length) for length in range(MAX_CACHED_BATCH)])


class _Fit:
    """A Kalman filter. The level moves quickly, so steps of one length keep the others' costs up to date."""

    def __init__(self) -> None:
        self.by_length: list[float] = []
        self._guesses, self._doubt, self._noise = _GUESSES.copy(), _DOUBT.copy(), _FIRST_NOISE
        self._length, self._terms = -1.0, _terms(0)
        self._run: list[float] = []  # of steps of that length, those that are yet to be counted

    def add(self, length: float, seconds: float) -> None:
        changes = length != self._length
        if changes:
            self._update()
            self._length, self._terms = length, _terms(length)
        self._run.append(math.log(seconds))
        if changes or len(self._run) == _AT_ONCE:
            self._update()

    def unsettle(self) -> None:
        self._update()
        self._length, self._doubt[0, 0] = -1, max(self._doubt[0, 0], _PROMPT_DRIFT)

    def _update(self) -> None:
        if not (steps := len(self._run)):
            return
        self._doubt += steps * _DRIFT
        spread = self._doubt @ self._terms
        variance = float(self._terms @ spread) + self._noise / steps
        most = _OUTLIER * math.sqrt(variance)
        error = min(max(sum(self._run) / steps - float(self._terms @ self._guesses), -most), most)
        gain = spread / variance
        self._guesses += gain * error
        self._doubt -= gain[:, None] * spread
        self._noise = max(_LEAST_NOISE, self._noise * (1 + _NOISE_WEIGHT * (error**2 / variance - 1)))
        self.by_length, self._run = np.exp(np.maximum.accumulate(_BY_LENGTH @ self._guesses)).tolist(), []


class StepCosts:
    """The model's own part of a step: drafting is not in it."""

    def __init__(self) -> None:
        self._fits: dict[int, _Fit] = {}  # by streams
        self._builds = 0

    @property
    def timed_the_last(self) -> bool:
        return not 0 < self._builds <= _MOST_BUILDS

    def by_length(self, streams: int) -> list[float]:
        """Seconds, with a draft of that length in each stream. Empty until a step has been timed."""
        return self._fits[streams].by_length if streams in self._fits else []

    def record(self, streams: int, drafted: int, seconds: float, *, built: bool = False) -> None:
        """A step that `built` a graph says little of the next of its size."""
        self._builds = self._builds + 1 if built else 0
        if self.timed_the_last and seconds > 0:  # the timing mode's clock can step back
            if streams not in self._fits:
                self._fits[streams] = _Fit()
            self._fits[streams].add(drafted / streams, seconds)

    def note_prompt(self) -> None:
        self._builds = 0
        for fit in self._fits.values():
            fit.unsettle()
