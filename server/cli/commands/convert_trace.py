"""Export a routing log as llama.cpp's MCT1 trace, or import such a trace as a log segment."""

import argparse
from pathlib import Path

from expertd.server.cli.trace_flags import add_trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace(parser)
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="A new file, named *.mct or *.routing.")


def run(args: argparse.Namespace) -> int:
    from expertd.server.cli.traces import find_trace
    from expertd.tuning.routing_log.trace import convert

    convert(find_trace(args), args.output)
    print(f"Wrote {args.output}.")
    return 0
