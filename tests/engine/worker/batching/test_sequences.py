"""Prefix reuse on each kind of memory, against an engine that reuses nothing."""

from dataclasses import replace

import pytest

from expertd.engine.worker.batching.pool import IDLE_STEPS, LAST_LINES, TAIL
from expertd.engine.worker.batching.saved_states import PREPARED_FROM
from tests.engine.engines import ask, assert_same, finish, running, submit, text, untied
from tests.tools import paused

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module", params=["tiny", "tiny-swa", "tiny-hybrid"])
def model(request, synthetic):
    return synthetic(untied(request.param))


@pytest.fixture(scope="module")
async def fresh(model):
    async with running(model, parallel=1, cache_ram=0, ctx_size=2048) as engine:

        async def compute(prompt, max_tokens=8):
            await ask(engine, [255], 1)  # takes the only slot
            reply = await ask(engine, prompt, max_tokens)
            assert reply.timings.cached_tokens == 0
            return reply

        yield compute


@pytest.fixture(scope="module")
async def four_slots(model):
    async with running(model, parallel=4, ubatch_size=64, ctx_size=2048) as engine:
        yield engine


@pytest.fixture(scope="module")
async def one_slot(model):
    async with running(model, parallel=1, ubatch_size=64) as engine:
        yield engine


async def test_the_second_turn_prefills_only_what_is_new(four_slots, fresh):
    first = text(1, 300)
    second = first + (await ask(four_slots, first, 20)).tokens + text(2, 30)
    reply = await ask(four_slots, second)
    # The reply's last token was never computed.
    assert (reply.timings.cached_tokens, reply.timings.prefilled_tokens) == (319, 31)
    assert_same(reply, await fresh(second))


async def test_a_turn_that_drops_the_reply_resumes_near_the_end_of_the_prompt(one_slot, fresh):
    await ask(one_slot, text(3, 100), 300)  # long enough to slide past the prompt
    second = text(3, 100)[:-2] + text(4, 10)
    reply = await ask(one_slot, second)
    assert 100 - TAIL <= reply.timings.cached_tokens <= 98
    assert_same(reply, await fresh(second))


async def test_a_conversation_comes_back_from_host_ram_with_its_checkpoints(one_slot, fresh):
    first = text(5, 300)
    second = first + (await ask(one_slot, first, turn_starts=(100,))).tokens + text(6, 10)
    for prompt, cached in [(second, 307), (first[:100] + text(7, 10), 100), (second + text(8, 5), 310)]:
        await ask(one_slot, text(9, 50))  # a chat UI asks for a title
        reply = await ask(one_slot, prompt)
        assert reply.timings.cached_tokens >= cached
        assert_same(reply, await fresh(prompt))


async def test_the_same_text_with_another_ending_is_read_from_near_its_end(four_slots, fresh):
    await ask(four_slots, text(20, 1000) + text(21, 50), 1, turn_starts=(1040,))
    reply = await ask(four_slots, second := text(20, 1000) + text(22, 50), turn_starts=(1040,))
    assert reply.timings.cached_tokens >= 1040 - LAST_LINES
    assert_same(reply, await fresh(second))


async def test_a_sliding_window_takes_its_checkpoints_without_ending_a_batch(synthetic):
    routing, prompt, on_card = [], text(1, 300), {"device": "emulated", "cpu_moe": True, "parallel": 1}
    async with running(synthetic("tiny-swa"), routing.append, **on_card, moe_cache_cpu_share=0) as engine:
        await ask(engine, prompt, 1, turn_starts=(200,))
        assert [step.n_tokens for step in routing[1:]] == [300]
        await ask(engine, text(2, 10), 1)  # what lies behind its window does not go to host RAM
        assert (await ask(engine, prompt[:210], 1)).timings.cached_tokens == 200


async def test_sharing_a_system_prompt_leaves_the_longer_conversation_whole(four_slots, fresh):
    system = text(10, 100)
    first = system + text(11, 300)
    second = first + (await ask(four_slots, first, turn_starts=(100,))).tokens + text(12, 5)
    for prompt, cached in [(system + text(13, 10), 100), (second, 407)]:
        reply = await ask(four_slots, prompt)
        assert reply.timings.cached_tokens == cached
        assert_same(reply, await fresh(prompt))


async def test_choices_share_one_prefill(four_slots, fresh):
    with paused(four_slots.pid):
        generations = [submit(four_slots, text(14, 200), 80) for _ in range(4)]
    replies, expected = [await finish(each) for each in generations], await fresh(text(14, 200), 80)
    assert sum(reply.timings.prefilled_tokens for reply in replies) <= 200 + 3 * 2 * TAIL
    for reply in replies:
        assert_same(reply, expected)


async def test_eight_requests_on_four_slots_get_their_own_answers(four_slots, fresh):
    prompts = [text(20 + index, 10 + 15 * index) for index in range(8)]
    generations = [submit(four_slots, prompt, 16) for prompt in prompts]
    replies = [await finish(each) for each in generations]
    assert len({tuple(reply.tokens) for reply in replies}) == 8
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_same(reply, await fresh(prompt, 16))


@pytest.mark.parametrize("cache_ram", [64, 0])
async def test_a_request_that_gave_up_its_place_resumes(model, fresh, cache_ram):
    async with running(model, ctx_size=256, cache_ram=cache_ram) as engine:
        with paused(engine.pid):
            generations = [submit(engine, text(seed, 90), 166) for seed in (30, 31)]
        first, second = [await finish(each) for each in generations]
    # The pool cannot hold both to their ends, so the second is parked, or else computed again.
    assert (second.timings.prefilled_tokens == 90) == (cache_ram > 0)
    assert_same(first, await fresh(text(30, 90), 166))
    assert_same(second, await fresh(text(31, 90), 166))


async def test_a_large_idle_conversation_is_parked_in_memory_that_was_prepared_for_it(synthetic):
    wide = synthetic(replace(untied("tiny"), heads=16, kv_heads=16, head_size=128))  # 32 KiB a token
    prompt = text(1, PREPARED_FROM // (32 << 10) + 500)
    card = {"device": "emulated", "cpu_moe": True, "moe_cache_mib": 1, "ctx_size": 4096, "kv_step": 256}
    async with running(wide, **card) as engine:
        first = await ask(engine, prompt)
        await ask(engine, text(2, 4), 2 * IDLE_STEPS)
        assert engine.vram.kv_tokens <= len(prompt) + 256
        assert_same(again := await ask(engine, prompt), first)
        assert again.timings.cached_tokens == len(prompt) - 1
