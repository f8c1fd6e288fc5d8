"""Checks a command's flags before argparse, which stops at one mistake and reads -mq as -m q."""

import argparse
import re
from collections import deque
from typing import Any, NoReturn

from expertd.engine.protocol.errors import UserError
from expertd.server.settings import llama_unsupported
from expertd.server.settings.suggestions import suggestion

_FLAG = re.compile(r"(--[A-Za-z][\w.-]*|-[A-Za-z][\w-]*)(=.*)?", re.DOTALL)


class CommandParser(argparse.ArgumentParser):
    """Notes the flags that are added to it and to its groups, since argparse has no public list of them."""

    def __init__(self, **options: Any) -> None:
        self.flags: dict[str, argparse.Action] = {}
        self._noting(self)
        super().__init__(**options)

    def add_argument_group(self, *texts: Any, **options: Any) -> Any:
        return self._noting(super().add_argument_group(*texts, **options))

    def add_mutually_exclusive_group(self, **options: Any) -> Any:
        return self._noting(super().add_mutually_exclusive_group(**options))

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}: see {self.prog} --help")

    def _noting(self, group: Any) -> Any:
        add = group.add_argument

        def add_argument(*flags: str, **options: Any) -> Any:
            action = add(*flags, **options)
            self.flags |= dict.fromkeys(action.option_strings, action)
            return action

        group.add_argument = add_argument
        return group


def screen(words: list[str], parser: CommandParser) -> tuple[list[str], list[str]]:
    """The words that `parser` can take, and a message for each that it cannot. No message holds a value."""
    known = parser.flags
    lacking = llama_unsupported.FLAGS if "--ctx-size" in known else frozenset()
    real = known.keys() | lacking
    left, kept, mistakes, unsupported = deque(words), [], [], []
    while left and left[0] != "--":
        flag, value = _split(word := left.popleft())
        if flag is None:
            kept.append(word)
        elif flag not in known:
            if flag in lacking:
                unsupported.append(flag)
            else:
                fix = suggestion(flag, known, lacking)
                mistakes.append(f"{parser.prog} does not have the flag {flag}: {fix}")
            while not value and left and _split(left[0])[0] is None:  # its values
                left.popleft()
        elif value and known[flag].nargs == 0:
            mistakes.append(f"{flag} takes no value: leave out the = and what follows it")
        elif value or known[flag].nargs is not None:
            kept.append(flag + value)
        elif left and left[0] != "--" and _split(left[0])[0] not in real:
            kept.append(f"{flag}={left.popleft()}")  # a key may begin with a dash
        else:
            mistakes.append(f"{flag} needs a value: see {parser.prog} --help")
    if unsupported:
        mistakes.insert(0, _unsupported(parser.prog, list(dict.fromkeys(unsupported))))
    return [*kept, *left], mistakes


def _split(word: str) -> tuple[str | None, str]:
    """The flag, if the word is one, and the rest from its = on."""
    if not (found := _FLAG.fullmatch(word)):
        return None, ""
    flag = found[1].lower().replace("_", "-") if word.startswith("--") else found[1]
    return flag, found[2] or ""


def _unsupported(prog: str, flags: list[str]) -> str:
    listed = ", ".join(map(llama_unsupported.named, flags))
    noun, verb, pronoun = ("flags", "are", "them") if len(flags) > 1 else ("flag", "is", "it")
    return (
        f"{prog} does not have the {noun} {listed}, which {verb} llama-server's and unsupported here: "
        f"remove {pronoun}"
    )
