"""Run logged routing through the cache's policy, and count hits, misses and bytes."""

import argparse
import json
from dataclasses import asdict

from expertd.engine.protocol.config import CLASSLRU, FINDS_ITS_OWN_SHARE, VALUE, CacheSettings
from expertd.engine.protocol.errors import UserError
from expertd.server.cli.trace_flags import add_machine, add_trace, number, size_mib


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace(parser, optional=True)
    parser.add_argument(
        "--moe-cache-mib",
        type=size_mib,
        metavar="MIB",
        help="Start with an empty cache of this size. Without this flag, a log is replayed as it ran.",
    )
    parser.add_argument(
        "--moe-cache-cpu-share",
        type=_share,
        metavar="FRACTION",
        help="The CPU share, or auto. Both auto and the value policy need the two speeds. (default: 0)",
    )
    add_machine(parser)
    parser.add_argument(
        "--skip-tokens",
        type=number(int, 0),
        default=0,
        metavar="N",
        help="Replay the first N tokens without counting them.",
    )
    parser.add_argument("--json", action="store_true", help="Print the totals as JSON.")


def run(args: argparse.Namespace) -> int:
    from expertd.engine.tools.replay import total
    from expertd.server.cli.traces import find_trace
    from expertd.tuning.routing_log.trace import is_mct, read_trace

    records = read_trace(path := find_trace(args))
    if args.moe_cache_mib is not None:
        settings = _chosen_settings(args)
    elif is_mct(path) or args.moe_cache_cpu_share is not None or args.moe_cache_policy:
        raise UserError(
            "Only a routing log, replayed as it ran, has a size of its own: add --moe-cache-mib N."
        )
    else:
        settings = None
    totals = asdict(total(records, settings, args.skip_tokens))
    lines = (f"{name:<16}{round(value, 3):>20,}" for name, value in totals.items())
    print(json.dumps(totals) if args.json else "\n".join(lines))
    return 0


def _share(text: str) -> float | str:
    return "auto" if text.lower() == "auto" else number(float, 0, 1)(text)


def _chosen_settings(args: argparse.Namespace) -> CacheSettings:
    """An auto share is what a server would start with on that machine."""
    from expertd.engine.placement.choices import automatic_share, with_speeds
    from expertd.engine.protocol.placement import Speeds

    share, policy = args.moe_cache_cpu_share, args.moe_cache_policy
    if share not in ("auto", None) and policy == VALUE:
        raise UserError(FINDS_ITS_OWN_SHARE)
    if share != "auto" and policy != VALUE:
        return CacheSettings(args.moe_cache_mib, share or 0.0, CLASSLRU)
    if not (args.upload_gibs and args.cpu_gibs):
        raise UserError(
            "An auto share depends on the machine: add --upload-gibs X and --cpu-gibs Y, "
            "which `expertd doctor` measures."
        )
    speeds = Speeds(args.upload_gibs, args.cpu_gibs)
    return with_speeds(CacheSettings(args.moe_cache_mib, automatic_share(speeds), policy or VALUE), speeds)
