import random
from types import SimpleNamespace

import pytest

from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.messages import Failed, Finished, Load, PromptScores, Started, Token
from expertd.engine.worker.batching.pool import TAIL
from expertd.engine.worker.batching.segments import Segment, Segments
from tests.engine.toy_model import END, VOCABULARY, Toy, answer, guesser, next_token, text


def ids(batch):
    return [chunk.request.id for chunk in batch.chunks]


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("seed", range(120))
def test_random_traffic_in_a_tight_pool(seed, drafts):
    rng = random.Random(seed)
    capacity, chunk = rng.choice([90, 160, 400]), rng.choice([4, 16, 64])
    toy = Toy(
        slots=rng.randint(1, 5),
        capacity=capacity,
        host_bytes=rng.choice([0, 300, 2000, 10**6]),
        rewind=rng.choice([None, 0, 6]),
        chunk=chunk,
        max_batch=rng.randint(1, 12 if drafts else 4),
        propose=guesser(rng) if drafts else None,
    )
    asked, cancelled, histories = {}, set(), [[]]

    def arrive():
        history = rng.choice(histories)
        prompt = history[: rng.choice([None, None, rng.randint(0, len(history))])]
        prompt = (prompt + rng.choices(range(1, VOCABULARY), k=rng.choice([0, 3, 20, 70])))[
            : capacity - 1
        ] or [1]
        wanted = rng.choice([1, 5, 40, capacity])
        starts = tuple(sorted(rng.choices(range(len(prompt)), k=3)))
        id = toy.add(prompt, wanted, turn_starts=starts, background=rng.random() < 0.15)
        asked[id] = answer(prompt, min(wanted, capacity - len(prompt)))
        histories.append(prompt + asked[id][:10])

    def step():
        if batch := toy.step():
            sizes = [len(each.with_draft) for each in batch.chunks]
            assert 0 < min(sizes) <= sum(sizes) <= chunk
            assert batch.phase == "prefill" or sum(sizes) <= toy.max_batch
            assert batch.phase == "prefill" or all(len(each.tokens) == 1 for each in batch.chunks)
        else:
            assert toy.scheduler.load == Load(0, 0, 0.0)
        assert toy.pool.host.used_bytes <= toy.pool.host.budget_bytes
        return batch

    for _ in range(20):
        arrive()
        if rng.random() < 0.3:
            cancelled.add(id := rng.choice(list(asked)))
            toy.scheduler.cancel(id)
        for _ in range(rng.choice([0, 1, 3, 30])):
            step()
    # Even if every request had to be computed again after every other, a token at a time.
    assert not all(step() for _ in range(len(asked) ** 2 * capacity))

    for id, events in toy.events.items():
        *body, last = events
        assert isinstance(last, Finished)
        assert [type(event) for event in body] == [Started, *[Token] * len(body)][: len(body)]
        if last.reason == "cancelled":
            assert id in cancelled
            assert toy.reply(id) == asked[id][: len(toy.reply(id))]
        else:
            assert toy.reply(id) == asked[id]
    for slot in toy.pool.slots:
        assert (slot.reserved, slot.stops, slot.tokens) == (0, set(), toy.memory.cells[slot.id])


@pytest.mark.parametrize("seed", range(40))
def test_each_token_of_a_prompt_is_scored_once_within_the_rows_of_logits(seed):
    rng = random.Random(seed)
    rows, rewind, host_bytes = rng.choice([4, 9]), rng.choice([None, 0, 6]), rng.choice([0, 10**6])
    toy = Toy(capacity=150, rows=rows, rewind=rewind, host_bytes=host_bytes, chunk=rng.choice([3, 64]))
    asked = {}
    for _ in range(12):
        prompt, wanted = text(rng.randrange(2), rng.choice([1, 2, 30, 70])), rng.choice([0, 1, 60])
        scored = rng.random() < 0.7
        id = toy.add(prompt, wanted, scores_prompt=scored, background=rng.random() < 0.3)
        asked[id] = prompt, wanted, scored
        for _ in range(rng.choice([0, 2, 10])):
            toy.step()
    toy.drain()
    assert max(toy.logit_rows) <= rows
    for id, (prompt, wanted, scored) in asked.items():
        scores = [
            token for event in toy.events[id] if isinstance(event, PromptScores) for token in event.tokens
        ]
        assert scores == [
            Token(prompt[at], next_token(prompt[:at])) for at in range(1, len(prompt)) if scored
        ]
        assert (toy.reply(id), toy.events[id][-1].reason) == (answer(prompt, wanted), "length")


@pytest.mark.parametrize("rewind", [None, 0])
def test_a_prompt_alone_is_kept_for_those_who_will_reuse_it(rewind):
    toy = Toy(rewind=rewind)
    assert toy.ask(text(0, 100), 0).prefilled_tokens == 100
    assert toy.ask(text(0, 100), reuses_prefix=False).cached_tokens == 0
    assert toy.ask(text(0, 100)).cached_tokens >= 100 - TAIL


@pytest.mark.parametrize("seed", range(10))
def test_a_large_request_is_not_starved_by_endless_small_ones(seed):
    toy = Toy(capacity=200)
    for index in range(4):
        toy.add(text((seed + 1) * 10 + index, 10), 10)
    toy.step()
    large = toy.add(text(seed, 180), 15)
    for index in range(60):
        toy.add(text(1000 + index, 10), 10)
        toy.step()
    assert toy.events[large][-1].reason == "length"


