"""Times decode while other processes keep some of the cores busy."""

import itertools
import os
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from bench.harness.load import spinning
from bench.harness.report import print_columns, print_row
from bench.harness.rig import add_peer, find_peer, find_rig, rig_parser
from bench.harness.servers import NO_DRAFTS, Server, serve
from bench.turns.workloads import decode_speed
from expertd.engine.protocol.config import GIB

TOKENS = (8, 32, 128, 512, 2048)  # a token can take anything from a millisecond to seconds here


class Speed(NamedTuple):
    tokens: float  # a second
    cpu_gibs: float = 0  # while the CPU computed its share
    share: float = 0  # of the misses


def counts(server: Server) -> np.ndarray:
    """Zeros from llama-server."""
    names = (
        "cpu_share_bytes_total",
        "cpu_share_seconds_total",
        *(f'cache_misses_total{{handled="{by}"}}' for by in ("cpu", "upload")),
    )
    metrics = server.metrics() if server.http.get("/metrics").is_success else {}
    return np.array([metrics.get(f"expertd_{name}", 0) for name in names])


def speed_beside(server: Server, count: int, seconds: float) -> Speed:
    """In the first of ever longer replies that takes that long."""
    with spinning(count):
        for round, tokens in enumerate(TOKENS):
            before = counts(server)
            if tokens / (speed := decode_speed(server, round, tokens)) >= seconds:
                break
    size, cpu_seconds, on_cpu, uploaded = counts(server) - before
    return Speed(speed, size / GIB / cpu_seconds, on_cpu / (on_cpu + uploaded)) if on_cpu else Speed(speed)


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = rig_parser(__doc__)
    add_peer(parser)
    add = parser.add_argument
    add("--counts", type=int, nargs="+", default=sorted({0, 1, cores // 4, cores}), help="of busy processes")
    add("--seconds", type=float, default=0.5, help="the shortest reply to time")
    add("--rounds", type=int, default=1, help="times that each server is started")
    add("--share-0", action="store_true", help="time expertd with no CPU share too")
    args = parser.parse_args()
    rig = find_rig(args)
    cache = ["-cmoe", "--moe-cache-mib", rig.cache_mib(0.375)]
    # Unless --threads is given, expertd chooses its own, as it would for a user.
    threads = ["-t", args.threads] if args.threads else []
    device = ["--device", ",".join(each.name for each in rig.devices), "-c", 4096, *threads, *rig.extra_flags]
    ours = [*device, *cache, "--autotune", "off", *NO_DRAFTS]  # as llama-server has none
    servers = {"expertd": lambda: serve(rig.model, *ours)}
    if args.share_0:
        servers["expertd at share 0"] = lambda: serve(rig.model, *ours, "--moe-cache-cpu-share", 0)
    if peer := find_peer(args):
        servers["llama-server at share 0"] = lambda: rig.start_peer(peer, *cache, "--moe-cache-cpu-share", 0)

    rig.print_head("Decode beside busy processes", "bench.busy")
    runs = "One run each" if args.rounds == 1 else f"Medians of {args.rounds} runs, taken in turn"
    print(f"With this many busy processes on {cores} cores. {runs}.\n")
    print_columns("Server", "Figure", *map(str, args.counts))
    speeds = defaultdict(list)
    for round, (name, start) in itertools.product(range(args.rounds), servers.items()):
        with start() as server:
            decode_speed(server, 0, 128)  # fills the cache
            speeds[name].append([speed_beside(server, count, args.seconds) for count in args.counts])
        if round == args.rounds - 1:
            tokens, cpu_gibs, share = np.median(speeds[name], axis=0).T
            print_row(name, "Tokens a second", *(f"{each:.1f}" for each in tokens))
            if share.any():
                print_row(name, "The CPU's part, GiB/s", *(f"{each:.1f}" for each in cpu_gibs))
                print_row(name, "Misses on the CPU", *(f"{each:.0%}" for each in share))


if __name__ == "__main__":
    main()
