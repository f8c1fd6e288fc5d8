"""Times the CPU's job against ggml's graph, side by side, on experts that are not in the processor's cache.

Both use the instruction sets of the CPU backend, so EXPERTD_LIB_DIR can name a build with fewer.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from bench.harness.report import print_columns, print_row
from bench.models.expert_graph import Experts, Graph, Layer, call, thread_pool
from expertd.engine.protocol.config import GIB, MIB
from expertd.engine.system import host

TYPES = ["MXFP4", "IQ4_NL", "IQ4_XS", "IQ3_XXS", "IQ3_S", "IQ2_S", "Q4_K", "Q5_K", "Q6_K", "Q5_1", "Q8_0"]
SHAPES = {"2880": (2880, 2880), "640": (2560, 640)}  # width and neurons, of gpt-oss and of Qwen3.8-Flash-Next
CASES = ["1x1", "2x1", "4x1", "2x2", "2x4", "2x8", "2x24"]
BURST_SECONDS = 0.015
SETTLE_SECONDS = 0.012  # for which ggml's threads spin after a graph


def experts_of(kind: str, width: int, neurons: int) -> Experts:
    """A width is cut to whole blocks. A narrow expert keeps its neurons, and gets IQ4_NL for them."""
    block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    if width % block:
        width = neurons = width // block * block
    size = max(8 * host.last_level_cache(), 256 * MIB)
    count = max(8, size * block // (3 * width * neurons * block_bytes))
    return Experts(kind, "IQ4_NL" if neurons % block else kind, width, neurons, count)


def seconds_each(graph: Graph, ids: Iterator[int], compute: Callable[[], object]) -> float:
    """The mean over a burst, as in a step. The first wakes the threads, and does not count."""
    times: list[float] = []
    while sum(times[1:]) < BURST_SECONDS:
        graph.ids[:] = list(itertools.islice(ids, graph.ids.shape[1]))
        start = time.perf_counter()
        compute()
        times.append(time.perf_counter() - start)
    return sum(times[1:]) / len(times[1:])


def compare(layer: Layer, pool: int, case: str, threads: int, rounds: int) -> tuple[float, float]:
    """The job's speed over ggml's, and its GiB/s."""
    n_experts, n_rows = map(int, case.split("x"))
    graph, ids = layer.graph(n_rows, n_experts), itertools.cycle(range(layer.experts.count))
    pairs = []
    for _ in range(rounds):
        ours = seconds_each(graph, ids, lambda: graph.by_job(pool, threads))
        call("expertd_pool_rest", pool)
        pairs.append((seconds_each(graph, ids, lambda: graph.by_ggml(threads)), ours))
        time.sleep(SETTLE_SECONDS)
    gib = n_experts * layer.expert_bytes / GIB
    return median(theirs / ours for theirs, ours in pairs), gib / median(ours for _, ours in pairs)


def read_gibs(layer: Layer, threads: int) -> float:
    """A plain read of the same weights. The best of several, since it stands for the limit."""
    parts = [
        part
        for matrix in layer.matrices
        for part in np.array_split(matrix[: matrix.size // 8 * 8].view(np.uint64), threads)
    ]
    times = []
    with ThreadPoolExecutor(threads) as readers:
        for _ in range(7):
            start = time.perf_counter()
            list(readers.map(np.bitwise_or.reduce, parts))
            times.append(time.perf_counter() - start)
    return sum(part.nbytes for part in parts) / GIB / min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--types", nargs="+", default=TYPES, choices=[t.name for t in GGMLQuantizationType], metavar="TYPE"
    )
    parser.add_argument(
        "--shapes", nargs="+", default=list(SHAPES), choices=SHAPES, help="by an expert's neurons"
    )
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="EXPERTSxROWS")
    parser.add_argument("-t", "--threads", type=int, default=host.cores())
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(f"CPU, {args.threads} threads: the job's speed over ggml's, for so many experts x rows each.\n")
    print_columns("Type", "Neurons", *args.cases, f"GiB/s at {args.cases[0]}", "A plain read")
    for kind, shape in itertools.product(args.types, args.shapes):
        with closing(Layer(experts_of(kind, *SHAPES[shape]))) as layer, thread_pool() as pool:
            results = [compare(layer, pool, case, args.threads, args.rounds) for case in args.cases]
            speeds = results[0][1], read_gibs(layer, args.threads)
        print_row(kind, shape, *(f"{ratio:.2f}" for ratio, _ in results), *(f"{each:.1f}" for each in speeds))


if __name__ == "__main__":
    main()
