"""Shares a fixed time among stages that run in order, and stops a stage whose time is up."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

# The part of the time that is kept for each of the stages that must report. The others get what is left.
RESERVED = {"agree": 0.1, "race": 0.5, "busy": 0.1, "live": 0.15}
STOP_SECONDS = 5


class Budget:
    def __init__(self, seconds: float = math.inf) -> None:
        self._seconds, self._end = seconds, time.monotonic() + seconds - 2 * STOP_SECONDS

    def deadline(self, later: Iterable[str]) -> float:
        """For the stage that runs before these, by time.monotonic()."""
        return self._end - sum(
            self._seconds * RESERVED.get(name, 0) for name in later if self._end < math.inf
        )

    def extend(self, seconds: float) -> None:
        self._end += seconds


def record(command: Sequence[object], report: Path, deadline: float, env: Mapping[str, str]) -> None:
    """Writes the output to `report` as it comes, so that a stage which is cut short leaves its rows.

    Raises CalledProcessError or TimeoutExpired. Nothing that the command started outlives it, since the next
    stage needs the card.
    """
    with report.open("w") as file, report.open() as written:
        process = subprocess.Popen(list(map(str, command)), stdout=file, env=env, start_new_session=True)
        try:
            while process.poll() is None:
                if time.monotonic() > deadline:
                    raise subprocess.TimeoutExpired(process.args, 0)
                print(written.read(), end="", flush=True)
                time.sleep(0.1)
        finally:
            _end_group(process)
            sys.stdout.write(written.read())
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)


def _end_group(process: subprocess.Popen[bytes]) -> None:
    given_up = time.monotonic() + STOP_SECONDS
    with suppress(ProcessLookupError):
        while time.monotonic() < given_up:  # a card's memory is free only once its process is gone
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            time.sleep(0.1)
