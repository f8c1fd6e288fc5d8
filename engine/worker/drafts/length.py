"""How many tokens to draft, from what drafts have yielded and what steps have cost. Pure."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from expertd.engine.worker.drafts.acceptance import Acceptance
from expertd.engine.worker.drafts.costs import StepCosts

TRIAL_PART = 0.005  # of the time, which trials may be expected to lose
MOST_SAVED = 1.5  # steps' time that is put by for trials, as it is at the start
TRIAL_GAP = 12  # steps; the first few come sooner
REST = 6  # steps with no draft, before the choice is made again
TIMED_DRAFTS = 8


class Plan(NamedTuple):
    """For one step. A price is a time, in the tokens that a stream would otherwise get in it."""

    length: int
    prices: Sequence[float] = ()  # of the step, by length; none where the length is settled
    guess_price: float = 0


class DraftLength:
    """For one source of drafts, it picks the length that should yield the most tokens a second.

    Only a length that is used is measured, so others are tried now and then, the dearer the less often.
    """

    def __init__(self, costs: StepCosts, shortest: int = 0, *, by_token: bool = True) -> None:
        """A source that does not guess `by_token` takes as long for a draft of any length."""
        self.acceptance = Acceptance()
        self._costs, self._shortest, self._by_token = costs, max(shortest, 1), by_token
        self._guess_seconds: dict[int, deque[float]] = defaultdict(lambda: deque([0], TIMED_DRAFTS))
        self._saved, self._trials, self._since_trial = MOST_SAVED, 0, 0
        self._tried, self._resting = -1, 0  # the last trial's length; steps

    def plan(self, streams: int, limit: int) -> Plan:
        """The length for each stream is from 0 to `limit`."""
        self._saved = min(self._saved + TRIAL_PART, MOST_SAVED)
        self._since_trial += 1
        self._resting -= 1
        checks = self._costs.by_length(streams)[: limit + 1]
        if self._resting >= 0 or limit < self._shortest or not checks:
            return Plan(0)
        timed = sorted(self._guess_seconds[streams])
        guess = timed[len(timed) // 4]  # a source that has rested is slow to start
        seconds = {
            length: checks[length] + guess * (length if self._by_token else length > 0)
            for length in (0, *range(self._shortest, limit + 1))
        }
        tokens = [1 + each for each in self._yields(self.acceptance.usual(0), limit)]
        best = max(seconds, key=lambda length: tokens[length] / seconds[length])
        speed = tokens[best] / seconds[best]
        losses = {length: (seconds[length] - tokens[length] / speed) / seconds[best] for length in seconds}
        if (trial := self._trial(best, losses)) is not None:
            return Plan(trial)
        plan = Plan(best, [speed * each for each in checks], speed * guess)
        if best or self._sure_guesses_pay(plan):
            return plan._replace(length=best or self._shortest)
        self._resting = REST
        return plan

    def judge(self, plan: Plan, confidences: Sequence[float]) -> int:
        """How long a draft should be, now that these are its guesses: one less drops the last of them."""
        if not plan.prices:
            return plan.length
        chance, kept = 1.0, len(confidences) - 1
        for index, confidence in enumerate(confidences):
            chance *= self.acceptance.chance(index, confidence)
        gains = self._gains(plan, kept, chance)
        return max(gains, key=gains.__getitem__)

    def time(self, streams: int, guesses: int, seconds: float) -> None:
        """Of drafting so many tokens for each stream."""
        self._guess_seconds[streams].append(max(seconds, 0) / (max(guesses, 1) if self._by_token else 1))

    def _yields(self, chance: float, most: int) -> list[float]:
        """The tokens to expect from 0 to `most` guesses, of which the first has this chance."""
        later, tokens = self.acceptance.usual(1), [0.0]
        for _ in range(most):
            tokens.append(tokens[-1] + chance)
            chance *= later
        return tokens

    def _gains(self, plan: Plan, kept: int, chance: float) -> dict[int, float]:
        """By length, over stopping at `kept`. The next guess is paid for, and has this chance."""
        gains = {
            kept + more: tokens
            - plan.prices[kept + more]
            + plan.prices[kept]
            - max(more - 1, 0) * plan.guess_price
            for more, tokens in enumerate(self._yields(chance, len(plan.prices) - 1 - kept))
        }
        return {length: gain for length, gain in gains.items() if not 0 < length < self._shortest}

    def _sure_guesses_pay(self, plan: Plan) -> bool:
        """A source that is often wrong may still know when it is right."""
        chances = self.acceptance.chances(0)
        gain = sum(part * max(self._gains(plan, 0, chance).values()) for chance, part in chances)
        return gain > plan.guess_price

    def _trial(self, best: int, losses: dict[int, float]) -> int | None:
        """In turn: no draft, twice the tokens, and half. With no draft, the cheapest one.

        A trial that was not timed is made again.
        """
        if self._since_trial == 1 and not self._costs.timed_the_last and self._tried in losses:
            self._saved, self._since_trial = max(self._saved - losses[self._tried], 0), 0
            return self._tried
        if self._since_trial <= min(2 * self._trials + 1, TRIAL_GAP):
            return None
        others = (0, min(2 * best + 1, max(losses)), (best - 1) // 2)
        lengths = [length for length in others if length != best and length in losses]
        trial = (
            lengths[self._trials % len(lengths)] if best else min(losses.keys() - {0}, key=losses.__getitem__)
        )
        if losses[trial] > self._saved and self._saved < MOST_SAVED:
            return None
        self._saved = max(self._saved - losses[trial], 0)
        self._trials, self._since_trial, self._tried = self._trials + 1, 0, trial
        return trial
