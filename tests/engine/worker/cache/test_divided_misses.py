"""A miss that the CPU and the link share, on the emulated GPU, where a stale neuron would show."""

import asyncio

import pytest

from expertd.engine.tools.replay import total
from tests.engine.engines import F32_ATTENTION, ask, assert_same, running, text

pytestmark = pytest.mark.anyio

CARD = {"device": "emulated", "cpu_moe": True, "moe_cache_mib": 3, "ctx_size": 512}


@pytest.fixture(autouse=True)
def even_sides(monkeypatch):
    """Both far slower than the device, so that they balance whatever else this machine is doing."""
    monkeypatch.setenv("EXPERTD_EMULATED_LINK_GIBS", "0.25")
    monkeypatch.setenv("EXPERTD_EMULATED_JOB_GIBS", "0.25")


async def replies(engine, streams):
    return await asyncio.gather(*(ask(engine, text(seed, 4), 10) for seed in range(streams)))


@pytest.mark.parametrize(
    ("shape", "streams"),
    [("tiny", 1), ("tiny-swa", 3), ("tiny-hybrid", 2), ("tiny-scaled", 1), ("tiny-looped", 1)],
)
async def test_the_logits_agree_and_replay_equals_the_counters(synthetic, monkeypatch, shape, streams):
    monkeypatch.setenv("EXPERTD_EMULATED_UPLOAD_QUEUE", str(int(streams > 1)))
    async with running(synthetic(shape), **F32_ATTENTION) as cpu:
        expected = await replies(cpu, streams)
    records = []
    async with running(synthetic(shape), records.append, **CARD | F32_ATTENTION) as engine:
        for reply, reference in zip(await replies(engine, streams), expected, strict=True):
            assert_same(reply, reference)
        counted, divided = engine.counters.stats(), engine.counters.totals().divided_bytes
    replayed = total(records)
    assert replayed.uploaded_bytes == counted.decode_upload_bytes > divided > 0
    assert replayed.cpu_bytes == counted.cpu_bytes


@pytest.mark.parametrize(
    "flags", [{"disable": ("divided-misses",)}, {"no_host": True}, {"moe_cache_cpu_share": 0.5}]
)
async def test_none_is_divided_when_switched_off_pageable_or_at_a_given_share(synthetic, flags):
    async with running(synthetic("tiny"), **CARD | flags) as engine:
        await replies(engine, 1)
        assert engine.counters.stats().cpu_misses > engine.counters.totals().divided_bytes == 0
