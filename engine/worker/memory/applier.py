"""Gives the expert cache, the KV cache and the compute buffers their sizes. Nothing else changes them."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from expertd.engine.llama import bridge
from expertd.engine.llama.slots import smallest_mib
from expertd.engine.placement.allocation import Use, total, whole_mib
from expertd.engine.placement.lending import Sizes
from expertd.engine.protocol.config import MIB, CacheSettings
from expertd.engine.protocol.counters import Counters
from expertd.engine.protocol.messages import VramUse
from expertd.engine.protocol.placement import Placement, round_up
from expertd.engine.worker.cache.live import ExpertCache
from expertd.engine.worker.memory.budget import Budget
from expertd.engine.worker.memory.workspace import Workspace, each

log = logging.getLogger(__name__)

WORTH_GROWING = 1.01  # times its size: a cache does not get new memory for less
# Of what a cache that shrank would have. A buffer that is cut from one bank takes as many slots from all.
LEAST_IN_PLACE = 1 / 3


class Move(NamedTuple):
    vram: VramUse  # after it
    resized: bool  # the cache was, which a routing log must note


class Applier:
    def __init__(
        self, workspaces: tuple[Workspace, ...], placement: Placement, cache: ExpertCache, counters: Counters
    ) -> None:
        self._workspaces, self._placement, self._cache, self._counters = (
            workspaces,
            placement,
            cache,
            counters,
        )
        self.sizes = self.least = Sizes(placement.first_cells, placement.n_ubatch)
        self.budget = Budget(workspaces, cache.layout, placement)
        self.budget.promise(self.least, cache.settings.size_mib)
        self.move_seconds = math.inf  # the least that it has taken to lay out the graphs again
        self._owned_mib = cache.settings.held_mib  # the cache's, with what it has lent
        self._before_loan: Use | None = None
        self._moved = self._resized = False

    def at_rest(self, sizes: Sizes) -> Sizes:
        return Sizes(sizes.cells, self.least.chunk)

    def count(self) -> None:
        self.budget.count(is_lent=bool(self._before_loan))

    def use(self) -> VramUse:
        used = total(self.budget.held())
        weights, buffers = used.weights + self._placement.projector_bytes, used.buffers + used.lookahead
        if before := self._before_loan:  # what lies unused between its pieces counts too
            buffers = before.buffers + before.kv + before.cache - used.kv - used.cache
        return VramUse(weights, used.kv, buffers, used.cache, self.sizes.cells, self.sizes.chunk)

    def take_move(self) -> Move | None:
        """Whether memory has moved since the last call."""
        move = Move(self.use(), self._resized) if self._moved else None
        self._moved = self._resized = False
        return move

    def is_tight(self) -> bool:
        """Whether the scratch memory has no room to grow, and the cache or the chunk could make some."""
        cache = self._cache.settings.held_mib * MIB
        can_yield = cache > 0 or self.sizes.chunk > self.least.chunk
        return can_yield and not self.budget.scratch_fits(self.sizes, cache)

    def release(self) -> None:
        """Frees the compute buffers. No batch may run until the next move."""
        for workspace in self._workspaces:
            workspace.release()

    def change(self, settings: CacheSettings) -> None:
        """It gets what there is room for. Raises NativeError, and then the old one is in force."""
        before, sizes = self._cache.settings, self.at_rest(self.sizes)
        room = self.budget.divide(sizes, size=settings.size_mib * MIB).room
        grows = settings.size_mib > before.size_mib
        fits = grows and settings.size_mib <= whole_mib(self.budget.divide(self.least).cache)
        if before.room_mib is not None or (grows and not fits):
            settings = self._beside(sizes, settings, room)
        try:
            self._apply(sizes, settings, refills=True)
        except bridge.NativeError:
            self.move(sizes, settings=before)
            raise
        self._resized = False  # the answer to a change has a checkpoint of its own
        if fits:
            self.budget.promise(self.least, settings.size_mib)

    def move(
        self, wanted: Sizes, cells: int = 0, keeps: float = 0, settings: CacheSettings | None = None
    ) -> None:
        """As far as the devices allow, for so many `cells` in use. A loan leaves the cache `keeps` bytes."""
        started, before = bridge.clock(), self.sizes
        for attempt in self._attempts(wanted, cells, keeps, settings or self._cache.settings):
            try:
                attempt()
                if not self.is_tight():
                    break
            except bridge.NativeError as error:
                log.debug("On the way to %s: %s", wanted, error)
        else:
            self.release()
            self.sizes = self.at_rest(
                min(wanted, before)
            )  # the KV cache has one of the sizes that were tried
            log.warning("The compute buffers do not fit: another program has taken their memory.")
        if self._workspaces[0].has_buffers and self.sizes.cells < cells:
            log.warning("The KV cache cannot grow to %d tokens: the memory is not free.", wanted.cells)
        seconds, held_mib, self._moved = bridge.clock() - started, self._cache.settings.held_mib, True
        self._counters.add_move(seconds)
        log.debug("From %s to %s in %.3f s: %d MiB of cache", before, self.sizes, seconds, held_mib)

    def _attempts(
        self, wanted: Sizes, cells: int, keeps: float, settings: CacheSettings
    ) -> Iterator[Callable[[], None]]:
        """The cache lends from its own memory if it can, and otherwise shrinks.

        After a refusal the large chunk goes first, then the cache, and the KV cache's growth last.
        """
        divide, before = partial(self.budget.divide, size=settings.size_mib * MIB), self.sizes

        def apply(sizes: Sizes, room: float) -> Callable[[], None]:
            return partial(self._apply, sizes, self._beside(sizes, settings, room))

        self.count()
        found, resting = divide(wanted), divide(rest := self.at_rest(wanted), wanted)
        if (
            resting.cache > found.cache > 0
            and (lender := self._beside(rest, settings, resting.room)).held_mib
        ):
            splitting = self.budget.splitting_cache
            splits = wanted.chunk < self._cache.pipeline_from and found.cache >= splitting
            least = max(keeps, LEAST_IN_PLACE * found.cache, splitting * splits)
            yield partial(self._lend, wanted, lender, least / resting.cache)
        yield apply(wanted, found.room)
        enough = min(wanted.cells, max(round_up(cells), before.cells))
        for count in dict.fromkeys([wanted.cells, enough, before.cells]):
            self.budget.break_promise()
            if (room := divide(sizes := Sizes(count, self.least.chunk)).room) > 0:
                yield apply(sizes, room)
            yield apply(sizes, 0)

    def _beside(self, sizes: Sizes, settings: CacheSettings, room: float) -> CacheSettings:
        """With the room that these sizes leave it, unless it has all of its size at the least sizes."""
        if not (layout := self._cache.layout):
            return settings
        room_mib = whole_mib(max(0, room))
        if sizes == self.least and room_mib >= settings.size_mib:
            return replace(settings, room_mib=None)
        if self._owned_mib < room_mib < min(settings.size_mib, WORTH_GROWING * self._owned_mib):
            room_mib = self._owned_mib
        return replace(settings, room_mib=room_mib if room_mib >= smallest_mib(layout, settings) else 0)

    def _apply(self, sizes: Sizes, settings: CacheSettings, *, refills: bool = False) -> None:
        """Each gets memory of its own."""
        self._resize(sizes, settings, refills)
        started = bridge.clock()
        for workspace, its in each(self._workspaces, sizes):
            workspace.reserve(its)
        self.sizes, self.move_seconds = sizes, min(self.move_seconds, bridge.clock() - started)

    def _lend(self, sizes: Sizes, settings: CacheSettings, kept_part: float) -> None:
        """The settings are those at rest. What the chunk takes is cut from the cache's own memory."""
        self._resize(self.at_rest(sizes), settings, refills=False)
        (model, _), *drafts = each(self._workspaces, sizes)
        for workspace, its in drafts:
            workspace.reserve(its)
        held = total(self.budget.held())
        room_mib = model.borrow(self._cache.handle, sizes, self.budget.buffers(sizes), kept_part)
        self._cache.apply(replace(settings, room_mib=room_mib))
        self.sizes, self._before_loan, self._resized = sizes, held, True

    def _resize(self, sizes: Sizes, settings: CacheSettings, refills: bool) -> None:
        """What shrinks goes before what grows."""

        def resize_cache() -> None:
            self._resized |= settings.held_mib != self._cache.settings.held_mib
            try:
                self._cache.apply(settings, refills=refills)
            finally:
                self._owned_mib, self._before_loan = self._cache.settings.held_mib, None

        self.release()
        if shrinks := settings.held_mib <= self._owned_mib:
            resize_cache()
        for workspace, its in each(self._workspaces, sizes):
            workspace.resize_kv(its)
        if not shrinks:
            resize_cache()
