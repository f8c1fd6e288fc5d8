"""Reads llama.cpp's GBNF. llguidance's converter makes terminals that hide each other, and has no tokens."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from expertd.engine.text.grammar.lark import Lark, Symbols, characters, escaped, joined

_CHARACTER = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|."
_PART = re.compile(
    r"""\s+ | \#[^\r\n]* | (?P<rule>[\w-]+)\s*::= | (?P<part>[\w-]+ | "(?:\\.|[^\\"])*" | \[(?:\\.|[^\\\]])*\]
    | !?<[^>]*> | \{\s*\d+\s*(?:,\s*\d*\s*)?\} | [()|*+?.]) | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


class Reader:
    def __init__(self, text: str, lark: Lark, token_id: Callable[[str], int]) -> None:
        """`token_id` is for a token's text. All of this raises ValueError."""
        self._lark, self._token_id = lark, token_id
        self._rules: dict[str, list[str]] = {}
        text, parts = text.removeprefix("\ufeff"), None
        for found in _PART.finditer(text):
            if found["rule"]:
                parts = self._rules[found["rule"]] = []
            elif found["other"] or (found["part"] and parts is None):
                raise ValueError(f"{text[found.start() :][:40]!r} is no part of a rule")
            elif found["part"] and parts is not None:
                parts.append(found["part"])

    def rule(self, name: str) -> Symbols:
        if name not in self._rules:
            raise ValueError(f"there is no rule named {name[:100]}")
        return self._lark.once(name, partial(self._ways, iter(self._rules[name]), False)) or ()

    def _ways(self, parts: Iterator[str], nested: bool) -> Symbols:
        ways: list[list[Symbols]] = [[]]
        for part in parts:
            if part == ")" and nested:
                break
            if part == "|":
                ways.append([])
            elif part[0] not in "*+?{":
                ways[-1].append(self._ways(parts, True) if part == "(" else self._single(part))
            elif ways[-1]:
                ways[-1][-1] = self._lark.repeat(ways[-1][-1], *_counts(part))
            else:
                raise ValueError(f"{part} follows nothing")
        else:
            if nested:
                raise ValueError("a ( is not closed")
        return self._lark.rule(
            joined(self._lark.either(tuple(s for each in way for s in each) for way in ways))
        )

    def _single(self, part: str) -> Symbols:
        if part[0] == '"':
            text = re.sub(_CHARACTER, lambda found: _unescaped(found[0]), part[1:-1], flags=re.DOTALL)
            return self._lark.either([characters(text), self._lark.literal(text)])
        if part[0] == "[":
            inside = _RANGE.sub(_range, part[1:-1].removeprefix("^"))
            return self._lark.terminal(f"/[{'^' * part.startswith('[^')}{inside}]/")
        if part[0] in "!<":
            name = part.removeprefix("!")
            ids = name[2:-2] if re.fullmatch(r"<\[[\d,-]+\]>", name) else self._token_id(name)
            return (f"<[{'^' * (name != part)}{ids}]>",)
        return self._lark.terminal("/(?s:.)/") if part == "." else self.rule(part)


def _counts(part: str) -> tuple[int, int | None]:
    if part in _COUNTS:
        return _COUNTS[part]
    least, most = (part[1:-1].split(",") * 2)[:2]
    return int(least), int(most) if most.strip() else None


def _range(found: re.Match[str]) -> str:
    return "-".join(escaped(_unescaped(end)) for end in found.groups() if end)


def _unescaped(text: str) -> str:
    return chr(int(text[2:], 16)) if len(text) > 2 else _ESCAPES.get(text[1:], text[-1])
