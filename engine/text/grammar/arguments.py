"""The call formats that do not write a call's arguments as one value. Each has a parser and a notation.

llama-common's own parsers want the required arguments first, and take whatever may be a string for one.
"""

import json
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise

from expertd.engine.text.grammar.lark import Symbols, escaped, one_of, quoted
from expertd.engine.text.grammar.peg import Parser, Path, Writer, Written
from expertd.engine.text.grammar.shapes import Schema, Shape
from expertd.engine.text.grammar.values import PYTHON_WORDS, JsonNotation, Notation, PythonNotation

UNIONS = ("anyOf", "oneOf", "enum", "patternProperties", "type")
_NOT_IN_NAMES = '<>"=(),\n'
_OPENINGS = {"integer": "-0-9", "number": "-0-9", "boolean": "tfTF", "array": r"\[", "object": "{"}
_TEXT, _JSON = "tool-arg-string-value", "tool-arg-value"  # llama-common's tags


def listed(shapes: list[Shape]) -> tuple[dict[str, list[Shape]], list[Shape]]:
    """For a parser, the shapes of each property of these objects, and those of the others."""
    properties: dict[str, list[Shape]] = {}
    for name, schema in (item for shape in shapes for item in shape.properties.items()):
        properties.setdefault(name, []).extend(schema.shapes or schema.loosened().shapes)
    return properties, [each for shape in shapes for other in shape.others for each in other.schema.shapes]


def readings(objects: list[Shape]) -> Iterator[tuple[Shape, list[Shape], list[Shape]]]:
    """For each property of each: the object, the property's own shapes, and those that a parser expects.

    A parser knows neither which of the objects it reads, nor which pattern a name has.
    """
    properties, others = listed(objects)
    for shape in objects:
        yield from ((shape, its.shapes, properties[name]) for name, its in shape.properties.items())
        for other in shape.others:
            unlisted = (its for name, its in properties.items() if name not in shape.properties)
            yield from ((shape, other.schema.shapes, expected) for expected in (others, *unlisted))


def is_misread(own: list[Shape], expected: list[Shape]) -> bool:
    """Whether a string could be taken for another type, or the other way round."""
    kinds, expected_kinds = {shape.kind for shape in own}, {shape.kind for shape in expected}
    return bool(kinds) and kinds != expected_kinds and "string" in kinds | expected_kinds


def split(shapes: list[Shape]) -> tuple[list[Shape], list[Shape]]:
    """The strings, and the rest."""
    return [each for each in shapes if each.kind == "string"], [
        each for each in shapes if each.kind != "string"
    ]


def read_json(parser: Parser, shapes: list[Shape], python_words: bool) -> int:
    """Reads a value of their types."""
    kinds = {shape.kind for shape in shapes}
    ways: list[int | str] = [parser.add("json", text=f"json-{k}") for k in ("object", "array") if k in kinds]
    number = parser.add("json", text="json-number")
    if "number" in kinds:
        ways.append(number)
    elif "integer" in kinds:
        digits, point = (
            parser.add("chars", text="[0-9-]", least=1),
            parser.add("chars", text="[.eE]", least=1),
        )
        ways.append(parser.sequence(parser.add("not", parser.sequence(digits, point)), number))
    words = ["true", "false"] * ("boolean" in kinds) + ["null"] * ("null" in kinds)
    return parser.choice(*ways, *words, *(PYTHON_WORDS[word] for word in words if python_words))


def read_lookalike(parser: Parser, strings: list[Shape]) -> int:
    """Reads their constants that would be taken for another type, and digits that a number would alter."""
    words = {word for shape in strings for word in shape.values or () if _looks_like_json(word)}
    codes = _read_codes(parser) if any(shape.is_plain for shape in strings) else []
    return parser.choice(*codes, *sorted(words, reverse=True))


def _read_codes(parser: Parser) -> list[int]:
    """A version such as 3.10, a hash such as 12e4, and an id that is too long for a double."""
    digit, digits = (parser.add("chars", text="[0-9]", least=1, most=most) for most in (1, -1))
    but_last = parser.add("repeat", parser.sequence(digit, parser.add("and", digit)), least=1)
    return [
        parser.sequence(digits, ".", but_last, "0"),
        parser.sequence(digits, "e", digits),
        parser.add("chars", text="[0-9]", least=17),
    ]


