import itertools

import pytest

from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.messages import Token
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from tests.engine.engines import TOLERANCE, ask, finish, in_step, running, set_cache, submit, text, until

pytestmark = pytest.mark.anyio

CACHED = {"device": "emulated", "moe_cache_mib": 4, "moe_cache_cpu_share": 0.5, "ctx_size": 8192}
ROUND = [(4, 0.0), (4, 1.0), (7, 1.0), (0, 1.0), (3, 0.0), (6, 0.5), (0, 0.0), (2, 0.9), (2, 0.3), (4, 0.5)]


async def test_a_stream_changed_twenty_times_ends_as_an_undisturbed_one(synthetic):
    prompt, routing, events, tallies = text(1, 40), [], [], []
    changes = [CacheSettings(*pair) for pair in ROUND * 2]
    async with in_step(synthetic("tiny"), routing.append, **CACHED) as engine:
        stream = submit(engine, prompt, 8000)
        for settings in changes:
            events += await until(stream, Token)
            await set_cache(engine, settings)
            seen = len(routing)
            while sum(isinstance(record, Step) for record in routing[seen:]) < 4:
                events += await stream.receive()
            tallies.append(engine.counters.stats())
        stream.cancel()
        events += (reply := await finish(stream)).events
        total = engine.counters.stats()
    disturbed = [event for event in events if isinstance(event, Token)]
    async with running(synthetic("tiny"), **CACHED) as engine:
        calm = [
            event for event in (await ask(engine, prompt, len(disturbed))).events if isinstance(event, Token)
        ]

    assert [record.settings for record in routing if isinstance(record, CacheCheckpoint)][1:] == changes
    assert (reply.end.reason, reply.timings.prefilled_tokens) == ("cancelled", len(prompt))
    assert [token.token for token in disturbed] == [token.token for token in calm]
    for ours, theirs in zip(disturbed, calm, strict=True):
        assert [pair[1] for pair in ours.top] == pytest.approx(
            [pair[1] for pair in theirs.top], abs=TOLERANCE
        )

    assert all(min(later.minus(earlier)) >= 0 for earlier, later in itertools.pairwise(tallies))
    assert total.hits == sum(record.stats.hits for record in routing if isinstance(record, Step)) > 0
    assert min(total.cpu_misses, total.upload_misses, total.uncached_bytes) > 0


async def test_the_hot_set_outlives_a_shrink_and_a_time_with_no_cache(synthetic):
    async with running(synthetic("tiny"), **CACHED) as engine:
        await ask(engine, text(1, 8), 200)
        for size_mib, share in [(3, 0.5), (3, 0.0), (0, 0.0), (3, 0.5)]:
            before = engine.counters.totals()
            await set_cache(engine, CacheSettings(size_mib, share))
            after = engine.counters.totals()
            assert after.slots_filled == after.slots
            assert (after.slots > 0) == (size_mib > 0)
            assert (after.reload_bytes > before.reload_bytes) == (after.slots > before.slots)
        assert (await ask(engine, text(1, 8))).timings.cache.filling_lookups == 0
