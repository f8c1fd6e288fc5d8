"""Builds a grammar in llguidance's dialect of Lark.

Its lexer takes the longest match and never goes back, so of two terminals that start alike one can hide the
other. Literal text is therefore a terminal for each character, which leaves such choices to the parser.
Only what would be slow that way, such as free text, is a longer terminal.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from expertd.engine.llama.grammars import TOO_MANY_RULES, GrammarError

Symbols = tuple[str, ...]  # one after the other. Where None takes their place, no text fits.

# With forcing, text that has no alternative could be written in only one choice of tokens.
_OPTIONS = '%llguidance {"no_forcing": true}'
_MOST_RULES = 2**15  # llguidance numbers its symbols in 16 bits, and has two for a terminal


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def characters(text: str) -> Symbols:
    return tuple(map(_character, text))


def token(id: int) -> Symbols:
    return (f"<[{id}]>",)


def escaped(text: str) -> str:
    """For a regular expression, inside a class too."""
    return "".join(each if each.isascii() and each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def one_of(texts: Iterable[str]) -> str:
    """An expression for a terminal."""
    return f"({' | '.join(map(quoted, dict.fromkeys(texts)))})"


def has_match(expression: str) -> bool:
    matcher = LLMatcher(_bytes(), f'{_OPTIONS}\nstart: A\nA: ({expression}) "."', log_level=0)
    matcher.compute_bitmask()
    return not matcher.is_error()


class Lark:
    def __init__(self, control: Mapping[str, int], control_text: re.Pattern[str], ends: list[int]) -> None:
        """`control_text` finds the keys of `control`, the tokens that no text matches. `ends` end a reply."""
        self._control, self._control_text = control, control_text
        self._within_text = set(control.values()) - set(ends)
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._written: dict[Hashable, Symbols | None] = {}
        self._unfinished: dict[Hashable, str] = {}  # with a name, once it has met itself
        self._numbers = itertools.count()
        # A model that is at a loss fills all the space that it is allowed.
        indent = (*characters("\n"), *self.optional(characters("\n")), *self.repeat(characters(" "), 0, 12))
        self.space = self.optional(self.either([characters(" "), indent]))

    def text(self, start: Symbols) -> str:
        return "\n".join([_OPTIONS, f"start: {joined(start)}", *self._lines])

    def name(self) -> str:
        return f"r{next(self._numbers)}"

    def define(self, name: str, ways: Iterable[str]) -> None:
        if len(self._lines) == _MOST_RULES:
            raise GrammarError(TOO_MANY_RULES)
        self._lines.append(f"{name}: {' | '.join(ways)}")

    def rule(self, body: str) -> Symbols:
        return self._shared("r", body)

    def terminal(self, expression: str) -> Symbols:
        return self._shared("T", expression)

    def literal(self, text: str) -> Symbols:
        """With the control tokens that it spells."""
        parts = self._control_text.split(text)
        return sum((token(self._control[p]) if i % 2 else characters(p) for i, p in enumerate(parts)), ())

    def once(self, key: Hashable, write: Callable[[], Symbols | None]) -> Symbols | None:
        """What `write` gives, which may come back here with the same key."""
        if key in self._unfinished:
            self._unfinished[key] = self._unfinished[key] or self.name()
            return (self._unfinished[key],)
        if key not in self._written:
            self._unfinished[key] = ""
            self._written[key] = symbols = write()
            if name := self._unfinished.pop(key):
                self.define(name, [name if symbols is None else joined(symbols)])
        return self._written[key]

    def either(self, ways: Iterable[Symbols]) -> Symbols:
        """As a prefix tree, so that a thousand tools are not a thousand ways at each character."""
        ways = list(dict.fromkeys(ways))
        shared = sum(1 for _ in itertools.takewhile(lambda at: len(set(at)) == 1, zip(*ways, strict=False)))
        if len(ways) == 1:
            return ways[0]
        by_start = defaultdict(list)
        for way in ways:
            by_start[way[shared : shared + 1]].append(way[shared:])
        return ways[0][:shared] + self.rule(" | ".join(joined(self.either(g)) for g in by_start.values()))

    def any_of(self, ways: Iterable[Symbols | None]) -> Symbols | None:
        possible = [way for way in ways if way is not None]
        return self.either(possible) if possible else None

    def optional(self, symbols: Symbols) -> Symbols:
        return self.repeat(symbols, 0, 1)

    def repeat(self, symbols: Symbols, least: int, most: int | None = None) -> Symbols:
        if most == 0 or not symbols:
            return ()
        return self.rule(f"({joined(symbols)}){{{least},{'' if most is None else most}}}")

    def until(self, delimiters: list[Symbols]) -> Symbols:
        """Any text that holds none of them."""
        symbols = self.once(tuple(delimiters), lambda: self._until(delimiters))
        assert symbols is not None
        return symbols

    def _until(self, delimiters: list[Symbols]) -> Symbols:
        # A rule for each start of a delimiter that the text may end with. Left recursion is the cheap kind.
        needed = [each for each in delimiters if not any(each[i:] in delimiters for i in range(1, len(each)))]
        names = {each[:i]: self.name() for each in [("",), *needed] for i in range(len(each))}
        ways: dict[Symbols, list[str]] = {start: [] if start else ['""'] for start in names}
        alphabet = dict.fromkeys(itertools.chain(*needed))
        control = self._tokens(id for id in self._within_text if token(id)[0] not in alphabet)
        for start, name in names.items():
            taken = ""
            for symbol in alphabet:
                ends = [(*start, symbol)[i:] for i in range(len(start) + 1)]
                if end := next((end for end in ends if end in needed or end in names), None):
                    taken += json.loads(symbol) if _is_character(symbol) else ""
                    if not any(each in needed for each in ends):
                        ways[end].append(f"{name} {symbol}")
                elif not _is_character(symbol) and int(symbol[2:-2]) in self._within_text:
                    ways[()].append(f"{name} {symbol}")
            others = f"[^{escaped(taken)}]" if taken else "(?s:.)"
            ways[()].append(f"{name} /{others}{'' if start else '+'}/")
            ways[()] += [f"{name} {each}" for each in control]
        for start, name in names.items():
            self.define(name, ways[start] or [name])
        # It cannot end where the first part of a delimiter would complete an earlier one.
        parts = [each[:i] for each in needed for i in range(1, len(each))]
        early = {start for start in names for part in parts if start and start + part in needed}
        return self.either((name,) for start, name in names.items() if start not in early)

    def _tokens(self, ids: Iterable[int]) -> Symbols:
        """Any one of them. Empty if there are none."""
        runs = itertools.groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0])
        ranges = [f"{each[0][1]}-{each[-1][1]}" for each in (list(run) for _, run in runs)]
        return self.rule(f"<[{','.join(ranges)}]>") if ranges else ()

    def closed(self, expression: str, forbidden: Iterable[str], closing: Symbols) -> Symbols:
        """Text that fits a terminal's expression and holds nothing forbidden, and then `closing`."""
        head = list(itertools.takewhile(_is_character, closing))  # or the lexer would take it for more text
        inside = f"({expression}) & ~/(?s:.*(?:{'|'.join(map(escaped, forbidden))}).*)/"
        return self.terminal(" ".join([f"({inside})", *head])) + closing[len(head) :]

    def _shared(self, prefix: str, body: str) -> Symbols:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = f"{prefix}{next(self._numbers)}"
            self.define(name, [body])
        return (self._names[prefix, body],)


def joined(symbols: Symbols) -> str:
    return " ".join(symbols) or '""'


def _character(character: str) -> str:
    return f'"{character}"' if character.isalnum() else quoted(character)


def _is_character(symbol: str) -> bool:
    return symbol.startswith('"')


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
