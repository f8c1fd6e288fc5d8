"""Checks a command's flags before argparse, which stops at one mistake and reads -mq as -m q."""

import argparse
import re
from collections import deque

from expertd.server.settings import llama_unsupported
from expertd.server.settings.suggestions import suggestion

_FLAG = re.compile(r"(--[A-Za-z][\w.-]*|-[A-Za-z][\w-]*)(=.*)?", re.DOTALL)


def screen(words: list[str], parser: argparse.ArgumentParser) -> tuple[list[str], list[str]]:
    """The words that `parser` can take, and a message for each that it cannot. No message holds a value."""
    known = parser._option_string_actions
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
