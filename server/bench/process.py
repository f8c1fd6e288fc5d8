"""Starting a server's process, and stopping it with all that it started."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from expertd.server.bench.endpoint import ServerError

POLL_SECONDS = 0.02
STOP_SECONDS = 15
LOG_LINES = 12


class StartFailed(ServerError):
    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class Process:
    def __init__(self, popen: subprocess.Popen[bytes], log_path: Path) -> None:
        self.popen, self.log_path = popen, log_path
        self._root = psutil.Process(popen.pid)
        self._children: set[psutil.Process] = set()

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def last_words(self) -> str:
        """For the end of a message."""
        lines = [line for line in self.log().splitlines() if line.strip()][-LOG_LINES:]
        return "\n  ".join(["Its log ends:", *lines]) if lines else "Its log is empty."

    def wait_until(self, is_ready: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_ready():
            if (status := self.popen.poll()) is not None:
                ending = f"ended with status {status}" if status >= 0 else f"was killed by signal {-status}"
                raise StartFailed(f"failed to start: it {ending}. {self.last_words()}", self.log())
            if time.monotonic() > deadline:
                late = f"was not ready in {seconds:g} seconds: check its port, or raise --start-seconds"
                raise StartFailed(f"{late}. {self.last_words()}", self.log())
            time.sleep(POLL_SECONDS)
        self._find_children()  # while they can be found: Ctrl-C may end a wrapper script and not its server

    def stop(self) -> None:
        """Returns once all have ended, since the next server needs their memory."""
        self._find_children()
        try:
            _end([self._root], psutil.Process.terminate)
            _end(self._children, psutil.Process.terminate)
        finally:
            _end([self._root, *self._children], psutil.Process.kill)
            self.popen.wait()

    def _find_children(self) -> None:
        with suppress(psutil.Error):
            self._children.update(self._root.children(recursive=True))


def expertd(*arguments: object) -> list[str]:
    """The command that runs this install, wherever PATH points."""
    return [sys.executable, "-P", "-m", "expertd.server", *map(str, arguments)]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def running(command: Sequence[str], env: Mapping[str, str]) -> Iterator[Process]:
    """It stays in our process group, so that a signal to the terminal or the group reaches it too."""
    with tempfile.NamedTemporaryFile(prefix="expertd-", suffix=".log") as log:
        try:
            popen = subprocess.Popen(
                command, env={**os.environ, **env}, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        except OSError as error:
            raise StartFailed(f"failed to start: cannot run {command[0]} ({error.strerror})") from None
        process = Process(popen, Path(log.name))
        try:
            yield process
        finally:
            process.stop()


def _end(processes: Collection[psutil.Process], signal: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            signal(process)
    deadline = time.monotonic() + STOP_SECONDS
    while any(map(_lives, processes)) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def _lives(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
