"""Turns each part of the speed work off in turn, and checks that only the speed changes."""

import shlex
import time
from typing import NamedTuple, get_args

from bench.agreement import Reply, ask, mean_difference
from bench.gpu.reference import add_reference, find_reference
from bench.harness.report import conclude, print_check, print_columns
from bench.harness.rig import MARGIN_MIB, find_rig, rig_parser
from bench.harness.servers import Server
from bench.turns.workloads import decode_speed, long_prompt
from expertd.engine.protocol.switches import Feature

FEATURES = get_args(Feature)
FOR_PAGEABLE = ("staging",)
PAGEABLE = "--load-mode mmap"
ALL_OFF = f"--disable {','.join(FEATURES)} --kv-step 0 -ub 2048 --spec-type none"
ROWS = (
    "",
    ALL_OFF,
    PAGEABLE,
    *(f"{PAGEABLE} " * (name in FOR_PAGEABLE) + f"--disable {name}" for name in FEATURES),
    "--kv-step 0",
    "-ub 2048",
    "--spec-type none",
)


class Run(NamedTuple):
    replies: list[Reply]
    seconds: list[float]  # for each of them
    speed: float
    size_mib: int
    restarts: float


def measure(server: Server, lengths: list[int], tokens: int) -> Run:
    ask(server, long_prompt(len(lengths), 256))  # the driver loads each kernel when it first runs
    decode_speed(server, 0, tokens)
    speed, size_mib = decode_speed(server, 1, tokens), server.cache()["size_mib"]
    replies, seconds = [], []
    for round, length in enumerate(lengths):
        start = time.perf_counter()
        replies.append(ask(server, long_prompt(round, length)))
        seconds.append(time.perf_counter() - start)
    return Run(replies, seconds, speed, size_mib, server.metrics()["expertd_engine_restarts_total"])


def report(name: str, run: Run, expected: list[Reply], tolerance: float) -> bool:
    """Each length takes its own path through the engine, so each is judged alone."""
    pairs = zip(expected, run.replies, strict=True)
    gaps = [mean_difference([ours], [theirs]) for ours, theirs in pairs]
    right = all(gap <= tolerance for gap in gaps) and not run.restarts
    cells = (f"{seconds:.3f} ({gap:.2g})" for seconds, gap in zip(run.seconds, gaps, strict=True))
    return print_check(name, run.size_mib, f"{run.speed:.1f}", *cells, met=right)


def main() -> None:
    parser = rig_parser(__doc__)
    add_reference(parser)
    add = parser.add_argument
    add("--row", action="append", metavar="FLAGS", help="in place of the usual rows, as --row='-ub 512'")
    add("--lengths", type=int, nargs="+", default=[32, 100, 600, 5000], help="of the prompts, in bytes")
    add("--tokens", type=int, default=128, help="to warm up, and as many again to time")
    add("--tolerance", type=float, default=0.5, help="for each prompt's mean difference, in nats")
    args = parser.parse_args()
    rig = find_rig(args)
    reference, context = find_reference(rig, args.against), ["-c", 2048 + max(args.lengths)]
    flags = ["-tb", rig.threads, *context]
    with reference.serve(*context) as server:
        replies = [ask(server, long_prompt(round, length)) for round, length in enumerate(args.lengths)]

    rig.print_head("Each switch, on and off", "bench.switches")
    print(
        "One run each, in a new server. Under each length are the seconds for such a prompt and a short "
        f"reply, and in brackets the mean difference of its log-probabilities from {reference.name}. A "
        "generated model has a token for each byte.\n"
    )
    print_columns("Flags", "Cache, MiB", "Decode, t/s", *(f"{n} bytes" for n in args.lengths), "Right")
    with rig.serve(*flags, *ALL_OFF.split(), "--moe-cache-mib", 0, "--fit-target", MARGIN_MIB) as server:
        plain = measure(server, args.lengths, args.tokens)
        flags += ["--fit-target", MARGIN_MIB + rig.spare_mib(server)]
    checks = [report("No cache, and all off", plain, replies, args.tolerance)]
    for row in args.row or ROWS:
        with rig.serve(*flags, *shlex.split(row)) as server:
            run = measure(server, args.lengths, args.tokens)
        name = {"": "All on", ALL_OFF: "All off"}.get(row, f"`{row}`")
        checks.append(report(name, run, replies, args.tolerance))
    conclude(checks)


if __name__ == "__main__":
    main()
