"""Making large files in a cache that several processes share."""

import shutil
import sys
from pathlib import Path
from typing import BinaryIO, NoReturn

from tqdm import tqdm

from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.files import SHARED, lock


def wait_for_lock(path: Path, activity: str) -> BinaryIO:
    """Takes the lock, and says so if it has to wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return lock(path, wait=False, mode=SHARED)
    except BlockingIOError:
        print(f"Waiting for another process that is {activity}", file=sys.stderr, flush=True)
        return lock(path, mode=SHARED)


def progress_bar(label: str, total: int, unit: str, initial: int = 0) -> "tqdm[NoReturn]":
    interval_s = 0.1 if sys.stderr.isatty() else 5  # a log keeps every update
    return tqdm(
        desc=label, total=total, initial=initial, unit=unit, unit_scale=unit == "B", mininterval=interval_s
    )


def require_space(folder: Path, needed_bytes: int, variable: str) -> None:
    """`variable` is the environment variable that moves `folder`."""
    free = shutil.disk_usage(folder).free
    if free < needed_bytes:
        raise UserError(
            f"not enough disk space in {folder} ({needed_bytes / MIB:,.0f} MiB needed, "
            f"{free / MIB:,.0f} free): free some, or set {variable} to a folder on another disk"
        )
