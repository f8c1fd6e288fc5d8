"""Races expertd against llama-server at its best, on the lengths of coding agents' conversations.

On a named machine the timing is simulated. With --device and --model it is real.
"""

import argparse
import json
import shlex
import sys
from statistics import geometric_mean

from bench.harness.report import print_columns, print_row
from bench.harness.rig import add_peer, add_routing, existing, find_peer, find_rig
from bench.machines import MACHINES, find_machine
from bench.models.shapes import SHAPES
from bench.turns.hit_curves import HIT_CURVES
from bench.turns.peer_sweep import PeerSweep
from bench.turns.speed_limit import SpeedLimit
from bench.turns.timing_mode import LABEL, without_loops
from bench.turns.track import Track
from bench.turns.workloads import Phases, Workload
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.errors import UserError
from expertd.server.bench.workloads import AgentConversation, ParallelReplies, read_conversations, total

# How often a draft is right up to its first token, its second and its third. The sources are on GitHub.
ACCEPTANCE = {
    "qwen3.8-flash-next": "0.89,0.75,0.60",  # MiaAI-Lab/Qwen3.8-Flash-Next-Dual-DGX-Sparks
    "qwen3.6-35b-a3b": "0.74,0.47,0.29",  # on prose: ryangu00/dell-pro-max-gb10-qwen3.6-35b-a3b-nvfp4-mtp
}


def add_track_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--machine", default="12gb-pinned", help=f"{', '.join(MACHINES)}, or a TOML file")
    add("--shape", choices=SHAPES, default="gpt-oss-120b")
    add_routing(parser)
    add("--hit-curve", choices=HIT_CURVES, help="in place of --routing, generate some for qwen3.8-flash-next")
    add(
        "--acceptance",
        metavar="RATES",
        help="how often the shape's head is right up to each token, as in 0.8,0.6; by default as published",
    )
    add("--no-drafts", action="store_true", help="neither server uses the shape's head")
    add("--device", help="a real one, as for expertd serve")
    add("--model", help="for --device, as for expertd serve")
    add("--context", type=int, default=65_536, help="tokens that both servers must be able to hold")
    add("--flags", default="", help="more for expertd, to try a switch: --flags='--disable pipeline'")
    parser.set_defaults(threads=None)


def parse(description: str | None = __doc__) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add_track_flags(parser)
    add = parser.add_argument
    add(
        "--turns",
        type=existing,
        metavar="FILE",
        help='JSON: {"NAME": [[PROMPT_TOKENS, REPLY_TOKENS], ...], ...}',
    )
    add("--conversations", nargs="+", metavar="NAME", help="of that file; by default the first")
    add("--streams", type=int, help="in place of --turns, time that many replies at once")
    add("--reply-tokens", type=int, help="cut replies to this, and scale their time up")
    add_peer(parser)
    add("--kept-peer", action="store_true", help="take llama-server's time from the last run with this flag")
    add("--real-time", action="store_true", help="sit out the simulated waits, and do not skip them")
    add("--json", action="store_true", help="end with llama-server's times over ours")
    args = parser.parse_args()
    if not (args.turns or args.streams):
        parser.error("give --turns FILE, or --streams N")
    return args


def read_workloads(args: argparse.Namespace) -> dict[str, Workload]:
    if args.streams:
        return {f"{args.streams} streams": ParallelReplies(args.streams)}
    found = read_conversations(args.turns, args.conversations or ())
    for name, conversation in found.items():
        if conversation.context >= args.context:
            raise UserError(f"{name} outgrows {args.context} tokens: give a larger --context.")
    return found


def find_track(args: argparse.Namespace) -> Track:
    if bool(args.device) != bool(args.model) or [args.device, args.routing, args.hit_curve].count(None) != 2:
        raise UserError(
            "give --routing or --hit-curve for simulated timing, or --device and --model for a card"
        )
    if args.device:
        return Track.real(find_rig(args), args.context)
    machine, shape = find_machine(args.machine), SHAPES[args.shape]
    routing = HIT_CURVES[args.hit_curve].trace(shape) if args.hit_curve else without_loops(args.routing)
    acceptance = None if args.no_drafts else args.acceptance or ACCEPTANCE.get(args.shape)
    if acceptance and not shape.mtp_heads:
        raise UserError(f"{args.shape} has no head: leave out --acceptance.")
    return Track.simulated(
        machine, shape, routing, context=args.context, real_time=args.real_time, acceptance=acceptance
    )