def _looks_like_json(word: str) -> bool:
    with suppress(ValueError, RecursionError):
        json.loads(word)
        return True
    return word in PYTHON_WORDS.values()


def bare_text(strings: list[Shape], rivals: list[Shape]) -> str | None:
    """A terminal's expression for strings without quotes, or None for any text.

    A strict schema's string may not start like a value of another type that the schema would refuse.
    """
    openings = {_OPENINGS[each.kind] for each in rivals if each.document.strict and not each.is_plain}
    if not openings and any(shape.is_plain for shape in strings):
        return None
    unlike = f" & ~/[{''.join(sorted(openings))}](?s:.*)/" if openings else ""
    return " | ".join(shape.text + (unlike if shape.values is None else "") for shape in strings)


class Layout:
    """Where a parser has one argument's parts: before, its name, lead, rest. The rest has the value."""

    def __init__(self, parser: Parser, to_name: Path) -> None:
        self.before, after = _around(parser, to_name)
        to_value = next(path for path in parser.walk(*after) if parser.has(path[-1], "tag", _TEXT, _JSON))
        at = after.index(to_value[0])
        self.lead, self.rest, self.value = after[:at], after[at:], to_value[-1]
        self.closing = _around(parser, to_value)[1] + self.rest[1:]


def _around(parser: Parser, path: Path) -> tuple[list[int], list[int]]:
    """What is read before and after its end."""
    before: list[int] = []
    after: list[int] = []
    for parent, child in pairwise(path):
        if parser.has(parent, "sequence"):
            parts = list(parser.nodes[parent].children)
            before, after = before + parts[: parts.index(child)], parts[parts.index(child) + 1 :] + after
    return before, after


class Tags:
    """A name and a value between tags, or as in a Python call.

    It is learnt from llama-common's parsers of a string and of an integer. The paths lead from what holds
    all the arguments to the name of each.
    """

    def __init__(self, parser: Parser, to_text: Path, to_json: Path) -> None:
        self.parser, self.text, self.json = parser, Layout(parser, to_text), Layout(parser, to_json)
        self.is_python = parser.has(to_text[0], "tag")
        self.has_bare_text = parser.has(self.text.value, "tag", _TEXT)
        self.closing = [] if self.is_python else self.json.closing  # there, the other arguments follow
        text_lead, json_lead = (self.literals(each.lead) for each in (self.text, self.json))
        self.names_type = text_lead != json_lead

    def literals(self, ids: list[int]) -> list[str]:
        nodes = (self.parser.nodes[path[-1]] for path in self.parser.walk(*ids))
        return [node.text for node in nodes if node.kind in ("literal", "token")]

    def read(self, parameters: Schema) -> int:
        """Reads the arguments in any order."""
        parser, (properties, others) = self.parser, listed(parameters.shapes)
        any_name = parser.add("chars", text=f"[^{_NOT_IN_NAMES}]", least=1)
        ways = [self._argument(name, shapes) for name, shapes in properties.items()]
        one = parser.choice(*ways, *([self._argument(any_name, others)] if others else []))
        if not self.is_python:
            return parser.add("repeat", one)
        more = parser.add("repeat", parser.sequence(",", parser.add("space"), one))
        return parser.add("repeat", parser.sequence(one, more), most=1)

    def _argument(self, name: int | str, shapes: list[Shape]) -> int:
        parser, (strings, others) = self.parser, split(shapes)

        def opening(layout: Layout) -> int:
            # A name counts once its lead has been read: until then it may be the start of a longer one.
            return parser.whole(
                "tool-arg-open", *self.json.before, parser.whole("tool-arg-name", name), *layout.lead
            )

        if self.is_python:
            return parser.sequence(opening(self.json), self.json.value)
        if not self.has_bare_text or not strings:
            value = parser.choice(parser.add("json", text="json-value"), *PYTHON_WORDS.values())
            return parser.sequence(opening(self.json), parser.tag(_JSON, value), *self.closing)
        as_text = parser.sequence(opening(self.text), *self.text.rest)
        if not others:
            return as_text
        is_word = parser.sequence(read_lookalike(parser, [] if self.names_type else strings), *self.closing)
        value = parser.tag(_JSON, read_json(parser, others, python_words=True))
        as_json = parser.sequence(opening(self.json), parser.add("not", is_word), value, *self.closing)
        if any(shape.is_plain for shape in strings):  # Kimi K3 writes the type, and its parser skips that
            said_text = parser.sequence(*self.json.before, name, '" type="string"')
            as_json = parser.sequence(parser.add("not", said_text), as_json)
        return parser.choice(parser.add("atomic", as_json), as_text)  # only the value's end shows its type

    def notation(self, writer: Writer) -> "Arguments":
        return _TagNotation(self, writer)


