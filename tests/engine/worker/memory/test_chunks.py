import pytest

from expertd.engine.protocol.config import Emulation
from tests.engine.engines import F32_ATTENTION, ask, assert_same, finish, running, submit, text


@pytest.mark.anyio
@pytest.mark.parametrize(("asked", "chunks"), [(None, 1), (256, 4)])
async def test_a_slow_link_gets_a_prompt_in_one_chunk_unless_a_flag_says_otherwise(synthetic, asked, chunks):
    records, slow = [], {"device": "emulated", "emulation": Emulation(link_gibs=0.02), "moe_cache_mib": 2}
    async with running(
        synthetic("tiny"), records.append, ubatch_size=asked, moe_cache_cpu_share=0, **slow
    ) as engine:
        await finish(submit(engine, text(1, 1000), 1))
    assert sum(getattr(record, "n_tokens", 0) > 32 for record in records) == chunks


@pytest.mark.anyio
async def test_a_model_that_is_whole_on_the_card_reads_a_long_prompt_in_large_chunks(synthetic):
    model, prompt, sizes = synthetic("tiny"), text(1, 600), {"min_ubatch_size": 64, **F32_ATTENTION}
    async with running(model, device="emulated", **sizes) as engine, running(model, **sizes) as cpu:
        assert_same(await ask(engine, prompt, 4), await ask(cpu, prompt, 4))
        assert (engine.counters.moving().moves, engine.vram.chunk_tokens, engine.cache.size_mib) == (2, 64, 0)
