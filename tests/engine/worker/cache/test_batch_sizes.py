"""A prompt takes another way through the cache at each size: admitted, split, or pipelined."""

import numpy as np
import pytest

from expertd.engine.protocol.config import VALUE
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.engine.tools.replay import Route, expert_bytes, replay
from tests.engine.engines import ask, assert_same, running, text

pytestmark = pytest.mark.anyio

LENGTHS = (31, 32, 33, 100, 600, 3000)
ROOMY = {"ctx_size": 4096, "ubatch_size": 512, "cache_ram": 0}
CACHED = {"device": "emulated", "moe_cache_mib": 5}  # 48 slots, for 4 layers of 32 experts


def replay_each(records):
    """Each step with its lookups' outcomes, and the bytes of an expert for each."""
    for record in records:
        if isinstance(record, CacheCheckpoint):
            state = record
        else:
            replayed = replay(state, [record])
            state = replayed.end
            yield record, replayed.outcomes, expert_bytes(state.layout)[replayed.outcomes["layer"]]


@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        ("tiny", {"moe_cache_policy": VALUE}),
        ("tiny-swa", {"moe_cache_cpu_share": 0.5}),
        ("tiny-hybrid", {"moe_cache_cpu_share": 0}),
    ],
)
async def test_every_size_gives_the_cpus_logits_and_replays_exactly(synthetic, shape, flags):
    prompts, records = [text(seed, length) for seed, length in enumerate(LENGTHS)], []
    async with running(synthetic(shape), **ROOMY) as engine:
        expected = [await ask(engine, prompt, 4) for prompt in prompts]
    async with running(synthetic(shape), records.append, **ROOMY, **CACHED, **flags) as engine:
        for prompt, reply in zip(prompts, expected, strict=True):
            assert_same(await ask(engine, prompt, 4), reply)
        counted = engine.counters.stats()

    assert min(counted.prefill_share_bytes, counted.prefill_share_ns, counted.restored_bytes) > 0
    assert 0 < counted.prefill_timed_bytes <= counted.restored_bytes
    for step, outcomes, size in replay_each(records):
        split, served = outcomes["path"] == Route.SPLIT, outcomes["path"] <= Route.SHARED
        assert step.stats.prefill_share_bytes == (outcomes["cpu"] * split) @ size
        assert step.stats.hits == outcomes["hits"] @ served
        assert step.stats.share_splits == np.count_nonzero(outcomes["cpu"] * served)
        assert split.any() == (32 + (flags.get("moe_cache_cpu_share") == 0) <= step.n_tokens < 512)
        if split.any():
            assert step.stats.prefill_upload_bytes == (outcomes["uploads"] * split) @ size


async def test_a_split_batch_leaves_the_cache_as_it_was(synthetic):
    records = []
    async with running(synthetic("tiny"), records.append, **CACHED, moe_cache_cpu_share=0.5) as engine:
        await ask(engine, text(1, 8), 60)
        before = engine.counters.filled_by_layer()
        assert engine.counters.totals().slots_filled == engine.counters.totals().slots
        prompt = (await ask(engine, text(2, 300), 1)).timings.cache
        # Only the last layer, which sees the one token that has logits, may admit an expert.
        assert (prompt.lookups, prompt.hits + prompt.misses) == (1, 4)
        moved = sum(abs(a - b) for a, b in zip(before, engine.counters.filled_by_layer(), strict=True))
        assert moved <= 2 * prompt.upload_misses
        assert min(prompt.prefill_upload_bytes, prompt.prefill_share_bytes, prompt.restored_bytes) > 0
    assert max(record.n_tokens for record in records if isinstance(record, Step)) == 300


async def test_a_switch_gives_a_prompt_back_to_the_link(synthetic):
    async with running(synthetic("tiny-swa")) as engine:
        expected = await ask(engine, text(1, 100), 30)
    async with running(
        synthetic("tiny-swa"), **CACHED, moe_cache_cpu_share=0.3, disable=("split-batches",)
    ) as engine:
        assert_same(await ask(engine, text(1, 100), 30), expected)
        counted = engine.counters.stats()
    assert counted.prefill_share_bytes == 0 < min(counted.prefill_upload_bytes, counted.cpu_misses)
