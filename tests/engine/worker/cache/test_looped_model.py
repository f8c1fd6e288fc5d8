"""A model whose layers 1 and 2 run three times, as layers 4 to 7 too."""

import pytest

from expertd.engine.protocol.config import VALUE, CacheSettings
from expertd.engine.tools.replay import total
from tests.engine.engines import ask, assert_same, running, set_cache, text

pytestmark = pytest.mark.anyio

PROMPTS = [text(1, 10), text(2, 100)]
CACHED = {"device": "emulated", "moe_cache_mib": 7, "moe_cache_cpu_share": 0.5}


async def test_its_passes_share_their_slots(synthetic):
    async with running(synthetic("tiny-looped")) as engine:
        expected = [await ask(engine, prompt, 40) for prompt in PROMPTS]

    found = {}
    for disable in [(), ("shared-slots",)]:
        records = []
        async with running(synthetic("tiny-looped"), records.append, **CACHED, disable=disable) as engine:
            for prompt, reply in zip(PROMPTS, expected, strict=True):
                assert_same(await ask(engine, prompt, 40), reply)
                await set_cache(engine, CacheSettings(7, 0, VALUE))
            counted, (group,) = engine.counters.stats(), engine.layout.groups
        replayed = total(records)
        assert (replayed.hits, replayed.cpu_misses) == (counted.hits, counted.cpu_misses)
        assert replayed.uploaded_bytes == counted.decode_upload_bytes
        found[group.layers] = counted.misses

    assert found[0, 1, 2, 3] < 0.9 * found[tuple(range(8))]
