"""Fits the cache settings that the front end asks for to the devices, and says why where they do not fit."""

import math
from dataclasses import replace

from expertd.engine.llama import bridge
from expertd.engine.llama.slots import smallest_mib
from expertd.engine.placement.allocation import total, whole_mib
from expertd.engine.placement.lending import Sizes
from expertd.engine.protocol.config import MIB, CacheSettings
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import CacheStatus, ChangeCache
from expertd.engine.protocol.placement import Placement
from expertd.engine.worker.cache.live import ExpertCache
from expertd.engine.worker.memory.applier import Applier

BACK_OFF = 0.9  # of a size that the device says is free, and then cannot allocate
NOTHING_TO_CACHE = (
    "No experts are on the host behind a GPU, so there is nothing to cache. "
    "To use a cache, restart on a GPU with --moe-cache-mib N."
)


class CacheChanges:
    def __init__(self, applier: Applier, placement: Placement, cache: ExpertCache) -> None:
        self._applier, self._placement, self._cache = applier, placement, cache
        self._limit_mib: int | None = None  # as it was given, for a full context
        self._within_limit_mib = math.inf  # at rest
        self._had_mib = cache.settings.size_mib  # the largest size so far

    def answer(self, asked: ChangeCache) -> CacheStatus:
        """Without its checkpoint."""
        wanted, refusal, shortfall = asked.overrides.over(self._placement.cache), None, None
        self._limit(asked.limit_mib)
        self._applier.count()
        try:
            if not asked.exact:
                shortfall = self._fit(wanted)
            elif wanted != self._cache.settings:
                self._check(wanted)
                self._set(wanted)
            self._cache.finds_share = asked.overrides.cpu_share is None
        except UserError as error:
            refusal = str(error)
        return CacheStatus(
            self._cache.settings, self._largest_mib(), None, refusal, shortfall, self._applier.use()
        )

    def _largest_mib(self) -> int:
        """The largest cache that fits with nothing lent, or that did until the scratch memory grew."""
        if not (cache := self._cache).layout:
            return 0
        fits = whole_mib(self._applier.budget.divide(self._applier.least).cache)
        scratch_mib = total(self._applier.budget.held()).scratch / MIB
        again = self._had_mib if self._had_mib <= fits + scratch_mib else 0
        return int(min(max(fits, again, cache.settings.size_mib), cache.max_mib, self._within_limit_mib))

    def _limit(self, mib: int | None) -> None:
        """Keeps to what a full context and this much cache take. A prompt's loan goes back at once."""
        if mib == self._limit_mib or not self._cache.layout:
            return
        applier, self._limit_mib = self._applier, mib
        full = Sizes(self._placement.n_ctx, applier.least.chunk)
        self._within_limit_mib = applier.budget.limit(mib, applier.least, full)
        if self._cache.settings.room_mib is not None:
            applier.move(applier.at_rest(applier.sizes))

    def _fit(self, wanted: CacheSettings) -> str | None:
        """Takes these settings, or the largest cache that fits. Returns why, if that is less."""
        if not self._cache.layout:
            return None
        size_mib = min(wanted.size_mib, self._largest_mib())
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
        if not self._cache.layout:
            raise UserError(NOTHING_TO_CACHE)
        if settings.size_mib > (largest := self._largest_mib()):
            raise UserError(
                f"A cache of {settings.size_mib} MiB does not fit: the largest that does is {largest} MiB."
            )
        if 0 < settings.size_mib < (smallest := smallest_mib(self._cache.layout, settings)):
            raise UserError(
                f"A cache of {settings.size_mib} MiB cannot hold the experts of one token: "
                f"use {smallest} MiB or more, or 0 for no cache."
            )

    def _set(self, settings: CacheSettings) -> None:
        before = self._cache.settings
        settings = replace(settings, terms=before.terms, room_mib=before.room_mib)
        same_slots = (
            replace(settings, cpu_share=before.cpu_share) == before
            and settings.has_cpu_part == before.has_cpu_part
        )
        try:
            if not same_slots:
                self._applier.change(settings)
            elif settings != before:
                self._cache.apply(settings)
        except bridge.NativeError as error:
            raise UserError(f"The cache stays at {before.size_mib} MiB: {error}.") from None
        self._had_mib = max(self._had_mib, settings.size_mib)
