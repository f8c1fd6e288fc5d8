"""The grammar of the values that a schema allows, in JSON and in the notations that are like it.

llguidance writes strings and numbers. It gives an object's properties one order, and knows only JSON, so
objects are written here, and with them all that can hold one.
"""

import json
from abc import ABC, abstractmethod
from typing import Any

from expertd.engine.text.grammar import scalars
from expertd.engine.text.grammar.lark import Lark, Symbols, characters, joined, one_of, quoted
from expertd.engine.text.grammar.shapes import Schema, Shape

MOST_TRACKED = 64  # bits in a rule's parameter, one for each property that has been written
PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}
# llguidance's have no end, and may be too large for a double.
_WHOLE = "-?(0|[1-9][0-9]{0,38})"
_NUMBERS = {
    "integer": f"/{_WHOLE}/",
    "number": rf"/{_WHOLE}(\.[0-9]{{1,39}})?([eE](-[0-9]{{1,3}}|\+?[01]?[0-9]{{1,2}}))?/",
}


class Notation(ABC):
    """The members of objects and the items of arrays, however each is written."""

    before_key: Symbols = ()
    separator: Symbols = ()
    keeps_order = False

    def __init__(self, lark: Lark) -> None:
        self.lark = lark

    @abstractmethod
    def key(self, name: str) -> Symbols: ...

    @abstractmethod
    def other_key(self, names: list[str]) -> Symbols:
        """For any name that fits all these expressions."""

    @abstractmethod
    def after_key(self, key: Symbols, schema: Schema) -> Symbols | None: ...

    def members(self, shape: Shape) -> Symbols | None:
        """The required ones first where it keeps order."""
        lark, required, optional = self.lark, [], []
        for name, schema in shape.properties.items():
            member = self._member(self.key(name), schema)
            if name in shape.required:
                if (member := member or self._member(self.key(name), schema.loosened())) is None:
                    return None
                required.append(member)
            elif member:
                optional.append(member)
        others = [each for names, its in shape.others if (each := self._member(self.other_key(names), its))]

        least, most = shape.counts("Properties")
        if most == len(required):
            optional, others = [], []
        is_map = not required and not optional
        if least > max(len(required), 1):  # a name could be written twice
            shape.lose("minProperties")
        if most is not None and not is_map and (others or most < len(required) + len(optional)):
            shape.lose("maxProperties")
        if is_map and not others:
            return None if least else ()

        if len(required) + len(optional) > MOST_TRACKED:
            optional, others = [], optional + others  # these can come again
        other = self.before_key + lark.either(others) if others else ()
        if not required and not optional:
            some = self._list(other, 1, most if is_map else None)
        elif self.keeps_order or len(required) > MOST_TRACKED:
            some = self._in_order(required, optional, other)
        else:
            some = self._in_any_order(required, optional, other)
        return some if required or least else lark.optional(some)

    def _member(self, key: Symbols, schema: Schema) -> Symbols | None:
        rest = self.after_key(key, schema)
        return None if rest is None else key + rest

    def _list(self, item: Symbols, least: int, most: int | None) -> Symbols:
        """Of one or more."""
        return item + self.lark.repeat(self.separator + item, max(least - 1, 0), most and most - 1)

    def _in_order(self, required: list[Symbols], optional: list[Symbols], other: Symbols) -> Symbols:
        lark, separator = self.lark, self.separator
        rest = self._list(other, 1, None) if other else ()
        for member in reversed(optional):
            with_it = self.before_key + member + lark.optional(separator + rest if rest else ())
            rest = lark.rule(f"{joined(with_it)} | {joined(rest)}") if rest else with_it
        if not required:
            return rest
        listed = tuple(symbol for each in required for symbol in (*separator, *self.before_key, *each))
        return listed[len(separator) :] + lark.optional(separator + rest if rest else ())

    def _in_any_order(self, required: list[Symbols], optional: list[Symbols], other: Symbols) -> Symbols:
        lark, members = self.lark, required + optional
        choice, after = lark.name(), lark.name()
        others = joined(lark.repeat(self.separator + other, 0) if other else ())
        lark.define(
            f"{choice}::_",
            (f"{joined(each)} {after}::set_bit({at}) %if bit_clear({at})" for at, each in enumerate(members)),
        )
        more = f"{joined(self.separator + self.before_key)} {choice}::_ %if not(is_ones([0:{len(members)}]))"
        done = f" %if is_ones([0:{len(required)}])" if required else ""
        lark.define(f"{after}::_", [others + done, f"{others} {more}"])
        first = [(*self.before_key, f"{choice}::0x0"), *([(*other, f"{after}::0x0")] if other else [])]
        return lark.rule(" | ".join(map(joined, first)))

    def items(self, shape: Shape) -> Symbols | None:
        (first, rest), (least, most) = shape.items, shape.counts("Items")
        lark, written = self.lark, []
        for at, schema in enumerate([*first, rest][:most]):
            if (item := self.item(schema) or (self.item(schema.loosened()) if at < least else None)) is None:
                break
            written.append(item)
        if (most is not None and least > most) or len(written) < min(least, len(first) + 1):
            return None
        some: Symbols = ()
        for at, item in reversed(list(enumerate(written))):
            if at == len(first):
                some = self._list(item, least - at, most and most - at)
            else:
                more = self.separator + some if some else ()
                some = item + (more if at + 1 < least else lark.optional(more))
        return some if least else lark.optional(some)

    def item(self, schema: Schema) -> Symbols | None:
        raise NotImplementedError


