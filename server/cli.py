"""The `expertd` command."""

import argparse
import importlib
import logging
import os
import pkgutil
import re
import sys
from importlib import metadata
from typing import NoReturn

from expertd.engine import logs
from expertd.engine.errors import UserError
from expertd.server import commands
from expertd.server.configure import suggestion


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}: see {self.prog} --help")


def parse(argv: list[str]) -> argparse.Namespace:
    root = Parser(prog="expertd", description=metadata.metadata("expertd")["Summary"])
    root.add_argument("--version", action="version", version=metadata.version("expertd"))
    subparsers = root.add_subparsers(dest="command", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        name = found.name.replace("_", "-")
        parser = subparsers.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(parser)
        parser.set_defaults(run=command.run)
    if argv and argv[0] in subparsers.choices:
        argv = [argv[0], *(_known_flag(word, subparsers.choices[argv[0]]) for word in argv[1:])]
    args, extra = root.parse_known_args(argv)
    if extra:  # not repeated, since it may be a key
        raise UserError(f"there is a value with no flag before it: see expertd {args.command} --help")
    return args


def _known_flag(word: str, parser: argparse.ArgumentParser) -> str:
    """Checked before argparse would read an unknown -mg as -m with the value g."""
    flag, equals, value = word.partition("=")
    if not re.fullmatch(r"--?[A-Za-z][\w-]*", flag):
        return word
    known = parser._option_string_actions
    flag = flag.lower().replace("_", "-") if flag.startswith("--") else flag
    if flag not in known:
        raise UserError(f"{parser.prog} does not have the flag {flag}: {suggestion(flag, known)}")
    return flag + equals + value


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
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `expertd doctor | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return 141
