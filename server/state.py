"""The state folder: the keys at its root, and a locked folder for each running server.

Both are put back if they are deleted while the server runs.
"""

import fcntl
import itertools
import logging
import os
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from expertd.engine.models.digests import weights_of
from expertd.engine.models.files import ModelFiles
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.paths import make_private_folder
from expertd.server.files import read_text

log = logging.getLogger(__name__)

CHECK_SECONDS = 0.5
ADMIN_KEY_FILE, API_KEY_FILE = "admin.key", "api.key"


class _FolderLock:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file: TextIO | None = None
        self._is_shared = False

    def take(self) -> None:
        """Raises BlockingIOError if another server has it, and OSError if it cannot be made."""
        make_private_folder(self.folder)
        file = open(self.folder / "lock", "a", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            file.close()
            raise
        self.close()
        self._file, self._is_shared = file, False

    def renew(self) -> None:
        """A lock on a file that was deleted or moved keeps nobody out."""
        with suppress(FileNotFoundError):
            if self._file and os.path.samestat(os.fstat(self._file.fileno()), (self.folder / "lock").stat()):
                return
        was_held = self._file is not None
        try:
            self.take()
        except BlockingIOError:
            if not self._is_shared:
                log.warning(
                    "Another server has taken %s: restart one, so that each has its own.", self.folder
                )
            self._is_shared = True
        else:
            if was_held:
                log.warning("%s was deleted or moved. It has been made and locked again.", self.folder)

    def close(self) -> None:
        if self._file:
            self._file.close()


def identify(root: Path, files: ModelFiles, *, serving: bool = False) -> ModelFiles:
    """The files, with the fingerprint that their state has in this folder. It may read all of them.

    Earlier versions named state after the sample, so the first weights to be served with a sample keep it.
    """
    record = root / f"{files.fingerprint}.weights"
    if not (serving or os.path.lexists(record)):
        return files
    weights, first = weights_of(files.paths), None
    if not os.path.lexists(root / weights):
        try:
            first = first_written(record, weights)
        except (OSError, ValueError):
            first = None if os.path.lexists(record) else weights  # a folder that can only be read
    return replace(files, fingerprint=files.fingerprint if first == weights else weights, weights=weights)


def first_written(path: Path, line: str) -> str:
    """The file's line, which is this one unless there is a file already. Raises OSError and ValueError."""
    _write_key(path, line)
    return path.read_text().strip()


@contextmanager
def claim_folder(root: Path, fingerprint: str) -> Iterator[Path]:
    """The model's folder, or the next free one when other servers hold it. The lock ends with the process."""
    for number in itertools.count(1):
        lock = _FolderLock(root / (fingerprint if number == 1 else f"{fingerprint}-{number}"))
        try:
            lock.take()
        except BlockingIOError:
            log.info("Another server uses %s, so this one keeps its own state beside it", lock.folder)
            continue
        except OSError as error:
            log.warning(
                "Cannot write to %s (%s): nothing will be saved. Set --state-dir.", root, error.strerror
            )
        break
    with closing(lock), repeating(lock.renew):
        yield lock.folder


def admin_key(root: Path) -> str:
    """The key in the state folder, made on first use."""
    path = root / ADMIN_KEY_FILE
    try:
        return _key_in(path, "admin key")
    except OSError as error:
        log.warning("Cannot write %s (%s): give --admin-key to use the admin routes.", path, error.strerror)
        return secrets.token_urlsafe(32)


def api_key(root: Path) -> str:
    """Like `admin_key`, but a server that no client could use does not start."""
    path = root / API_KEY_FILE
    try:
        return _key_in(path, "API key")
    except OSError as error:
        fix = "give --api-key or another --state-dir, or --no-api-key to let anyone in"
        raise UserError(f"cannot write a new API key to {path} ({error.strerror}): {fix}") from None


@contextmanager
def keeping(path: Path, key: str) -> Iterator[str]:
    """Without the file, nobody could learn the key that this server still wants."""

    def put_back() -> None:
        if _write_key(path, key):
            log.warning("%s was missing, and has been written again. To change the key, stop first.", path)

    with repeating(put_back):
        yield key


def _key_in(path: Path, what: str) -> str:
    _write_key(path, secrets.token_urlsafe(32))
    if not (key := read_text(path, f"the {what}").strip()):
        raise UserError(f"{path} is empty: remove it to get a new {what}")
    return key


def _write_key(path: Path, key: str) -> bool:
    """False if there is one already."""
    if not os.path.lexists(path):
        make_private_folder(path.parent)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:  # mode 0600
            print(key, file=file, flush=True)
            os.fsync(file.fileno())
            with suppress(FileExistsError):  # another server was first
                os.link(file.name, path)
                return True
    return False


@contextmanager
def repeating(repair: Callable[[], None], seconds: float = CHECK_SECONDS) -> Iterator[None]:
    """On a thread, since a disk can be slow. Those who write to a broken one report it."""
    done = threading.Event()

    def run() -> None:
        while not done.wait(seconds):
            with suppress(OSError):
                repair()

    (thread := threading.Thread(target=run, name="state-folder", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
