"""Times the wheel's libraries against the installed ones, which are built for this processor.

The two take turns on one thread. The figures are medians of CPU time, so a busy machine changes them little.
"""

import argparse
import itertools
import multiprocessing
import os
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from statistics import median

from bench.cpu_job import SHAPES, experts_of
from bench.harness.report import conclude, print_check, print_columns
from bench.harness.servers import NO_DRAFTS, ROOT, Server, serve
from bench.models.expert_graph import Layer, thread_pool
from expertd.engine.models.files import STARTER
from expertd.engine.system.paths import library_dir

LIMIT = 1.03
JOBS, EXPERTS = 100, 4  # in a turn, and in a job
TOKENS = 64  # in a turn: Linux counts another process's time in hundredths of a second
_layer = cache(lambda kind: Layer(experts_of(kind, *SHAPES["640"])))


def use(libraries: Path) -> None:
    os.environ["EXPERTD_LIB_DIR"] = str(libraries)


def job_seconds(kind: str, rows: int) -> float:
    layer = _layer(kind)
    graph, ids = layer.graph(rows, EXPERTS), itertools.cycle(range(layer.experts.count))
    with thread_pool() as pool:
        start = time.process_time()
        for _ in range(JOBS):
            graph.ids[:] = list(itertools.islice(ids, EXPERTS))
            graph.by_job(pool, 1)
        return (time.process_time() - start) / JOBS


def token_seconds(server: Server) -> float:
    request = {"prompt": "Once upon a time", "n_predict": TOKENS, "temperature": 0, "ignore_eos": True}
    start = server.cpu_seconds()
    server.post("/completion", request)
    return (server.cpu_seconds() - start) / TOKENS


def compare(name: str, sides: Sequence[Callable[[], float]], rounds: int) -> bool:
    """The first round warms up, and each side goes first in every other round."""
    native, portable = sides
    pairs = [(native(), portable()) if n % 2 else (portable(), native())[::-1] for n in range(rounds + 1)][1:]
    ratio = median(theirs / ours for ours, theirs in pairs)
    times = (f"{1000 * median(side):.2f}" for side in zip(*pairs, strict=True))
    return print_check(name, *times, f"{ratio:.3f}", met=ratio <= LIMIT)


def checks(builds: Sequence[Path], types: Sequence[str], rounds: int) -> Iterator[bool]:
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        children = [stack.enter_context(ProcessPoolExecutor(1, spawn, use, (build,))) for build in builds]

        def in_child(child: ProcessPoolExecutor, kind: str, rows: int) -> float:
            return child.submit(job_seconds, kind, rows).result()

        for kind, rows in itertools.product(types, (1, 4)):
            sides = [partial(in_child, child, kind, rows) for child in children]
            yield compare(f"The job, {kind}, {EXPERTS}x{rows}", sides, rounds)
    with ExitStack() as stack:
        flags = ("--device", "cpu", "-t", 1, "-c", 512, *NO_DRAFTS)
        servers = [
            stack.enter_context(serve(STARTER, *flags, env={"EXPERTD_LIB_DIR": str(build)}))
            for build in builds
        ]
        yield compare("A token of the starter", [partial(token_seconds, each) for each in servers], rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, default=ROOT / "dist" / "wheels", help="of this same commit")
    parser.add_argument("--types", nargs="+", default=["MXFP4", "Q4_K", "IQ3_XXS"], metavar="TYPE")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    if not (wheel := next(args.wheels.glob("expertd-*.whl"), None)):
        parser.error(f"{args.wheels} has no wheel of expertd: run `make wheels BACKENDS=cpu`")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as files:
        files.extractall(folder)
        print_columns("CPU, one thread", "Native, ms", "Portable, ms", "Ratio", f"At most {LIMIT}")
        conclude(checks([library_dir(), Path(folder, "expertd", "lib")], args.types, args.rounds))


if __name__ == "__main__":
    main()
