"""Running counts of the engine's decode steps, for jobs that wait on them and for spotting drift."""

from collections import deque
from statistics import mode
from typing import NamedTuple

from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.counters import CacheStats, ratio
from expertd.engine.protocol.routing import CacheCheckpoint, Step

WINDOW_TOKENS = 500
DRIFT_WINDOWS = 2  # in a row, so that one odd request is no drift
HIT_RATE_DRIFT = 0.10
SPEED_DRIFT = 1.3  # times, either way


class Window(NamedTuple):
    """What a stretch of real, warm decoding measured. Speeds are in bytes a nanosecond."""

    hit_rate: float | None
    upload_speed: float | None
    cpu_speed: float | None

    @classmethod
    def of(cls, stats: CacheStats) -> "Window":
        return cls(
            stats.hit_rate, ratio(stats.timed_bytes, stats.timed_ns), ratio(stats.cpu_bytes, stats.cpu_ns)
        )

    def differs(self, other: "Window") -> bool:
        if abs((self.hit_rate or 0) - (other.hit_rate or 0)) > HIT_RATE_DRIFT:
            return True
        speeds = zip(self[1:], other[1:], strict=True)
        return any(a and b and max(a / b, b / a) > SPEED_DRIFT for a, b in speeds)


class DriftMonitor:
    def __init__(self) -> None:
        self.steps = self.warm_steps = 0
        self.real_tokens = 0  # generated for clients, not for a job
        self._streams = deque([1], maxlen=WINDOW_TOKENS)  # in each of the clients' last steps
        self._settings: CacheSettings | None = None
        self._reference: Window | None = None
        self._recent: deque[Window] = deque(maxlen=DRIFT_WINDOWS)
        self._stats, self._tokens = CacheStats(), 0

    @property
    def usual_streams(self) -> int:
        return mode(self._streams)

    @property
    def drifted(self) -> bool:
        """Whether the latest windows differ from the first one since `rebase`."""
        reference = self._reference
        return reference is not None and sum(map(reference.differs, self._recent)) == DRIFT_WINDOWS

    def rebase(self) -> None:
        self._reference, self._stats, self._tokens = None, CacheStats(), 0
        self._recent.clear()

    def observe(self, record: CacheCheckpoint | Step) -> None:
        if isinstance(record, CacheCheckpoint):
            if record.settings != self._settings:
                self._settings = record.settings
                self.rebase()
        elif record.phase == "decode":
            full = not record.stats.filling_lookups
            self.steps += 1
            self.warm_steps += full or not record.stats.upload_misses  # a roomy cache may never fill
            if not record.background:
                self.real_tokens += record.kept
                self._streams.append(record.n_sequences)
                if full:
                    self._measure(record)

    def _measure(self, step: Step) -> None:
        self._stats, self._tokens = self._stats.plus(step.stats), self._tokens + step.kept
        if self._tokens >= WINDOW_TOKENS:
            self._recent.append(Window.of(self._stats))
            self._reference = self._reference or self._recent[-1]
            self._stats, self._tokens = CacheStats(), 0
