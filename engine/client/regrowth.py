"""A cache that started on a crowded card takes the memory that other programs give back."""

import asyncio

from expertd.engine.client.client import EngineClient

REGROW_SECONDS = 60.0


async def regrow(engine: EngineClient) -> None:
    owner = engine.cache_owner
    if engine.stale_limit:
        await owner.refit()
    while engine.layout:
        tokens = engine.counters.decoding().tokens
        await asyncio.sleep(REGROW_SECONDS)
        if engine.counters.decoding().tokens == tokens:
            continue  # each try adds a checkpoint to the routing log, which an idle server must not fill
        if engine.placement.cache.size_mib < engine.largest_placed_mib:
            owner.automatic_mib = owner.automatic_mib or engine.largest_placed_mib
        is_short = owner.in_force.size_mib < (owner.overrides.size_mib or 0)
        if is_short and not (owner.target.trial or owner.changing):
            await owner.refit()
