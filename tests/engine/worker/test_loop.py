"""The engine process on the emulated GPU, behind a real cache."""

import math
from dataclasses import replace
from functools import reduce

import pytest

from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import Failed, Load, Started, Token
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.engine.protocol.text import Grammar
from tests.engine.engines import ask, assert_same, finish, in_step, set_cache, submit, text, until

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def routing():
    return []


@pytest.fixture(scope="module")
async def engine(synthetic, routing):
    settings = {"moe_cache_mib": 4, "moe_cache_cpu_share": 0.5, "ctx_size": 4096, "ubatch_size": 256}
    async with in_step(synthetic("tiny"), routing.append, device="emulated", **settings) as engine:
        yield engine


async def test_streams_stay_on_the_cache_while_a_long_prompt_is_prefilled(engine, routing):
    streams = [submit(engine, text(seed, 10), 4000) for seed in (1, 2)]
    for stream in streams:
        await until(stream, Token)
    start = len(routing)
    reply = await ask(engine, text(3, 3000), 1)
    for stream in streams:
        stream.cancel()
    assert [(await finish(stream)).end.reason for stream in streams] == ["cancelled"] * 2

    steps = [record for record in routing[start:] if isinstance(record, Step)]
    chunks = [index for index, step in enumerate(steps) if step.phase == "prefill"]
    assert [steps[index].n_tokens for index in chunks] == [256] * 11 + [184]
    assert reply.timings.cache.prefill_upload_bytes > 0
    for index in chunks[:-1]:
        step = steps[index + 1]
        assert (step.phase, step.n_tokens, step.stats.lookups) == ("decode", 2, engine.layout.n_layer)
        assert step.stats.hits + step.stats.upload_misses + step.stats.cpu_misses > 0


async def test_the_steps_add_up_to_the_counters_and_to_a_lone_request(engine, routing):
    start, before = len(routing), engine.counters.stats()
    reply = await ask(engine, text(4, 20), 5, background=True)
    steps = routing[start:]
    assert [(step.n_tokens, step.depth) for step in steps] == [(20, 0), (1, 20), (1, 21), (1, 22), (1, 23)]
    assert all(step.background and step.lookups and step.seconds > 0 for step in steps)
    total = reduce(CacheStats.plus, (step.stats for step in steps))
    assert total == engine.counters.stats().minus(before) == reply.timings.cache
    assert isinstance(routing[0], CacheCheckpoint)
    assert engine.load == Load(0, 0, 0.0)


async def test_the_cache_changes_between_two_steps_of_a_reply(engine, routing):
    expected = await ask(engine, text(5, 20), 100)
    generation, wanted = submit(engine, text(5, 20), 100), replace(engine.cache, size_mib=6, cpu_share=0.25)
    await set_cache(engine, wanted)
    assert (
        engine.cache == wanted == [each for each in routing if isinstance(each, CacheCheckpoint)][-1].settings
    )
    assert_same(await finish(generation), expected)


async def test_a_refused_change_leaves_the_settings(engine):
    before = engine.cache
    with pytest.raises(UserError, match="does not fit"):
        await set_cache(engine, replace(before, size_mib=10**6))
    assert engine.cache == before
    assert (await ask(engine, text(6, 5))).end.reason == "length"


async def test_a_cancelled_prefill_is_kept_for_the_retry(engine):
    generation = submit(engine, text(7, 3000))
    await until(generation, Started)
    generation.cancel()
    cancelled = await finish(generation)
    assert cancelled.end.reason == "cancelled"
    assert 0 < cancelled.timings.prefilled_tokens < 3000
    retry = submit(engine, text(7, 3000))
    assert (await retry.receive())[0] == Started(cancelled.timings.prefilled_tokens)
    retry.cancel()
    await finish(retry)


async def test_a_request_can_be_cancelled_while_its_grammar_compiles(engine):
    words = " | ".join(f'"{number}"' for number in range(20_000))
    generation = submit(engine, [1], 3000, sampling={"grammar": Grammar(f"start: A+\nA: {words}")})
    generation.cancel()
    assert (await finish(generation)).end.reason == "cancelled"
    assert len((await finish(submit(engine, [1], 3))).tokens) == 3


async def test_log_probabilities_come_from_the_raw_logits_and_only_when_asked(engine):
    biased = {"temperature": 0.5, "logit_bias": [(65, 1000.0)]}
    _, token, _ = (await ask(engine, text(8, 5), 1, sampling=biased, top_logprobs=1000)).events
    assert (token.token, token.logprob) == (65, dict(token.top)[65])
    assert token.logprob < token.top[0][1]
    assert sum(math.exp(logprob) for _, logprob in token.top) == pytest.approx(1, abs=1e-4)
    _, token, _ = (await ask(engine, text(8, 5), 1, sampling=biased, top_logprobs=0)).events
    assert token.logprob < 0
    assert token.top == ()
    assert (await ask(engine, text(8, 5), 1, sampling=biased, top_logprobs=None)).events[1] == Token(65)


@pytest.mark.parametrize(
    ("prompt", "sampling"),
    [([1, 10**12], {}), ([1] * 4096, {}), ([1], {"grammar": Grammar("start: (")}), ([1], {"seed": "x"})],
    ids=["token id", "too long", "grammar", "seed"],
)
async def test_a_bad_request_fails_alone(engine, prompt, sampling):
    good, bad = submit(engine, text(9, 5), 20), submit(engine, prompt, sampling=sampling)
    assert isinstance((await finish(bad)).end, Failed)
    assert len((await finish(good)).tokens) == 20
    assert engine.restarts == 0
