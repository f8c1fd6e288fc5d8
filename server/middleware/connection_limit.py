"""How many connections the server keeps, so that idle ones can take neither its last file nor its health."""

import asyncio
import logging
import resource
import time
from collections import OrderedDict
from typing import Any

log = logging.getLogger(__name__)

OPEN_FILES = 65536  # what the soft limit is raised to
MOST_CONNECTIONS = 4096  # besides those of the queue
OWN_FILES = 256  # for the children, the state and the connections that are just being accepted
ACCEPTED_AT_ONCE = 8  # each is counted only a few turns of the loop later
QUIET_SECONDS = 600  # after a warning


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


class ConnectionLimit:
    """Past the bound, a new connection takes the place of the one whose client has been silent longest."""

    def __init__(self, max_queue: int) -> None:
        self._most = MOST_CONNECTIONS + max_queue
        self._open: set[asyncio.Transport] = set()
        self._silent: OrderedDict[asyncio.Transport, None] = OrderedDict()
        self._quiet_until = 0.0

    def add(self, transport: asyncio.Transport) -> None:
        self._open.add(transport)
        self.mark(transport, waits_for_client=True)
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)  # prlimit can change it at any time
        most = min(self._most, max(files - OWN_FILES, files // 2))
        while len(self._open) > most and self._silent:
            fix = " To allow more, raise the limit on open files (ulimit -n)." * (most < self._most)
            self._warn(f"{most} connections are open, so each new one closes the one idle longest.{fix}")
            self.remove(oldest := next(iter(self._silent)))
            oldest.abort()

    def mark(self, transport: asyncio.Transport, *, waits_for_client: bool) -> None:
        """Call it at each sign of life. A connection that waits for the server is never closed."""
        self._silent.pop(transport, None)
        if waits_for_client and transport in self._open:
            self._silent[transport] = None

    def remove(self, transport: asyncio.Transport) -> None:
        self._open.discard(transport)
        self._silent.pop(transport, None)

    def handle_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """asyncio writes a traceback for each `accept` that finds no file, and then tries again by itself."""
        if "socket" in context and isinstance(error := context.get("exception"), OSError):
            self._warn(f"New connections must wait ({error.strerror}): raise the limit on open files.")
        else:
            loop.default_exception_handler(context)

    def _warn(self, message: str) -> None:
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + QUIET_SECONDS
            log.warning("%s", message)
