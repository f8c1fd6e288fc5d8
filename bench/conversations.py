"""What remembered conversations cost a request, a stop and a start, as their number grows.

It runs the real scheduler, pool and folder with no model, whose states are 2 KiB of zeros, under a cap of
1 GB. The conversations have one owner and one system prompt, which is the hardest case to index.
"""

import argparse
import random
import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.harness.report import print_columns, print_row
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.messages import Generate, Submit, Token
from expertd.engine.worker.batching.conversations import State
from expertd.engine.worker.batching.pool import Pool
from expertd.engine.worker.batching.scheduler import Scheduler
from expertd.engine.worker.saving.archive import Archive
from expertd.engine.worker.saving.folder import SaveFolder
from expertd.engine.worker.saving.identity import Identity

CAP_BYTES = 10**9
STATE_BYTES, VOCABULARY, SYSTEM_TOKENS, OWN_TOKENS = 2048, 1000, 40, 40
ALL_SAVED = 30000  # a stop has the time for this many
TIMED = 200  # requests
REQUEST_GROWTH = 2  # from the fewest conversations to the most
SAVE_GROWTH = 2  # of the CPU's time for each conversation


class NoModel:
    needs_checkpoints = False

    def shortest(self, sequence: int) -> int:
        return 0

    def cut(self, sequence: int, length: int) -> bool:
        return True

    def clear(self, sequence: int) -> None: ...

    def share(self, source: int, target: int) -> None: ...

    def size(self, sequence: int, *, partial: bool) -> int:
        return STATE_BYTES

    def save(self, sequence: int, *, partial: bool) -> State:
        return State(STATE_BYTES)

    def restore(self, sequence: int, state: State, *, partial: bool) -> bool:
        return True


class Measurement(NamedTuple):
    """Seconds of CPU, but for `stop_wall`."""

    request: float
    stop: float
    stop_wall: float
    saved: int
    start: float
    request_on_disk: float


class Served:
    def __init__(self, path: Path, seed: int) -> None:
        pool, self._rng = Pool(NoModel(), 4, 4096, CAP_BYTES), random.Random(seed)
        self.archive = Archive(pool, SaveFolder(path, CAP_BYTES, Identity(f"{0:016}-{0:016}")), 60)
        self._scheduler = Scheduler(pool, 512, VOCABULARY, frozenset(), disk=self.archive)

    def ask(self) -> float:
        prompt = [*range(SYSTEM_TOKENS), *self._rng.choices(range(VOCABULARY), k=OWN_TOKENS)]
        scheduler, began = self._scheduler, time.process_time()
        scheduler.add(Submit(0, Generate(prompt, 1), 0.0))
        while scheduler.waiting or scheduler.running:
            if batch := scheduler.schedule(1):
                scheduler.deliver(batch, [[Token(1)]], CacheStats(), 0)
            else:
                time.sleep(0.001)  # for a file
        scheduler.take_events()
        self.archive.save_next(2)  # it looks at each, but leaves all of the saving to the stop
        return time.process_time() - began


def measure(count: int) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        served = Served(path := Path(folder), 1)
        request = median([served.ask() for _ in range(count)][-TIMED:])
        began, began_wall = time.process_time(), time.monotonic()
        served.archive.close()
        stop, stop_wall = time.process_time() - began, time.monotonic() - began_wall
        saved, began = len(list(path.glob("*.conversation"))), time.process_time()
        served = Served(path, 2)
        start = time.process_time() - began
        return Measurement(request, stop, stop_wall, saved, start, median(served.ask() for _ in range(TIMED)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[500, 5000, 50000])
    counts = sorted(parser.parse_args().counts)
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    print("On the CPU, with no model. Times are of the CPU, but for the stop's.\n")
    print_columns(
        "Conversations", "A request", "Stop", "Each save", "Saved", "Start", "A request after it", "Peak"
    )
    results = []
    for count in counts:
        results.append(costs := measure(count))
        print_row(
            f"{count:,}",
            f"{costs.request * 1e3:.2f} ms",
            f"{costs.stop_wall:.1f} s",
            f"{costs.stop / costs.saved * 1e3:.2f} ms",
            f"{costs.saved:,}",
            f"{costs.start:.1f} s",
            f"{costs.request_on_disk * 1e3:.2f} ms",
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / MIB:.0f} MiB",
        )
    few, many = results[0], results[-1]
    met = (
        many.request <= REQUEST_GROWTH * few.request
        and many.request_on_disk <= REQUEST_GROWTH * few.request_on_disk
        and all(
            each.saved == count for each, count in zip(results, counts, strict=True) if count <= ALL_SAVED
        )
        and many.stop / many.saved <= SAVE_GROWTH * few.stop / few.saved
    )
    print("\nThe targets are", "met." if met else "missed.")
    sys.exit(not met)


if __name__ == "__main__":
    main()
