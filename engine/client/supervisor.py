"""The front end's handle on the engine process: it starts it, talks to it, and starts it again."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto

from expertd.engine.client.cache_owner import CacheOwner
from expertd.engine.client.generations import Generation, Generations
from expertd.engine.client.process import EXIT_GRACE_SECONDS, EngineProcess, exit_cause
from expertd.engine.client.sleep import Sleep
from expertd.engine.client.watched_files import (
    FILE_CHANGED,
    FILE_MISSING,
    ModelChanged,
    WatchedFiles,
    model_paths,
)
from expertd.engine.protocol.cache_target import CacheTarget
from expertd.engine.protocol.config import CacheSettings, EngineConfig
from expertd.engine.protocol.counters import Counters
from expertd.engine.protocol.errors import EngineUnavailable, UserError
from expertd.engine.protocol.messages import (
    CacheStatus,
    Cancel,
    ChangeCache,
    Drafting,
    Failed,
    Finished,
    Generate,
    Load,
    Peek,
    Setup,
    Snapshot,
    StepUpdate,
    Submit,
    Timings,
    VramUse,
)
from expertd.engine.protocol.placement import Placement
from expertd.engine.protocol.routing import CacheCheckpoint, Layout, Step
from expertd.engine.system.contention import CoreWait

log = logging.getLogger(__name__)

WATCHDOG_TICKS = 10  # in `hang_seconds`. Counting them, not time, forgives a stall of the front end itself.
DOZE_RETRY_SECONDS = 0.05
REGROW_SECONDS = 60.0
FILE_CHECK_SECONDS = 1.0
CHANGE_CHECK_SECONDS = 1.0
RELOAD_TIMEOUT = 10  # times the first load's duration, on top of `hang_seconds`
SHUTTING_DOWN = "The server is shutting down."
HOPELESS = "The engine cannot be restarted: see the server's log."


class EngineState(Enum):
    """STOPPED → LOADING → READY. From there a crash leads to RESTARTING and back, and idleness round
    FALLING_ASLEEP → ASLEEP → WAKING. A wake that fails is a crash. Any state can end in STOPPED.
    """

    STOPPED = auto()
    LOADING = auto()  # for the first time
    READY = auto()
    RESTARTING = auto()
    FALLING_ASLEEP = auto()  # the process has yet to end
    ASLEEP = auto()
    WAKING = auto()

    @property
    def asleep(self) -> bool:
        return self in (EngineState.FALLING_ASLEEP, EngineState.ASLEEP, EngineState.WAKING)


class Engine:
    # Known once `start` has returned.
    placement: Placement
    layout: Layout | None

    def __init__(
        self, config: EngineConfig, on_routing: Callable[[CacheCheckpoint | Step], None] | None = None
    ) -> None:
        self.counters = Counters()
        self.restarts = 0
        self.drafting: Drafting | None = None
        self.vram = VramUse()
        self.config = config
        self.files = WatchedFiles(model_paths(config))
        self.sleep = Sleep(config.sleep_idle_seconds)
        self.routing_listeners = [on_routing] if on_routing else []  # with none, the engine sends no routing
        self.load_listeners: list[Callable[[], None]] = []  # called after each load, before any routing
        self.cache_owner = CacheOwner(CacheTarget.from_flags(config), self._send, lambda: self.ready)
        self._recovery = self.cache_owner.recovery
        self._state = EngineState.STOPPED
        self._process = EngineProcess()
        self._tasks: list[asyncio.Task[None]] = []
        self._generations = Generations(self.sleep, self._cancel)
        self._load = Load()
        self._core_wait = CoreWait()
        self._quiet_ticks = 0
        self._stale_limit = False  # it changed while the engine loaded
        self._largest_placed_mib = 0
        self._snapshot, self._peeking = b"", False

    @property
    def state(self) -> EngineState:
        return self._state

    @property
    def ready(self) -> bool:
        return self._state is EngineState.READY

    @property
    def loaded(self) -> bool:
        """From the end of `start` until `stop`, restarts included."""
        return self._state not in (EngineState.STOPPED, EngineState.LOADING)

    @property
    def failure(self) -> str | None:
        """Why a request that came now would fail, in words for a client."""
        if self.ready or not self.loaded:
            return None
        if self.files.changed:
            return FILE_CHANGED
        if self.files.missing:
            return FILE_MISSING
        return HOPELESS if self._recovery.hopeless else None

    @property
    def cache(self) -> CacheSettings:
        """The settings in force."""
        return self.cache_owner.in_force

    @property
    def largest_cache_mib(self) -> int:
        return self.cache_owner.largest_mib

    @property
    def pid(self) -> int | None:
        return self._process.pid

    @property
    def core_wait(self) -> float:
        """The fraction of its last few seconds of work that the engine spent waiting for a core."""
        return self._core_wait.recent(self.pid)

    @property
    def contended(self) -> bool:
        return self.core_wait > self.config.contention_limit

    @property
    def load(self) -> Load:
        # The engine has not heard of requests that came during its current step.
        return self._load._replace(waiting=len(self._generations.open) - self._load.running)

    @property
    def running(self) -> list[Generation]:
        """Clients' requests that have started and have yet to end."""
        started = (each for each in self._generations.open.values() if each.started)
        return [each for each in started if not each.submit.generate.background]

    @property
    def abandoned_bytes(self) -> int:
        """Of the requests that were cancelled, and that the engine holds until its step ends."""
        return sum(each.submit.generate.size for each in self._generations.open.values() if each.cancelled)

    async def start(self) -> None:
        """Loads the model. Raises UserError if it cannot be served."""
        began = time.monotonic()
        self._enter(EngineState.LOADING)
        try:
            await self._launch(self.config)
        except BaseException:
            self._enter(EngineState.STOPPED)
            await self._process.reap()
            raise
        # Clients have been told the context length, so a restart must not choose another.
        self.config = replace(self.config, promised_ctx=self.placement.n_ctx)
        timeout_seconds = self.config.hang_seconds + RELOAD_TIMEOUT * (time.monotonic() - began)
        self.sleep.end()  # idleness counts from here
        self._tasks = [
            asyncio.create_task(each) for each in (self._supervise(timeout_seconds), self._watch_files())
        ]

    async def stop(self, reason: str = SHUTTING_DOWN) -> None:
        tasks, self._tasks = self._tasks, []
        was_idle = self.ready and not self._generations.any_started
        self._enter(EngineState.STOPPED)
        self._generations.fail(reason, queued_too=True)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if was_idle:
            await self._kill_if_frozen()
        await self._process.reap(EXIT_GRACE_SECONDS)

    async def check_files(self) -> None:
        """Raises EngineUnavailable if a file has changed, unless the engine still holds the old weights."""
        if self.ready and (pid := self.pid) and await self.files.is_safe_under(pid):
            return
        await self.files.look()
        if self.ready and (pid := self.pid) and await self.files.overwritten_under(pid):
            if self.ready and self.pid == pid:
                log.error("The engine reads its weights from a file that was overwritten: stopping it")
                await self._process.stop()  # with no grace, so that it saves nothing more
            raise EngineUnavailable(FILE_CHANGED)
        if self.failure == FILE_CHANGED:
            raise EngineUnavailable(FILE_CHANGED)

    def submit(self, generate: Generate) -> Generation:
        """Queues a request, during a restart too. It wakes a sleeping engine."""
        generation = self._generations.add(generate)
        if self.loaded:
            self._send(generation.submit)
        else:
            self._generations.emit(generation.submit.id, Failed("The engine is not running."))
        return generation

    def peek(self) -> bytes:
        """The cache's snapshot as of the last call. It asks for the next, without waiting or waking."""
        if self.ready and self.layout and not self._peeking:
            self._peeking = True
            self._send(Peek())
        return self._snapshot

    def _enter(self, state: EngineState) -> None:
        """Every change of state passes through here, and the parts follow."""
        before, self._state = self._state, state
        self.restarts += state is EngineState.RESTARTING
        if state.asleep:
            self.sleep.begin()
        elif before.asleep:
            self.sleep.end()
        if before is EngineState.READY:
            self._load, self.vram, self._peeking = Load(), VramUse(), False
            self.cache_owner.went_down()

    async def _launch(self, config: EngineConfig) -> None:
        async with self.files.unchanged():
            await self._process.spawn(self.counters.fd)
            owner, limit_mib = self.cache_owner, self.cache_owner.limit_mib
            reply = await self._process.load(
                Setup(config, self.counters.fd, bool(self.routing_listeners), owner.overrides, limit_mib)
            )
        if not self.loaded or _outcome(reply.placement) != _outcome(self.placement):
            for reason in reply.placement.reasons:
                log.info("%s", reason)
        self.placement, self.layout = reply.placement, reply.layout
        self._largest_placed_mib = max(self._largest_placed_mib, self.placement.cache.size_mib)
        self._enter(EngineState.READY)
        for listener in self.load_listeners:
            listener()
        self._note_cache(reply.cache)
        self._stale_limit = owner.limit_mib != limit_mib
        for generation in self._generations.open.values():
            self._send(generation.submit)

    async def _supervise(self, timeout_seconds: float) -> None:
        while True:
            began = time.monotonic()
            await self._listen()
            if self._state is EngineState.FALLING_ASLEEP:
                await self._sleep_until_wanted()
                await self._relaunch(timeout_seconds)
            else:
                await self._crashed(time.monotonic() - began)
            while not self.ready:
                await asyncio.sleep(self._recovery.delay_seconds)
                await self._relaunch(timeout_seconds)

    async def _watch_files(self) -> None:
        """For the requests that are running, and for the health of a server that gets none."""
        while True:
            await asyncio.sleep(FILE_CHECK_SECONDS)
            await self.files.look()
            with suppress(EngineUnavailable):
                await self.check_files()

    async def _doze(self) -> None:
        """Only the end of its process gives back all that a GPU's driver holds."""
        while self.sleep.seconds_left > 0 or self.cache_owner.changing:  # noqa: ASYNC110
            await asyncio.sleep(max(self.sleep.seconds_left, DOZE_RETRY_SECONDS))
        if self.ready:  # or `stop` came first
            log.info("The engine is idle, and sleeps until the next request")
            self._enter(EngineState.FALLING_ASLEEP)
            await self._kill_if_frozen()
            await self._process.stop(EXIT_GRACE_SECONDS)

    async def _regrow(self) -> None:
        """A cache that started on a crowded card takes the memory that other programs give back."""
        owner = self.cache_owner
        if self._stale_limit:
            await owner.refit()
        while self.layout:
            tokens = self.counters.decoding().tokens
            await asyncio.sleep(REGROW_SECONDS)
            if self.counters.decoding().tokens == tokens:
                continue  # each try adds a checkpoint to the routing log, which an idle server must not fill
            if self.placement.cache.size_mib < self._largest_placed_mib:
                owner.automatic_mib = owner.automatic_mib or self._largest_placed_mib
            is_short = owner.in_force.size_mib < (owner.overrides.size_mib or 0)
            if is_short and not (owner.target.trial or owner.changing):
                await owner.refit()

    async def _sleep_until_wanted(self) -> None:
        await self._process.reap(EXIT_GRACE_SECONDS)
        self._enter(EngineState.ASLEEP)
        await self.sleep.wanted.wait()
        log.info("Waking the engine")
        self._enter(EngineState.WAKING)

    async def _crashed(self, uptime_seconds: float) -> None:
        self.cache_owner.died(uptime_seconds)  # while it still knows of a trial
        self._enter(EngineState.RESTARTING)
        message = "The engine stopped while it ran this request, and is restarting."
        self._generations.fail(message, queued_too=False)
        status = await self._process.reap(EXIT_GRACE_SECONDS)
        log.error("The engine stopped (%s): restarting it", exit_cause(status))
        self._give_up_if_hopeless()

    async def _relaunch(self, timeout_seconds: float) -> None:
        """Ends in READY or in RESTARTING."""
        try:
            async with asyncio.timeout(timeout_seconds):
                # The flag's size was checked at the first start. From then on, less is better than nothing.
                await self._launch(replace(self.config, moe_cache_flexible=True))
        except ModelChanged:  # neither a death nor a setting's fault, and the log has told of it
            if self._state is not EngineState.RESTARTING:
                self._enter(EngineState.RESTARTING)
            self._generations.fail(FILE_CHANGED, queued_too=True)
            await self._process.reap()
        except Exception as error:  # whatever it is, nothing else would start the engine again
            unexpected = not isinstance(error, UserError | OSError)
            cause = str(error) or "loading took too long"
            log.error("The engine did not restart: %s", cause, exc_info=unexpected)
            self._enter(EngineState.RESTARTING)
            await self._process.reap()
            self.cache_owner.died(0)
            self._give_up_if_hopeless()
        else:
            log.info("The engine is ready again")

    def _give_up_if_hopeless(self) -> None:
        if self._recovery.hopeless:
            self._generations.fail(HOPELESS, queued_too=True)

    async def _listen(self) -> None:
        """Until the engine dies, is killed or goes to sleep."""
        duties = (self._watch(), self._watch_changes(), self._doze(), self._regrow())
        tasks = [asyncio.create_task(each) for each in duties]
        try:
            while True:
                self._handle(await self._process.receive())
        except EOFError:
            pass
        except Exception:
            log.exception("A message from the engine could not be handled")
        finally:
            for task in tasks:
                task.cancel()

    async def _watch(self) -> None:
        self._quiet_ticks = 0
        while self._quiet_ticks <= WATCHDOG_TICKS:
            await asyncio.sleep(self.config.hang_seconds / WATCHDOG_TICKS)
            busy = self._generations.open or self.cache_owner.changing
            self._quiet_ticks = self._quiet_ticks + 1 if busy else 0
        log.error("The engine has made no progress for %g seconds", self.config.hang_seconds)
        await self._process.stop()

    async def _watch_changes(self) -> None:
        """Another model's load may be waiting for the change, and `hang_seconds` is meant for a step."""
        while True:
            await asyncio.sleep(CHANGE_CHECK_SECONDS)
            if self.cache_owner.changing and not self._generations.any_started:
                await self._kill_if_frozen()

    async def _kill_if_frozen(self) -> None:
        """For an engine that runs no request."""
        if await self._process.is_frozen():
            log.error("The engine is frozen: killing it")
            await self._process.stop()

    def _handle(self, message: StepUpdate | CacheStatus | Snapshot) -> None:
        if isinstance(message, Snapshot):
            self._snapshot, self._peeking = message.data, False
            return
        self._quiet_ticks = 0
        if isinstance(message, CacheStatus):
            self._note_cache(message)
            return
        self._load, self.cache_owner.in_force, self.drafting = message.load, message.cache, message.drafting
        self.vram = message.vram or self.vram
        self._recovery.stepped()
        core_wait = self.core_wait  # with no routing too, so that the samples keep up with the work
        for record in message.routing:
            self._route(replace(record, core_wait=core_wait) if isinstance(record, Step) else record)
        for id, event in message.events:
            self._generations.emit(id, event)
            if isinstance(event, Finished) and event.timings.generated_tokens:
                self.cache_owner.served()

    def _note_cache(self, state: CacheStatus) -> None:
        self.vram = state.vram or self.vram
        self.cache_owner.answered(state)
        if state.checkpoint:
            self._route(state.checkpoint)

    def _route(self, record: CacheCheckpoint | Step) -> None:
        for listener in self.routing_listeners:
            try:
                listener(record)
            except Exception:
                log.exception("Routing could not be recorded")

    def _send(self, message: Submit | Cancel | Peek | ChangeCache) -> None:
        if self.ready:
            self._process.send(message)

    def _cancel(self, id: int) -> None:
        if id not in self._generations.open:
            return
        if self.ready:
            self._send(Cancel(id))
        else:
            self._generations.emit(id, Finished("cancelled", Timings()))


def _outcome(placement: Placement) -> object:
    """What is worth a word in the log, if another load changes it."""
    plan = placement.plan
    return placement.devices, plan.n_gpu_layers, plan.host_layers, placement.cache.size_mib, placement.pinned
