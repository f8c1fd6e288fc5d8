"""A quantized KV cache makes the graph larger, and the starter model has few tensors to pay for that."""

import pytest

from expertd.engine.protocol.config import CacheSettings
from tests.engine.engines import ask, running, set_cache, text

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("keys", "values", "flash_attn"),
    [("q8_0", "q8_0", "auto"), ("q4_0", "q5_1", "on"), ("q8_0", "f16", "off")],
)
async def test_a_quantized_kv_cache_serves_on_the_cpu(starter, keys, values, flash_attn):
    flags = {"cache_type_k": keys, "cache_type_v": values, "flash_attn": flash_attn, "load_mode": "mmap"}
    async with running(starter, **flags) as engine:
        assert len((await ask(engine, text(1, 4), 2)).tokens) == 2


async def test_a_quantized_kv_cache_serves_through_every_change_of_the_expert_cache(starter):
    flags = {"cache_type_k": "q8_0", "cache_type_v": "q8_0", "flash_attn": "auto", "ubatch_size": 64}
    flags |= {"device": "emulated", "cpu_moe": True, "moe_cache_mib": 0, "load_mode": "mmap"}
    async with running(starter, **flags) as engine:
        for seed, settings in enumerate([(0, 0), (64, 0), (64, 0.5), (96, 0, "value"), (0, 0)]):
            await set_cache(engine, CacheSettings(*settings))
            assert len((await ask(engine, text(seed, 34), 2)).tokens) == 2
        assert engine.restarts == 0
