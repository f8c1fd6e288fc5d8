"""The expert cache of a running context: what it did, and changes to it between two steps."""

import base64
import ctypes
from bisect import bisect_left
from dataclasses import asdict, replace
from typing import Any

from expertd.engine import bridge
from expertd.engine.cache.counters import Counters
from expertd.engine.cache.routing import Checkpoint, Layout
from expertd.engine.cache.timers import Timers
from expertd.engine.config import CLASSLRU, VALUE, CacheSettings
from expertd.engine.errors import UserError
from expertd.engine.placement.needs import Placement

COST_DRIFT = 1.1  # `value` gets a new upload cost once the measured one is off by this factor


class ExpertCache:
    layout: Layout | None  # None where nothing can be cached
    max_batch: int  # the most tokens in a batch that the cache serves, CPU share included

    def __init__(self, context: Any, placement: Placement, counters: Counters) -> None:
        self.settings = replace(placement.cache, policy=CLASSLRU)  # a context is born with upstream's
        self._timers = Timers(counters.tally(), placement.speeds)
        self._placement = placement
        self._counters = counters  # the engine writes to its memory from now on
        self._handle = bridge.call("cache_open", context, counters.address, counters_size=Counters.size)
        self._take = bridge.function("cache_take_lookups", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
        self._describe()
        if self.layout:
            self.change(placement.cache)

    def largest_mib(self) -> int:
        """What placement allowed for, or less if other programs have taken memory since."""
        free: int = bridge.call("cache_largest_mib", self._handle, margin_mib=self._placement.margin_mib)
        return max(min(free, self._placement.cache_room_mib), self.settings.size_mib)

    def change(self, settings: CacheSettings) -> None:
        """Keeps the KV cache, the counters and the hot set."""
        if settings == self.settings:
            return
        self._check(settings)
        try:
            self._apply(replace(settings, terms=self.settings.terms))
        except bridge.NativeError as error:
            raise UserError(f"The cache stays at {self.settings.size_mib} MiB: {error}.") from None

    def load(self, snapshot: bytes) -> None:
        """Takes another hot set, and uploads it."""
        try:
            self._apply(self.settings, snapshot)
        except bridge.NativeError as error:
            raise UserError(str(error)) from None

    def follow_timers(self) -> bool:
        """Call it after a step. True if the policy will now decide otherwise, which a log must note."""
        if not self._timers.read(self._counters.tally()):
            return False
        if self.settings.policy == VALUE and self._timers.cpu_share is not None:
            self.settings = replace(self.settings, cpu_share=round(self._timers.cpu_share, 3))
        cost, terms = self._timers.upload_cost, self.settings.terms
        if not cost or 1 / COST_DRIFT < cost / terms.upload_cost < COST_DRIFT:
            return False
        self._apply(replace(self.settings, terms=replace(terms, upload_cost=cost)))
        return self.settings.policy == VALUE

    def checkpoint(self) -> Checkpoint:
        assert self.layout
        snapshot = base64.b64decode(bridge.call("cache_save", self._handle))
        return Checkpoint(self.layout, self.settings, snapshot)

    def take_lookups(self) -> bytes:
        """The lookups since the last call, as routing.py describes them."""
        size = ctypes.c_size_t()
        return ctypes.string_at(self._take(self._handle, ctypes.byref(size)), size.value)

    def _apply(self, settings: CacheSettings, snapshot: bytes = b"") -> None:
        encoded = base64.b64encode(snapshot).decode()
        bridge.call("cache_change", self._handle, settings=asdict(settings), snapshot=encoded)
        self.settings = settings
        self._describe()

    def _describe(self) -> None:
        found = bridge.call("cache_describe", self._handle)
        self.layout = Layout.from_json(found["layout"]) if found["layout"]["groups"] else None
        self.max_batch = found["max_batch"]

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


def count_slots(layout: Layout, settings: CacheSettings) -> list[int]:
    """The slots that each group would get."""
    return list(bridge.call("cache_slots", layout=asdict(layout), settings=asdict(settings)))


def smallest_mib(layout: Layout, settings: CacheSettings) -> int:
    """The smallest size at which some layers are cached, at this share."""

    def caches(size_mib: int) -> bool:
        return any(count_slots(layout, replace(settings, size_mib=size_mib)))

    return bisect_left(range(1 << 24), True, key=caches)