class Arguments(Notation):
    def value(self, parameters: Schema) -> Symbols | None:
        if parameters.document.strict:
            self.check(parameters.shapes)
        return self.lark.any_of(map(self.members, parameters.shapes))

    @abstractmethod
    def check(self, objects: list[Shape]) -> None:
        """Loses what the parser could misread."""


class _TagNotation(Arguments):
    def __init__(self, tags: Tags, writer: Writer) -> None:
        super().__init__(lark := writer.lark)
        self._tags, self._writer = tags, writer
        self._values = PythonNotation(lark) if tags.is_python else JsonNotation(lark)
        self.before_key = self._write(tags.json.before)
        self.separator = self._values.separator if tags.is_python else ()
        self._closing = self._write(tags.closing)

    def _write(self, ids: list[int]) -> Symbols:
        return self._writer.sequence(ids) or ()

    def check(self, objects: list[Shape]) -> None:
        for shape, own, expected in readings(objects) if self._tags.has_bare_text else ():
            if is_misread(own, expected):
                shape.lose(*UNIONS)
        for shape in objects:
            if any(name != name.strip() for name in shape.properties):  # the parser trims them
                shape.lose("properties")

    def key(self, name: str) -> Symbols:
        return self.lark.terminal(quoted(name))

    def other_key(self, names: list[str]) -> Symbols:
        banned = escaped(_NOT_IN_NAMES + " " * self._tags.is_python)
        return self.lark.terminal(" & ".join([rf"/[^{banned}\x00-\x1f]+/", r"/\S(.*\S)?/", *names]))

    def after_key(self, key: Symbols, schema: Schema) -> Symbols | None:
        return self.lark.once((self, schema), lambda: self._after_key(schema))

    def _after_key(self, schema: Schema) -> Symbols | None:
        tags, lark, lead = self._tags, self.lark, self._write(self._tags.json.lead)
        if tags.is_python or not tags.has_bare_text:
            value = self._values.value(schema)
            return value and lead + value + self._closing
        strings, others = split(schema.shapes)
        # Templates print a lone boolean or null as Python does.
        constants = (json.dumps(value) for shape in others for value in shape.values or ())
        words = [PYTHON_WORDS[each] for each in constants if each in PYTHON_WORDS]
        value = lark.any_of([self._values.any_of(others), lark.terminal(one_of(words)) if words else None])
        ways = [value and lead + value + self._closing]
        if strings:
            text = bare_text(strings, [] if tags.names_type else others)
            rest = self._constrained(text) if text else self._write(tags.text.rest)
            ways.append(self._write(tags.text.lead) + rest)
        return lark.any_of(ways)

    def _constrained(self, text: str) -> Symbols:
        """A string that fits this expression, and what closes it."""
        parser, rest, own = self._tags.parser, self._tags.text.rest, Written()
        forbidden = [tag for each in self._tags.literals(rest) if len(tag := each.strip()) > 1]
        for *_, id in parser.walk(*rest):
            if parser.has(id, "not"):  # the other way starts so, and the lexer would take that for text
                text = f"({text}) & ~/{escaped(self._tags.literals([id])[0][0])}(?s:.*)/"
            if parser.has(id, "through"):
                closing = self._write([parser.nodes[id].children[1]])
                own[id] = partial(self.lark.closed, text, forbidden, closing)
            elif parser.has(id, "until"):  # for a missing tag, which the parser forgives
                own[id] = lambda: None
        written = Writer(parser, self.lark, own).sequence(rest)
        return written or self.lark.closed(text, forbidden, self._closing)
