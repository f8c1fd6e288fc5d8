"""The arguments of the commands that read routing."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from expertd.engine.protocol.config import POLICIES

Number = TypeVar("Number", int, float)


def number(kind: type[Number], least: float, most: float = math.inf) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if least <= (value := kind(text)) <= most and value != math.inf:
                return value
        except ValueError:
            pass
        bounds = f"of {least:g} or more" if most == math.inf else f"from {least:g} to {most:.10g}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number {bounds}")

    return parse


size_mib = number(int, 0, 1 << 24)
speed = number(float, 0.001)


def add_trace(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    parser.add_argument(
        "trace",
        type=Path,
        nargs="?" if optional else None,
        metavar="TRACE",
        help="The routing to read. Name a model (a file or a repo), a state folder, a routing log's folder, "
        "one of its files, or an MCT1 file." + " By default it is the log in the state folder." * optional,
    )
    parser.add_argument("--state-dir", metavar="DIR", help="The server's state folder, which holds its logs.")
    parser.add_argument(
        "--config", metavar="FILE", help="The server's TOML file, for its state folder and its model."
    )


def add_machine(parser: argparse.ArgumentParser, default_policy: str = POLICIES[0]) -> None:
    parser.add_argument(
        "--moe-cache-policy",
        type=str.lower,
        choices=POLICIES,
        help=f"The cache's policy. (default: {default_policy})",
    )
    parser.add_argument(
        "--upload-gibs", type=speed, metavar="GIBS", help="The link's speed, in GiB a second."
    )
    parser.add_argument(
        "--cpu-gibs", type=speed, metavar="GIBS", help="How many GiB of experts the CPU computes in a second."
    )
