"""Learns of writes into files from the kernel. Unlike a file's date, that leaves out a `touch`."""

import ctypes
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_IN_MODIFY = 2
_EVENT = struct.Struct("iIII")  # the watch, the mask, a cookie, and the length of a name, which is 0


class Writes:
    """It follows a file that is renamed. It sees nothing that is written through a mapping or by another
    machine, and nothing at all once the user's watches have run out.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        libc = ctypes.CDLL(None)
        self._fd = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches = {path: libc.inotify_add_watch(self._fd, bytes(path), _IN_MODIFY) for path in paths}
        self._written: set[Path] = set()

    def so_far(self) -> set[Path]:
        """The files that were written into or cut short. It does not block."""
        with suppress(OSError):  # there are no more events
            while True:
                events = _EVENT.iter_unpack(os.read(self._fd, 256 * _EVENT.size))
                hit = {watch for watch, mask, _, _ in events if mask & _IN_MODIFY}
                self._written |= {path for path, watch in self._watches.items() if watch in hit}
        return self._written

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd = -1
