"""The machine's speeds, followed from the engine's own timers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from expertd.engine.protocol.config import GIB, ValueTerms
from expertd.engine.protocol.counters import CacheStats, Counters, Totals
from expertd.engine.protocol.placement import Speeds
from expertd.engine.protocol.routing import Layout

WINDOW_LOOKUPS = 2048  # 8 to 30 of them are timed
MIN_SAMPLE_NS = 500_000
NEW_WEIGHT = 0.3  # of one window, so that a disturbed one does not decide alone
CPU_PERIOD = 0.2  # seconds
CPU_WEIGHT = 0.5  # of one period: other programs take the cores at any moment, and give them back
DEVICE_WEIGHT = 0.7  # of one window: nothing disturbs a device, and the test at start has other shapes
TEST_PART = 0.02  # of the time, at most, goes to testing a CPU that gets no misses
UNTIMED_COST = 0.1  # of a prefetch: the small copies that queue behind it
RETRY = 0.97  # the cost falls by this in a window with no prefetch, so that one is timed again
RETRY_DIVIDING = 0.998  # likewise, and slower, since a wrong try costs more
FIRST_DIVIDING_COST = 0.9  # so that a window or two decide
WORTH_DIVIDING = 1.0  # from here on, a byte on the link costs as much as it saves the CPU


@dataclass
class _Sample:
    """Two counters, as they stood when a speed was last taken from them."""

    size: int
    ns: int

    def take(self, size: int, ns: int) -> float:
        """0 until they have grown by enough."""
        if gibs := _gibs(size - self.size, ns - self.ns):
            self.size, self.ns = size, ns
        return gibs


class Timers:
    """The link's speed over windows of lookups, and the CPU's over short periods of time."""

    def __init__(self, start: CacheStats, probed: Speeds | None, clock: Callable[[], float]) -> None:
        self.cpu_share: float | None = None  # of the last window's misses
        self._probed, self._clock = probed, clock
        self._window = self._period = start
        self._period_ends = self._next_test = 0.0
        self._upload_gibs = probed.upload_gibs if probed else None
        self._cpu_gibs = probed.cpu_gibs if probed else None
        self._device_gibs = probed.device_gibs if probed else None
        self._link, self._device = _Sample(start.timed_bytes, start.timed_ns), _Sample(0, 0)

    @property
    def speeds(self) -> Speeds | None:
        """Once both have been seen."""
        if not (self._upload_gibs and self._cpu_gibs):
            return None
        speeds = replace(self._probed or Speeds(0, 0), upload_gibs=self._upload_gibs, cpu_gibs=self._cpu_gibs)
        return replace(speeds, device_gibs=self._device_gibs)

    def start_window(self, stats: CacheStats) -> None:
        """After a change, so that the share of the old setting is not taken for the new one's."""
        self._window, self.cpu_share = stats, None

    def read_link(self, stats: CacheStats) -> bool:
        """True when a window has ended."""
        if stats.lookups - self._window.lookups < WINDOW_LOOKUPS:
            return False
        window, self._window = stats.minus(self._window), stats
        self._upload_gibs = _follow(self._upload_gibs, self._link.take(stats.timed_bytes, stats.timed_ns))
        if window.misses:
            self.cpu_share = window.cpu_misses / window.misses
        return True

    def read_device(self, totals: Totals) -> None:
        measured = self._device.take(totals.timed_device_bytes, totals.timed_device_ns)
        self._device_gibs = _follow(self._device_gibs, measured, DEVICE_WEIGHT)

    def read_cpu(self, stats: CacheStats, test: Callable[[], float]) -> bool:
        """True when a period has ended. A CPU that seems too slow for any miss is tested, or it stays so."""
        if (now := self._clock()) < self._period_ends:
            return False
        period, self._period, self._period_ends = stats.minus(self._period), stats, now + CPU_PERIOD
        measured = _gibs(period.share_bytes, period.share_ns)
        if not measured and period.misses and now >= self._next_test:
            measured = test()
            self._next_test = now + (self._clock() - now) / TEST_PART
        self._cpu_gibs = _follow(self._cpu_gibs, measured, CPU_WEIGHT)
        return True

    def read_prompt(self, upload_gibs: float, device_gibs: float) -> None:
        """Each is 0 if it was not timed."""
        if self._probed and (upload_gibs or device_gibs):
            self._probed = replace(
                self._probed,
                prompt_upload_gibs=_follow(self._probed.prompt_upload_gibs, upload_gibs),
                prompt_device_gibs=_follow(self._probed.prompt_device_gibs, device_gibs),
            )


