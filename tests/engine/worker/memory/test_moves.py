"""Memory moves between the cache, the KV cache and the compute buffers, against an engine where none does."""

import os
import random
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from unittest import mock

import pytest

from bench.synthetic import SHAPES, write_model
from expertd.engine.protocol.config import MIB, CacheSettings, DraftConfig, Emulation
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import Failed, Token
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.engine.tools.replay import total
from expertd.engine.worker.batching.pool import IDLE_STEPS
from tests.engine.engines import (
    F32_ATTENTION,
    Reply,
    ask,
    assert_same,
    finish,
    in_step,
    running,
    set_cache,
    submit,
    text,
    until,
)

pytestmark = pytest.mark.anyio

VRAM_MIB = 24  # of which the cache gets 10 to 15 at rest, for 48 of experts
MOVING = {"device": "emulated", "cpu_moe": True, "fit_target": 1, "moe_cache_cpu_share": 0.5}
MOVING |= {"ctx_size": 2048, "kv_step": 256, "min_ubatch_size": 64}
MOVING |= {"emulation": Emulation(link_gibs=0.5, cpu_gibs=0.5, vram_mib=VRAM_MIB)}


class Served:
    """An engine on a card that another program uses too."""

    def __init__(self, engine, routing, taken):
        self.engine, self.routing, self._taken = engine, routing, taken
        self.at_rest = engine.vram

    def take(self, mib):
        self._taken.with_suffix(".new").write_text(str(mib))
        self._taken.with_suffix(".new").replace(self._taken)

    def steps(self, since):
        """Each with the cache's size under it."""
        held = None
        for index, record in enumerate(self.routing):
            if isinstance(record, CacheCheckpoint):
                held = record.settings.held_mib
            elif index >= since:
                yield record, held

    def assert_replays(self):
        replayed, counted = total(self.routing), self.engine.counters.stats()
        assert (replayed.hits, replayed.misses, replayed.cpu_misses) == (
            counted.hits,
            counted.misses,
            counted.cpu_misses,
        )
        assert replayed.hits > 0 == self.engine.restarts


@asynccontextmanager
async def serving(model, folder, **settings):
    routing, taken = [], folder / "taken-mib"
    with mock.patch.dict(os.environ, EXPERTD_EMULATED_TAKEN_FILE=str(taken)):
        async with in_step(model, routing.append, **MOVING | settings) as engine:
            yield Served(engine, routing, taken)


@pytest.fixture(params=["tiny", "tiny-swa", "tiny-hybrid"])
def shape(request):
    """With so many experts that a large chunk pays."""
    return replace(SHAPES[request.param], experts=128)


@asynccontextmanager
async def moving_and_calm(model, folder, **settings):
    # llama.cpp itself writes the mask of a chunk this small.
    still = {"kv_step": 0, "ubatch_size": 31, "disable": ("kv-gathering",)}
    async with (
        serving(model, folder, **settings) as served,
        running(model, ctx_size=2048, parallel=1, cache_ram=0, **still, **settings) as calm,
    ):
        yield served, calm


@pytest.fixture
async def wide_kv(synthetic, shape, tmp_path):
    """So that the cache has to lend a whole MiB to the KV cache, even where only some layers' cells grow."""
    heads = 2 * (2 if shape.window else shape.attention_interval)
    async with moving_and_calm(synthetic(replace(shape, heads=heads, kv_heads=heads)), tmp_path) as engines:
        yield engines


@pytest.fixture
async def exact(synthetic, shape, tmp_path):
    """For a test whose timing decides the batches' shapes."""
    async with moving_and_calm(synthetic(shape), tmp_path, **F32_ATTENTION) as engines:
        yield engines


