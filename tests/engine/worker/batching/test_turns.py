"""How keys share the scheduler, on the toy model and by its clock."""

import random
from collections import Counter

import pytest

from expertd.engine.protocol.messages import Finished
from expertd.engine.protocol.senders import TIER_RATIO, Sender, Tier
from expertd.engine.worker.batching.pauses import PauseLimit
from expertd.engine.worker.batching.turns import TURN_SECONDS
from tests.engine.toy_model import Toy, answer, guesser, seconds_of, text

ANN, BOB = Sender("ann"), Sender("bob")


def add(toy, sender, prompt, max_tokens=4, **fields):
    return toy.add(prompt, max_tokens, sender=sender, owner=sender.key, **fields)


def run_until(toy, condition):
    """The seconds that it took."""
    began = toy.now
    while not condition():
        assert toy.step()
    return toy.now - began


def has_ended(toy, id):
    return any(isinstance(event, Finished) for event in toy.events[id][-1:])


def senders(batch):
    return {chunk.request.sender for chunk in batch.chunks}


@pytest.mark.parametrize("seed", range(60))
def test_beside_a_flood_the_first_token_takes_two_lone_times_and_a_step(seed):
    rng = random.Random(seed)
    shape = {"slots": rng.choice([1, 2, 4]), "rewind": rng.choice([None, 0, 6]), "chunk": 64}
    shape["capacity"] = rng.choice([420, 2000])  # room for one of the flood, or for all that have a slot
    prompt, lone = text(100, rng.choice([12, 60, 300])), Toy(**shape)
    id = add(lone, ANN, prompt)
    lone_seconds = run_until(lone, lambda: lone.reply(id))

    toy, length, reply = Toy(**shape), rng.choice([5, 300]), rng.choice([40, 100])
    flood = {add(toy, BOB, text(index, length), reply): text(index, length) for index in range(12)}
    for _ in range(rng.randrange(1, 60)):
        toy.step()
    # It arrives just after that step began.
    step, id = max(map(seconds_of, toy.batches)), add(toy, ANN, prompt)
    waited = seconds_of(toy.batches[-1]) + run_until(toy, lambda: toy.reply(id))
    step = max(step, *(seconds_of(batch) for batch in toy.batches if senders(batch) == {BOB}))
    assert waited <= 2 * lone_seconds + step

    toy.drain()
    for id, prompt in flood.items():  # none was computed twice
        assert toy.reply(id) == answer(prompt, reply)
        assert toy.events[id][-1].timings.prefilled_tokens <= length


@pytest.mark.parametrize("seed", range(60))
def test_no_key_starves_whatever_the_others_send(seed):
    rng = random.Random(seed)
    host_bytes = rng.choice([0, 1500, 10**6, 10**6])
    toy = Toy(
        slots=rng.randint(1, 4),
        capacity=rng.choice([160, 400]),
        host_bytes=host_bytes,
        rewind=rng.choice([None, 0, 6]),
        propose=guesser(rng) if rng.random() < 0.3 else None,
    )
    # Each keeps so many requests in the engine, of its own size, for ever.
    habits = {
        Sender(f"key {index}", rng.choice(list(Tier))): (
            rng.choice([1, 1, 3, 10]),
            rng.choice([2, 30, 120]),
            rng.choice([1, 10, 35]),
        )
        for index in range(rng.randint(2, 5))
    }
    asked, open_ids, ended = {}, {sender: [] for sender in habits}, Counter()
    served_at = dict.fromkeys(habits, 0.0)
    while toy.now < 150 or not all(ended[sender] for sender in habits):
        assert toy.now < 1000  # flex may get a 65th of the time, for a request of 4 seconds
        for sender, (count, length, reply) in habits.items():
            ended[sender] += sum(has_ended(toy, id) for id in open_ids[sender])
            open_ids[sender] = [id for id in open_ids[sender] if not has_ended(toy, id)]
            while len(open_ids[sender]) < count:
                prompt = text(len(asked), length)
                open_ids[sender].append(id := add(toy, sender, prompt, reply))
                asked[id] = prompt, reply
        served_at |= dict.fromkeys(senders(toy.step()), toy.now)
        for sender, at in served_at.items():  # until it is overdue, and then behind each other that is
            assert toy.now - at <= TURN_SECONDS * (max(sender.price, 1) + len(habits))
        assert toy.pool.host.used_bytes <= host_bytes
    toy.drain()
    assert all(toy.reply(id) == answer(*asked[id]) for id in asked)
    assert not toy.pool.host.paused and all(slot.paused is None for slot in toy.pool.slots)


def test_a_reply_runs_as_if_alone_for_a_turn_and_then_gets_half_of_the_time():
    toy = Toy(capacity=4000, chunk=200)
    for index in range(30):
        add(toy, BOB, text(index, 600), 1)
    add(toy, ANN, text(99, 5), 2000)
    run_until(toy, lambda: toy.now >= TURN_SECONDS)
    assert all(senders(batch) == {ANN} for batch in toy.batches)
    toy.batches.clear()
    seconds = run_until(toy, lambda: toy.now >= 5 * TURN_SECONDS)
    its_own = sum(seconds_of(batch) for batch in toy.batches if ANN in senders(batch))
    assert its_own / seconds == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("seconds", "chunks"), [(None, [9000]), (5, [512] * 17 + [296])])
