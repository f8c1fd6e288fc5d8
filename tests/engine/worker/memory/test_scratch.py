"""A card whose scratch memory grows with the chunk, and whose free memory another program takes."""

from contextlib import suppress
from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type

from bench.synthetic import Shape, write_model
from expertd.engine.protocol.config import MIB, CacheSettings
from expertd.engine.protocol.errors import UserError
from tests.engine.engines import ask, assert_same, set_cache, text
from tests.engine.worker.memory.test_moves import VRAM_MIB, serving

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def scratch_grows(monkeypatch):
    monkeypatch.setenv("EXPERTD_EMULATED_SCRATCH_GROWS", "1")


@pytest.fixture(scope="module")
def hungry(tmp_path_factory):
    """Its scratch memory is 9 KiB a token: with padded rows, far more than a quarter of its buffers."""
    narrow = Shape(embedding=64, feed_forward=32, heads=1, expert_type=Type.Q8_0)
    shape = replace(narrow, layers=20, experts=256, experts_used=16)
    return write_model(tmp_path_factory.mktemp("models") / "hungry.gguf", shape)


@pytest.mark.parametrize(
    "flags", [{}, {"ubatch_size": 256, "kv_step": 0, "ctx_size": 1024}], ids=["lent", "fixed"]
)
async def test_a_chunk_leaves_room_for_its_scratch_memory(hungry, tmp_path, flags):
    async with serving(hungry, tmp_path, **flags) as served:
        for seed, length in enumerate((900, 300)):
            assert len((await ask(served.engine, text(seed, length), 4)).tokens) == 4
        assert max(step.n_tokens for step, _ in served.steps(0)) >= 256
        served.assert_replays()


async def test_scratch_memory_that_was_promised_and_then_taken_is_not_counted_on(hungry, tmp_path):
    async with serving(hungry, tmp_path, ubatch_size=256) as served:
        engine = served.engine
        served.take(VRAM_MIB - -(-engine.vram.total // MIB))
        assert len((await ask(engine, text(1, 200), 4)).tokens) == 4
        assert engine.restarts == 0


@pytest.mark.parametrize("moved_by", ["prompt", "change", "change of a still engine"])
async def test_the_engine_outlives_the_loss_of_its_compute_buffers(synthetic, tmp_path, moved_by):
    still = {"kv_step": 0, "ubatch_size": 32} if "still" in moved_by else {}
    async with serving(synthetic("tiny"), tmp_path, **still) as served:
        engine = served.engine
        first = await ask(engine, text(1, 100))
        served.take(VRAM_MIB)  # whatever is freed from now on
        if moved_by != "prompt":
            with suppress(UserError):
                await set_cache(engine, CacheSettings(0, 0.5))
        for _ in range(2):
            assert "another program" in (await ask(engine, text(2, 600))).end.message

        served.take(0)
        again = await ask(engine, text(1, 100))
        assert (again.timings.cached_tokens, engine.restarts) == (99, 0)
        assert_same(again, first)
        await set_cache(engine, CacheSettings(4, 0.5))
        assert (await ask(engine, text(3, 8))).timings.cache.hits


async def test_the_engine_outlives_a_compute_buffer_that_cannot_grow(synthetic, tmp_path, capfd):
    """A split batch of this model needs a larger buffer than the chunk that was reserved for."""
    still = {"kv_step": 0, "ctx_size": 1024, "ubatch_size": 512, "moe_cache_mib": 5}
    still |= {"disable": ("pipeline",)}
    async with serving(synthetic("tiny-hybrid"), tmp_path, **still) as served:
        engine = served.engine
        await ask(engine, text(1, 700), 1)
        served.take(VRAM_MIB)
        assert "another program" in (await ask(engine, text(2, 508))).end.message
        assert "failed to allocate graph" in capfd.readouterr().err
        served.take(0)
        again = await ask(engine, text(2, 508))
        assert (len(again.tokens), again.timings.cached_tokens, engine.restarts) == (8, 0, 0)


async def test_a_size_can_be_gone_back_to_once_the_scratch_memory_has_grown(hungry, tmp_path):
    async with serving(hungry, tmp_path) as served:
        engine = served.engine
        await set_cache(engine, first := replace(engine.cache, size_mib=engine.cache_owner.largest_mib))
        expected = await ask(engine, text(1, 900), 4)
        await set_cache(engine, replace(first, size_mib=first.size_mib // 2))
        await set_cache(engine, first)
        assert engine.cache.held_mib < engine.cache.size_mib == first.size_mib
        assert_same(await ask(engine, text(1, 900), 4), expected)
