"""Times a start with the model's file out of RAM, beside the disk's speed at reading that same file.

It drops only that file from the page cache. No other program may have it mapped.
"""

import argparse
import mmap
import os
import re
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from bench.harness.report import print_columns, print_row
from bench.harness.servers import serve
from expertd.engine.models.files import resolve
from expertd.engine.protocol.config import GIB, MIB

TARGET = 0.8  # of the disk's speed
BLOCK_BYTES = 4 * MIB
READERS = 16


def evict(paths: tuple[Path, ...]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # a page that has yet to be written would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_directly(path: Path, reader: int) -> None:
    with (
        os.fdopen(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb") as file,
        mmap.mmap(-1, BLOCK_BYTES) as block,
    ):
        for at in range(reader * BLOCK_BYTES, path.stat().st_size, READERS * BLOCK_BYTES):
            os.preadv(file.fileno(), [block], at)


def disk_seconds(paths: tuple[Path, ...]) -> float:
    """Large reads, many at once, that pass the page cache by: the most that a disk gives."""
    began = time.monotonic()
    with ThreadPoolExecutor(READERS) as threads:
        for path in paths:
            list(threads.map(partial(read_directly, path), range(READERS)))
    return time.monotonic() - began


def start(model: Path, flags: list[str]) -> tuple[float, float]:
    """Seconds in all, and the GiB a second at which the server says that it read the model."""
    began = time.monotonic()
    with serve(model, *flags) as server:
        seconds = time.monotonic() - began
        reading = re.search(r"Reading the model: .* in .* at ([\d.]+) GiB/s", server.log())
    return seconds, float(reading[1]) if reading else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="as for expertd serve; it must fit in RAM")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--flags", default="", help="for the server, as --flags='--device emulated'")
    args = parser.parse_args()
    paths, flags = resolve(args.model).paths, shlex.split(args.flags)
    gib = sum(path.stat().st_size for path in paths) / GIB
    start(paths[0], flags)  # only the very first start hashes the file

    print(f"The model has {gib:.2f} GiB.\n")
    print_columns("The disk, GiB/s", "The server's reading, GiB/s", "Cold start, s", "Warm start, s")
    ratios = []
    for _ in range(args.rounds):
        evict(paths)
        disk_gibs = gib / disk_seconds(paths)
        (cold, gibs), (warm, _) = start(paths[0], flags), start(paths[0], flags)
        if not gibs:
            sys.exit("The server had next to nothing to read: give a larger model, which no server maps.")
        ratios.append(gibs / disk_gibs)
        print_row(*(f"{each:.2f}" for each in (disk_gibs, gibs, cold, warm)))
    print(f"\nThe file came in at {median(ratios):.0%} of the disk's speed. The target is {TARGET:.0%}.")
    sys.exit(median(ratios) < TARGET)


if __name__ == "__main__":
    main()
