"""The one owner of the devices' memory: it sizes the expert cache, the KV cache and the compute buffers."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from expertd.engine.llama import bridge
from expertd.engine.llama.slots import cache_shape, smallest_mib
from expertd.engine.placement.allocation import total, whole_mib
from expertd.engine.placement.costs import Costs
from expertd.engine.placement.lending import Lending, Sizes
from expertd.engine.placement.planner import CACHE_KEEPS
from expertd.engine.protocol.config import MIB, CacheSettings, EngineConfig
from expertd.engine.protocol.counters import Counters
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import VramUse
from expertd.engine.protocol.placement import CacheShape, Placement, round_up
from expertd.engine.worker.batching.space import BatchLimits, MemoryRequest
from expertd.engine.worker.cache.live import ExpertCache
from expertd.engine.worker.memory.budget import Budget
from expertd.engine.worker.memory.gathering import Gathering
from expertd.engine.worker.memory.workspace import Workspace

log = logging.getLogger(__name__)

MASK_ELEMENTS = 1 << 30  # of a chunk's attention mask, whose bytes some kernels count in 31 bits
BACK_OFF = 0.9  # of a size that the device says is free, and then cannot allocate


class Move(NamedTuple):
    vram: VramUse  # after it
    resized: bool  # the cache was rebuilt, which a routing log must note


class MemoryManager:
    """It is the scheduler's `Space`."""

    def __init__(
        self,
        workspaces: tuple[Workspace, ...],
        placement: Placement,
        cache: ExpertCache,
        config: EngineConfig,
        counters: Counters,
    ) -> None:
        self._workspaces, self._workspace = workspaces, workspaces[0]
        self._placement, self._cache, self._counters = placement, cache, counters
        self._asked_mib = config.moe_cache_mib or 0  # this much lends nothing to a prompt's buffers
        self._gathering = Gathering(() if "kv-gathering" in config.disable else workspaces)
        self._held = self._least = Sizes(placement.first_cells, placement.n_ubatch)
        chunk = placement.largest_chunk or placement.n_ubatch
        self._lends = bool(cache.layout and placement.speeds and self._workspace.movable)
        pipelines = self._lends and cache.pipeline_from <= chunk and "pipeline" not in config.disable
        self._most = Sizes(placement.n_ctx, chunk, pipelines)
        shape = cache_shape(cache.layout) if cache.layout else CacheShape()
        self._budget = Budget(workspaces, shape, placement)
        self._budget.promise(self._least, cache.settings.size_mib)
        self._limit_mib: int | None = None  # as it was given, for a full context
        self._within_limit_mib = math.inf  # at rest
        self._refused = False  # a loan was, since the prompts of now began
        self._steps = 0  # since a prompt last needed more than the least chunk
        self._moved = self._resized = False

    @property
    def largest_mib(self) -> int:
        """The largest cache that fits with nothing lent, as of the last count."""
        if not self._cache.layout:
            return 0
        fits = whole_mib(self._budget.divide(self._least).cache)
        return int(min(max(fits, self._cache.settings.size_mib), self._cache.max_mib, self._within_limit_mib))

    def use(self) -> VramUse:
        used = total(self._budget.held())
        weights, buffers = used.weights + self._placement.projector_bytes, used.buffers + used.lookahead
        return VramUse(weights, used.kv, buffers, used.cache, self._held.cells, self._held.chunk)

    def take_move(self) -> Move | None:
        """Whether memory has moved since the last call."""
        move = Move(self.use(), self._resized) if self._moved else None
        self._moved = self._resized = False
        return move

    def provide(self, request: MemoryRequest) -> BatchLimits:
        cells = 0
        if self._least != self._most:
            cells = min(self._workspace.used_cells + request.cells, request.limit)
            wanted = self._choose(cells, request)
            if (
                wanted != self._held
                or not self._workspace.has_buffers
                or (request.stages and self._is_tight())
            ):
                self._move(wanted, cells)
        elif not self._workspace.has_buffers:
            self._reserve_again()
        self._gathering.follow(request)
        chunk = self._held.chunk if self._can_run(request) else 0
        return BatchLimits(request.limit if cells <= self._held.cells else self._held.cells, chunk)

    def release(self) -> None:
        """Frees the compute buffers. `provide` asks for them again."""
        for workspace in self._workspaces:
            workspace.release()

    def limit(self, mib: int | None) -> None:
        """Keeps to what a full context and this much cache take. A prompt's loan goes back at once."""
        if mib == self._limit_mib or not self._cache.layout:
            return
        self._limit_mib = mib
        self._within_limit_mib = self._budget.limit(
            mib, self._least, Sizes(self._most.cells, self._least.chunk)
        )
        if self._cache.settings.room_mib is not None and self._workspace.movable:
            self._move(Sizes(self._held.cells, self._least.chunk), 0)

    def change(self, wanted: CacheSettings, *, exact: bool) -> str | None:
        """Gives the cache these settings, or if not `exact` the largest size that fits, and then says why.

        Raises UserError, and then the old settings are in force.
        """
        self._budget.count()
        if exact:
            if wanted != self._cache.settings:
                self._check(wanted)
                self._set(wanted)
            return None
        if not self._cache.layout:
            return None
        size_mib = min(wanted.size_mib, self.largest_mib)
        why = {
            self._within_limit_mib: "other models have the rest",
            self._cache.max_mib: "the device's largest buffer allows no more",
        }.get(size_mib, "no more fits on the device")
        while True:
            if 0 < size_mib < smallest_mib(self._cache.layout, wanted):
                size_mib, why = 0, "what there is room for cannot hold the experts of one token"
            try:
                self._set(replace(wanted, size_mib=size_mib))
                break
            except UserError:
                if not size_mib:
                    raise
                size_mib = int(size_mib * BACK_OFF)
        is_short = size_mib < wanted.size_mib
        return f"The cache has {size_mib} MiB instead of {wanted.size_mib}: {why}." if is_short else None

    def _check(self, settings: CacheSettings) -> None:
        if self._cache.layout is None:
            raise UserError(
                "No experts are on the host behind a GPU, so there is nothing to cache. "
                "To use a cache, restart on a GPU with --moe-cache-mib N."
            )
        if settings.size_mib > (largest := self.largest_mib):
            raise UserError(
                f"A cache of {settings.size_mib} MiB does not fit: the largest that does is {largest} MiB."
            )
        if 0 < settings.size_mib < (smallest := smallest_mib(self._cache.layout, settings)):
            raise UserError(
                f"A cache of {settings.size_mib} MiB cannot hold the experts of one token: "
                f"use {smallest} MiB or more, or 0 for no cache."
            )

    def _set(self, settings: CacheSettings) -> None:
        """Of a size that fits with nothing lent."""
        before = self._cache.settings
        if settings == before:
            return
        settings = replace(settings, terms=before.terms)
        if before.room_mib is not None:
            settings = self._beside(
                self._held, settings, self._budget.divide(self._held, size=settings.size_mib * MIB).room
            )
        try:
            self._cache.apply(settings)
        except bridge.NativeError as error:
            raise UserError(f"The cache stays at {before.size_mib} MiB: {error}.") from None
        if settings.size_mib > before.size_mib:
            self._budget.promise(self._least, settings.size_mib)

    def _beside(self, sizes: Sizes, settings: CacheSettings, room: float) -> CacheSettings:
        """With the room that these sizes leave it, unless nothing is lent."""
        room_mib, layout = whole_mib(max(0, room)), self._cache.layout
        assert layout
        if sizes == self._least and room_mib >= settings.size_mib:
            return replace(settings, room_mib=None)
        return replace(settings, room_mib=room_mib if room_mib >= smallest_mib(layout, settings) else 0)

    def _choose(self, cells: int, request: MemoryRequest) -> Sizes:
        held, size = self._held, self._cache.settings.size_mib * MIB
        divide = partial(self._budget.divide, size=size)
        lending = Lending(self._least, self._most, self._placement.kv_step, self._costs(), divide)
        if not request.stages:
            self._refused = False
            self._steps += bool(request.sequences)
            return lending.for_replies(held, cells, self._steps)
        if lending.may_borrow(max(request.stages)):
            self._steps = 0
            self._budget.count()
        if self._refused and cells <= held.cells:
            return held
        largest = min(request.largest, MASK_ELEMENTS // cells)
        keeps = min(size, max(CACHE_KEEPS * size, self._asked_mib * MIB))
        return lending.for_prompts(held, cells, request.stages, largest, keeps)

    def _costs(self) -> Costs | None:
        """At the speeds of now."""
        cache, layout, speeds = self._cache, self._cache.layout, self._cache.speeds
        if not (self._lends and layout and speeds):
            return None
        sizes = layout.n_layer, layout.host_bytes, layout.token_bytes
        return Costs(*sizes, speeds, cache.settings.cpu_share, cache.pipeline_from)

    def _can_run(self, request: MemoryRequest) -> bool:
        if not (request.stages and self._workspace.movable and self._workspace.has_buffers):
            return self._workspace.has_buffers
        return self._budget.scratch_fits(self._held, self._cache.settings.held_mib * MIB, max(request.stages))

    def _is_tight(self) -> bool:
        """Whether the scratch memory has no room to grow, and the cache or the chunk could make some."""
        cache = self._cache.settings.held_mib * MIB
        return (cache > 0 or self._held.chunk > self._least.chunk) and not self._budget.scratch_fits(
            self._held, cache
        )

    def _reserve_again(self) -> None:
        try:
            for workspace, its in self._budget.each(self._held):
                workspace.reserve(its)
        except bridge.NativeError:
            self.release()

    def _move(self, wanted: Sizes, cells: int) -> None:
        started, before = bridge.clock(), self._held
        for sizes, room in self._attempts(wanted, cells):
            try:
                self._apply(sizes, room)
                if not self._is_tight():
                    break
            except bridge.NativeError as error:
                log.debug("%s with a cache of %.0f MiB at most: %s", sizes, room / MIB, error)
        else:
            self.release()
            # The KV cache has one of the sizes that were tried.
            self._held = sizes = Sizes(min(wanted.cells, before.cells), self._least.chunk)
        self._refused |= sizes != wanted
        if not self._workspace.has_buffers:
            log.warning("The compute buffers do not fit: another program has taken their memory.")
        elif sizes.cells < cells:
            log.warning("The KV cache cannot grow to %d tokens: the memory is not free.", wanted.cells)
        seconds, self._moved = bridge.clock() - started, True
        self._counters.add_move(seconds)
        log.debug(
            "From %s to %s in %.3f s: %d MiB of cache", before, sizes, seconds, self._cache.settings.held_mib
        )

    def _attempts(self, wanted: Sizes, cells: int) -> Iterator[tuple[Sizes, float]]:
        """After a refusal the large chunk goes first, then the cache, and the KV cache's growth last."""
        budget, before, size = self._budget, self._held, self._cache.settings.size_mib * MIB
        budget.count()
        yield wanted, budget.divide(wanted, size=size).room
        enough = min(wanted.cells, max(round_up(cells), before.cells))
        for each in dict.fromkeys([wanted.cells, enough, before.cells]):
            sizes = Sizes(each, self._least.chunk)
            budget.break_promise()
            if (room := budget.divide(sizes, size=size).room) > 0:
                yield sizes, room
            yield sizes, 0

    def _apply(self, sizes: Sizes, room: float) -> None:
        """What shrinks goes before what grows."""
        cache, parts = self._cache, list(self._budget.each(sizes))
        settings = self._beside(sizes, cache.settings, room) if cache.layout else cache.settings
        self._resized |= settings.held_mib != cache.settings.held_mib  # after a refusal too
        self.release()
        if shrinks := settings.held_mib < cache.settings.held_mib:
            cache.apply(settings)
        for workspace, its in parts:
            workspace.resize_kv(its)
        if cache.layout and not shrinks:
            cache.apply(settings)
        for workspace, its in parts:
            workspace.reserve(its)
        self._held = sizes
