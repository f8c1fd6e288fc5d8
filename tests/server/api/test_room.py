"""How keys share the front end's queues."""

import asyncio
import contextvars
import math
import random

import pytest

from expertd.engine.client.turnstile import Turnstile, key_name
from expertd.server.api.core.room import has_room


def under(key):
    (context := contextvars.copy_context()).run(key_name.set, key)
    return context


@pytest.mark.parametrize("seed", range(20))
def test_each_key_finds_its_share_and_the_sum_is_bounded(seed):
    rng = random.Random(seed)
    limit, keys, held = rng.randint(1, 60), "abcdef"[: rng.randint(1, 6)], []
    for _ in range(40):
        key = rng.choice(keys)
        while under(key).run(has_room, held, 1, limit):
            held.append((key, 1))
        assert held.count((key, 1)) >= limit / len(keys)
        assert limit <= len(held) <= sum(math.ceil(limit / count) for count in range(1, len(keys) + 1))
        held = rng.sample(held, len(held) - rng.randint(0, len(held)) // 4)


@pytest.mark.anyio
@pytest.mark.parametrize(("turnstile", "place"), [((1,), 1), ((4, 6), 4)])
async def test_a_keys_task_passes_anothers_queue(turnstile, place):
    async def work():
        async with shared.turn():
            order.append(key_name.get())
            await asyncio.sleep(0)

    shared, order = Turnstile(*turnstile), []
    await asyncio.gather(*(asyncio.create_task(work(), context=under(key)) for key in "b" * 50 + "a"))
    assert order.index("a") == place