class PromptTimer:
    """The link's speed and the device's, in the batches of prompts."""

    def __init__(self, counters: Counters, layout: Layout | None, fewest_tokens: int) -> None:
        """In a batch with fewer tokens, the counters do not tell the device's work from its waiting."""
        self._counters, self._fewest_tokens = counters, fewest_tokens
        self._token_bytes = layout.token_bytes if layout else 0
        self._last = counters.prefilling(), counters.large_batches(), counters.totals()

    def read(self) -> tuple[float, float]:
        """Call it after each step."""
        counters, (was, was_timed, was_totals) = self._counters, self._last
        if (now := counters.prefilling()) == was:
            return 0, 0
        self._last = _, timed, totals = now, counters.large_batches(), counters.totals()
        link, tokens = timed.minus(was_timed), now.tokens - was.tokens
        busy_ns = now.ns - was.ns - (totals.prompt_wait_ns - was_totals.prompt_wait_ns)
        device_gibs = _gibs(tokens * self._token_bytes, busy_ns) if tokens >= self._fewest_tokens else 0
        return _gibs(link.timed_bytes, link.timed_ns), device_gibs


class ContentionTimer:
    """What uploads cost the CPU's jobs beside them, over the CPU's time to compute as many bytes."""

    def __init__(self, stats: CacheStats, totals: Totals, first: ValueTerms, probed: Speeds | None) -> None:
        self.prefetch_cost = first.admission_cost  # 0 where there are none, and so it stays
        self._dividing_cost = FIRST_DIVIDING_COST if first.divides else math.inf
        self._stats, self._totals = stats, totals
        self._quiet_gibs = probed.cpu_gibs if probed else None

    @property
    def divides(self) -> bool:
        """Not where the link only takes the RAM's bandwidth from the CPU, or keeps it waiting."""
        return self._dividing_cost < WORTH_DIVIDING

    def read(self, stats: CacheStats, totals: Totals) -> None:
        """Call it at the end of each window."""
        share, window = stats.minus(self._stats), Totals._make(map(int.__sub__, totals, self._totals))
        self._stats, self._totals = stats, totals
        self._quiet_gibs = _follow(self._quiet_gibs, _gibs(share.quiet_bytes, share.quiet_ns))
        if not self._quiet_gibs:
            return
        ns_a_byte = 1e9 / GIB / self._quiet_gibs

        if self.prefetch_cost and not window.prefetched_bytes:
            self.prefetch_cost = max(UNTIMED_COST, self.prefetch_cost * RETRY)
        elif self.prefetch_cost:
            slowed_ns = max(0, window.contended_ns - window.contended_bytes * ns_a_byte)
            lost = (window.prefetch_wait_ns + slowed_ns) / (window.prefetched_bytes * ns_a_byte)
            self.prefetch_cost += NEW_WEIGHT * (UNTIMED_COST + lost - self.prefetch_cost)

        if not self.divides:
            self._dividing_cost *= RETRY_DIVIDING
        elif window.divided_bytes and window.overlapping_bytes:
            slowed_ns = max(0, window.overlapped_ns - window.overlapped_bytes * ns_a_byte)
            lost = (
                slowed_ns / window.overlapping_bytes + window.divided_wait_ns / window.divided_bytes
            ) / ns_a_byte
            self._dividing_cost += NEW_WEIGHT * (lost - self._dividing_cost)
            if not self.divides:
                self._dividing_cost = max(self._dividing_cost, lost)


def _gibs(size: int, ns: int) -> float:
    """0 for too short a time."""
    return size / GIB / (ns / 1e9) if ns >= MIN_SAMPLE_NS else 0


def _follow(gibs: float | None, measured: float, weight: float = NEW_WEIGHT) -> float | None:
    if not measured:
        return gibs
    return gibs * float((measured / gibs) ** weight) if gibs else measured
