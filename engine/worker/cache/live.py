"""The expert cache of a running context: what it did, and changes to it between two steps."""

import base64
import ctypes
from dataclasses import asdict, replace
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.placement.choices import automatic_share, with_speeds
from expertd.engine.protocol.config import CLASSLRU, GIB, VALUE, CacheSettings
from expertd.engine.protocol.counters import Counters
from expertd.engine.protocol.placement import Placement, Speeds
from expertd.engine.protocol.routing import CacheCheckpoint, Layout
from expertd.engine.worker.cache.timers import ContentionTimer, PromptTimer, Timers

COSTS = ("upload_cost", "device_cost", "admission_cost")
COST_DRIFT = 1.1  # `value` gets a new cost once the measured one is off by this factor
COST_JUMP = 1.3  # or by this one within a window, since each new cost puts a checkpoint in the log


def _drifted(cost: float, measured: float, factor: float) -> bool:
    return bool(measured) and not cost / factor < measured < cost * factor


def find_layout(context: Any) -> Layout | None:
    """None where nothing can be cached."""
    found = bridge.call("cache_layout", context)
    return Layout.from_json(found) if found["groups"] else None


class ExpertCache:
    """It takes the settings that it is given. Its size is for engine/worker/memory/ to change."""

    def __init__(self, context: Any, placement: Placement, counters: Counters) -> None:
        self.layout = find_layout(context)
        self.finds_share = False  # under classlru too, where nobody has chosen one
        self._timers = Timers(counters.stats(), placement.speeds, bridge.clock)
        self._contention = ContentionTimer(
            counters.stats(), counters.totals(), placement.cache.terms, placement.speeds
        )
        self._counters = counters  # the engine writes to its memory from now on
        sizes = {"counters_size": Counters.size, "margin_mib": placement.margin_mib}
        opened = bridge.call("cache_open", context, counters.address, **sizes)
        self.handle: int = opened["handle"]
        self.max_batch: int = opened["max_batch"]  # the most tokens in a batch that it serves
        self.max_mib: int = opened["max_mib"]  # that the device's largest buffer allows
        self.pipeline_from: int = opened["pipeline_from"]  # tokens in the smallest batch that is pipelined
        self._take = bridge.function("cache_take_lookups", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
        self._prompts = PromptTimer(counters, self.layout, self.pipeline_from)
        # A context is born with upstream's policy.
        self.settings = replace(
            placement.cache, size_mib=min(placement.cache.size_mib, self.max_mib), policy=CLASSLRU
        )

    @property
    def speeds(self) -> Speeds | None:
        return self._timers.speeds

    def apply(self, settings: CacheSettings, snapshot: bytes = b"", *, refills: bool = False) -> None:
        """Keeps the KV cache, the counters, and the hot set unless it is given another.

        Raises NativeError, and then the old settings are in force, with no room if a device refused.
        """
        encoded = base64.b64encode(snapshot).decode()
        reply = bridge.call(
            "cache_change", self.handle, settings=asdict(settings), snapshot=encoded, refills=refills
        )
        self.max_batch = reply["max_batch"]
        if reply["refusal"]:
            if self.settings.held_mib and not reply["is_on"]:
                self.settings = replace(self.settings, room_mib=0)
            raise bridge.NativeError(reply["refusal"])
        if settings != self.settings:
            self._timers.start_window(self._counters.stats())
        self.settings = settings

    def follow_timers(self) -> bool:
        """Call it after a step. True if the policy will now decide otherwise, which a log must note."""
        stats, by_value = self._counters.stats(), self.settings.policy == VALUE
        adapts = by_value or (self.finds_share and self.settings.has_cpu_part)
        self._timers.read_prompt(*self._prompts.read())
        period_ended = self._timers.read_cpu(stats, self._test_cpu if adapts else lambda: 0)
        if window_ended := self._timers.read_link(stats):
            self._timers.read_device(totals := self._counters.totals())
            self._contention.read(stats, totals)
        if not (period_ended or window_ended):
            return False
        if by_value and self._timers.cpu_share is not None:
            self.settings = replace(self.settings, cpu_share=round(self._timers.cpu_share, 3))
        timed = self._as_timed(COST_DRIFT if window_ended else COST_JUMP, adapts and not by_value)
        if timed is self.settings:
            return False
        self.apply(timed)
        return adapts

    def checkpoint(self) -> CacheCheckpoint:
        assert self.layout
        snapshot = base64.b64decode(bridge.call("cache_save", self.handle))
        return CacheCheckpoint(self.layout, self.settings, snapshot)

    def take_lookups(self) -> bytes:
        """The lookups since the last call, as routing.py describes them."""
        size = ctypes.c_size_t()
        return ctypes.string_at(self._take(self.handle, ctypes.byref(size)), size.value)

    def _as_timed(self, drift: float, with_share: bool) -> CacheSettings:
        """The very settings in force, unless the timers have moved away from them."""
        settings, speeds = self.settings, self._timers.speeds
        old, new = settings.terms, (with_speeds(settings, speeds) if speeds else settings).terms
        new = replace(new, admission_cost=self._contention.prefetch_cost, divides=self._contention.divides)
        drifted = any(_drifted(getattr(old, cost), getattr(new, cost), drift) for cost in COSTS)
        if drifted or new.divides != old.divides:
            settings = replace(settings, terms=new)
        if speeds and with_share and _drifted(settings.cpu_share, automatic_share(speeds), drift):
            settings = replace(settings, cpu_share=automatic_share(speeds))
        return settings

    def _test_cpu(self) -> float:
        return float(bridge.call("cache_time_cpu", self.handle)) / GIB
