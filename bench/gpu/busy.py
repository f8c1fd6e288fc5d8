"""Times decode while other processes keep some of the cores busy."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bench.rig import add_arguments, add_peer, find_peer, find_rig, print_columns, print_row
from bench.servers import Server, serve
from bench.workloads import decode_speed

# It ends with its parent, however that ends.
SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: pass"
TOKENS = (8, 32, 128, 512, 2048)  # a token can take anything from a millisecond to seconds here


@contextmanager
def spinning(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", SPIN], stdout=subprocess.PIPE)
            )
            stack.callback(process.kill)
            process.stdout.readline()
        yield


def speed_beside(server: Server, count: int, seconds: float) -> float:
    """Tokens a second, in the first of ever longer replies that takes that long."""
    with spinning(count):
        for round, tokens in enumerate(TOKENS):
            if tokens / (speed := decode_speed(server, round, tokens)) >= seconds:
                break
    return speed


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    add_peer(parser)
    add = parser.add_argument
    add("--counts", type=int, nargs="+", default=sorted({0, 1, cores // 4, cores}), help="of busy processes")
    add("--seconds", type=float, default=0.5, help="the shortest reply to time")
    args = parser.parse_args()
    rig = find_rig(args)
    cache = ["-cmoe", "--moe-cache-mib", rig.cache_mib(0.375)]
    # Unless --threads is given, expertd chooses its own, as it would for a user.
    threads = ["-t", args.threads] if args.threads else []
    device = ["--device", ",".join(each.name for each in rig.devices), "-c", 4096, *threads, *rig.extra_flags]
    servers = {"expertd": lambda: serve(rig.model, *device, *cache, "--autotune", "off")}
    if peer := find_peer(args):
        servers["llama-server at share 0"] = lambda: rig.start_peer(peer, *cache, "--moe-cache-cpu-share", 0)

    rig.print_head("Decode beside busy processes", "bench.busy")
    print(f"Tokens a second, with this many busy processes on {cores} cores. One run each.\n")
    print_columns("Server", *map(str, args.counts))
    for name, start in servers.items():
        with start() as server:
            decode_speed(server, 0, 128)  # fills the cache
            print_row(name, *(f"{speed_beside(server, count, args.seconds):.1f}" for count in args.counts))


if __name__ == "__main__":
    main()
