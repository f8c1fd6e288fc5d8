"""Keeps the engine process running: it starts it, lets it sleep, and starts it again after a crash."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from expertd.engine.client.client import HOPELESS, EngineClient
from expertd.engine.client.process import EXIT_GRACE_SECONDS, exit_cause
from expertd.engine.client.regrowth import regrow
from expertd.engine.client.state import State
from expertd.engine.client.watchdog import watch_changes, watch_files, watch_progress
from expertd.engine.client.watched_files import FILE_CHANGED, ModelChanged
from expertd.engine.models.gguf_header import read_header
from expertd.engine.models.heads import has_head
from expertd.engine.protocol.errors import UserError

log = logging.getLogger(__name__)

DOZE_RETRY_SECONDS = 0.05
RELOAD_TIMEOUT = 10  # times the first load's duration, on top of `hang_seconds`
SHUTTING_DOWN = "The server is shutting down."


def _with_head(paths: tuple[Path, ...]) -> tuple[Path, ...]:
    """The model's files, if they hold an MTP head."""
    return paths if has_head([read_header(path) for path in paths]) else ()


class Engine(EngineClient):
    """The front end's handle on the engine."""

    _tasks: Sequence[asyncio.Task[None]] = ()

    async def start(self) -> None:
        """Loads the model. Raises UserError if it cannot be served."""
        began = time.monotonic()
        self._enter(State.LOADING)
        try:
            await self._first_launch()
        except BaseException:
            self._enter(State.UNLOADED)
            await self.process.reap()
            raise
        # Clients have been told the context length, so a restart must not choose another.
        self.config = replace(self.config, promised_ctx=self.placement.n_ctx)
        timeout_seconds = self.config.hang_seconds + RELOAD_TIMEOUT * (time.monotonic() - began)
        self.sleep.end()  # idleness counts from here
        self._tasks = [
            asyncio.create_task(each) for each in (self._supervise(timeout_seconds), watch_files(self))
        ]

    async def _first_launch(self) -> None:
        """A head that was found and not named never stops a start, not even by making llama.cpp abort."""
        try:
            await self._launch(self.config)
        except UserError as error:
            drafts = self.config.drafts
            if not (drafts and drafts.optional and (head := drafts.paths or _with_head(self.config.paths))):
                raise
            self.config = replace(self.config, drafts=drafts.only_ngrams)
            await self._launch(self.config)
            log.warning(
                "The MTP head in %s is left out, as the start failed with it. %s", head[0].name, error
            )

    async def stop(self, reason: str = SHUTTING_DOWN) -> None:
        tasks, self._tasks = self._tasks, ()
        was_idle = self.ready and not self.generations.any_started
        self._enter(State.UNLOADED)
        self.generations.fail(reason, queued_too=True)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if was_idle:
            await self.process.kill_if_frozen()
        await self.process.reap(EXIT_GRACE_SECONDS)

    async def _supervise(self, timeout_seconds: float) -> None:
        while True:
            began = time.monotonic()
            await self._listen()
            if self.state is State.SLEEPING:
                await self._sleep_until_wanted()
                await self._relaunch(timeout_seconds)
            else:
                await self._crashed(time.monotonic() - began)
            while not self.ready:
                await asyncio.sleep(self.cache_owner.recovery.delay_seconds)
                await self._relaunch(timeout_seconds)

    async def _doze(self) -> None:
        """Only the end of its process gives back all that a GPU's driver holds."""
        while self.sleep.seconds_left > 0 or self.cache_owner.changing:  # noqa: ASYNC110
            await asyncio.sleep(max(self.sleep.seconds_left, DOZE_RETRY_SECONDS))
        if self.ready:  # or `stop` came first
            log.info("The engine is idle, and sleeps until the next request")
            self._enter(State.SLEEPING)
            await self.process.kill_if_frozen()
            await self.process.stop(EXIT_GRACE_SECONDS)

    async def _sleep_until_wanted(self) -> None:
        await self.process.reap(EXIT_GRACE_SECONDS)
        if not self.sleep.wanted.is_set():
            self.sleep.on_asleep()
        await self.sleep.wanted.wait()
        log.info("Waking the engine")

    async def _crashed(self, uptime_seconds: float) -> None:
        """A file that is cut short kills the engine with SIGBUS, and is no setting's fault."""
        if overwritten := self.mapped and await self.mapped.overwritten():
            log.error(
                "%s was overwritten while the engine read its weights from it: stopping it", overwritten
            )
            self._enter(State.RESTARTING)
            self.generations.fail(FILE_CHANGED, queued_too=False)
            await self.process.reap()
            return
        self.cache_owner.died(uptime_seconds)  # while it still knows of a trial
        self._enter(State.RESTARTING)
        message = "The engine stopped while it ran this request, and is restarting."
        self.generations.fail(message, queued_too=False)
        status = await self.process.reap(EXIT_GRACE_SECONDS)
        log.error("The engine stopped (%s): restarting it", exit_cause(status))
        self._give_up_if_hopeless()

    async def _relaunch(self, timeout_seconds: float) -> None:
        """Ends in READY or in RESTARTING."""

        def extend() -> None:  # the first load may have found the file in RAM, and this one on a slow disk
            if not timeout.expired():
                timeout.reschedule(asyncio.get_running_loop().time() + timeout_seconds)

        try:
            async with asyncio.timeout(timeout_seconds) as timeout:
                # The flag's size was checked at the first start. From then on, less is better than nothing.
                await self._launch(replace(self.config, moe_cache_flexible=True), extend)
        except ModelChanged:  # neither a death nor a setting's fault, and the log has told of it
            if self.state is not State.RESTARTING:
                self._enter(State.RESTARTING)
            self.generations.fail(FILE_CHANGED, queued_too=True)
            await self.process.reap()
        except Exception as error:  # whatever it is, nothing else would start the engine again
            unexpected = not isinstance(error, UserError | OSError)
            cause = str(error) or "loading took too long"
            log.error("The engine did not restart: %s", cause, exc_info=unexpected)
            self._enter(State.RESTARTING)
            await self.process.reap()
            self.cache_owner.died(0)
            self._give_up_if_hopeless()
        else:
            log.info("The engine is ready again")

    def _give_up_if_hopeless(self) -> None:
        if self.cache_owner.recovery.hopeless:
            self.generations.fail(HOPELESS, queued_too=True)

    async def _listen(self) -> None:
        """Until the engine dies, is killed or goes to sleep."""
        duties = (watch_progress(self), watch_changes(self), regrow(self), self._doze())
        tasks = [asyncio.create_task(each) for each in duties]
        try:
            while True:
                message = await self.process.receive()
                if await self.stop_if_overwritten():
                    return
                self._handle(message)
        except EOFError:
            pass
        except Exception:
            log.exception("A message from the engine could not be handled")
        finally:
            for task in tasks:
                task.cancel()
