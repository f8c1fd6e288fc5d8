"""Measures this machine's numbers, and prints how far the timing mode is off when it is given them."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.harness.report import print_columns, print_row
from bench.harness.rig import Rig, find_rig, rig_parser
from bench.harness.servers import NO_DRAFTS, Server
from bench.machines import Numbers
from bench.turns.timing_mode import Clock, simulate
from bench.turns.workloads import Client

# The first records the routing for all: only a cache writes a trace.
SETTINGS = (
    "--moe-cache-mib {size} --moe-cache-cpu-share 0",
    "--moe-cache-mib {size}",
    "--moe-cache-mib {size} --load-mode mmap",
    "--moe-cache-mib 0",
)


def measure_card(rig: Rig, options: str) -> Numbers:
    """In another process, so that this one holds none of the device's memory."""
    command = [sys.executable, "-m", "bench.gpu.card", f"--device={rig.devices[0].name}"]
    return json.loads(subprocess.check_output([*command, f"--threads={rig.threads}", *shlex.split(options)]))


def play(server: Server, clock: Clock, args: argparse.Namespace) -> dict[str, float]:
    """Milliseconds, once a first round has filled the cache and the driver has loaded its kernels."""
    client = Client(server, clock)
    client.complete(client.text(0, max(args.lengths)), args.tokens)
    times = {
        "Decode, a token": client.complete(client.text(1, 64), args.tokens + 1).decode.seconds / args.tokens
    }
    for seed, length in enumerate(args.lengths, 2):
        times[f"A prompt of {length}"] = client.complete(client.text(seed, length), 1).prompt.seconds
    return {name: seconds * 1e3 for name, seconds in times.items()}


def compare(rig: Rig, numbers: Numbers, setting: str, trace: Path, args: argparse.Namespace) -> None:
    flags = [*setting.split(), *NO_DRAFTS]  # both runs must take the same steps
    with rig.serve(*flags, **{} if trace.exists() else {"LLAMA_MOE_CACHE_TRACE": str(trace)}) as server:
        measured = play(server, Clock(), args)
    with (
        simulate(numbers, trace) as (variables, clock),
        rig.serve(*flags, "--device", "emulated", **variables) as server,
    ):
        simulated = play(server, clock, args)
    for name, real in measured.items():
        figures = f"{real:.1f}", f"{simulated[name]:.1f}", f"{simulated[name] / real - 1:+.0%}"
        print_row(f"`{setting}`", name, *figures)


def main() -> None:
    parser = rig_parser(__doc__)
    add = parser.add_argument
    add("--card", default="", metavar="OPTIONS", help="for bench.gpu.card, as --card='--mib 256'")
    add("--settings", type=int, default=len(SETTINGS), metavar="N", help="try only the first N")
    add("--lengths", type=int, nargs="+", default=[100, 2000], help="of the prompts, in tokens")
    add("--tokens", type=int, default=128, help="to warm up, and as many again to time")
    args = parser.parse_args()
    rig = find_rig(args)
    if len(rig.devices) > 1:
        parser.error("a machine of the timing mode has one card: name it with --device")
    rig.print_head("The timing mode against this machine", "bench.calibrate")
    numbers = measure_card(rig, args.card)
    print("As a table for bench/machines.toml:\n\n```toml\n[this-machine]")
    print(*(f"{name} = {round(value, 2)}" for name, value in numbers.items()), "```\n", sep="\n")
    print(
        "The timing mode gets those numbers, with none fitted, and the first run's routing. One run each.\n"
    )
    print_columns("Flags", "What", "Measured, ms", "Simulated timing, ms", "Error")
    with tempfile.TemporaryDirectory() as folder:
        for setting in SETTINGS[: args.settings]:
            compare(rig, numbers, setting.format(size=rig.cache_mib(0.3)), Path(folder, "trace.mct"), args)


if __name__ == "__main__":
    main()
