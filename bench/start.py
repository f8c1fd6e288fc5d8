"""Times a start and a wake with the model's file in RAM, for each way of pinning the experts.

With a MODEL it runs on a device. Without one it runs in simulated timing, and checks the targets.
"""

import argparse
import shlex
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.harness.report import print_columns, print_row
from bench.harness.rig import find_rig
from bench.harness.servers import serve, wait_until
from bench.machines import find_machine
from bench.models.shapes import SHAPES
from bench.turns.timing_mode import LABEL, Clock, generated_trace, hollow_model, simulate
from bench.turns.workloads import Client
from expertd.engine.protocol.config import MIB
from expertd.tuning.jobs.traffic import PROMPTS

START_TARGET, WAKE_TARGET = 12.0, 6.0  # seconds, on h100-12gb
IDLE_SECONDS = 2

# The flags and variables that make a driver which allows every way use just this one.
WAYS: dict[str, tuple[list[str], dict[str, str]]] = {
    "default": ([], {}),
    "copy": (["--disable", "file-pinning"], {}),
    "allocation": ([], {"GGML_CUDA_REGISTER_HOST": "0"}),
    "llama.cpp": (["--load-mode", "none"], {}),
    "pageable": (["--load-mode", "mmap"], {}),
}

Setting = AbstractContextManager[tuple[dict[str, str], Clock]]


class Times(NamedTuple):
    start: float
    wake: float  # to a first token
    tokens_per_second: float
    private_mib: int
    pinning: str  # in the log's words


def time_way(model: Path, flags: list[object], env: dict[str, str], setting: Setting, tokens: int) -> Times:
    with setting as (variables, clock):
        began = clock.read().seconds
        with serve(model, *flags, "--sleep-idle-seconds", IDLE_SECONDS, env=variables | env) as server:
            start = clock.read().seconds - began
            client = Client(server, clock)
            decode = client.complete(PROMPTS[0], tokens).decode.seconds
            # A driver's own pinned memory is not always counted.
            private = sum(each.anonymous for engine in server.engines() for each in engine.memory_maps())
            wait_until(lambda: server.http.get("/health").json()["status"] == "sleeping")
            wait_until(lambda: not any(server.engines()))
            began = clock.read().seconds
            client.complete("Hello", 1)
            wake = clock.read().seconds - began
            pinning = server.log().partition("They are pinned ")[2].partition(".\n")[0] or "not at all"
    return Times(start, wake, (tokens - 1) / decode, private // MIB, pinning)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="as for expertd serve")
    add("--device", default="auto", help="for MODEL, as for expertd serve")
    add("--machine", type=find_machine, default="h100-12gb", help="without MODEL")
    add("--shape", choices=SHAPES, default="gpt-oss-120b", help="without MODEL")
    add("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    add("--tokens", type=int, default=64, help="of the reply that is timed between the start and the sleep")
    add("--flags", default="", help="more for the server, as --flags='-c 8192'")
    parser.set_defaults(threads=None)
    args = parser.parse_args()
    if args.tokens < 2:
        parser.error("give --tokens 2 or more")
    if args.model:
        rig = find_rig(args)
        rig.print_head("The start", "bench.start")
        model, setting = rig.model, partial(nullcontext, ({}, Clock()))
        common = ["--device", args.device, "-cmoe", "--moe-cache-mib", rig.cache_mib(0.25), "-c", 4096]
    else:
        print(f"{LABEL}\n")
        model, common = hollow_model(args.shape), ["--device", "emulated"]
        setting = partial(simulate, args.machine, generated_trace(SHAPES[args.shape]))
    common += ["--autotune", "off", *shlex.split(args.flags)]

    with setting() as (variables, _), serve(model, *common, env=variables):
        pass  # it brings the file into RAM, and takes the hash that only the very first start needs
    print_columns("Way", "Pinned", "Start, s", "Wake, s", "Tokens a second", "Private RAM, MiB")
    results = {}
    for way in args.ways:
        flags, env = WAYS[way]
        got = results[way] = time_way(model, [*common, *flags], env, setting(), args.tokens)
        figures = (f"{each:.1f}" for each in (got.start, got.wake, got.tokens_per_second))
        print_row(way, got.pinning, *figures, got.private_mib if args.model else "")
    if not args.model and (default := results.get("default")):
        print(
            f"\nBy default, the targets are {START_TARGET:g} s for a start and {WAKE_TARGET:g} s for a wake."
        )
        sys.exit(default.start > START_TARGET or default.wake > WAKE_TARGET)


if __name__ == "__main__":
    main()
