"""Checks prompts of each size against a run with no cache, while memory moves on the device."""

import argparse
import math
import multiprocessing
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench.agreement import Reply, ask, differences
from bench.gpu.live_check import FIT_TARGET_MIB, spare_mib
from bench.gpu.reference import add_reference, find_reference
from bench.harness.rig import add_arguments, find_rig, print_columns, print_row
from bench.harness.servers import Server, serve
from bench.turns.workloads import long_prompt
from expertd.engine.protocol.config import MIB
from expertd.engine.worker.batching.pool import IDLE_STEPS

LENGTHS = (31, 32, 33, 100, 600, 3000)
LAST_TOKENS = 40  # of the longest prompt, sent once the rest has left the device
SMALL_STEPS = ("--kv-step", 256, "--min-ubatch-size", 64)
COUNTED = ("expertd_prefill_cpu_bytes_total", "expertd_upload_pipelined_bytes_total")

Prompts = dict[str, list[int]]


def tokenize(model: Path, lengths: list[int]) -> Prompts:
    from expertd.engine.text.vocabulary import Vocabulary

    vocabulary, more = Vocabulary(model), max(lengths) + LAST_TOKENS
    texts = {length: vocabulary.tokenize(long_prompt(at, 8 * more)) for at, length in enumerate(lengths)}
    prompts = {str(length): text[:length] for length, text in texts.items()}
    return prompts | {f"{LAST_TOKENS} more, after a time in RAM": texts[max(lengths)][:more]}


def play(server: Server, prompts: Prompts) -> Iterator[Reply | None]:
    """None stands for a reply that is long enough for the others to be parked."""
    *first, last = prompts.values()
    yield from (ask(server, prompt) for prompt in first)
    request = {"prompt": "Go on.", "max_tokens": IDLE_STEPS + 20, "ignore_eos": True}
    server.http.post("/v1/completions", json=request).raise_for_status()
    yield None
    yield ask(server, last)


def check(server: Server, prompts: Prompts, expected: list[Reply], tolerance: float) -> bool:
    print_columns(
        *("Tokens", "Mean difference", "On the CPU, MiB", "Pipelined, MiB"),
        *("Moves", "KV cache after, tokens", "Cache after, MiB"),
    )
    server.http.timeout = None  # a software driver takes many minutes
    right, before, rows = True, server.metrics(), zip(prompts, expected, strict=True)
    for reply in play(server, prompts):
        name, gap = "Another's long reply", "-"
        if reply:
            name, wanted = next(rows)
            gap = f"{(mean := statistics.fmean(differences([wanted], [reply]))):.2g}"
            right &= mean <= tolerance
        now = server.metrics()
        print_row(
            *(name, gap, *(f"{(now[each] - before[each]) / MIB:.0f}" for each in COUNTED)),
            f"{now['expertd_memory_moves_total'] - before['expertd_memory_moves_total']:.0f}",
            f"{now['expertd_kv_cache_allocated_tokens']:.0f}",
            "{:.0f}".format(now['expertd_vram_bytes{use="cache"}'] / MIB),
        )
        before = now
    return right and not before["expertd_engine_restarts_total"]


def kv_mib(server: Server, tokens: int) -> int:
    """A server starts only if its whole context fits, and a small model's cache cannot lend that much."""
    now = server.metrics()
    return math.ceil(
        now['expertd_vram_bytes{use="kv"}'] / now["expertd_kv_cache_allocated_tokens"] * tokens / MIB
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    add_reference(parser)
    add = parser.add_argument
    add("--lengths", type=int, nargs="+", default=LENGTHS, help="of the prompts, in tokens")
    add("--tolerance", type=float, default=0.5, help="for each prompt's mean difference, in nats")
    add("--shared-mib", type=int, default=0, help="for a device whose memory is RAM: how far that may drift")
    args = parser.parse_args()
    rig = find_rig(args)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        prompts = pool.submit(tokenize, rig.model, args.lengths).result()
    context = ["-c", max(args.lengths) + 1024]
    reference = find_reference(rig, args.against)
    with reference.serve(*context) as server:
        server.http.timeout = None
        expected = [ask(server, prompt) for prompt in prompts.values()]

    rig.print_head("Prompts of each size", "bench.lengths")
    print(f"The differences are from {reference.name}, and may be {args.tolerance:g} at most.")
    flags = [*rig.common_flags(), *context, *SMALL_STEPS, "-cmoe", "--autotune", "off"]
    size = {"size_mib": rig.cache_mib(0.375)}

    print("\n## With room beside the cache\n")
    with serve(rig.model, *flags, "--fit-target", FIT_TARGET_MIB) as server:
        margin_mib = FIT_TARGET_MIB + max(
            0, spare_mib(rig, server) - kv_mib(server, context[1]) - args.shared_mib
        )
        server.admin.patch("/admin/cache", json=size).raise_for_status()
        right = check(server, prompts, expected, args.tolerance)

    print("\n## With none, so that the cache lends\n")
    with serve(rig.model, *flags, "--fit-target", margin_mib) as server:
        if args.shared_mib:
            server.admin.patch("/admin/cache", json=size).raise_for_status()
        _room_taken = b"x" * (2 * args.shared_mib * MIB)
        right &= check(server, prompts, expected, args.tolerance)
    print("\nPassed." if right else "\nFAILED.")
    sys.exit(not right)


if __name__ == "__main__":
    main()
