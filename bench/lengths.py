"""Checks prompts of each size against a run with no cache, while memory moves on the device."""

import math
from collections.abc import Iterator
from pathlib import Path

from bench.agreement import Reply, ask, mean_difference
from bench.gpu.reference import add_reference, find_reference
from bench.harness.report import conclude, print_columns, print_row
from bench.harness.rig import MARGIN_MIB, find_rig, in_child, rig_parser
from bench.harness.servers import NO_DRAFTS, Server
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
    server.post("/v1/completions", {"prompt": "Go on.", "max_tokens": IDLE_STEPS + 20, "ignore_eos": True})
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
            gap = f"{(mean := mean_difference([wanted], [reply])):.2g}"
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
    parser = rig_parser(__doc__)
    add_reference(parser)
    add = parser.add_argument
    add("--lengths", type=int, nargs="+", default=LENGTHS, help="of the prompts, in tokens")
    add("--tolerance", type=float, default=0.5, help="for each prompt's mean difference, in nats")
    add("--shared-mib", type=int, default=0, help="for a device whose memory is RAM: how far that may drift")
    args = parser.parse_args()
    rig = find_rig(args)
    prompts = in_child(tokenize, rig.model, args.lengths)
    context = ["-c", max(args.lengths) + 1024]
    reference = find_reference(rig, args.against)
    with reference.serve(*context) as server:
        server.http.timeout = None
        expected = [ask(server, prompt) for prompt in prompts.values()]

    rig.print_head("Prompts of each size", "bench.lengths")
    print(f"The differences are from {reference.name}, and may be {args.tolerance:g} at most.")
    # With no drafts, the long reply takes the steps after which the others are parked.
    flags, size_mib = [*context, *SMALL_STEPS, *NO_DRAFTS], rig.cache_mib(0.375)

    print("\n## With room beside the cache\n")
    with rig.serve(*flags, "--fit-target", MARGIN_MIB) as server:
        spare_mib = max(0, rig.spare_mib(server) - kv_mib(server, context[1]) - args.shared_mib)
        server.set_cache(size_mib=size_mib)
        with_room = check(server, prompts, expected, args.tolerance)

    print("\n## With none, so that the cache lends\n")
    with rig.serve(*flags, "--fit-target", MARGIN_MIB + spare_mib) as server:
        if args.shared_mib:
            server.set_cache(size_mib=size_mib)
        _room_taken = b"x" * (2 * args.shared_mib * MIB)
        conclude([with_room, check(server, prompts, expected, args.tolerance)])


if __name__ == "__main__":
    main()
