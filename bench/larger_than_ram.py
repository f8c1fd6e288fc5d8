"""Races expertd against llama-server on a model that is larger than the RAM they may use. CPU only.

The model is written on the first run, and takes 16 GiB. Its layers have as many experts as gpt-oss-120b's,
of about the same size, and their routers replay a trace. Each run starts with none of the file in RAM.
"""

import argparse
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
from gguf import GGMLQuantizationType as Type

from bench.cold_start import evict
from bench.harness.ram_limit import limited, own_group
from bench.harness.report import print_columns, print_row
from bench.harness.rig import add_peer, find_peer
from bench.harness.servers import NO_DRAFTS, Server, expertd, start
from bench.models.routed import FIRST_TOKEN
from bench.models.shapes import SHAPES
from bench.synthetic import write_model
from bench.turns.timing_mode import without_loops
from expertd.engine.protocol.config import GIB
from expertd.server.bench.client import Client
from expertd.server.bench.clock import HostClock

# So that one core's arithmetic does not hide the disk, an expert's bytes are fewer weights, of a type that
# ggml multiplies fast. Attention and the vocabulary are small: a GPU would compute those.
SHAPE = replace(
    SHAPES["gpt-oss-120b"],
    layers=10,
    embedding=3072,
    feed_forward=1792,
    expert_type=Type.Q6_K,
    heads=4,
    kv_heads=1,
    vocabulary=FIRST_TOKEN,
    context=8192,
)
WARM_UP, REPLY = 200, 150  # tokens; the first has needed more experts than RAM holds
PEER, OURS, PAGED = "llama-server", "expertd", "expertd --expert-ram 0"
GOALS = {"Reply": 2.0, "Prompt": 1.5}  # times llama-server's speed


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # which other programs change less
    read_bytes: float


def usage(server: Server) -> tuple[float, int]:
    """The CPU's seconds and the bytes read so far, by all of its processes."""
    root = psutil.Process(server.process.pid)
    processes = root, *root.children(recursive=True)
    times = [each.cpu_times() for each in processes]
    return sum(t.user + t.system for t in times), sum(each.io_counters().read_bytes for each in processes)


def converse(server: Server, prompt_tokens: int) -> Iterator[tuple[str, Cost]]:
    """No two replies cover the same part of the trace."""
    client = Client(server.endpoint, HostClock(), {"temperature": 0})

    def ask(position: int, length: int, tokens: int) -> Cost:
        before, first = usage(server), FIRST_TOKEN + position
        reply = client.complete(list(range(first, first + length)), tokens)
        used = (now - then for now, then in zip(usage(server), before, strict=True))
        return Cost(reply.decode if tokens > 1 else reply.prompt, *used)

    ask(0, 1, WARM_UP)
    yield "Reply", ask(WARM_UP, 1, REPLY)
    yield "Prompt", ask(1, prompt_tokens, 1)
    yield "Next reply", ask(WARM_UP + REPLY, 1, REPLY)


def commands(args: argparse.Namespace) -> dict[str, list[object]]:
    """A prompt is one batch, so that it reads each expert once."""
    batch = args.prompt_tokens
    flags = ["--device", "none", "-t", args.threads, "-c", 2 * batch, "-np", 1, "-b", batch, "-ub", batch]
    ours = ["--autotune", "off", *NO_DRAFTS]  # as llama-server has none
    found: dict[str, list[object]] = {OURS: [*expertd("serve", args.model, *ours, *flags)]}
    if args.page_cache:
        found[PAGED] = [*found[OURS], "--expert-ram", 0]
    if peer := find_peer(args):
        # Repacked experts would be a copy, and saved conversations would take RAM from the experts.
        lean = ["--no-repack", "--cache-ram", 0, "--ctx-checkpoints", 0, "--fit", "off"]
        huge_pages = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"  # as expertd has
        found[PEER] = ["env", huge_pages, peer, "-m", args.model, *flags, *lean]
    return found


def race(args: argparse.Namespace, limit: int) -> dict[str, dict[str, list[Cost]]]:
    """By part of the conversation, and by server."""
    costs: dict[str, dict[str, list[Cost]]] = defaultdict(lambda: defaultdict(list))
    servers = commands(args)
    for name in [*servers] * args.rounds:
        evict((args.model,))
        with limited(args.cgroup, limit) as prefix, start(*prefix, *servers[name]) as server:
            for part, cost in converse(server, args.prompt_tokens):
                costs[part][name].append(cost)
                print(f"{name}, {part}: {cost.seconds:.2f} s, load {os.getloadavg()[0]:.1f}", file=sys.stderr)
    evict((args.model,))
    return costs


def report(costs: dict[str, dict[str, list[Cost]]], prompt_tokens: int) -> bool:
    """Returns whether the goals are met."""
    print_columns("", "Server", "Tokens/s", "Range", "Against llama-server", "CPU time, s", "GiB read")
    is_met = True
    for part, runs in costs.items():
        tokens = prompt_tokens if part == "Prompt" else REPLY - 1
        speeds = {name: sorted(tokens / cost.seconds for cost in each) for name, each in runs.items()}
        for name, each in speeds.items():
            speed, usual = (
                statistics.median(each),
                Cost(*map(statistics.median, zip(*runs[name], strict=True))),
            )
            ratio = speed / statistics.median(speeds[PEER]) if PEER in speeds else None
            cells = f"{speed:.1f}", f"{each[0]:.1f} to {each[-1]:.1f}", f"{ratio:.2f}" if ratio else ""
            print_row(part, name, *cells, f"{usual.cpu_seconds:.1f}", f"{usual.read_bytes / GIB:.1f}")
            is_met &= name != OURS or not ratio or ratio >= GOALS.get(part, 0)
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="where the model is, or is to be written")
    add("--routing", type=Path, metavar="TRACE", help="of gpt-oss-120b, to write the model with")
    add("--ram", type=float, default=0.6, help="the part of the model's size that a server may use")
    add("--cgroup", type=Path, default=own_group(), help="where to make a group: by default, in this one")
    add("--threads", type=int, default=1, help="llama.cpp's suffer badly if they must share their cores")
    add("--prompt-tokens", type=int, default=1024, help="enough to need nearly every expert")
    add("--rounds", type=int, default=3)
    add("--page-cache", action="store_true", help=f"time `{PAGED}` too")
    add_peer(parser)
    args = parser.parse_args()
    if not args.model.exists():
        if not args.routing:
            parser.error(f"there is no {args.model}: give --routing to write it")
        write_model(args.model, SHAPE, routing=without_loops(args.routing))
    size = args.model.stat().st_size
    costs = race(args, limit := int(args.ram * size))
    print(f"On the CPU: a model of {size / GIB:.1f} GiB in {limit / GIB:.1f} GiB of RAM, -t {args.threads}.")
    print(f"Medians of {args.rounds} runs. A reply has {REPLY} tokens, the prompt {args.prompt_tokens}.\n")
    sys.exit(not report(costs, args.prompt_tokens))


if __name__ == "__main__":
    main()
