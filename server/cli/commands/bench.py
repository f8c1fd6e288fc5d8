"""Time a coding agent's conversation on MODEL, and race it against another server or a saved result."""

import argparse
from pathlib import Path

from expertd.server.cli.trace_flags import number
from expertd.server.settings.flags import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "What to time", "Give one or two of MODEL and these three. MODEL takes the flags of `expertd serve`."
    ).add_argument
    add("--url", help="A server that is running. If it needs a key, give --api-key.")
    add("--against", metavar="COMMAND", help="A command that starts a server, as 'llama-server -m FILE'.")
    add("--compare", type=Path, action="append", default=[], metavar="FILE", help="A result from --save.")
    add("--model-name", metavar="NAME", help="Which model to ask for, where a server has several.")
    add(
        "--start-seconds",
        type=number(float, 1),
        default=900,
        metavar="SECONDS",
        help="How long a server may take to start. (default: 900)",
    )

    add = parser.add_argument_group(
        "What to ask", "With --compare, the default is what it asked."
    ).add_argument
    add("--rounds", type=number(int, 1), default=3, metavar="N", help="How often to play it. (default: 3)")
    add(
        "--streams",
        type=number(int, 1, 128),
        metavar="N",
        help="In place of the conversation, time this many replies at once.",
    )
    add(
        "--turns",
        type=Path,
        metavar="FILE",
        help='Your own lengths, in JSON: {"NAME": [[PROMPT_TOKENS, REPLY_TOKENS], ...], ...}',
    )
    add("--conversation", metavar="NAME", help="Which conversation of --turns. By default it is the first.")
    add(
        "--reply-tokens",
        type=number(int, 2),
        metavar="N",
        help="Cut replies to this many tokens, and scale their time up.",
    )
    add("--token-ids", action="store_true", help="Send consecutive token ids from 1024 up, and not text.")

    add = parser.add_argument_group("The result").add_argument
    add("--json", action="store_true", help="Print the result as JSON.")
    add("--save", type=Path, metavar="FILE", help="Also write that JSON to a file, for --compare.")
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    from expertd.server.cli.racing import run_race

    return run_race(args)