async def test_a_prompt_borrows_from_the_cache_and_the_kv_cache_follows_the_conversations(wide_kv):
    served, calm = wide_kv
    engine, at_rest, size_mib = served.engine, served.at_rest, served.engine.cache.size_mib
    assert (at_rest.kv_tokens, at_rest.chunk_tokens, engine.placement.n_ctx) == (256, 64, 2048)
    assert sum(at_rest[:4]) <= (VRAM_MIB - 1) * MIB

    first = await ask(engine, prompt := text(1, 700), 40)
    assert_same(first, await ask(calm, prompt, 40))
    (largest, lending), *_, (last, decoding) = served.steps(0)
    assert largest.n_tokens >= 256 and last.phase == "decode"
    assert lending < decoding < size_mib
    grown = engine.vram
    assert (grown.kv_tokens, grown.chunk_tokens) == (1024, 64)
    assert (grown.kv > at_rest.kv, grown.cache < at_rest.cache, grown.weights) == (
        True,
        True,
        at_rest.weights,
    )

    # The first leaves for host RAM while another runs, whose cells then move to the front.
    assert_same(
        await ask(engine, text(2, 20), IDLE_STEPS + 20), await ask(calm, text(2, 20), IDLE_STEPS + 20)
    )
    assert engine.vram.kv_tokens == 512
    assert engine.vram.kv < grown.kv and engine.vram.cache >= grown.cache

    second = await ask(engine, prompt := prompt + first.tokens + text(3, 30))
    assert second.timings.cached_tokens == 739
    assert_same(second, await ask(calm, prompt))
    assert engine.cache.size_mib == size_mib
    served.assert_replays()


async def test_moves_mix_with_changes_cancels_and_refusals(exact, shape):
    served, calm = exact
    engine, chance, moves = served.engine, random.Random(shape.arch), served.engine.counters.moving().moves
    conversations, streams, ended = [[seed] for seed in (10, 11, 12)], {}, []

    async def end(index):
        generation, prompt, events = streams.pop(index)
        if not events or isinstance(events[-1], Token):
            events += (await finish(generation)).events
        reply = Reply(events)
        assert not isinstance(reply.end, Failed)
        assert reply.timings.cached_tokens >= len(conversations[index]) - 1
        conversations[index] = prompt + reply.tokens
        ended.append((index, prompt, reply))

    for _ in range(12):
        index = chance.randrange(len(conversations))
        if index in streams:
            if chance.random() < 0.5:
                streams[index][0].cancel()
            await end(index)
        # Mostly more than is free, so what the engine lets go of is refused when it asks again.
        served.take(chance.choice([0, 0, 6, 12]))
        prompt = conversations[index] + text(0, chance.choice([3, 40, 100]))
        generation = submit(engine, prompt, 12)
        streams[index] = generation, prompt, await until(generation, Token)
        if chance.random() < 0.5:
            with suppress(UserError):
                await set_cache(engine, CacheSettings(chance.choice([0, 3, 10, 15]), chance.choice([0, 0.5])))
    for index in list(streams):
        await end(index)
    served.take(0)
    await set_cache(engine, CacheSettings(8, 0.5))

    for _, prompt, reply in sorted(ended, key=lambda each: each[0]):
        assert_same(reply, await ask(calm, prompt, len(reply.tokens)))
    assert engine.counters.moving().moves > moves
    served.assert_replays()


