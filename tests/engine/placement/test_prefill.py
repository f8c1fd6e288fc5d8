from dataclasses import replace

import pytest

from expertd.engine.placement.choices import place
from expertd.engine.placement.prefill import enlarge_chunk
from expertd.engine.protocol.config import GIB, MIB, CacheSettings, Emulation, EngineConfig, Lengths
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Device, Experts, Machine, Model, Needs, Speeds
from tests.engine.engines import finish, running, submit, text
from tests.engine.paper_models import cache_shape

MODEL = Model(36, 131_072, 4, dict.fromkeys(range(36), Experts("mxfp4", 13_219_200, 128)))  # gpt-oss-120b
MACHINE = Machine((Device("CUDA0", "a card", 12 * GIB, 12 * GIB),), 128 * GIB, 16)


def placed(chunk, mib_per_token=0.7):
    def measure(plan):
        device = 3 * GIB + int(chunk * mib_per_token * MIB)
        cacheable = dict.fromkeys(plan.host_layers, 0)
        return Needs((device,), GIB, 57 * GIB, 0, cacheable, cache=cache_shape(MODEL, plan, cacheable))

    config = EngineConfig((), ubatch_size=chunk, ctx_size=32_768, n_gpu_layers=99, cpu_moe=True)
    return place(config, MACHINE, MODEL, measure)


def chunk(lengths=None, link=12, place_with=placed):
    speeds = Speeds(link, cpu_gibs=link / 10, prompt_device_gibs=4500)
    return enlarge_chunk(placed(512), MODEL, lengths or Lengths(), speeds, place_with).n_ubatch


def test_long_prompts_on_a_slow_link_get_large_chunks():
    assert chunk(Lengths((20_000,), 500)) == 4096


def test_a_faster_link_needs_smaller_chunks():
    assert [chunk(link=link) for link in (100, 300, 5000)] == [2048, 1024, 512]


def test_short_prompts_and_long_replies_keep_their_cache():
    assert chunk(Lengths((200,) * 50, 50_000)) == 512
    assert chunk(Lengths((), 50_000)) == 512
    assert chunk(Lengths((8000,), 100_000)) == 512


def test_a_chunk_that_does_not_fit_or_changes_the_plan_is_not_taken():
    def refusing(size):
        if size > 1024:
            raise UserError("does not fit")
        return placed(size)

    assert chunk(place_with=refusing) == 1024
    assert (
        chunk(place_with=lambda size: replace(placed(size), plan=replace(placed(size).plan, n_ctx=4096)))
        == 512
    )
    assert chunk(place_with=lambda size: replace(placed(size), cache=CacheSettings(0, 0))) == 512


@pytest.mark.anyio
@pytest.mark.parametrize(("asked", "chunks"), [(None, 1), (256, 4)])
async def test_a_slow_link_gets_a_prompt_in_one_chunk_unless_a_flag_says_otherwise(synthetic, asked, chunks):
    records, slow = [], {"device": "emulated", "emulation": Emulation(link_gibs=0.02), "moe_cache_mib": 2}
    async with running(
        synthetic("tiny"), records.append, ubatch_size=asked, moe_cache_cpu_share=0, **slow
    ) as engine:
        await finish(submit(engine, text(1, 1000), 1))
    assert sum(getattr(record, "n_tokens", 0) > 32 for record in records) == chunks
