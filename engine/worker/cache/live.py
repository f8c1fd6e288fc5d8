"""The expert cache of a running context: what it did, and changes to it between two steps."""

import base64
import ctypes
from dataclasses import asdict, replace
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.llama.slots import count_slots, smallest_mib
from expertd.engine.placement.choices import automatic_share, with_speeds
from expertd.engine.protocol.config import CLASSLRU, GIB, VALUE, CacheSettings
from expertd.engine.protocol.counters import Counters
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Placement
from expertd.engine.protocol.routing import CacheCheckpoint, Layout
from expertd.engine.worker.cache.timers import PrefetchTimer, Timers

BACK_OFF = 0.9  # of a size that the device says is free, and then cannot allocate
COST_DRIFT = 1.1  # `value` gets a new cost once the measured one is off by this factor
COST_JUMP = 1.3  # or by this one within a window, since each new cost puts a checkpoint in the log


def _drifted(cost: float, measured: float, factor: float) -> bool:
    return bool(measured) and not cost / factor < measured < cost * factor


class ExpertCache:
    layout: Layout | None  # None where nothing can be cached
    max_batch: int  # the most tokens in a batch that the cache serves, CPU share included
    pipeline_from: int  # tokens in the smallest batch whose uploads can be pipelined
    _max_mib: int  # that the device's largest buffer allows

    def __init__(self, context: Any, placement: Placement, counters: Counters) -> None:
        self.settings = replace(placement.cache, policy=CLASSLRU)  # a context is born with upstream's
        self.room_mib: int | None = None  # what the KV cache and the compute buffers leave it, if not all
        self.lent_mib = 0  # what they hold beyond their least
        self.limit_mib: int | None = None  # what other models leave it, if there are any
        self.finds_share = False  # under classlru too, where nobody has chosen one
        self._resized = False
        self._timers = Timers(counters.stats(), placement.speeds, bridge.clock)
        self._prefetches = PrefetchTimer(
            counters.stats(), counters.totals(), placement.cache.terms.admission_cost, placement.speeds
        )
        self._placement = placement
        self._counters = counters  # the engine writes to its memory from now on
        self._handle = bridge.call(
            "cache_open",
            context,
            counters.address,
            counters_size=Counters.size,
            margin_mib=placement.margin_mib,
        )
        self._take = bridge.function("cache_take_lookups", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
        self._describe()
        self.settings = replace(self.settings, size_mib=min(self.settings.size_mib, self._max_mib))
        self._held = {0, self.settings.size_mib}
        # Free now, but promised to compute buffers that grow.
        self._reserved_mib = max(0, self._free_mib(placement.margin_mib) - placement.cache_room_mib)
        if self.layout:
            self.fit(replace(placement.cache, size_mib=self.settings.size_mib))

    def largest_mib(self) -> int:
        """What leaves the margin free, or a size that was held before and can still be had.

        That is with nothing lent. A driver spends part of the margin after loading, which is what the
        margin is for.
        """
        free, all_free = self._free_mib(self._placement.margin_mib), self._free_mib(0)
        allowed = max(min(free, self._placement.cache_room_mib), free - self._reserved_mib)
        again = max(size for size in self._held if size <= all_free)
        largest = min(max(allowed, again, self.settings.size_mib), self._max_mib)
        return largest if self.limit_mib is None else min(largest, self.limit_mib)

    def fit(self, wanted: CacheSettings) -> str | None:
        """Takes these settings, or the largest cache that fits. Returns why, if that is less."""
        if self.layout is None:
            return None
        size_mib, smallest = min(wanted.size_mib, self.largest_mib()), smallest_mib(self.layout, wanted)
        why = "no more fits on the device"
        if size_mib == self._max_mib:
            why = "the device's largest buffer allows no more"
        elif size_mib == self.limit_mib:
            why = "other models have the rest"
        while True:
            if 0 < size_mib < smallest:
                size_mib, why = 0, "what there is room for cannot hold the experts of one token"
            try:
                self.change(replace(wanted, size_mib=size_mib))
            except UserError:
                if not size_mib:
                    raise
                size_mib = int(size_mib * BACK_OFF)
            else:
                break
        short = size_mib < wanted.size_mib
        return f"The cache has {size_mib} MiB instead of {wanted.size_mib}: {why}." if short else None

    def change(self, settings: CacheSettings) -> None:
        """Keeps the KV cache, the counters and the hot set."""
        if settings == self.settings:
            return
        self._check(settings)
        try:
            self._apply(self._in_room(replace(settings, terms=self.settings.terms)))
        except bridge.NativeError as error:
            raise UserError(f"The cache stays at {self.settings.size_mib} MiB: {error}.") from None
        self._timers.start_window(self._counters.stats())

    def follow_room(self, *, grow: bool) -> None:
        """Shrinks to `room_mib`, or grows to it. Raises NativeError, and then the size stays."""
        if not self.layout:
            return
        fitted = self._in_room(self.settings)
        if fitted.held_mib == self.settings.held_mib:
            self.settings = fitted
        elif grow or fitted.held_mib < self.settings.held_mib:
            self._resized = True  # after a refusal too: going back rebuilds the cache
            self._apply(fitted)

    def take_resized(self) -> bool:
        """Whether `follow_room` has rebuilt the cache since the last call, which a log must note."""
        resized, self._resized = self._resized, False
        return resized

    def load(self, snapshot: bytes) -> None:
        """Takes another hot set, and uploads it."""
        try:
            self._apply(self.settings, snapshot)
        except bridge.NativeError as error:
            raise UserError(str(error)) from None

    def follow_timers(self) -> bool:
        """Call it after a step. True if the policy will now decide otherwise, which a log must note."""
        stats, by_value = self._counters.stats(), self.settings.policy == VALUE
        adapts = by_value or (self.finds_share and self.settings.has_cpu_part)
        period_ended = self._timers.read_cpu(stats, self._test_cpu if adapts else lambda: 0)
        if window_ended := self._timers.read_link(stats):
            self._prefetches.read(stats, self._counters.totals())
        if not (period_ended or window_ended):
            return False
        if by_value and self._timers.cpu_share is not None:
            self.settings = replace(self.settings, cpu_share=round(self._timers.cpu_share, 3))
        timed = self._as_timed(COST_DRIFT if window_ended else COST_JUMP, adapts and not by_value)
        if timed is self.settings:
            return False
        self._apply(timed)
        return adapts

    def checkpoint(self) -> CacheCheckpoint:
        assert self.layout
        snapshot = base64.b64decode(bridge.call("cache_save", self._handle))
        return CacheCheckpoint(self.layout, self.settings, snapshot)

    def take_lookups(self) -> bytes:
        """The lookups since the last call, as routing.py describes them."""
        size = ctypes.c_size_t()
        return ctypes.string_at(self._take(self._handle, ctypes.byref(size)), size.value)

    def _as_timed(self, drift: float, with_share: bool) -> CacheSettings:
        """The very settings in force, unless the timers have moved away from them."""
        settings, speeds, admission_cost = self.settings, self._timers.speeds, self._prefetches.cost
        if _drifted(settings.terms.admission_cost, admission_cost, drift):
            settings = replace(settings, terms=replace(settings.terms, admission_cost=admission_cost))
        if speeds and _drifted(settings.terms.upload_cost, speeds.cpu_gibs / speeds.upload_gibs, drift):
            settings = with_speeds(settings, speeds)
        if speeds and with_share and _drifted(settings.cpu_share, automatic_share(speeds), drift):
            settings = replace(settings, cpu_share=automatic_share(speeds))
        return settings

    def _test_cpu(self) -> float:
        return float(bridge.call("cache_time_cpu", self._handle)) / GIB

    def _in_room(self, settings: CacheSettings) -> CacheSettings:
        assert self.layout
        fitted = replace(settings, room_mib=self.room_mib)
        too_small = fitted.held_mib < settings.size_mib and not any(count_slots(self.layout, fitted))
        return replace(fitted, room_mib=0) if too_small else fitted

    def _apply(self, settings: CacheSettings, snapshot: bytes = b"") -> None:
        encoded = base64.b64encode(snapshot).decode()
        try:
            bridge.call("cache_change", self._handle, settings=asdict(settings), snapshot=encoded)
            self.settings = settings
            self._held.add(settings.size_mib)
        finally:
            self._describe()

    def _describe(self) -> None:
        found = bridge.call("cache_describe", self._handle)
        self.layout = Layout.from_json(found["layout"]) if found["layout"]["groups"] else None
        self.max_batch, self._max_mib = found["max_batch"], found["max_mib"]
        self.pipeline_from = found["pipeline_from"]
        if self.settings.held_mib and not found["is_on"]:  # it could not be put back after a refusal
            self.settings, self.room_mib = replace(self.settings, room_mib=0), 0

    def _free_mib(self, margin_mib: int) -> int:
        """The largest size that would leave the margin free."""
        return int(bridge.call("cache_largest_mib", self._handle, margin_mib=margin_mib)) + self.lent_mib

    def _check(self, settings: CacheSettings) -> None:
        if self.layout is None:
            raise UserError(
                "No experts are on the host behind a GPU, so there is nothing to cache. "
                "To use a cache, restart on a GPU with --moe-cache-mib N."
            )
        if settings.size_mib > (largest := self.largest_mib()):
            raise UserError(
                f"A cache of {settings.size_mib} MiB does not fit: the largest that does is {largest} MiB."
            )
        if 0 < settings.size_mib < (smallest := smallest_mib(self.layout, settings)):
            raise UserError(
                f"A cache of {settings.size_mib} MiB cannot hold the experts of one token: "
                f"use {smallest} MiB or more, or 0 for no cache."
            )
