"""Opens the disk tier of native/cache/disk, and keeps it within the free RAM. For child processes alone."""

import logging
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from threading import Event, Thread
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.placement import DiskTier
from expertd.engine.system import host
from expertd.engine.system.files import open_direct

POLL_SECONDS = 0.5
OTHER_MAPPINGS = 4096  # that the rest of the process may need

_log = logging.getLogger(__name__)


class ExpertRam:
    """The system cannot take this memory back, so a thread gives it back when other programs need it."""

    def __init__(self, context: Any, paths: Iterable[Path], tier: DiskTier) -> None:
        self._context, self._keep_free = context, tier.keep_free
        sizes = bridge.call("disk_open", context, mappings=list(_mappings(paths)))
        self._most = min(tier.room, mappable(sizes, int(Path("/proc/sys/vm/max_map_count").read_text())))
        if self._most < tier.room:
            _log.warning(
                "The experts get only %d MiB of RAM, for lack of memory mappings: run "
                "`sysctl vm.max_map_count=1048576` as root.",
                self._most // MIB,
            )
        self.adjust()
        self._closed = Event()
        self._thread = Thread(target=self._follow, name="expert-ram", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Before the context is freed."""
        self._closed.set()
        self._thread.join()

    def _follow(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            self.adjust()

    def adjust(self) -> None:
        free = host.available_ram()
        room = bridge.call("disk_held", self._context) + free - self._keep_free
        bridge.call("disk_set_room", self._context, room=max(0, min(room, self._most)))


def mappable(sizes: list[list[int]], max_map_count: int) -> float:
    """Bytes that can be held, from each matrix's size and number. One that is held takes two mappings."""
    left, total = (max_map_count - OTHER_MAPPINGS) // 2, 0
    for size, count in sorted(sizes):
        if count > left:
            return total + max(0, left) * size
        left, total = left - count, total + count * size
    return math.inf


def _mappings(paths: Iterable[Path]) -> Iterator[dict[str, int]]:
    """Where those files are mapped. One that was replaced meanwhile has another name here."""
    by_name = {os.fsencode(path.resolve()): path for path in paths}
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, offset, *_, name = line.split(maxsplit=5)
        if name in by_name:
            start, end = (int(each, 16) for each in span.split(b"-"))
            file = open_direct(by_name[name])  # for as long as the process lives
            yield {"address": start, "size": end - start, "file": file, "offset": int(offset, 16)}