class JsonNotation(Notation):
    def __init__(self, lark: Lark, keeps_order: bool = False) -> None:
        super().__init__(lark)
        self.keeps_order = keeps_order
        self.separator = (*characters(","), *lark.space)
        self.colon = (*lark.space, *characters(":"), *lark.space)

    def value(self, schema: Schema) -> Symbols | None:
        return self.lark.once((self, schema), lambda: self.any_of(schema.shapes))

    item = value

    def any_of(self, shapes: list[Shape]) -> Symbols | None:
        strings = [shape for shape in shapes if shape.kind == "string"]
        others = [shape for shape in shapes if shape.kind != "string"]
        constants = [text for each in others for value in each.values or () for text in self.spellings(value)]
        ways = [self._single(shape) for shape in others if shape.values is None]
        ways += [self.lark.terminal(one_of(constants))] if constants else []
        return self.lark.any_of([*ways, self.string(strings) if strings else None])

    def _single(self, shape: Shape) -> Symbols | None:
        if shape.kind in _NUMBERS and shape.is_plain:
            return self.lark.terminal(_NUMBERS[shape.kind])
        if shape.kind in _NUMBERS:
            return self.lark.rule(scalars.rule(shape.scalar or {}))
        if self.keeps_order and shape.constant is not None:
            ways = (
                json.dumps(shape.constant, ensure_ascii=False, separators=each) for each in (None, (",", ":"))
            )
            return self.lark.either(map(characters, ways))
        opening, closing = characters("{}" if shape.kind == "object" else "[]")
        if (inside := self.members(shape) if shape.kind == "object" else self.items(shape)) is None:
            return None
        space = self.lark.space
        return self.lark.rule(joined((opening, *space, *inside, *(space if inside else ()), closing)))

    def spellings(self, constant: Any) -> list[str]:
        return [json.dumps(constant, ensure_ascii=False)]

    def string(self, shapes: list[Shape]) -> Symbols:
        words = [text for shape in shapes for word in shape.values or () for text in self.spellings(word)]
        ways = [self.quoted(shape) for shape in shapes if shape.values is None]
        return self.lark.either(ways + ([self.lark.terminal(one_of(words))] if words else []))

    def quoted(self, shape: Shape) -> Symbols:
        return self.lark.rule(scalars.rule(shape.scalar or {}))

    def key(self, name: str) -> Symbols:
        return self.lark.terminal(one_of(self.spellings(name)))

    def other_key(self, names: list[str]) -> Symbols:
        if not names:
            return self.lark.rule(scalars.rule({"type": "string"}))
        return self.lark.terminal(_unescaped('"', names))

    def after_key(self, key: Symbols, schema: Schema) -> Symbols | None:
        value = self.value(schema)
        return value and self.colon + value


class PythonNotation(JsonNotation):
    """Takes JSON's spellings too."""

    def spellings(self, constant: Any) -> list[str]:
        (text,) = super().spellings(constant)
        if isinstance(constant, str):
            inside = (each.replace('\\"', '"').replace("'", "\\'") for each in text[1:-1].split("\\\\"))
            return [text, "'" + "\\\\".join(inside) + "'"]
        return [text, PYTHON_WORDS.get(text, text)]

    def quoted(self, shape: Shape) -> Symbols:
        if not shape.is_plain:
            return self.lark.either(
                [super().quoted(shape), self.lark.terminal(_unescaped("'", [shape.text]))]
            )
        # These may hold a line's end as it is.
        escape = r"u([0-9a-cA-CefEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}"
        ways = (rf"/{q}([^\\{q}]|\\([\\\/bfnrt{q}]|{escape}))*{q}/" for q in "\"'")
        return self.lark.terminal(" | ".join(ways))

    def other_key(self, names: list[str]) -> Symbols:
        return self.lark.either([super().other_key(names), self.lark.terminal(_unescaped("'", names))])


class GemmaNotation(JsonNotation):
    """Keys are bare, and strings stand as they are between two of one token."""

    QUOTE = '<|"|>'

    def __init__(self, lark: Lark, quote: Symbols) -> None:
        super().__init__(lark)
        self.colon, self._quote = (*characters(":"), *lark.space), quote

    def string(self, shapes: list[Shape]) -> Symbols:
        if any(shape.is_plain for shape in shapes):
            return self._quote + self.lark.until([self._quote, characters(self.QUOTE)]) + self._quote
        return self._between_quotes(" | ".join(shape.text for shape in shapes))

    def _between_quotes(self, expression: str) -> Symbols:
        return self._quote + self.lark.closed(expression, [self.QUOTE], self._quote)

    def key(self, name: str) -> Symbols:
        is_bare = name[:1] not in "\"' \t\r\n" and ":" not in name and "}" not in name and "<" not in name
        return self.lark.terminal(quoted(name)) if is_bare else self._between_quotes(quoted(name))

    def other_key(self, names: list[str]) -> Symbols:
        return self.lark.terminal(" & ".join([r"""/[^:}<"'\x00-\x20][^:}<\x00-\x1f]*/""", *names]))


def _unescaped(quote: str, expressions: list[str]) -> str:
    """In quotes, text that fits all the expressions and needs no escape."""
    inside = " & ".join([rf"/[^{quote}\\\x00-\x1f]*/", *expressions])
    return f"{quoted(quote)} ({inside}) {quoted(quote)}"