async def test_a_refused_growth_leaves_the_server_what_it_had(synthetic, tmp_path):
    async with serving(synthetic("tiny"), tmp_path, ubatch_size=32, moe_cache_mib=0) as served:
        engine = served.engine
        first = await ask(engine, text(1, 600))
        served.take(VRAM_MIB - -(-sum(engine.vram[:4]) // MIB))

        assert "cannot grow past" in (await ask(engine, text(2, 1900))).end.message
        one, other = submit(engine, text(3, 700)), submit(engine, text(4, 700))
        assert [len((await finish(each)).tokens) for each in (one, other)] == [8, 8]
        again = await ask(engine, text(1, 600))
        assert again.timings.cached_tokens == 599
        assert_same(again, first)

        served.take(0)
        assert (await ask(engine, text(1, 600) + text(5, 900), 1)).end.reason == "length"
        assert engine.restarts == 0


async def test_a_change_whose_way_back_is_refused_too_leaves_what_fits(synthetic, tmp_path):
    async with serving(synthetic("tiny"), tmp_path, kv_step=0, ubatch_size=32, moe_cache_mib=12) as served:
        engine = served.engine
        first = await ask(engine, text(1, 20))
        served.take(VRAM_MIB - 8)  # more than is free
        with suppress(UserError):
            await set_cache(engine, CacheSettings(11, 0.5))
        assert_same(await ask(engine, text(1, 20)), first)
        assert (engine.vram.total <= 8 * MIB, engine.cache.size_mib, engine.restarts) == (True, 12, 0)


async def test_a_resize_uploads_only_what_the_old_banks_lack(synthetic, tmp_path):
    roomy = {"emulation": Emulation(vram_mib=64), "moe_cache_mib": 6}
    async with serving(synthetic("tiny"), tmp_path, **roomy) as served:
        engine, expert_bytes = served.engine, served.engine.layout.groups[0].expert_bytes
        await set_cache(engine, CacheSettings(7, 0.5))
        first = await ask(engine, text(1, 20), 40)
        for size_mib in (3, 6):
            before = engine.counters.totals()
            await set_cache(engine, CacheSettings(size_mib, 0.5))
            after = engine.counters.totals()
            assert (
                after.reload_bytes - before.reload_bytes == max(0, after.slots - before.slots) * expert_bytes
            )
            assert_same(await ask(engine, text(1, 20), 40), first)

        # A size that was asked for lends nothing, and the room beside it is used.
        since = len(served.routing)
        await ask(engine, text(2, 500), 2)
        assert [(step.n_tokens, held) for step, held in served.steps(since)] == [(500, 6), (1, 6)]
        assert engine.vram.chunk_tokens == 64
        assert all(isinstance(record, Step) for record in served.routing[since:])


async def test_a_stream_waits_only_for_a_chunk_that_keeps_its_pause(synthetic, tmp_path):
    """Every batch takes longer than this limit, so the chunk falls to the least."""
    roomy = {"emulation": Emulation(link_gibs=0.5, cpu_gibs=0.5, vram_mib=64), "moe_cache_mib": 2}
    async with serving(synthetic("tiny"), tmp_path, max_pause_seconds=1e-6, **roomy) as served:
        await until(stream := submit(served.engine, text(1, 200), 1500), Token)
        await ask(served.engine, text(2, 128), 1)
        stream.cancel()
        assert [step.n_tokens for step, _ in served.steps(0) if step.phase == "prefill"] == [200, *[32] * 4]


async def test_a_quantized_kv_cache_grows_on_two_cards_and_a_drafts_with_it(synthetic, monkeypatch):
    monkeypatch.setenv("EXPERTD_EMULATED_DEVICES", "2")
    drafts = DraftConfig(("draft-mtp",), n_max=2, fixed=True)
    same = {"device": "emulated", "cpu_moe": True, "moe_cache_mib": 0, "ubatch_size": 64, "drafts": drafts}
    same |= {"flash_attn": "on", "cache_type_k": "q8_0", "cache_type_v": "q8_0"}
    replies = {}
    for kv_step in (0, 256):
        async with running(synthetic("tiny-mtp"), kv_step=kv_step, **same) as engine:
            replies[kv_step] = await ask(engine, text(1, 210), 60)
            assert (engine.counters.moving().moves, engine.vram.kv_tokens) == (
                (1, 512) if kv_step else (0, 1024)
            )
        assert engine.counters.moving().moves >= bool(kv_step)  # the count outlives the process
    assert_same(replies[256], replies[0])
    assert replies[256].timings.drafted_tokens == replies[0].timings.drafted_tokens > 0


async def test_a_limit_holds_while_the_kv_cache_and_prompts_borrow(tmp_path):
    model = write_model(tmp_path / "model.gguf", replace(SHAPES["tiny"], experts=128))
    async with serving(model, tmp_path) as served:
        engine, owner, size_mib = served.engine, served.engine.cache_owner, served.engine.cache.size_mib
        await ask(engine, text(1, 300), 1)
        before = engine.vram.total
        await owner.limit(2)
        assert engine.vram.kv_tokens > served.at_rest.kv_tokens
        assert engine.vram.total <= before - 2 * MIB
        served.take(VRAM_MIB - 2 - engine.vram.total // MIB)  # as the other model does
        assert len((await ask(engine, text(2, 700), 8)).tokens) == 8
        assert engine.vram.total <= before - 2 * MIB
        served.take(0)
        await owner.limit(None)
        assert engine.cache.size_mib == size_mib
        await ask(engine, text(3, 8))
        served.assert_replays()
