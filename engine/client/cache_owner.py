"""Owns the wanted cache settings, for the front end: every change passes through here, one at a time."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from expertd.engine.client.recovery import Recovery
from expertd.engine.protocol.cache.target import CacheOverrides, CacheTarget
from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.errors import EngineUnavailable, UserError
from expertd.engine.protocol.messages import CacheStatus, ChangeCache

log = logging.getLogger(__name__)

Edit = Callable[[CacheTarget], CacheTarget]


class CacheOwner:
    # Known once the engine has loaded.
    in_force: CacheSettings
    largest_mib: int

    def __init__(
        self, target: CacheTarget, send: Callable[[ChangeCache], None], ready: Callable[[], bool]
    ) -> None:
        self.target = target
        self.recovery = Recovery(target)  # it never hears of a trial, so none can become a fallback
        self.automatic_mib: int | None = None  # in place of the size that a crowded card allowed at loading
        self.limit_mib: int | None = None  # what other models leave it when the context is full
        self._shortfall: str | None = None
        self._provisional = False
        self._send, self._ready = send, ready
        self._turn = asyncio.Lock()  # fair, so changes are made in the order asked
        self._changes: set[asyncio.Task[Exception | None]] = set()
        self._asked: tuple[CacheTarget, asyncio.Future[CacheStatus | None]] | None = None

    @property
    def changing(self) -> bool:
        return bool(self._changes)

    @property
    def settled(self) -> CacheSettings:
        """The settings in force, or those that were before the trial."""
        return self.target.trial.before if self.target.trial else self.in_force

    @property
    def overrides(self) -> CacheOverrides:
        return self.overrides_for(self.target)

    def overrides_for(self, target: CacheTarget) -> CacheOverrides:
        overrides = target.overrides
        return replace(overrides, size_mib=self.automatic_mib) if overrides.size_mib is None else overrides

    async def limit(self, mib: int | None) -> None:
        """Returns once the cache is within it. An engine that is down takes it as it starts.

        A trial goes on if both of its sizes are below the old limit and the new.
        """
        if mib == self.limit_mib:
            return
        lower, self.limit_mib = min(each for each in (mib, self.limit_mib) if each is not None), mib

        def edit(target: CacheTarget) -> CacheTarget:
            return target if max(self.settled.size_mib, self.in_force.size_mib) < lower else target.settled()

        with suppress(EngineUnavailable):
            await self.change(edit, exact=False)

    async def refit(self) -> None:
        """Takes as much of the wanted size as there is room for now. That ends a trial."""
        with suppress(EngineUnavailable):
            await self.change(CacheTarget.settled, exact=False)

    async def change(self, edit: Edit, *, exact: bool) -> None:
        """Raises UserError or EngineUnavailable, and then nothing has changed.

        A size that does not fit is refused if `exact`, and otherwise gives way to the largest that does.
        A caller that is cancelled does not stop the change.
        """
        self._changes.add(task := asyncio.create_task(self._change(edit, exact)))
        task.add_done_callback(self._changes.remove)
        if error := await asyncio.shield(task):
            raise error

    def note(self, edit: Edit) -> None:
        """An edit that needs no word to the engine: it is not running, or the values stay the same."""
        self._adopt(edit(self.target))
        if self._asked:
            self._asked = edit(self._asked[0]), self._asked[1]

    def answered(self, state: CacheStatus) -> None:
        """With the state that the engine has loaded in, or is in after a change."""
        self.in_force, self.largest_mib = state.settings, state.largest_mib
        is_news = not (self._asked and state.shortfall == self._shortfall)
        self._shortfall = state.shortfall
        if is_news and not self._provisional:
            self._log_shortfall()
        if self._asked:
            (proposed, answer), self._asked = self._asked, None
            if not state.refusal:
                self._adopt(proposed)
            answer.set_result(state)

    def mark_provisional(self) -> None:
        """A saved result may yet replace the settings, so nothing is logged of them until `mark_final`."""
        self._provisional = True

    def mark_final(self) -> None:
        if self._provisional:
            self._provisional = False
            self._log_shortfall()

    def went_down(self) -> None:
        """A trial ends with its engine."""
        if self.target.trial:
            self.in_force, self.target = self.settled, self.target.settled()
        if self._asked:
            self._asked[1].set_result(None)
            self._asked = None

    def served(self) -> None:
        self.recovery.served(proves=not self.target.trial)

    def died(self, uptime_seconds: float) -> None:
        on_trial = bool(self.target.trial or (self._asked and self._asked[0].trial))
        self.went_down()
        self.recovery.died(uptime_seconds, blames=not on_trial)
        if (fallback := self.recovery.settings) != self.target:
            log.warning("The engine keeps dying with %s: going back to %s", self.target, fallback)
            self.target = fallback

    async def _change(self, edit: Edit, exact: bool) -> Exception | None:
        async with self._turn:
            if not self._ready():
                return EngineUnavailable("The engine is not ready.")
            proposed = edit(self.target)
            answer: asyncio.Future[CacheStatus | None] = asyncio.get_running_loop().create_future()
            self._asked = proposed, answer
            self._send(ChangeCache(self.overrides_for(proposed), exact, self.limit_mib))
            if (state := await answer) is None:
                return EngineUnavailable("The engine stopped before the change was made.")
            return UserError(state.refusal) if state.refusal else None

    def _log_shortfall(self) -> None:
        if self._shortfall:
            log.log(logging.WARNING if self.limit_mib is None else logging.INFO, "%s", self._shortfall)

    def _adopt(self, target: CacheTarget) -> None:
        self.target = target
        self.recovery.in_force(target.settled())
