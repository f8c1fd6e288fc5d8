"""The `expertd` command."""

import argparse
import importlib
import logging
import os
import pkgutil
import sys
from importlib import metadata

from expertd.engine.protocol.errors import UserError
from expertd.engine.system import logs
from expertd.server.cli import commands
from expertd.server.cli.command_line import CommandParser, screen
from expertd.server.settings.suggestions import suggestion


def parse(argv: list[str]) -> argparse.Namespace:
    root = CommandParser(prog="expertd", description=metadata.metadata("expertd")["Summary"])
    root.add_argument("--version", action="version", version=metadata.version("expertd"))
    subparsers = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    modules = {each.name.replace("_", "-"): each.name for each in pkgutil.iter_modules(commands.__path__)}
    for name in argv[:1] if argv and argv[0] in modules else modules:  # each takes time to set up
        command = importlib.import_module(f"{commands.__name__}.{modules[name]}")
        parser = subparsers.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(parser)
        parser.set_defaults(run=command.run)
    mistakes: list[str] = []
    if argv and argv[0] in subparsers.choices:
        words, mistakes = screen(argv[1:], subparsers.choices[argv[0]])
        argv = [argv[0], *words]
    elif argv and (fix := suggestion(argv[0], subparsers.choices)).endswith("?") and argv[0][0] != "-":
        raise UserError(f"there is no command {argv[0]!r}: {fix}")
    try:
        args, extra = root.parse_known_args(argv)
        if extra:  # not repeated, since it may be a key
            mistakes.append(f"there is a value with no flag before it: see expertd {args.command} --help")
        if mistakes and "model_argument" in args:
            from expertd.server.settings.sources import load_settings

            load_settings(args)  # for its mistakes too
    except UserError as error:
        mistakes.append(str(error))
    if mistakes:
        raise UserError("; ".join(mistakes))
    return args


def main() -> int:
    logs.configure(logging.INFO)
    try:
        args = parse(sys.argv[1:])
        status = int(args.run(args))
        sys.stdout.flush()
        return status
    except UserError as error:
        if logs.is_json():
            logging.critical("%s", error)
        else:
            print(f"expertd: error: {error}", file=sys.stderr)
            logs.to_file_alone(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `expertd doctor | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return 141
