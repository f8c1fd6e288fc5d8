"""How many tokens to draft, from what drafts have yielded and what steps have cost. Pure."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

HALF_LIFE = 32  # steps
PRIOR = 0.8  # the acceptance to expect with no evidence; it weighs as much as one token
TRIAL_EVERY = 32  # steps
LEAST_WEIGHT = 0.2  # of a new measurement in a step's cost
# Only the graphs of the last few batch sizes are kept, so lengths are few and change seldom.
RUNGS = (0, 1, 2, 3, 7, 15)
WORTH_A_CHANGE = 1.02


def rung_below(found: int, wanted: int) -> int:
    """How much to use of a draft that may have come out short."""
    return wanted if found >= wanted else max(rung for rung in RUNGS if rung <= found)


class _Cost(NamedTuple):
    seconds: float
    step: int  # when it was last measured


class DraftLength:
    """Picks the length that should yield the most tokens a second.

    Evidence of acceptance fades, so drafts that stopped paying are tried again now and then.
    """

    def __init__(self) -> None:
        self._accepted = self._rejected = 0.0
        self._costs: dict[int, dict[int, _Cost]] = defaultdict(dict)  # by streams, then by batch size
        self._step = 0
        self._usual = 0  # the last length that was no trial

    @property
    def acceptance(self) -> float:
        """The chance that a drafted token is accepted, once those before it have been."""
        return (self._accepted + PRIOR) / (self._accepted + self._rejected + 1)

    @property
    def step_seconds(self) -> dict[tuple[int, int], float]:
        """By streams and batch size."""
        return {(n, size): cost.seconds for n, costs in self._costs.items() for size, cost in costs.items()}

    def choose(self, streams: int, limit: int) -> int:
        """The length for each stream, from 0 to `limit`."""
        costs = self._costs[streams]
        if streams not in costs:
            return 0
        lengths, sizes = [*(rung for rung in RUNGS if rung < limit), limit], sorted(costs)
        rungs = np.array(lengths)
        # A batch larger than any so far is taken to cost no more, so it gets measured.
        seconds = np.interp(streams * (1 + rungs), sizes, [costs[size].seconds for size in sizes])
        speeds = np.cumsum(self.acceptance ** np.arange(limit + 1))[rungs] / seconds
        best = int(np.argmax(speeds * np.where(rungs == self._usual, WORTH_A_CHANGE, 1)))
        trial, since = divmod(self._step, TRIAL_EVERY)
        # Costs drift with the context and the cache, and only a length that is used is measured.
        return lengths[best if since else (0, min(best + 1, len(lengths) - 1), max(best - 1, 0))[trial % 3]]

    def record(self, outcomes: list[tuple[int, int]], seconds: float) -> None:
        """One decode step, drafting included: the tokens drafted and accepted for each stream."""
        if self._step % TRIAL_EVERY:
            self._usual = max(drafted for drafted, _ in outcomes)
        self._step += 1
        fade = 0.5 ** (1 / HALF_LIFE)
        self._accepted = fade * self._accepted + sum(accepted for _, accepted in outcomes)
        self._rejected = fade * self._rejected + sum(accepted < drafted for drafted, accepted in outcomes)

        costs, size = self._costs[len(outcomes)], sum(1 + drafted for drafted, _ in outcomes)
        old = costs.get(size, _Cost(seconds, self._step))
        weight = max(LEAST_WEIGHT, 1 - fade ** (self._step - old.step))
        costs[size] = _Cost(old.seconds + weight * (seconds - old.seconds), self._step)
