"""The folder of saved conversations. The engines of several models may share it, and its bound."""

import errno
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.files import lock, open_file, publish
from expertd.engine.system.paths import make_private_folder
from expertd.engine.worker.batching.conversations import Parked, State
from expertd.engine.worker.saving import file_format
from expertd.engine.worker.saving.file_format import DamagedFile, Saved, StaleFile
from expertd.engine.worker.saving.identity import Identity
from expertd.engine.worker.saving.inventory import Inventory

log = logging.getLogger(__name__)

LOCK, PARTIAL = "conversations.lock", "conversation.partial"
_FULL = (errno.ENOSPC, errno.EDQUOT)
SMALL_BYTES = MIB  # a smaller file that replaces none is not synced, which would take longer than its write
ATTEMPTS = 3  # on a full disk: another program may be taking all that is freed

T = TypeVar("T")


def make_folder(path: Path) -> None:
    try:
        make_private_folder(path)
    except OSError as error:
        if error.errno not in _FULL:  # a full disk loses only the saving
            raise UserError(
                f"cannot make the folder {path} ({error.strerror}): give --slot-save-path another"
            ) from None


class SaveFolder:
    """All of its methods wait for the disk."""

    def __init__(self, path: Path, max_bytes: int, identity: Identity) -> None:
        self.path, self.max_bytes, self._identity = path, max_bytes, identity
        self._inventory = Inventory(path)
        self._since_ns: dict[str, int] = {}  # by each identity that it reads: older files are not trusted
        for each in filter(None, (identity, identity.undrafted)):
            self._since_ns |= {each.old_name or each.name: each.since_ns, each.name: 0}

    def scan(self) -> list[Saved]:
        """This engine's files. It also clears up after a kill, and applies a bound that was lowered."""
        inventory, identities = self._inventory, tuple(self._since_ns)
        with suppress(OSError), self._locked(wait=False):  # whoever holds the lock does the same
            inventory.evict(inventory.total_bytes - self.max_bytes, time.time_ns())
        try:
            inventory.refresh()
        except OSError as error:
            log.warning("The conversations in %s cannot be listed (%s).", self.path, error.strerror)
            return []
        models = tuple(each.partition("-")[0] for each in identities)
        names = [each for each in inventory.entries if each.startswith(models)]
        ours = [each for each in names if each.startswith(identities)]
        current = [
            each for each in ours if inventory.entries[each].used_at >= self._since_ns[_identity_of(each)]
        ]
        self._say_skipped(len(names) - len(ours), "they are from other settings")
        self._say_skipped(
            len(ours) - len(current),
            "an earlier expertd saved them, and the model's file may have changed since. "
            "If it was only moved or copied, `touch` them and restart",
        )
        return [saved for each in current if (saved := self._outline(each))]

    def has(self, name: str) -> bool:
        return os.access(self.path / name, os.R_OK)

    def read(self, name: str) -> Parked | None:
        """None for a file that has gone, or cannot be used."""
        identity = _identity_of(name)
        as_parts = identity not in (self._identity.name, self._identity.old_name)
        if parked := self._read(name, lambda file: file_format.read_whole(file, identity, as_parts=as_parts)):
            with suppress(OSError):
                os.utime(self.path / name)  # the bound deletes the least recently used
        return parked

    def write(self, parked: Parked, replaced: Collection[str]) -> tuple[Saved, set[str]]:
        """Returns the new file, and the names of those that have gone since the last. Raises OSError.

        The `replaced` files stay until the new one is whole, unless there is no room for both.
        No file that was used later than this conversation makes room for it.
        """
        pieces, inventory = file_format.encode(parked, self._identity.name), self._inventory
        name = f"{self._identity.name}-{hashlib.sha256(pieces[1]).hexdigest()[:16]}.conversation"
        if (size := sum(map(len, pieces))) > self.max_bytes:
            raise OSError(errno.EFBIG, f"it takes {size / MIB:,.0f} MiB, which is more than --slot-save-mib")
        make_folder(self.path)
        with self._locked():
            if not inventory.evict(inventory.total_bytes + size - self.max_bytes, parked.used_at, replaced):
                raise OSError(errno.ENOSPC, "newer ones fill --slot-save-mib")
            for attempts_left in reversed(range(ATTEMPTS)):
                try:
                    self._write(name, pieces, parked.used_at, sync=bool(replaced) or size >= SMALL_BYTES)
                    break
                except OSError as error:
                    if error.errno not in _FULL or not attempts_left:
                        raise
                    lacking = size - shutil.disk_usage(self.path).free  # which knows of no quota
                    if not inventory.evict(lacking if lacking > 0 else size, parked.used_at, replaced):
                        raise
            for old in set(replaced) - {name}:
                inventory.delete(old)
            return file_format.outline(parked, name, size), inventory.take_gone()

    def _say_skipped(self, count: int, why: str) -> None:
        if count:
            log.warning("Skipped %d of the conversations in %s: %s.", count, self.path, why)

    def _write(self, name: str, pieces: list[bytes | State], used_at: int, *, sync: bool) -> None:
        try:
            with open_file(self.path / PARTIAL, "xb") as file:
                file.writelines(pieces)
                file.flush()
                os.utime(file.fileno(), ns=(used_at, used_at))
                publish(self.path / PARTIAL, self.path / name, sync=sync)
                if sync:
                    _uncache(file)
        finally:
            (self.path / PARTIAL).unlink(missing_ok=True)
        self._inventory.look(name)

    def _outline(self, name: str) -> Saved | None:
        return self._read(name, lambda file: file_format.read_outline(file, _identity_of(name), name))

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
    def _locked(self, wait: bool = True) -> Iterator[None]:
        """One engine writes at a time. So the bound holds, and a partial file is always a dead one's."""
        with lock(self.path / LOCK, wait=wait):
            (self.path / PARTIAL).unlink(missing_ok=True)
            self._inventory.refresh()
            try:
                yield
            finally:
                self._inventory.mark()


def _identity_of(name: str) -> str:
    """Which the file's header must have too."""
    return name.rpartition("-")[0]


def _uncache(file: BinaryIO) -> None:
    """Or these gigabytes would push a mapped model's experts out of RAM."""
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
