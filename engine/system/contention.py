"""How long a process waits for a core, by the kernel's scheduler statistics."""

import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SAMPLE_SECONDS = 0.25  # at least, between two reads of every thread's statistics
WINDOW_SECONDS = 3.0  # a thread of idle priority can wait a second or two, and is booked only once it runs
LEAST_SECONDS = 0.5  # that a wait is set against, so that a few unlucky milliseconds count for little


class Interval(NamedTuple):
    """The seconds that all threads spent on a core and in the queue for one, between two reads."""

    start: float
    end: float
    ran: float
    waited: float


class CoreWait:
    """Follows one process at a time. It reads only when it is asked, so an idle server does no work."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._threads: dict[Path, tuple[float, float]] = {}
        self._intervals: deque[Interval] = deque()

    def recent(self, pid: int | None) -> float:
        """Of the recent time in which its threads could have run, the fraction in which they had no core."""
        now = time.monotonic()
        if now - self._read_at >= SAMPLE_SECONDS:
            self._sample(pid, now)
        since = now - WINDOW_SECONDS
        while self._intervals and self._intervals[0].end <= since:
            self._intervals.popleft()
        ran = waited = 0.0
        for interval in self._intervals:
            # After a long silence, most of an interval lies before the window.
            inside = min(1, (interval.end - since) / (interval.end - interval.start))
            ran, waited = ran + inside * interval.ran, waited + inside * interval.waited
        return waited / max(ran + waited, LEAST_SECONDS)

    def _sample(self, pid: int | None, now: float) -> None:
        threads, ran, waited = _read(pid), 0.0, 0.0
        for thread, (ran_now, waited_now) in threads.items():
            ran_before, waited_before = self._threads.get(thread, (0, 0))
            ran, waited = ran + ran_now - ran_before, waited + waited_now - waited_before
        self._intervals.append(Interval(self._read_at, now, ran, waited))
        self._read_at, self._threads = now, threads


def asleep_since(pid: int | None) -> object:
    """A value that changes whenever a thread runs. None while one wants a core or the disk, or if unknown."""
    if not (threads := _read(pid)):
        return None
    with suppress(OSError):
        states = {(thread / "stat").read_bytes().rpartition(b")")[2].split()[0] for thread in threads}
        return threads if states <= {b"S", b"T", b"t"} else None
    return None


def _read(pid: int | None) -> dict[Path, tuple[float, float]]:
    """Seconds on a core and in the queue for one, by thread."""
    times = {}
    with suppress(OSError):  # the process has ended
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):  # the thread has
                ran_ns, waited_ns, _ = map(int, (thread / "schedstat").read_bytes().split())
                times[thread] = ran_ns / 1e9, waited_ns / 1e9
    return times
