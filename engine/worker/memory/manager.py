"""Moves memory between the expert cache, the KV cache and the compute buffers: the scheduler's `Space`."""

import logging
import math
from collections.abc import Iterator

from expertd.engine.llama import bridge
from expertd.engine.placement.lending import Lending, Outlook, Sizes, UploadCosts
from expertd.engine.placement.planner import CACHE_KEEPS
from expertd.engine.protocol.config import GIB, MIB, EngineConfig
from expertd.engine.protocol.counters import Counters
from expertd.engine.protocol.messages import VramUse
from expertd.engine.protocol.placement import Placement, round_up
from expertd.engine.worker.batching.space import Allocation, MemoryRequest
from expertd.engine.worker.cache.live import ExpertCache
from expertd.engine.worker.memory.budget import Budget
from expertd.engine.worker.memory.gathering import Gathering
from expertd.engine.worker.memory.workspace import Use, Workspace

log = logging.getLogger(__name__)

MASK_ELEMENTS = 1 << 30  # of a chunk's attention mask, whose bytes some kernels count in 31 bits


class MemoryManager:
    def __init__(
        self,
        workspaces: tuple[Workspace, ...],
        placement: Placement,
        cache: ExpertCache,
        config: EngineConfig,
        counters: Counters,
    ) -> None:
        self._workspaces, self._workspace = workspaces, workspaces[0]
        self._cache, self._counters = cache, counters
        self._asked_mib = config.moe_cache_mib or 0  # this much lends nothing to a prompt's buffers
        self._projector_bytes = placement.projector_bytes
        self._budget = Budget(workspaces, cache, placement.margin_mib * MIB)
        self._gathering = Gathering(() if "kv-gathering" in config.disable else workspaces)
        self._held = least = Sizes(placement.first_cells, placement.n_ubatch)
        chunk = placement.largest_chunk or placement.n_ubatch
        costs = _costs(cache, placement.link_gibs) if self._workspace.movable else None
        pipelines = costs is not None and costs.pipeline_from <= chunk and "pipeline" not in config.disable
        most = Sizes(placement.n_ctx, chunk, pipelines)
        self._lending = Lending(least, most, placement.kv_step, costs, self._outlook, self._lost)
        self._room = math.inf  # bytes that the cache may have
        self._limit_mib: int | None = None
        self._refused = False  # a loan was, since the prompts of now began
        self._steps = 0  # since a prompt last needed more than the least chunk
        self.moves = 0

    def use(self) -> VramUse:
        used = Use(*(sum(column[:-1]) for column in zip(*self._budget.held(), strict=True)))
        by_use = used.weights + self._projector_bytes, used.kv, used.buffers + used.lookahead, used.cache
        return VramUse(*by_use, self._held.cells, self._held.chunk)

    def provide(self, needs: MemoryRequest) -> Allocation:
        lending, cells = self._lending, 0
        if lending.least != lending.most:
            cells = min(self._workspace.used_cells + needs.cells, needs.limit)
            wanted = self._choose(cells, needs)
            if wanted != self._held or not self._workspace.has_buffers or (needs.stages and self._is_tight()):
                self._move(wanted, cells)
        elif not self._workspace.has_buffers:
            self._reserve_again()
        self._gathering.follow(needs)
        chunk = self._held.chunk if self._can_run(needs) else 0
        return Allocation(needs.limit if cells <= self._held.cells else self._held.cells, chunk)

    def release(self) -> None:
        """Frees the compute buffers. `provide` asks for them again."""
        for workspace in self._workspaces:
            workspace.release()

    def limit(self, mib: int | None) -> None:
        """Keeps to what a full context and this much cache take. A prompt's loan goes back at once."""
        if mib == self._limit_mib or not self._cache.layout:
            return
        least, self._limit_mib, self._cache.limit_mib = self._lending.least, mib, mib
        if mib is None:
            self._budget.unlimit()
        elif self._workspace.movable:
            room = self._budget.limit(mib * MIB, Sizes(self._lending.most.cells, least.chunk), least)
            self._cache.limit_mib = max(mib, int(room / MIB))
        if self._cache.room_mib is not None and self._workspace.movable:
            self._move(Sizes(self._held.cells, least.chunk), 0)

    def before_change(self) -> None:
        """Tells the cache how much it may have, ahead of a change of its settings."""
        if not self._workspace.movable:
            self._cache.room_mib = None
        elif self._cache.room_mib is not None:
            self._count()
            self._allow(self._held, self._budget.room(self._held))

    def _choose(self, cells: int, needs: MemoryRequest) -> Sizes:
        lending, held = self._lending, self._held
        if not needs.stages:
            self._refused = False
            self._steps += bool(needs.sequences)
            return lending.for_replies(held, cells, self._steps)
        if lending.may_borrow(max(needs.stages)):
            self._steps = 0
            self._count()
        if self._refused and cells <= held.cells:
            return held
        largest = min(needs.largest, MASK_ELEMENTS // cells)
        size = self._cache.settings.size_mib * MIB
        keeps = min(size, max(CACHE_KEEPS * size, self._asked_mib * MIB))
        return lending.for_prompts(held, cells, needs.stages, largest, keeps)

    def _outlook(self, sizes: Sizes) -> Outlook:
        cache = min(self._cache.settings.size_mib * MIB, self._budget.room(sizes))
        return Outlook(cache, self._budget.measure(sizes)[-1].buffers)

    def _lost(self, sizes: Sizes) -> float:
        budget, size = self._budget, self._cache.settings.size_mib * MIB
        rest = Sizes(sizes.cells, self._lending.least.chunk)
        room = budget.room(rest)
        return min(size, room) - min(size, room - budget.not_returned(sizes, rest))

    def _can_run(self, needs: MemoryRequest) -> bool:
        if not (needs.stages and self._workspace.movable and self._workspace.has_buffers):
            return self._workspace.has_buffers
        return self._budget.scratch_fits(self._held, max(needs.stages))

    def _is_tight(self) -> bool:
        """Whether the scratch memory has no room to grow, and the cache or the chunk could make some."""
        can_yield = self._cache.settings.held_mib > 0 or self._held.chunk > self._lending.least.chunk
        return can_yield and not self._budget.scratch_fits(self._held)

    def _reserve_again(self) -> None:
        try:
            for workspace, its in self._budget.each(self._held):
                workspace.reserve(its)
        except bridge.NativeError:
            self.release()

    def _count(self) -> None:
        self._budget.count(self._held, min(self._cache.settings.size_mib * MIB, self._room))

    def _move(self, wanted: Sizes, cells: int) -> None:
        started, before = bridge.clock(), self._held
        self._count()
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
            self._held = sizes = Sizes(min(wanted.cells, before.cells), self._lending.least.chunk)
        self._refused |= sizes != wanted
        if not self._workspace.has_buffers:
            log.warning("The compute buffers do not fit: another program has taken their memory.")
        elif sizes.cells < cells:
            log.warning("The KV cache cannot grow to %d tokens: the memory is not free.", wanted.cells)
        seconds = bridge.clock() - started
        self.moves += 1
        self._counters.add_move(seconds)
        log.debug(
            "From %s to %s in %.3f s: %d MiB of cache", before, sizes, seconds, self._cache.settings.held_mib
        )

    def _attempts(self, wanted: Sizes, cells: int) -> Iterator[tuple[Sizes, float]]:
        """After a refusal the large chunk goes first, then the cache, and the KV cache's growth last."""
        budget, least, before = self._budget, self._lending.least, self._held
        yield wanted, budget.room(wanted)
        enough = min(wanted.cells, max(round_up(cells), before.cells))
        for each in dict.fromkeys([wanted.cells, enough, before.cells]):
            sizes = Sizes(each, least.chunk)
            budget.count_free()
            if (room := budget.room(sizes)) > 0:
                yield sizes, room
            yield sizes, min(room, 0)

    def _apply(self, sizes: Sizes, room: float) -> None:
        """What shrinks goes before what grows."""
        parts = list(self._budget.each(sizes))
        self._allow(sizes, room)
        self.release()
        self._cache.follow_room(grow=False)
        for workspace, its in parts:
            workspace.resize_kv(its)
        self._cache.follow_room(grow=True)
        for workspace, its in parts:
            workspace.reserve(its)
        self._held = sizes

    def _allow(self, sizes: Sizes, room: float) -> None:
        least = self._lending.least
        whole = sizes == least and room >= self._cache.settings.size_mib * MIB
        self._room = math.inf if whole else room
        if self._cache.layout:
            self._cache.room_mib = None if whole else max(0, int(room / MIB + 1e-6))
            self._cache.lent_mib = max(0, int(self._budget.lent(sizes, least) / MIB))


def _costs(cache: ExpertCache, link_gibs: float | None) -> UploadCosts | None:
    if not (layout := cache.layout) or not link_gibs:
        return None
    token_bytes = layout.n_used * sum(len(group.layers) * group.expert_bytes for group in layout.groups)
    return UploadCosts(layout.n_layer, layout.host_bytes, token_bytes, link_gibs * GIB, cache.pipeline_from)