def test_streams_wait_for_locks_when_they_outnumber_the_batch():
    toy = Toy(max_batch=3)
    for seed in range(4):
        toy.add(text(seed, 4), 100)
    toy.step()
    turns = [id for _ in range(8) for id in ids(toy.step())]
    assert [turns.count(id) for id in range(4)] == [6, 6, 6, 6]


def test_every_stream_gets_a_token_between_two_chunks_of_a_long_prompt():
    toy = Toy(max_batch=2)
    streams = {toy.add(text(seed, 4), 100) for seed in range(3)}
    toy.step()
    long = toy.add(text(9, 160))
    served = streams
    while not toy.reply(long):
        batch = toy.step()
        if batch.phase == "prefill":
            assert (ids(batch), served) == ([long], streams)
            served = set()
        else:
            served |= set(ids(batch))


def test_short_prompts_pass_a_long_one():
    toy = Toy()
    long = toy.add(text(0, 800))
    toy.step()
    short = [toy.add(text(seed, 5), 2) for seed in range(1, 7)]
    for _ in range(8):
        toy.step()
    assert all(toy.events[id][-1].reason == "length" for id in short)
    assert not toy.reply(long)


@pytest.mark.parametrize("rewind", [None, 0])
def test_requests_that_ask_for_all_the_room_run_side_by_side(rewind):
    toy = Toy(capacity=200, rewind=rewind)
    prompts = [text(seed, 20) for seed in range(3)]
    for prompt in prompts:
        toy.add(prompt, 180)
    toy.drain()
    assert [0, 1, 2] in [sorted(ids(batch)) for batch in toy.batches if batch.phase == "decode"]
    for id, prompt in enumerate(prompts):
        assert toy.reply(id) == answer(prompt, 180)
        assert toy.events[id][-1].timings.prefilled_tokens == 20  # it came back from host RAM


def test_drafts_fill_the_batch_and_stop_at_the_end_of_the_reply():
    def foresee(chunks, limits):
        return [answer(chunk.request.tokens, limit) for chunk, limit in zip(chunks, limits, strict=True)]

    toy = Toy(max_batch=8, propose=foresee)
    timings = toy.ask(text(0, 10), 20)
    assert [len(batch.chunks[0].with_draft) for batch in toy.batches] == [10, 8, 8, 3]
    assert (timings.drafted_tokens, timings.accepted_tokens) == (16, 16)
    assert toy.ask(text(1, 10), 20, background=True).drafted_tokens == 0


def test_background_requests_give_way():
    toy = Toy()
    background = toy.add(text(0, 10), 20, background=True)
    toy.step()
    user = toy.add(text(1, 10), 5)
    toy.drain()
    assert [ids(batch) for batch in toy.batches[1:7]] == [[user]] * 5 + [[background]]
    assert toy.reply(background) == answer(text(0, 10), 20)


@pytest.mark.parametrize("rewind", [None, 0])
def test_a_cancel_keeps_the_prefill_so_far(rewind):
    toy = Toy(rewind=rewind)
    id = toy.add(text(0, 100))
    toy.step(), toy.step()
    toy.scheduler.cancel(id)
    assert toy.step() is None
    assert toy.events[id][-1].reason == "cancelled"
    assert toy.ask(text(0, 100)).cached_tokens == 32


@pytest.mark.parametrize("rewind", [None, 0, 6])
@pytest.mark.parametrize("slots", [1, 4])
def test_choices_prefill_their_prompt_once(rewind, slots):
    toy = Toy(rewind=rewind, slots=slots)
    choices = [toy.add(text(0, 200), 20) for _ in range(4)]
    toy.drain()
    assert all(toy.reply(id) == answer(text(0, 200), 20) for id in choices)
    assert sum(toy.events[id][-1].timings.prefilled_tokens for id in choices) <= 200 + 3 * 2 * TAIL
    assert max(len(batch.chunks) for batch in toy.batches) == slots


def test_an_end_token_is_delivered_and_stops_the_reply():
    toy = Toy()
    toy.add([1, 2, 3], 10)
    toy.scheduler.deliver(toy.scheduler.schedule(1), [[Token(END)]], CacheStats(hits=7), 0)
    started, token, finished = (event for _, event in toy.scheduler.take_events())
    assert (started, token, finished.reason) == (Started(0), Token(END), "stop")
    assert (finished.timings.generated_tokens, finished.timings.cache.hits) == (1, 7)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [([], "empty"), ([1] * 100, "no room"), ([1, VOCABULARY], "vocabulary"), ([-1], "vocabulary")],
)
def test_a_bad_prompt_fails_alone(prompt, cause):
    toy = Toy(capacity=100)
    bad = toy.add(prompt)
    toy.ask([1] * 99, 1)
    (event,) = toy.events[bad]
    assert isinstance(event, Failed)
    assert cause in event.message


def test_others_go_on_while_a_requests_image_is_decoded():
    images = SimpleNamespace(lay_out=lambda _: Segments([Segment(4, 8, 8)]), is_ready=lambda *_: False)
    toy = Toy(images=images)
    seeing = toy.add(prompt := text(1, 20), images=("an image",))
    toy.ask(text(2, 30))
    assert (toy.reply(seeing), toy.scheduler.load.running) == ([], 1)
    images.is_ready = lambda *_: True
    toy.drain()
    assert toy.reply(seeing) == answer(prompt, 4)
