"""The state folder: the keys at its root, and a locked folder for each running server."""

import itertools
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from expertd.engine.models.digests import weights_of
from expertd.engine.models.files import ModelFiles
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.files import lock, write_whole
from expertd.engine.system.paths import make_private_folder
from expertd.server.files import read_text

log = logging.getLogger(__name__)

ADMIN_KEY_FILE, API_KEY_FILE = "admin.key", "api.key"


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
    _write_once(path, line)
    return path.read_text().strip()


@contextmanager
def claim_folder(root: Path, fingerprint: str) -> Iterator[Path]:
    """The model's folder, or the next free one when other servers hold it. The lock ends with the process."""
    with ExitStack() as held:
        for number in itertools.count(1):
            folder = root / (fingerprint if number == 1 else f"{fingerprint}-{number}")
            try:
                make_private_folder(folder)
                held.enter_context(lock(folder / "lock", wait=False))
            except BlockingIOError:
                log.info("Another server uses %s, so this one keeps its own state beside it", folder)
                continue
            except OSError as error:
                log.warning(
                    "Cannot write to %s (%s): nothing will be saved. Set --state-dir.", root, error.strerror
                )
            break
        yield folder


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


def _key_in(path: Path, what: str) -> str:
    _write_once(path, secrets.token_urlsafe(32))
    if not (key := read_text(path, f"the {what}").strip()):
        raise UserError(f"{path} is empty: remove it to get a new {what}")
    return key


def _write_once(path: Path, line: str) -> None:
    if not os.path.lexists(path):
        make_private_folder(path.parent)
        with suppress(FileExistsError):  # another server was first
            write_whole(path, f"{line}\n".encode(), overwrite=False)
