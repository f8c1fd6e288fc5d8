"""Talks to the engine process: its requests, its replies, and what the front end knows from them."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

from expertd.engine.client.cache_owner import CacheOwner
from expertd.engine.client.generations import Generation, Generations
from expertd.engine.client.process import EngineProcess
from expertd.engine.client.sleep import Sleep
from expertd.engine.client.state import State
from expertd.engine.client.watched_files import (
    FILE_CHANGED,
    FILE_MISSING,
    MappedFiles,
    WatchedFiles,
    model_paths,
)
from expertd.engine.protocol.cache.target import CacheTarget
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

HOPELESS = "The engine cannot be restarted: see the server's log."


class EngineClient:
    # Known once the model has loaded.
    placement: Placement
    layout: Layout | None = None

    def __init__(
        self, config: EngineConfig, on_routing: Callable[[CacheCheckpoint | Step], None] | None = None
    ) -> None:
        self.counters = Counters()
        self.restarts = 0
        self.drafting: Drafting | None = None
        self._earlier_drafting: Drafting | None = None  # as of the last engine's end, so that no count falls
        self.vram = VramUse()
        self.config = config
        self.files = WatchedFiles(model_paths(config))
        self.mapped: MappedFiles | None = None  # while the engine is ready
        self.sleep = Sleep(config.sleep_idle_seconds)
        self.routing_listeners = [on_routing] if on_routing else []  # with none, the engine sends no routing
        self.load_listeners: list[Callable[[], None]] = []  # called after each load, before any routing
        self.cache_owner = CacheOwner(CacheTarget.from_flags(config), self._send, lambda: self.ready)
        self.state = State.UNLOADED
        self.process = EngineProcess()
        self.generations = Generations(self.sleep, self._cancel)
        self._load = Load()
        self._core_wait = CoreWait()
        self.quiet_ticks = 0  # the watchdog's, since the last message
        self.stale_limit = False  # it changed while the engine loaded
        self.largest_placed_mib = 0
        self._snapshot, self._peeking = b"", False

    @property
    def ready(self) -> bool:
        return self.state is State.READY

    @property
    def loaded(self) -> bool:
        """From the end of the first load until the stop, restarts included."""
        return self.state not in (State.UNLOADED, State.LOADING)

    @property
    def failure(self) -> str | None:
        """Why a request that came now would fail, in words for a client."""
        if self.ready or not self.loaded:
            return None
        if self.files.changed:
            return FILE_CHANGED
        if self.files.missing:
            return FILE_MISSING
        return HOPELESS if self.cache_owner.recovery.hopeless else None

    @property
    def cache(self) -> CacheSettings:
        """The settings in force."""
        return self.cache_owner.in_force

    @property
    def largest_cache_mib(self) -> int:
        return self.cache_owner.largest_mib

    @property
    def pid(self) -> int | None:
        return self.process.pid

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
        return self._load._replace(waiting=len(self.generations.open) - self._load.running)

    @property
    def running(self) -> list[Generation]:
        """Clients' requests that have a slot."""
        found = filter(None, map(self.generations.open.get, self._load.running_ids))
        return [each for each in found if not each.submit.generate.background]

    async def check_files(self) -> None:
        """Raises EngineUnavailable if a file has changed, unless the engine still holds the old weights."""
        overwritten = await self.stop_if_overwritten()
        if self.ready and not overwritten:
            return
        await self.files.look()
        if self.files.changed and (overwritten or self.failure == FILE_CHANGED):
            raise EngineUnavailable(FILE_CHANGED)

    async def stop_if_overwritten(self) -> bool:
        """Whether a file that the engine maps was written into. If not, its messages so far are sound."""
        if not (mapped := self.mapped) or not await mapped.overwritten():
            return False
        if mapped is self.mapped:
            await self.process.stop()  # with no grace, so that it saves nothing more
        return True

    def submit(self, generate: Generate) -> Generation:
        """Queues a request, during a restart too. It wakes a sleeping engine."""
        generation = self.generations.add(generate)
        if self.loaded:
            self._send(generation.submit)
        else:
            self.generations.emit(generation.submit.id, Failed("The engine is not running."))
        return generation

    def peek(self) -> bytes:
        """The cache's snapshot as of the last call. It asks for the next, without waiting or waking."""
        if self.ready and self.layout and not self._peeking:
            self._peeking = True
            self._send(Peek())
        return self._snapshot

    def _enter(self, state: State) -> None:
        """Every change of state passes through here, and the parts follow."""
        before, self.state = self.state, state
        self.restarts += state is State.RESTARTING
        if state is State.SLEEPING:
            self.sleep.begin()
        elif before is State.SLEEPING:
            self.sleep.end()
        if before is State.READY:
            self._load, self.vram, self._peeking = Load(), VramUse(), False
            self.cache_owner.went_down()
            if self.mapped:
                self.mapped.close()
            self.mapped = None

    async def _launch(self, config: EngineConfig, on_progress: Callable[[], None] = lambda: None) -> None:
        owner = self.cache_owner
        with ExitStack() as on_failure:
            async with self.files.unchanged():
                mapped = on_failure.enter_context(closing(MappedFiles(self.files)))
                await self.process.spawn(self.counters.fd)
                limit_mib = owner.limit_mib
                setup = Setup(
                    config, self.counters.fd, bool(self.routing_listeners), owner.overrides, limit_mib
                )
                try:
                    reply = await self.process.load(setup, on_progress)
                except UserError:
                    await mapped.check_load()  # a file that is cut short kills the process that maps it
                    raise
            await mapped.check_load()
            mapped.keep_mapped_by(self.pid)
            on_failure.pop_all()
        self.mapped, self._earlier_drafting = mapped, self.drafting or self._earlier_drafting
        if not self.loaded or _outcome(reply.placement) != _outcome(self.placement):
            for reason in reply.placement.reasons:
                log.info("%s", reason)
        self.placement, self.layout = reply.placement, reply.layout
        self.largest_placed_mib = max(self.largest_placed_mib, self.placement.cache.size_mib)
        self._enter(State.READY)
        for listener in self.load_listeners:
            listener()
        self._note_cache(reply.cache)
        self.stale_limit = owner.limit_mib != limit_mib
        for generation in self.generations.open.values():
            self._send(generation.submit)

    def _handle(self, message: StepUpdate | CacheStatus | Snapshot) -> None:
        if isinstance(message, Snapshot):
            self._snapshot, self._peeking = message.data, False
            return
        self.quiet_ticks = 0
        if isinstance(message, CacheStatus):
            self._note_cache(message)
            return
        self._load, self.cache_owner.in_force = message.load, message.cache
        self.drafting = message.drafting and message.drafting.after(self._earlier_drafting)
        self.vram = message.vram or self.vram
        self.cache_owner.recovery.stepped()
        core_wait = self.core_wait  # with no routing too, so that the samples keep up with the work
        for record in message.routing:
            self._route(replace(record, core_wait=core_wait) if isinstance(record, Step) else record)
        for id, event in message.events:
            self.generations.emit(id, event)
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
            self.process.send(message)

    def _cancel(self, id: int) -> None:
        if id not in self.generations.open:
            return
        if self.ready:
            self._send(Cancel(id))
        else:
            self.generations.emit(id, Finished("cancelled", Timings()))


def _outcome(placement: Placement) -> object:
    """What is worth a word in the log, if another load changes it."""
    plan = placement.plan
    return placement.devices, plan.n_gpu_layers, plan.host_layers, placement.cache.size_mib, placement.pinned
