"""The folder of saved conversations. The engines of several models may share it, and its bound."""

import errno
import fcntl
import hashlib
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.paths import make_private_folder
from expertd.engine.worker.batching.conversations import Parked
from expertd.engine.worker.saving import file_format
from expertd.engine.worker.saving.file_format import DamagedFile, Saved, StaleFile

log = logging.getLogger(__name__)

LOCK, PARTIAL = "conversations.lock", "conversation.partial"
_NAME = re.compile(
    r"([0-9a-f]{16}-){2}[0-9a-f]{16}\.conversation"
)  # no other file is read, counted or deleted

T = TypeVar("T")


def make_folder(path: Path) -> None:
    try:
        make_private_folder(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a full disk loses only the saving
            raise UserError(
                f"cannot make the folder {path} ({error.strerror}): give --slot-save-path another"
            ) from None


class SaveFolder:
    """All of its methods wait for the disk."""

    def __init__(self, path: Path, max_bytes: int, identity: str) -> None:
        """`identity` is the model's fingerprint, a hyphen, and a digest of its settings."""
        self.path, self.max_bytes, self._identity = path, max_bytes, identity

    def scan(self) -> list[Saved]:
        """This engine's files. It also clears up after a kill, and applies a bound that was lowered."""
        with suppress(OSError), self._locked(fcntl.LOCK_NB):  # whoever holds the lock does the same
            self._make_room(0, ())
        try:
            names = [name for name in self._sizes() if name.startswith(self._identity.partition("-")[0])]
        except OSError as error:
            log.warning("The conversations in %s cannot be listed (%s).", self.path, error.strerror)
            return []
        ours = [name for name in names if name.startswith(self._identity)]
        if stale := len(names) - len(ours):
            log.warning(
                "Skipped %d of the conversations in %s: they are from other settings.", stale, self.path
            )
        return [saved for name in ours if (saved := self._outline(name))]

    def has(self, name: str) -> bool:
        return os.access(self.path / name, os.R_OK)

    def read(self, name: str) -> Parked | None:
        """None for a file that has gone, or cannot be used."""
        if parked := self._read(name, lambda file: file_format.read_whole(file, self._identity)):
            with suppress(OSError):
                os.utime(self.path / name)  # the bound deletes the least recently used
        return parked

    def write(self, parked: Parked, replaced: Collection[str]) -> tuple[Saved, set[str]]:
        """Returns the new file, and the names that the folder then has. Raises OSError.

        The `replaced` files stay until the new one is whole, unless the bound has no room for both.
        """
        pieces = file_format.encode(parked, self._identity)
        name = f"{self._identity}-{hashlib.sha256(pieces[1]).hexdigest()[:16]}.conversation"
        if (size := sum(map(len, pieces))) > self.max_bytes:
            raise OSError(errno.EFBIG, f"it takes {size / MIB:,.0f} MiB, which is more than --slot-save-mib")
        make_folder(self.path)
        with self._locked():
            self._make_room(size, replaced)
            try:
                with open(self.path / PARTIAL, "xb", opener=_private) as file:
                    file.writelines(pieces)
                    file.flush()
                    os.fsync(file.fileno())
                    _uncache(file)
                (self.path / PARTIAL).replace(self.path / name)
            finally:
                (self.path / PARTIAL).unlink(missing_ok=True)
            for old in set(replaced) - {name}:
                (self.path / old).unlink(missing_ok=True)
            return file_format.outline(parked, name, size), set(self._sizes())

    def _outline(self, name: str) -> Saved | None:
        return self._read(name, lambda file: file_format.read_outline(file, self._identity, name))

    def _read(self, name: str, reader: Callable[[BinaryIO], T]) -> T | None:
        path = self.path / name
        try:
            with path.open("rb") as file:
                found = reader(file)
                _uncache(file)
                return found
        except FileNotFoundError:
            log.debug("%s has gone", path)  # another engine needed the room
        except OSError as error:
            log.warning("%s is skipped: it cannot be read (%s).", path, error.strerror)
        except StaleFile as error:
            log.warning("%s is skipped: %s.", path, error)
        except DamagedFile as error:
            log.warning("%s is skipped and deleted: %s.", path, error)
            with suppress(OSError):
                path.unlink()
        return None

    @contextmanager
    def _locked(self, flags: int = 0) -> Iterator[None]:
        """One engine writes at a time. So the bound holds, and a partial file is always a dead one's."""
        with open(self.path / LOCK, "ab", opener=_private) as file:
            fcntl.flock(file, fcntl.LOCK_EX | flags)
            (self.path / PARTIAL).unlink(missing_ok=True)
            yield

    def _make_room(self, size: int, replaced: Collection[str]) -> None:
        sizes = self._sizes()
        excess = sum(sizes.values()) + size - self.max_bytes
        for name in sorted(sizes, key=lambda name: name not in replaced):
            if excess > 0:
                (self.path / name).unlink(missing_ok=True)
                excess -= sizes[name]

    def _sizes(self) -> dict[str, int]:
        """Of every model's files, the least recently used first."""
        stats = {}
        for path in self.path.iterdir():
            if _NAME.fullmatch(path.name) and path.is_file():
                with suppress(FileNotFoundError):
                    stats[path.name] = path.stat()
        return {name: stats[name].st_size for name in sorted(stats, key=lambda name: stats[name].st_mtime_ns)}


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _uncache(file: BinaryIO) -> None:
    """Or these gigabytes would push a mapped model's experts out of RAM."""
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
