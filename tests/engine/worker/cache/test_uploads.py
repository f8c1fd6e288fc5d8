"""Uploads beside the compute stream, on the emulated GPU, where a missing wait shows in the logits."""

import pytest

from expertd.engine.protocol.config import VALUE, CacheSettings
from expertd.engine.protocol.messages import Token
from expertd.engine.tools.replay import total
from tests.engine.engines import (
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

CARD = {"device": "emulated", "cpu_moe": True, "moe_cache_mib": 4, "ctx_size": 4096, "ubatch_size": 512}
PAGEABLE = {"no_host": True}
_on_cpu = {}


@pytest.fixture(autouse=True)
def slow_link(monkeypatch):
    """Slower than the device computes, so that a split which did not wait would come too early."""
    monkeypatch.setenv("EXPERTD_EMULATED_LINK_GIBS", "0.2")


async def agrees(engine, model, *lengths):
    """Asks for a prompt of each length, and compares the reply with a run on the CPU alone."""
    if unknown := [length for length in lengths if (model, length) not in _on_cpu]:
        async with running(model, ctx_size=4096) as cpu:
            for length in unknown:
                _on_cpu[model, length] = await ask(cpu, text(length % 251, length), 3)
    for length in lengths:
        assert_same(await ask(engine, text(length % 251, length), 3), _on_cpu[model, length])


async def test_staged_prompts_agree_with_the_cpu(synthetic):
    async with running(synthetic("tiny"), **CARD | PAGEABLE, disable=("pipeline",)) as engine:
        await agrees(engine, synthetic("tiny"), 100, 600)
        totals, uploaded = engine.counters.totals(), engine.counters.stats().prefill_upload_bytes
    assert totals.staged_bytes >= uploaded > 0


async def test_prefetches_keep_the_logits_and_replay_exactly(synthetic, monkeypatch):
    """The link is so slow that prefetches are still under way at a hit, a change, a prompt and the end."""
    monkeypatch.setenv("EXPERTD_EMULATED_LINK_GIBS", "0.03")
    model, records, events = synthetic("tiny"), [], []
    async with running(model) as cpu:
        expected = await ask(cpu, text(1, 8), 100)
    async with in_step(model, records.append, **CARD | PAGEABLE, moe_cache_policy=VALUE) as engine:
        stream = submit(engine, text(1, 8), 100)
        for size_mib in (5, 4):
            for _ in range(10):
                events += await until(stream, Token)
            await set_cache(engine, CacheSettings(size_mib, 0, VALUE))
        assert_same(Reply(events + (await finish(stream)).events), expected)
        await agrees(engine, model, 100)
        counted, totals = engine.counters.stats(), engine.counters.totals()

    replayed = total(records)
    assert (replayed.hits, replayed.cpu_misses) == (counted.hits, counted.cpu_misses)
    assert replayed.uploaded_bytes == counted.decode_upload_bytes > totals.prefetched_bytes > 0


async def test_each_part_has_a_switch(synthetic):
    off = ("pipeline", "staging", "background-admission")
    async with running(synthetic("tiny"), **CARD | PAGEABLE, moe_cache_policy=VALUE, disable=off) as engine:
        await agrees(engine, synthetic("tiny"), 600)
        await ask(engine, text(1, 8), 50)
        totals = engine.counters.totals()
    assert totals.pipelined_bytes == totals.staged_bytes == totals.prefetched_bytes == 0