def find_limit(args: argparse.Namespace, track: Track) -> SpeedLimit | None:
    """The limit knows neither drafts nor recurrent layers."""
    shape = SHAPES[args.shape]
    if not (track.machine and track.routing) or track.acceptance or shape.attention_interval > 1:
        return None
    return SpeedLimit(track.machine, shape, track.routing, track.can_pin)


def print_times(servers: dict[str, Phases], limits: dict[str, float], has_parts: bool) -> None:
    parts = ("Link", "CPU", "Device", "Waiting") * has_parts
    print_columns("Seconds", "Server", "In all", *parts, *["Limit"] * bool(limits))
    for phase in next(iter(servers.values())):
        for name, phases in servers.items():
            times = [phases[phase].seconds, *(getattr(phases[phase], part.lower()) for part in parts)]
            print_row(phase, name, *(f"{each:.1f}" for each in times + [limits.get(phase)] * bool(limits)))


def speedups(theirs: Phases, ours: Phases) -> dict[str, float]:
    if any(spent.seconds < 0 for spent in (*theirs.values(), *ours.values())):
        sys.exit("A phase was shorter than the simulated clock's error: give longer turns.")
    ratios = {phase: theirs[phase].seconds / ours[phase].seconds for phase in ours if ours[phase].seconds}
    return {"total": total(theirs).seconds / total(ours).seconds} | ratios


def race(args: argparse.Namespace, track: Track, workload: Workload) -> dict[str, float]:
    servers, vram_mib = {}, {}
    if not args.no_peer:
        sweep = PeerSweep(track, args.peer)
        best = sweep.best(workload)
        flags = shlex.join(map(str, sweep.flags(workload, best)))
        print(f"llama-server's best: `GGML_OP_OFFLOAD_MIN_BATCH={best.min_batch} {flags}`\n")
        play = sweep.play_once if args.kept_peer else sweep.play
        servers["llama-server"], vram_mib["llama-server"] = play(workload, best, args.reply_tokens)
    with track.ours(*shlex.split(args.flags)) as client:
        ours = servers["expertd"] = workload.play(client, args.reply_tokens)
        vram_mib["expertd"] = client.clock.most_vram_bytes // MIB

    limits = {}
    if isinstance(workload, AgentConversation) and (limit := find_limit(args, track)):
        limits = limit.of(workload)
    print_times(servers, limits, has_parts=all(vram_mib.values()))
    if all(vram_mib.values()):
        free = (f"{name} {track.vram_mib - most} MiB" for name, most in vram_mib.items())
        print(f"\nLeast free VRAM: {', '.join(free)}.")
    return {} if args.no_peer else speedups(servers["llama-server"], ours)


def prepare(args: argparse.Namespace) -> tuple[dict[str, Workload], Track]:
    """Prints the report's head too."""
    try:
        workloads, track = read_workloads(args), find_track(args)
    except (UserError, argparse.ArgumentTypeError) as error:
        sys.exit(str(error))
    args.peer = find_peer(args)
    print(
        f"# {track.model.name} on {track.device}"
        if args.device
        else f"# {args.shape} on {args.machine}\n\n{LABEL}"
    )
    if args.hit_curve:
        print(f"The routing is generated, to match the hit rates in {HIT_CURVES[args.hit_curve].source}.")
    if track.acceptance:
        print(f"Both servers draft with the model's head, whose acceptance is seeded: {track.acceptance}.")
    return workloads, track


def main() -> None:
    args, results = parse(), []
    workloads, track = prepare(args)
    for name, workload in workloads.items():
        print(f"\n## {name}\n", flush=True)
        results.append(race(args, track, workload))
    means = {
        key: round(geometric_mean(each[key] for each in results if key in each), 3) for key in results[0]
    }
    if args.json:
        print(f"\n{json.dumps(means)}")
    elif means:
        print("\nllama-server's time over ours:", ", ".join(f"{key} {means[key]:.2f}" for key in means))


if __name__ == "__main__":
    main()
