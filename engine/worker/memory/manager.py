"""Before each batch, chooses the sizes of the KV cache and the compute buffers: the scheduler's `Space`."""

import math
from functools import partial

from expertd.engine.placement.costs import Costs
from expertd.engine.placement.lending import Lending, Sizes
from expertd.engine.placement.planner import CACHE_KEEPS
from expertd.engine.protocol.config import MIB, EngineConfig
from expertd.engine.protocol.counters import Counters
from expertd.engine.protocol.placement import Placement
from expertd.engine.worker.batching.space import BatchLimits, MemoryRequest
from expertd.engine.worker.cache.live import ExpertCache
from expertd.engine.worker.memory.applier import Applier
from expertd.engine.worker.memory.gathering import Gathering
from expertd.engine.worker.memory.workspace import Workspace, each

STEPS_BETWEEN_LOOKS = 16  # at whether memory should go back: a look is a fifth of the time between two steps
SPILLED_STEPS = 4  # that a KV cache takes at once when it is partly in RAM, where copying it is slow
HOST_BUFFER_PART = 1 / 32  # of the spare RAM, at most, stays pinned for the inputs of large chunks


class MemoryManager:
    def __init__(
        self,
        workspaces: tuple[Workspace, ...],
        placement: Placement,
        cache: ExpertCache,
        config: EngineConfig,
        counters: Counters,
    ) -> None:
        self.applier = Applier(workspaces, placement, cache, counters)
        self._workspace, self._placement, self._cache, self._counters = (
            workspaces[0],
            placement,
            cache,
            counters,
        )
        self._movable = [workspace for workspace in workspaces if workspace.movable]
        self._asked_mib = config.moe_cache_mib or 0  # this much lends nothing to a prompt's buffers
        self._gathering = Gathering(() if "kv-gathering" in config.disable else workspaces)
        chunk = placement.largest_chunk or placement.n_ubatch
        self._lends = bool(cache.layout and placement.speeds and self._workspace.movable)
        pipelines = self._lends and cache.pipeline_from <= chunk and "pipeline" not in config.disable
        self._most = Sizes(placement.n_ctx, chunk, pipelines)
        self._moves = self._most != self.applier.least
        self._refused = False  # a loan was, since the prompts of now began
        self._steps = 0  # since a prompt last needed more than the least chunk
        if placement.devices and self._moves:
            self._keep_host_buffers(workspaces)

    def provide(self, request: MemoryRequest) -> BatchLimits:
        applier, cells, wanted, keeps = self.applier, 0, self.applier.least, self._keeps(request)
        if self._moves:
            needed = (each.cells_needed(request.sequences, request.cells) for each in self._movable)
            cells = min(max(needed), request.limit)
            wanted = self._choose(cells, request, keeps)
        is_ready = wanted == applier.sizes and self._workspace.has_buffers
        if not is_ready or (self._moves and request.stages and applier.is_tight()):
            applier.move(wanted, cells, keeps)
            self._refused |= applier.sizes != wanted
        self._gathering.follow(request)
        held, chunk, _ = applier.sizes
        return BatchLimits(request.limit if cells <= held else held, chunk if self._can_run(request) else 0)

    def _keep_host_buffers(self, workspaces: tuple[Workspace, ...]) -> None:
        cells, least = self._most.cells, self.applier.least
        lows = each(workspaces, Sizes(cells, least.chunk))
        highs = each(
            workspaces,
            Sizes(cells, max(least.chunk, min(self._most.chunk, self._workspace.largest_chunk(cells)))),
        )
        for (workspace, low), (_, high) in zip(lows, highs, strict=True):
            workspace.keep_host_buffer(low, high, int(HOST_BUFFER_PART * self._placement.spare_ram_mib * MIB))
        self.applier.change(self._cache.settings)

    def _keeps(self, request: MemoryRequest) -> float:
        """The bytes of the cache that the prompts may not borrow."""
        size_mib = self._cache.settings.size_mib
        return MIB * min(
            size_mib, max(CACHE_KEEPS * size_mib * (len(request.sequences) > 1), self._asked_mib)
        )

    def _choose(self, cells: int, request: MemoryRequest, keeps: float) -> Sizes:
        applier, held = self.applier, self.applier.sizes
        if not request.stages:
            self._refused = False
            self._steps += bool(request.sequences)
            if request.sequences and cells <= held.cells and self._steps % STEPS_BETWEEN_LOOKS != 1:
                return held
        divide = partial(applier.budget.divide, size=self._cache.settings.size_mib * MIB)
        spills = 0 < self._placement.plan.device_cells < cells
        step = self._placement.kv_step * (SPILLED_STEPS if spills else 1)
        lending = Lending(applier.least, self._most, step, self._costs(), divide)
        if not request.stages:
            return lending.for_replies(held, cells, self._steps)
        if lending.may_borrow(max(request.stages)):
            self._steps = 0
            applier.count()
        if self._refused and cells <= held.cells:
            return held
        largest = min(request.largest, self._workspace.largest_chunk(cells))
        return lending.for_prompts(held, cells, request.stages, largest, keeps)

    def _costs(self) -> Costs | None:
        """At the speeds of now."""
        cache, layout, speeds = self._cache, self._cache.layout, self._cache.speeds
        if not (self._lends and layout and speeds):
            return None
        totals = self._counters.totals()
        is_filling = totals.slots_filled < totals.slots
        return Costs(
            all_bytes=layout.host_bytes,
            token_bytes=layout.token_bytes,
            speeds=speeds,
            cpu_share=cache.settings.cpu_share,
            pipeline_from=cache.pipeline_from,
            splitting_cache=self.applier.budget.splitting_cache,
            move_seconds=self.applier.move_seconds,
            filled=totals.slots_filled / totals.slots * cache.settings.held_mib * MIB
            if is_filling
            else math.inf,
        )

    def _can_run(self, request: MemoryRequest) -> bool:
        if not (request.stages and self._workspace.movable and self._workspace.has_buffers):
            return self._workspace.has_buffers
        cache = self._cache.settings.held_mib * MIB
        return self.applier.budget.scratch_fits(self.applier.sizes, cache, max(request.stages))
