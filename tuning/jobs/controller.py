"""Who may change the cache: flags hold, the operator wins, and a job's trial always ends."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from expertd.engine.client.state import State
from expertd.engine.client.supervisor import Engine
from expertd.engine.protocol.cache.target import CacheTarget, Origin, complete, fields_of
from expertd.engine.protocol.config import CLASSLRU, VALUE, CacheSettings
from expertd.engine.protocol.errors import EngineUnavailable, UserError
from expertd.tuning.jobs.job import AUTO, SavedResult
from expertd.tuning.jobs.saved import changes_of

logger = logging.getLogger(__name__)

TRIAL_SECONDS = 600.0
RETRY_SECONDS = 0.25

_FLAGS = {"size_mib": "--moe-cache-mib", "cpu_share": "--moe-cache-cpu-share", "policy": "--moe-cache-policy"}


class CacheController:
    """It keeps no settings of its own: the engine's `CacheOwner` has them."""

    def __init__(self, engine: Engine, trial_seconds: float = TRIAL_SECONDS) -> None:
        self._flags = CacheTarget.from_flags(engine.config)
        self.trial_seconds = trial_seconds
        self._engine, self._owner = engine, engine.cache_owner
        self._deadline: asyncio.Timeout | None = None

    @property
    def held(self) -> frozenset[str]:
        """The settings that autotune must leave alone."""
        given = self._flags.flagged | self._owner.target.patched
        return given - ({"cpu_share"} if self.settled.policy == VALUE else set())

    @property
    def has_free(self) -> bool:
        """Whether autotune has anything left to choose."""
        return not {"size_mib", "cpu_share" if self.settled.policy == CLASSLRU else "policy"} <= self.held

    @property
    def in_trial(self) -> bool:
        return self._owner.target.trial is not None

    @property
    def settled(self) -> CacheSettings:
        """The settings in force, or those that come back when the trial ends."""
        return self._owner.settled

    def flags_against(self, settings: CacheSettings) -> tuple[str, ...]:
        """The flags under which the next start would not come back to these settings."""
        given = {name: choice.value for name, choice in self._flags.choices.items()}
        if "cpu_share" in given:  # it stands for its policy too
            given.pop("policy", None)
        return tuple(
            f"{_FLAGS[name]} {value}".removesuffix(".0")
            for name, value in given.items()
            if (settings.size_mib or name == "size_mib")
            and replace(settings, **complete({name: value})) != settings
        )

    async def start_from(self, saved: SavedResult | None) -> None:
        """Takes the result that was saved for this placement, in place of any other."""
        changes = changes_of(saved, self._engine.placement)
        if self._owner.target.with_saved(changes) == self._owner.target:
            return
        try:
            await self._owner.change(lambda target: target.with_saved(changes), exact=False)
        except (UserError, EngineUnavailable) as error:
            logger.warning("The saved tuning result is not used. %s", error)

    async def override(self, changes: dict[str, Any], interrupt: Callable[[], None]) -> None:
        """The operator's change. Once it is made, `interrupt` stops the jobs that would undo it."""
        owner, engine = self._owner, self._engine
        # A size that the operator did not name must not get the change refused.
        wished = owner.overrides_for(owner.target.settled()).over(engine.placement.cache)
        resized = wished.size_mib != engine.cache.size_mib
        exact = "size_mib" in changes or not (resized and engine.layout)
        await owner.change(lambda target: target.patch(changes, owner.in_force), exact=exact)
        interrupt()

    def confirm(
        self, settings: CacheSettings, held: frozenset[str], *, fills: bool, limit_mib: int | None
    ) -> SavedResult:
        """What to save of the settings in force. What expertd chooses by itself stays its choice.

        `fills` says that the size is all that there is room for. Under a limit the size is fixed, since an
        automatic one grows with the room.
        """
        owner, placement = self._owner, self._engine.placement
        at_start = owner.automatic_mib or placement.cache.size_mib
        values: dict[str, Any] = fields_of(settings)
        automatic = at_start if placement.automatic_cache_mib is None else placement.automatic_cache_mib
        if limit_mib is not None and "size_mib" not in held:
            values["max_size_mib"] = limit_mib
            owner.note(lambda target: target.changed({"size_mib": settings.size_mib}, Origin.SAVED))
        elif fills or settings.size_mib == automatic:
            values["size_mib"] = AUTO
        elif owner.target.origins["size_mib"] == Origin.AUTOMATIC:
            values["size_mib"] = None
        if values["size_mib"] == AUTO and settings.size_mib == at_start and "size_mib" not in self.held:
            owner.note(CacheTarget.automatic_size)
        if not settings.size_mib or settings.policy == VALUE or "cpu_share" not in owner.target.choices:
            values["cpu_share"] = None  # it is a measurement, or has no effect
        return SavedResult(**{name: value for name, value in values.items() if name not in held})

    def release(self) -> None:
        """Autotune may change what the operator set by hand."""
        self._owner.note(CacheTarget.unpatched)

    @asynccontextmanager
    async def trial(self) -> AsyncIterator[None]:
        """However the block ends, what `try_out` changed in it is undone, unless it called `keep`.

        It ends with a UserError once a setting has been on trial for `trial_seconds`.
        """
        with suppress(TimeoutError):  # `try_out` then says that the engine is not ready
            async with asyncio.timeout(self.trial_seconds):
                while self._engine.state is State.RESTARTING:  # noqa: ASYNC110
                    await asyncio.sleep(RETRY_SECONDS)
        try:
            async with asyncio.timeout(None) as self._deadline:
                yield
        except TimeoutError:
            raise UserError(
                f"A setting was on trial for {self.trial_seconds:g} seconds without a result, and the old "
                "one is back: try again with more traffic, or raise --trial-seconds."
            ) from None
        finally:
            self._deadline = None
            await self._restore()

    async def try_out(self, settings: CacheSettings) -> None:
        if self._deadline:
            self._deadline.reschedule(asyncio.get_running_loop().time() + self.trial_seconds)
        await self._owner.change(lambda target: target.trying(settings, self._owner.in_force), exact=True)

    async def keep(self) -> None:
        while self._owner.changing:  # noqa: ASYNC110
            await asyncio.sleep(RETRY_SECONDS)
        if not self.in_trial:
            raise UserError(
                "The trial was cut short by a restart, by sleep, by a change of the cache or by another "
                "model's need for its memory: tune again."
            )
        self._owner.note(CacheTarget.kept)
        if self._deadline:
            self._deadline.reschedule(None)

    async def _restore(self) -> None:
        """A change that is still on its way may be the trial's."""
        if self.in_trial or self._owner.changing:
            with suppress(EngineUnavailable):
                await self._owner.change(CacheTarget.settled, exact=False)
