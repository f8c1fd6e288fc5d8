"""For `expertd doctor`: the disk's speed, and what that will cost a model that is larger than RAM."""

import mmap
import os
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from expertd.engine.protocol.config import GIB, MIB
from expertd.engine.protocol.placement import DiskTier
from expertd.engine.system.files import open_direct

THREADS = 6  # as in native/cache/disk/reader.cpp
READ_BYTES = 2 * MIB  # about one matrix of an expert
READS = 32  # by each thread


def read_gibs(path: Path) -> float:
    """At random places, as the disk tier reads."""
    places = max(1, path.stat().st_size // READ_BYTES)

    def read_some(seed: int) -> int:
        offsets = (READ_BYTES * place for place in random.Random(seed).choices(range(places), k=READS))
        return sum(os.preadv(file, [buffers[seed]], offset) for offset in offsets)

    buffers = [mmap.mmap(-1, READ_BYTES, mmap.MAP_SHARED | mmap.MAP_POPULATE) for _ in range(THREADS)]
    file, start = open_direct(path), time.perf_counter()
    try:
        with ThreadPoolExecutor(THREADS) as threads:
            return sum(threads.map(read_some, range(THREADS))) / GIB / (time.perf_counter() - start)
    finally:
        os.close(file)


def expectations(tier: DiskTier, cache_bytes: int, gibs: float) -> Iterator[str]:
    missing = max(0, tier.experts - tier.room - cache_bytes)
    seconds = missing / GIB / gibs
    yield f"It reads {gibs:.2f} GiB/s."
    if not missing:
        yield "The RAM and the cache hold all the experts between them, so few are read twice."
        return
    yield f"{missing // MIB} MiB of the experts are only on disk at any one time."
    yield (
        f"A token would wait {1000 * seconds * tier.per_token / tier.experts:.3g} ms for them if all experts "
        "were used alike. Real replies return to the same experts, and wait less."
    )
    yield f"Each chunk of a long prompt takes at least {seconds:.3g} s."
