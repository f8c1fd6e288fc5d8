"""A key of the TOML file or of a preset, read as the flag that it stands for."""

import argparse
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from expertd.engine.protocol.errors import UserError
from expertd.server.settings import llama_unsupported, llama_variables
from expertd.server.settings.flags import flag_parser
from expertd.server.settings.suggestions import plain, suggestion

COMMANDS = ("--help", "--usage", "--version", "--list-devices")  # flags that print something and end
_BOOL = TypeAdapter(bool)


def flag_of(key: str) -> str | None:
    """One of expertd's or llama-server's. Letter case counts only between short flags, such as -c and -C."""
    if key.upper().startswith("LLAMA_"):
        spellings = [llama_variables.flag_of(key.upper())]
    else:
        spellings = [f"-{key.lstrip('-')}", f"-{plain(key)}", f"--{plain(key)}"]
    known = (flag_parser()._option_string_actions, llama_unsupported.FLAGS, COMMANDS)
    return next((flag for flag in spellings if any(flag in flags for flags in known)), None)


def unknown(key: str, separator: str, others: Iterable[str] = ()) -> str:
    """The end of a sentence about a key that stands for no flag. `separator` joins a suggestion's words."""
    flags = (flag for flag in flag_parser()._option_string_actions if flag not in COMMANDS)
    names = [plain(name).replace("-", separator) for name in (*flags, *others)]
    return f"is not a setting: {suggestion(key, names, llama_unsupported.FLAGS)}"


def apply(args: argparse.Namespace, flag: str, value: Any) -> str | None:
    """Does to `args` what the flag would do on a command line, and returns the attribute that it set.

    Raises UserError with the end of a sentence about the key.
    """
    actions, truth = flag_parser()._option_string_actions, _truth(value)
    if flag in COMMANDS:
        raise UserError(f"is not a setting: remove it, and run `expertd serve {flag}`")
    if flag not in actions:
        if truth is False:
            opposite = llama_variables.opposite(flag)
            return apply(args, opposite, True) if opposite in actions else None
        raise UserError(f"is llama-server's {llama_unsupported.named(flag)}, which is unsupported: remove it")
    action = actions[flag]
    if action.nargs != 0:
        action(flag_parser(), args, value, flag)
    elif truth is None:
        raise UserError(f"cannot be {value!r}: it should be true or false")
    elif isinstance(action.const, bool):
        setattr(args, action.dest, truth == action.const)
    elif truth:
        action(flag_parser(), args, [], flag)
    elif (opposite := llama_variables.opposite(flag)) in actions:
        return apply(args, opposite, True)
    else:
        action(flag_parser(), args, [], opposite)  # the log then says that it changes nothing
    return action.dest


def is_switch(flag: str) -> bool:
    action = flag_parser()._option_string_actions.get(flag)
    return not action or action.nargs == 0


def _truth(value: Any) -> bool | None:
    word = str(value).strip().lower()
    try:
        return _BOOL.validate_python({"enabled": True, "disabled": False}.get(word, word))
    except ValidationError:
        return None
