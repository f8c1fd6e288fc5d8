"""The sizes and ages of the folder's files, remembered so that a write need not list them all again."""

import heapq
import os
import re
import stat
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# No other file is read, counted or deleted.
_NAME = re.compile(r"([0-9a-f]{16}-){2}[0-9a-f]{16}\.conversation")


class FileUse(NamedTuple):
    size: int
    used_at: int  # the file's mtime, in nanoseconds


class Inventory:
    """Of every model's files. Whoever changes them holds the folder's lock, and begins with `refresh`."""

    def __init__(self, path: Path) -> None:
        self.entries: dict[str, FileUse] = {}
        self.total_bytes = 0
        self._path = path
        self._oldest: list[tuple[int, str]] = []  # a heap, in which what `entries` contradicts is passed over
        self._gone: set[str] = set()
        self._mark: int | None = None

    def refresh(self) -> None:
        """It lists the folder only if another process has changed that since `mark`."""
        if self._path.stat().st_mtime_ns != self._mark:
            names = set(os.listdir(self._path))  # noqa: PTH208
            for name in names ^ self.entries.keys():
                if _NAME.fullmatch(name):
                    self.look(name)

    def mark(self) -> None:
        """The time is finer than the kernel's own, so a change within the same tick shows too."""
        with suppress(OSError):
            os.utime(self._path, ns=(time.time_ns(),) * 2)
        self._mark = self._path.stat().st_mtime_ns

    def look(self, name: str) -> None:
        """Notes the file as it is now, or that it has gone."""
        self.total_bytes -= self.entries.pop(name, FileUse(0, 0)).size
        self._gone.add(name)
        with suppress(FileNotFoundError):
            if stat.S_ISREG((status := (self._path / name).stat()).st_mode):
                if status.st_mtime_ns > time.time_ns():  # from a wrong clock: it would never be the oldest
                    with suppress(OSError):
                        os.utime(self._path / name)
                    status = (self._path / name).stat()
                self.entries[name] = FileUse(status.st_size, status.st_mtime_ns)
                self.total_bytes += status.st_size
                self._gone.remove(name)
                heapq.heappush(self._oldest, (status.st_mtime_ns, name))
        if len(self._oldest) > 2 * len(self.entries):
            self._oldest = sorted((entry.used_at, each) for each, entry in self.entries.items())

    def take_gone(self) -> set[str]:
        gone, self._gone = self._gone, set()
        return gone

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)
        self.look(name)

    def evict(self, size: int, used_before: int, first: Collection[str] = ()) -> bool:
        """Frees `size` bytes from `first`, then from the least recently used. If it cannot, all stay."""
        chosen: dict[str, FileUse] = {}
        for name in first:
            if size > 0 and name in self.entries:
                chosen[name] = self.entries[name]
                size -= chosen[name].size
        while size > 0 and self._oldest and self._oldest[0][0] <= used_before:
            used_at, name = heapq.heappop(self._oldest)
            if name not in chosen and (entry := self.entries.get(name)) and entry.used_at == used_at:
                self.look(name)  # any engine may have read it since
                if self.entries.get(name, entry) == entry:
                    chosen[name] = entry
                    size -= entry.size
        for name in chosen:
            if size > 0:
                self.look(name)
            else:
                self.delete(name)
        return size <= 0
