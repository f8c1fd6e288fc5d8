"""A prompt's buffers are cut from the cache's own memory, and the experts that stay are not uploaded."""

from dataclasses import replace

import pytest

from bench.machines import MACHINES
from bench.synthetic import SHAPES, write_model
from bench.turns.timing_mode import generated_trace, hollow_model, simulate
from expertd.engine.protocol.config import GIB, MIB, VALUE, CacheSettings, Emulation
from expertd.engine.protocol.messages import PromptProgress, Token
from expertd.engine.protocol.routing import CacheCheckpoint
from tests.engine.engines import (
    F32_ATTENTION,
    ask,
    assert_same,
    finish,
    running,
    set_cache,
    submit,
    text,
    until,
)
from tests.engine.worker.memory.test_moves import Reply, serving

pytestmark = pytest.mark.anyio

MARGIN_MIB = 4
CARD = {"emulation": Emulation(link_gibs=0.3, cpu_gibs=0.3, vram_mib=50), "fit_target": MARGIN_MIB}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its window grows with the chunk, and its 48 MiB of experts are pipelined from 256 tokens on."""
    path = tmp_path_factory.mktemp("models") / "model.gguf"
    return write_model(path, replace(SHAPES["tiny-swa"], experts=32, experts_used=8, layers=16))


async def warm(engine):
    await ask(engine, text(9, 8), 40)
    totals = engine.counters.totals()
    assert totals.slots_filled == totals.slots


@pytest.mark.parametrize(
    "flags",
    [{"moe_cache_cpu_share": None, "moe_cache_policy": VALUE}, {"no_host": True}],
    ids=["pinned", "pageable"],
)
async def test_logits_agree_across_loans_with_the_margin_taken(model, tmp_path, monkeypatch, flags):
    """A stream decodes between the chunks. A slot that is read before its upload has arrived holds NaN."""
    monkeypatch.setenv("EXPERTD_EMULATED_UPLOAD_QUEUE", "1")
    prompts = [text(1, 200), text(2, 512), text(3, 130)]
    async with serving(
        model, tmp_path, **CARD, **flags, **F32_ATTENTION, ctx_size=1024, kv_step=0, batch_size=256
    ) as served:
        engine = served.engine
        await warm(engine)
        served.take(MARGIN_MIB)
        events = await until(stream := submit(engine, text(4, 8), 80), Token)
        replies = [await ask(engine, prompt, 6) for prompt in prompts]
        events += (await finish(stream)).events if isinstance(events[-1], Token) else []
        steps = list(served.steps(0))
        at_rest = engine.cache.size_mib
        lent = [step for step, held in steps if held < at_rest * 0.85]
        assert {step.phase for step in lent} == {"prefill", "decode"}
        assert any(step.pipelined for step in lent)
        assert steps[-1][1] > at_rest * 0.9 and engine.vram.chunk_tokens == 64
        served.assert_replays()
    async with running(model, kv_step=0, **F32_ATTENTION) as calm:
        assert_same(Reply(events), await ask(calm, text(4, 8), 80))
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_same(reply, await ask(calm, prompt, 6))


async def test_a_loan_uploads_nothing_and_what_comes_back_is_uploaded_as_it_is_needed(model, tmp_path):
    async with serving(model, tmp_path, **CARD, kv_step=0) as served:
        engine, expert_bytes = served.engine, served.engine.layout.groups[0].expert_bytes
        for seed in (5, 6):  # until it is known what scratch memory this card takes for the chunk
            await ask(engine, text(seed, 250), 2)
        await warm(engine)
        before, since = engine.counters.totals(), len(served.routing)
        await ask(engine, text(2, 250), 2)
        after, ((_, lending), (_, decoding)) = engine.counters.totals(), served.steps(since)
        assert (lending < decoding, after.slots_filled) == (True, before.slots)
        one_token = engine.layout.token_bytes
        assert after.reload_bytes - before.reload_bytes <= one_token + before.slots // 20 * expert_bytes

        await ask(engine, text(3, 8), 60)
        uploaded = engine.counters.totals().reload_bytes - before.reload_bytes
        assert 0 < uploaded <= (decoding - lending + 1) * MIB + before.slots // 20 * expert_bytes


async def test_a_limit_that_comes_during_a_loan_holds_at_once(model, tmp_path):
    async with serving(model, tmp_path, **CARD, batch_size=256) as served:
        engine = served.engine
        await set_cache(engine, CacheSettings(33, 0.5))
        await until(prompt := submit(engine, text(2, 1900), 2, reports_progress=True), PromptProgress)
        await until(prompt, PromptProgress)
        assert engine.vram.chunk_tokens > 64
        since = len(served.routing)
        await engine.cache_owner.limit(29)  # beside the full context, which this one nearly is
        sizes = [
            each.settings.held_mib for each in served.routing[since:] if isinstance(each, CacheCheckpoint)
        ]
        assert engine.cache.size_mib == 33 and max(sizes) <= 30
        prompt.cancel()


async def test_on_a_full_card_a_resize_keeps_two_thirds_of_the_experts(model, tmp_path):
    async with serving(model, tmp_path, **CARD, kv_step=0) as served:
        engine, expert_bytes = served.engine, served.engine.layout.groups[0].expert_bytes
        await warm(engine)
        served.take(MARGIN_MIB)
        first, size_mib = await ask(engine, text(1, 8), 20), engine.cache.size_mib
        for change in (-1, 0):
            before = engine.counters.totals()
            await set_cache(engine, CacheSettings(size_mib + change, 0.5))
            after = engine.counters.totals()
            assert 0.25 < (after.reload_bytes - before.reload_bytes) / expert_bytes / after.slots < 0.4
            assert_same(await ask(engine, text(1, 8), 20), first)
        served.assert_replays()


async def test_moves_pin_nothing_and_keep_the_margin_on_a_simulated_card(monkeypatch):
    """On this machine it would take a minute to pin a chunk's inputs."""
    shape, machine = SHAPES["gpt-oss-120b"], MACHINES["24gb-pinned"] | {"pin_gibs": 0.001}
    with simulate(machine, generated_trace(shape)) as (env, clock):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        async with running(
            hollow_model(shape), device="emulated", ctx_size=32_768, moe_cache_cpu_share=0.5
        ) as engine:
            clock.most_vram_bytes = engine.vram.total
            for seed, length in enumerate((900, 9000, 2500)):
                await ask(engine, text(seed, length), 20, top_logprobs=None)
            moving = engine.counters.moving()
            assert moving.moves >= 6 and moving.ns / 1e9 < 30
            assert clock.most_vram_bytes <= machine["vram_mib"] * MIB - GIB


async def test_a_cache_of_few_layers_lends_so_that_prompts_are_still_split_or_pipelined(monkeypatch):
    shape = replace(SHAPES["qwen3.8-flash-next"], layers=12)
    with simulate(MACHINES["12gb-pinned"], generated_trace(shape)) as (env, clock):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        flags = {"device": "emulated", "ctx_size": 8192, "moe_cache_cpu_share": 0.5, "fit_target": 5700}
        async with running(hollow_model(shape), **flags) as engine:
            await ask(engine, text(1, 2040), 2, top_logprobs=None)
            assert engine.counters.moving().moves == 2 and engine.counters.stats().prefill_share_bytes > GIB
            clock.most_vram_bytes = engine.vram.total
            await ask(engine, text(2, 4000), 2, top_logprobs=None)
            assert engine.counters.totals().pipelined_bytes > 15 * GIB
            assert clock.most_vram_bytes <= (MACHINES["12gb-pinned"]["vram_mib"] - flags["fit_target"]) * MIB
