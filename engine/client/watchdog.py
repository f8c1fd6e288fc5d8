"""Kills an engine that hangs, is frozen, or reads weights that were overwritten."""

import asyncio
import logging
from contextlib import suppress

from expertd.engine.client.client import EngineClient
from expertd.engine.protocol.errors import EngineUnavailable

log = logging.getLogger(__name__)

WATCHDOG_TICKS = 10  # in `hang_seconds`. Counting them, not time, forgives a stall of the front end itself.
CHANGE_CHECK_SECONDS = 1.0
FILE_CHECK_SECONDS = 1.0


async def watch_progress(engine: EngineClient) -> None:
    engine.quiet_ticks = 0
    while engine.quiet_ticks <= WATCHDOG_TICKS:
        await asyncio.sleep(engine.config.hang_seconds / WATCHDOG_TICKS)
        busy = engine.generations.open or engine.cache_owner.changing
        is_held = engine.mapped and engine.mapped.comparing  # its messages wait for that
        engine.quiet_ticks = engine.quiet_ticks + 1 if busy and not is_held else 0
    log.error("The engine has made no progress for %g seconds", engine.config.hang_seconds)
    await engine.process.stop()


async def watch_changes(engine: EngineClient) -> None:
    """Another model's load may be waiting for the change, and `hang_seconds` is meant for a step."""
    while True:
        await asyncio.sleep(CHANGE_CHECK_SECONDS)
        if engine.cache_owner.changing and not engine.generations.any_started:
            await engine.process.kill_if_frozen()


async def watch_files(engine: EngineClient) -> None:
    """For the requests that are running, and for the health of a server that gets none."""
    while True:
        await asyncio.sleep(FILE_CHECK_SECONDS)
        await engine.files.look()
        with suppress(EngineUnavailable):
            await engine.check_files()
