"""Predict what other cache sizes, links and cards would give on logged traffic. It needs no GPU."""

import argparse
import json
from dataclasses import asdict

from expertd.server.cli.trace_flags import add_machine, add_trace, size_mib, speed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace(parser, optional=True)
    parser.add_argument(
        "--moe-cache-mib",
        type=_sizes,
        action="extend",
        default=[],
        metavar="MIB,...",
        help="The cache sizes to compare. By default they range up to all of the experts.",
    )
    add_machine(parser, "the faster one for each cell")
    parser.add_argument(
        "--step-ms", type=speed, metavar="MS", help="The GPU's time for a step with no misses."
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--markdown", action="store_true", help="Print the plan as Markdown.")
    form.add_argument("--json", action="store_true", help="Print the plan as JSON.")


def run(args: argparse.Namespace) -> int:
    from expertd.server.cli.traces import find_trace
    from expertd.tuning.analysis.plan import ASSUMED, make_plan

    given = {key: getattr(args, key) for key in ASSUMED if getattr(args, key)}
    plan = make_plan(find_trace(args), args.moe_cache_mib, given, args.moe_cache_policy)
    print(json.dumps(asdict(plan)) if args.json else plan.render(args.markdown))
    return 0


def _sizes(text: str) -> list[int]:
    return [size_mib(part) for part in text.split(",")]
