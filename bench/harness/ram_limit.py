"""Holds a command's RAM down, its page cache included, with a control group of its own."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MOUNT = Path("/sys/fs/cgroup")


def own_group() -> Path:
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    groups = {controllers: path.lstrip("/") for _, controllers, path in lines}
    return MOUNT / "memory" / groups["memory"] if "memory" in groups else MOUNT / groups[""]


@contextmanager
def limited(parent: Path, size: int) -> Iterator[list[str]]:
    """The words to put before the command."""
    group = parent / f"expertd-bench-{os.getpid()}"
    try:
        try:
            group.mkdir()
            limit = "memory.limit_in_bytes" if (parent / "memory.limit_in_bytes").exists() else "memory.max"
            (group / limit).write_text(str(size))
        except OSError as error:
            sys.exit(
                f"RAM cannot be limited under {parent} ({error.strerror}): give --cgroup a control group "
                "that you may write to, and whose children get the memory controller."
            )
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        if group.exists():
            group.rmdir()
