"""Who may change the cache: flags hold, the operator wins, and a job's trial always ends."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from expertd.engine.config import CLASSLRU, POLICIES, VALUE, CacheSettings, EngineConfig
from expertd.engine.errors import EngineUnavailable, UserError
from expertd.engine.supervisor import Engine
from expertd.tuning.jobs import SavedResult

logger = logging.getLogger(__name__)

RETRY_SECONDS = 0.25


class Control:
    def __init__(self, engine: Engine, config: EngineConfig) -> None:
        flags = {
            "size_mib": config.moe_cache_mib,
            "cpu_share": config.moe_cache_cpu_share,
            "policy": config.moe_cache_policy,
        }
        self.flagged = frozenset(
            _complete({name: value for name, value in flags.items() if value is not None})
        )
        self.patched: set[str] = set()  # by the operator, since the start or their last applied job
        self._engine = engine
        self._lock = asyncio.Lock()
        self._before_trial: CacheSettings | None = None
        self._restoring: asyncio.Task[None] | None = None

    @property
    def held(self) -> frozenset[str]:
        """The settings that autotune must leave alone."""
        return (self.flagged | self.patched) - ({"cpu_share"} if self.settled.policy == VALUE else set())

    @property
    def has_free(self) -> bool:
        """Whether autotune has anything left to choose."""
        return not {"size_mib", "cpu_share" if self.settled.policy == CLASSLRU else "policy"} <= self.held

    @property
    def in_trial(self) -> bool:
        return self._before_trial is not None

    @property
    def settled(self) -> CacheSettings:
        """The settings in force, or those that come back when the trial ends."""
        return self._before_trial or self._engine.cache

    async def start_from(self, saved: SavedResult) -> None:
        changes = saved.model_dump(exclude=set(self.flagged), exclude_none=True)
        if "size_mib" in changes:
            changes["size_mib"] = min(changes["size_mib"], self._engine.largest_cache_mib)
        if changes.get("policy") not in POLICIES:
            changes.pop("policy", None)
        settings = replace(self._engine.cache, **changes)
        if settings != self._engine.cache:
            try:
                await self._engine.set_cache(settings)
            except (UserError, EngineUnavailable) as error:
                logger.warning("The saved tuning result is not used. %s", error)
            else:
                logger.info("The saved tuning result replaces the choice above: %s.", settings)

    async def override(self, changes: dict[str, Any], interrupt: Callable[[], None]) -> None:
        """The operator's change. Once it is made, `interrupt` stops the jobs that would undo it."""
        changes = _complete(changes)
        async with self._lock:
            await self._engine.set_cache(replace(self.settled, **changes))
            interrupt()
            self.patched |= changes.keys()
            self._before_trial = None

    @asynccontextmanager
    async def trial(self) -> AsyncIterator[None]:
        """However the block ends, what `try_out` changed in it is undone, unless it called `keep`."""
        if self._restoring:
            await asyncio.shield(self._restoring)
        try:
            yield
        finally:
            self._restoring = asyncio.create_task(self._restore())
            if self._engine.ready:
                await asyncio.shield(self._restoring)

    async def try_out(self, settings: CacheSettings) -> None:
        async with self._lock:
            self._before_trial = self.settled
            await self._engine.set_cache(settings)

    async def keep(self) -> None:
        async with self._lock:
            self._before_trial = None

    def close(self) -> None:
        if self._restoring:
            self._restoring.cancel()

    async def _restore(self) -> None:
        """An engine that crashed in a trial comes back with the trial's settings, so this waits for it."""
        while self._before_trial:
            with suppress(EngineUnavailable):
                async with self._lock:
                    try:
                        await self._engine.set_cache(self.settled)
                    except UserError as error:
                        logger.error("The cache could not go back to %s. %s", self.settled, error)
                    self._before_trial = None
                    return
            await asyncio.sleep(RETRY_SECONDS)


def _complete(changes: dict[str, Any]) -> dict[str, Any]:
    """An explicit share means what it means upstream, so it brings upstream's policy with it."""
    if "cpu_share" not in changes:
        return changes
    if changes.get("policy") == VALUE:  # as when a recommendation is sent back: its share is no choice
        return {name: value for name, value in changes.items() if name != "cpu_share"}
    return changes | {"policy": CLASSLRU}
