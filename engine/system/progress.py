"""The progress of a long read: counting it, and showing it in the log and on a terminal."""

import logging
import shutil
import sys
import time
from collections.abc import Callable, Iterable

from expertd.engine.protocol.messages import Progress
from expertd.engine.system import logs

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.2  # a task that is over sooner is never reported
LOG_SECONDS = 5.0
BAR_CELLS = 20

Report = Callable[[Progress], None]


class Tracker:
    """Counts a task's bytes. Only the time inside `follow` counts."""

    def __init__(self, task: str, total_bytes: int, report: Report) -> None:
        self._progress, self._report = Progress(task, 0, total_bytes, 0.0), report
        self._reported_seconds = 0.0

    def follow(self, sizes: Iterable[int]) -> None:
        """`sizes` gives each piece's as it is done."""
        began = time.monotonic() - self._progress.seconds
        for size in sizes:
            done_bytes = self._progress.done_bytes + size
            self._progress = now = self._progress._replace(
                done_bytes=done_bytes, seconds=time.monotonic() - began
            )
            if now.seconds >= self._reported_seconds + REPORT_SECONDS or (
                now.over and self._reported_seconds
            ):
                self._reported_seconds = now.seconds
                self._report(now)


class Display:
    """Shows one task at a time. `current` is the one that is under way."""

    def __init__(self) -> None:
        self.current: Progress | None = None
        self._logged_seconds = 0.0

    def show(self, progress: Progress) -> None:
        if not self.current or self.current.task != progress.task:
            self._logged_seconds = 0.0
        self.clear()
        if progress.over or progress.seconds >= self._logged_seconds + LOG_SECONDS:
            self._logged_seconds = progress.seconds
            log.info("%s", progress)
        if not progress.over:
            self.current = progress
            _draw(f"[{'#' * round(BAR_CELLS * progress.fraction):{BAR_CELLS}}] {progress}")

    def clear(self) -> None:
        if self.current:
            self.current = None
            _draw("")


def _draw(line: str) -> None:
    """The cursor stays at the line's start, so that any process's next log line takes its place."""
    if sys.stderr.isatty() and not logs.is_json() and log.isEnabledFor(logging.INFO):
        print(line[: shutil.get_terminal_size().columns - 1], end="\033[K\r", file=sys.stderr, flush=True)
