import random

import pytest

from expertd.engine.worker.drafts.acceptance import Acceptance
from expertd.engine.worker.drafts.costs import StepCosts
from expertd.engine.worker.drafts.length import DraftLength

LIMIT = 15


class Decoder:
    """Steps whose times are noisy, and a head whose guesses each take `guess` of a plain step."""

    def __init__(self, streams=1, limit=LIMIT, guess=0.0, shortest=0, seed=0):
        self.costs, self.rng = StepCosts(), random.Random(seed)
        self.lengths = DraftLength(self.costs, shortest)
        self.streams, self.limit, self.guess = streams, limit, guess
        self.drafted, self.guesses = [], 0

    def run(self, steps, chances, per_token, level=1.0, knows=False):
        """Tokens a second, as a multiple of the speed with no drafts. Each token has one of the `chances`."""
        tokens = seconds = 0.0
        for _ in range(steps):
            plan = self.lengths.plan(self.streams, self.limit)
            assert 0 <= plan.length <= self.limit
            self.lengths.acceptance.fade()
            drafts = [self.draft(plan, chances, knows) for _ in range(self.streams)]
            guesses, drafted = max(len(each[2]) for each in drafts), sum(each[0] for each in drafts)
            for each in drafts:
                self.lengths.acceptance.record(*each)
            if guesses:
                self.lengths.time(self.streams, guesses, level * self.guess * guesses)
            cost = 1 + per_token * drafted / self.streams
            self.costs.record(self.streams, drafted, level * cost * self.rng.uniform(0.8, 1.2))
            self.drafted.append(drafted)
            self.guesses += guesses
            tokens += 1 + sum(each[1] for each in drafts) / self.streams
            seconds += cost + self.guess * guesses
        return tokens / seconds

    def draft(self, plan, chances, knows):
        """A head that does not know its chances is always sure."""
        length, rights, confidences = plan.length, [], []
        while len(confidences) < length:
            rights.append(self.rng.random() < (chance := self.rng.choice(chances)))
            confidences.append(chance if knows else 1.0)
            length = self.lengths.judge(plan, confidences)
        return length, [*rights[:length], False].index(False), confidences


def best_fixed(acceptance, per_token, limit=LIMIT):
    return max(sum(acceptance**i for i in range(n + 1)) / (1 + per_token * n) for n in range(limit + 1))


@pytest.mark.parametrize(("per_token", "streams"), [(0.02, 1), (0.2, 1), (0.2, 4), (0.6, 1), (0.6, 4)])
@pytest.mark.parametrize("acceptance", [0.5, 0.8, 0.97])
def test_it_comes_near_the_best_fixed_length(acceptance, per_token, streams):
    speed = Decoder(streams).run(600, [acceptance], per_token)
    assert speed > 0.93 * best_fixed(acceptance, per_token)


@pytest.mark.parametrize(("acceptance", "per_token"), [(0.85, 0.15), (0.85, 0.4), (0.65, 0.3)])
def test_it_settles_within_the_first_reply(acceptance, per_token):
    speeds = [Decoder(limit=3, guess=0.08, seed=seed).run(40, [acceptance], per_token) for seed in range(20)]
    assert sum(speeds) / len(speeds) > 0.93 * best_fixed(acceptance, per_token + 0.08, 3)


@pytest.mark.parametrize(("acceptance", "per_token"), [(0, 0.05), (0, 0.3), (0, 0.7), (0.2, 0.7), (1, 1.5)])
def test_drafts_that_do_not_pay_cost_under_two_percent_and_the_head_rests(acceptance, per_token):
    decoder = Decoder(limit=3, guess=0.1)
    assert decoder.run(1500, [acceptance], per_token) > 0.98
    assert decoder.guesses < 150


def test_it_drafts_again_when_the_text_turns_predictable():
    decoder = Decoder()
    decoder.run(500, [0], 0.5)
    decoder.run(100, [1], 0.5)
    assert decoder.run(100, [1], 0.5) > 0.9 * best_fixed(1, 0.5)


def test_it_drafts_again_when_large_batches_get_cheap():
    decoder = Decoder()
    decoder.run(500, [0.9], 1.5)
    decoder.run(500, [0.9], 0.1)
    assert decoder.run(500, [0.9], 0.1) > 0.85 * best_fixed(0.9, 0.1)


def test_steps_that_all_get_slower_do_not_turn_it_from_the_best_length():
    decoder = Decoder(limit=3)
    decoder.run(200, [0.9], 0.3)
    decoder.costs.note_prompt()
    assert decoder.run(100, [0.9], 0.3, level=3) > 0.93 * best_fixed(0.9, 0.3, 3)


@pytest.mark.parametrize("chances", [[0.3, 0.97], [0.1, 0.1, 0.97]])
def test_a_head_that_knows_when_it_is_unsure_beats_every_fixed_length(chances):
    speed = Decoder(limit=3, guess=0.05).run(1500, chances, 0.4, knows=True)
    assert speed > 1.05 * best_fixed(sum(chances) / len(chances), 0.45, 3)


def test_a_head_that_is_right_though_unsure_is_not_stopped():
    decoder = Decoder(limit=3, guess=0.05)
    judge, record = decoder.lengths.judge, decoder.lengths.acceptance.record
    decoder.lengths.judge = lambda plan, confidences: judge(plan, [0.1] * len(confidences))
    decoder.lengths.acceptance.record = lambda *outcome: record(*outcome[:2], [0.1] * len(outcome[2]))
    assert decoder.run(500, [0.9], 0.3) > 0.9 * best_fixed(0.9, 0.35, 3)


def test_no_draft_is_planned_that_is_too_short_to_be_kept():
    decoder = Decoder(limit=4, shortest=3)
    decoder.run(200, [0.4, 0.9], 0.2, knows=True)
    assert set(decoder.drafted) == {0, 3, 4}


def test_a_step_that_built_a_graph_does_not_count_against_its_length():
    costs = StepCosts()
    for step in range(200):
        length, built = (3, step % 30 != 9) if step % 10 == 9 else (1, step % 50 == 0)
        costs.record(1, length, (1 + 0.2 * length) * (5 if built else 1), built=built)
    assert costs.by_length(1)[1:4:2] == pytest.approx([1.2, 1.6], rel=0.05)


def test_a_context_that_builds_a_graph_at_every_step_is_timed_all_the_same():
    costs = StepCosts()
    for _ in range(5):
        costs.record(1, 0, 2.0, built=True)
    assert costs.by_length(1)[0] == pytest.approx(2, rel=0.01)


def test_only_a_drafts_first_wrong_token_counts_against_it():
    acceptance = Acceptance()
    for _ in range(200):
        acceptance.fade()
        acceptance.record(10, 3)
        acceptance.record(0, 0)
    assert acceptance.overall == pytest.approx(0.75, abs=0.01)
