"""Locking and publishing files that several processes share."""

import fcntl
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal

PRIVATE, SHARED = 0o600, 0o666  # modes, before the umask


def open_file(path: Path, how: Literal["ab", "xb"], mode: int = PRIVATE) -> BinaryIO:
    """Never through a symbolic link."""
    return open(path, how, opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, mode))


def lock(path: Path, *, wait: bool = True, mode: int = PRIVATE) -> BinaryIO:
    """Held until the file is closed or its process ends. Without `wait`, it may raise BlockingIOError."""
    file = open_file(path, "ab", mode)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        file.close()
        raise
    return file


def publish(partial: Path, target: Path, *, sync: bool = True, overwrite: bool = True) -> None:
    """Names a finished file. With `sync`, not even a power cut leaves part of one under that name.

    Without `overwrite`, it may raise FileExistsError.
    """
    if sync:
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
    (os.replace if overwrite else os.link)(partial, target)


def write_whole(
    path: Path, data: bytes, *, mode: int = PRIVATE, overwrite: bool = True, scratch: Path | None = None
) -> None:
    """The file appears whole or not at all. Until then it is in `scratch`, or else beside its place."""
    partial = (scratch or path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        with open_file(partial, "xb", mode) as file:
            file.write(data)
        publish(partial, path, overwrite=overwrite)
    finally:
        partial.unlink(missing_ok=True)


def open_direct(path: Path) -> int:
    """For reads of whole pages that pass the page cache by, where the file system can do that."""
    file = os.open(path, os.O_RDONLY)
    with suppress(OSError):
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
    return file