def test_a_floods_replies_shorten_anothers_chunks_only_under_a_limit_in_seconds(seconds, chunks):
    toy = Toy(capacity=20_000, chunk=10_000, pause=PauseLimit(seconds))
    flood = [add(toy, BOB, text(index, 4), 3000) for index in range(3)]
    run_until(toy, lambda: all(map(toy.reply, flood)))
    id = add(toy, ANN, text(9, 9000), 1)
    run_until(toy, lambda: toy.reply(id))
    assert [len(batch.chunks[0].tokens) for batch in toy.batches if senders(batch) == {ANN}] == chunks


@pytest.mark.parametrize("tier", list(Tier))
def test_time_is_shared_by_tier(tier):
    toy, other = Toy(capacity=8000, slots=8), Sender("bob", tier)
    add(toy, ANN, text(0, 3900)), add(toy, other, text(1, 3900))
    run_until(toy, lambda: toy.now >= TURN_SECONDS)
    steps = Counter(sender for _ in range(100) for sender in senders(toy.step()))
    assert steps[ANN] / steps[other] == pytest.approx(TIER_RATIO**tier, rel=0.1)


def test_slots_are_evened_out_and_then_stay():
    toy = Toy(slots=4)
    for index in range(6):
        add(toy, BOB, text(index, 4), 100)
    toy.step()
    for index in range(6):
        add(toy, ANN, text(10 + index, 4), 100)
    toy.step()
    running = set(toy.scheduler.running)
    assert sorted(request.id for request in running) == [0, 1, 6, 7]  # the oldest of each
    for _ in range(90):
        toy.step()
        assert set(toy.scheduler.running) == running


def test_a_keys_only_request_runs_a_whole_turn_before_it_is_paused():
    toy = Toy(slots=1)
    first = add(toy, BOB, text(0, 4), 900)
    toy.step()
    second = add(toy, ANN, text(1, 4), 900)
    for id in (second, first, second):
        known = len(toy.reply(id))
        seconds = run_until(toy, lambda: len(toy.reply(id)) > known)  # noqa: B023
        assert seconds == pytest.approx(TURN_SECONDS, abs=0.3)


def test_what_arrives_while_a_slot_is_opened_need_not_wait_for_its_batch():
    toy = Toy(slots=1)
    add(toy, BOB, text(0, 100)), add(toy, BOB, text(1, 100))
    assert toy.scheduler.schedule(1, has_news=lambda: True) is None
    add(toy, ANN, text(2, 4))
    assert toy.scheduler.schedule(1, has_news=lambda: True) is None
    assert senders(toy.scheduler.schedule(1, has_news=lambda: True)) == {ANN}


def test_a_paused_prompt_that_may_reuse_nothing_takes_only_its_own_work_back():
    toy = Toy(slots=1)
    add(toy, BOB, prompt := text(0, 100)), toy.drain()
    id, _ = (add(toy, BOB, prompt, reuses_prefix=False) for _ in range(2))
    toy.step(), add(toy, ANN, text(2, 4)), toy.drain()
    assert toy.events[id][-1].timings.prefilled_tokens == 100


def test_priority_orders_a_keys_own_queue():
    toy = Toy(slots=1)
    for index, priority in enumerate((5, 0, -3, 0)):
        add(toy, ANN, text(index, 4), 1, priority=priority)
    toy.drain()
    assert [batch.chunks[0].request.id for batch in toy.batches] == [2, 1, 3, 0]


def test_nothing_is_paused_where_ram_could_not_keep_it():
    toy = Toy(slots=1, host_bytes=100)
    flood = [add(toy, BOB, text(index, 100), 20) for index in range(3)]
    run_until(toy, lambda: toy.reply(flood[0]))
    id = add(toy, ANN, text(9, 4))
    run_until(toy, lambda: toy.reply(id))
    assert [has_ended(toy, each) for each in flood] == [True, False, False]
    assert toy.events[flood[0]][-1].timings.prefilled_tokens == 100


def test_idle_conversations_do_not_push_a_paused_one_out_of_ram():
    toy = Toy(slots=2, host_bytes=1000, capacity=2000)
    flood = [add(toy, BOB, text(index, 100), 300) for index in range(2)]
    run_until(toy, lambda: all(map(toy.reply, flood)))
    others = [add(toy, ANN, text(10 + index, 100), 1) for index in range(6)]
    run_until(toy, lambda: has_ended(toy, others[-1]))
    assert list(toy.pool.host.paused) == [flood[1]]
    toy.drain()
    assert [toy.events[id][-1].timings.prefilled_tokens for id in flood] == [100, 100]


def test_a_paused_request_that_is_cancelled_frees_its_ram_for_others():
    toy = Toy(slots=2)
    flood = [add(toy, BOB, text(index, 10), 300) for index in range(2)]
    toy.step(), toy.step(), add(toy, ANN, text(9, 4), 20), toy.step()
    assert toy.pool.host.paused_bytes
    toy.scheduler.cancel(flood[1])
    assert toy.pool.host.make_room(toy.pool.host.budget_bytes)
