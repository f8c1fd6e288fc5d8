"""MiniMax M3's call format, in which arrays and objects are elements too."""

from expertd.engine.text.grammar.arguments import (
    UNIONS,
    Arguments,
    bare_text,
    is_misread,
    listed,
    read_json,
    read_lookalike,
    readings,
    split,
)
from expertd.engine.text.grammar.lark import Lark, Symbols, characters, quoted
from expertd.engine.text.grammar.peg import Node, Parser, Writer
from expertd.engine.text.grammar.shapes import Schema, Shape
from expertd.engine.text.grammar.values import JsonNotation

_MARKER = "]<]minimax[>["  # before every tag
_CONTAINERS = ("array", "object")


class Elements:
    def __init__(self, parser: Parser) -> None:
        self._parser = parser
        self._entries: dict[tuple[Shape, ...], int] = {}
        self._any_name = parser.add("chars", text="[^<>/\\n]", least=1)
        self._closing = parser.whole("tool-arg-close", f"{_MARKER}</", self._any_name, ">")

    def read(self, parameters: Schema) -> int:
        return self._parser.add("repeat", self._entry(parameters.shapes))

    def _entry(self, shapes: list[Shape]) -> int:
        """Reads one item of these arrays, or one member of these objects."""
        parser, key = self._parser, tuple(dict.fromkeys(shapes))
        if key in self._entries:
            return self._entries[key]
        name = f"element-{len(self._entries)}"
        self._entries[key] = rule = parser.add("rule", text=name)  # it may hold itself
        if key[0].kind == "array":
            items = _items(shapes)
            opening = parser.add("atomic", parser.sequence(f"{_MARKER}<item>"))
            entry = parser.tag(
                "tool-arg-item",
                opening,
                self._content(items or key[0].items[1].loosened().shapes),
                self._closing,
            )
        else:
            properties, others = listed(list(key))
            ways = [self._member(name, its) for name, its in properties.items()]
            entry = parser.choice(*ways, *([self._member(self._any_name, others)] if others else []))
        parser.put(rule, Node("rule", name, [parser.sequence(parser.add("space"), entry)]))
        return rule

    def _member(self, name: int | str, shapes: list[Shape]) -> int:
        parser = self._parser
        opening = parser.whole("tool-arg-open", f"{_MARKER}<", parser.whole("tool-arg-name", name), ">")
        return parser.tag("tool-arg", opening, self._content(shapes), self._closing)

    def _content(self, shapes: list[Shape]) -> int:
        """Where it can be one of several kinds, nothing is given out until its end shows which."""
        parser, (strings, others), ways = self._parser, split(shapes), []
        end = parser.add("and", parser.sequence(f"{_MARKER}</"))
        for kind in _CONTAINERS:
            if containers := [shape for shape in others if shape.kind == kind]:
                entries = parser.add("repeat", self._entry(containers), least=int(bool(strings)))
                ways.append(
                    parser.sequence(parser.tag(f"tool-arg-{kind}", entries), parser.add("space"), end)
                )
        is_word = parser.add("not", parser.sequence(read_lookalike(parser, strings), end))
        # This format's mapper passes a value on as it is written, so Python's words stay text.
        value = read_json(parser, [shape for shape in others if _may_be_json(shape)], python_words=False)
        ways.append(parser.sequence(is_word, parser.tag("tool-arg-value", value), end))
        if strings:
            ways.append(parser.tag("tool-arg-string-value", parser.add("until", text=_MARKER)))
        elif not any(map(_may_be_json, others)):
            ways.pop()
        return parser.choice(*(parser.add("atomic", way) for way in ways[:-1]), *ways[-1:])

    def notation(self, writer: Writer) -> Arguments:
        return _ElementNotation(writer.lark)


def _may_be_json(shape: Shape) -> bool:
    return shape.kind not in _CONTAINERS or not shape.parts


def _items(arrays: list[Shape]) -> list[Shape]:
    return [each for shape in arrays for item in (*shape.items[0], shape.items[1]) for each in item.shapes]


def _is_misread(own: list[Shape], expected: list[Shape]) -> bool:
    has_containers = any(shape.kind in _CONTAINERS for shape in own + expected)
    return is_misread(own, expected) or (has_containers and bool(own) and set(own) != set(expected))


class _ElementNotation(Arguments):
    def __init__(self, lark: Lark) -> None:
        super().__init__(lark)
        self._scalars = JsonNotation(lark)
        self.before_key = lark.space + lark.literal(f"{_MARKER}<")

    def check(self, objects: list[Shape]) -> None:
        for shape, own, expected in readings(objects):
            if _is_misread(own, expected):
                shape.lose(*UNIONS)

    def _check_containers(self, containers: list[Shape], strings: list[Shape]) -> None:
        # Nothing but the schema tells an empty array from an empty object or string.
        rivals = containers + strings
        if len({shape.kind for shape in rivals}) > 1 and not all(shape.is_plain for shape in rivals):
            containers[0].lose(*UNIONS)
        self.check([shape for shape in containers if shape.kind == "object"])
        arrays = [shape for shape in containers if shape.kind == "array"]
        for shape in arrays:
            if any(_is_misread(item.shapes, _items(arrays)) for item in (*shape.items[0], shape.items[1])):
                shape.lose("anyOf", "oneOf", "enum", "const", "prefixItems")

    def key(self, name: str) -> Symbols:
        return self.lark.terminal(quoted(name))

    def other_key(self, names: list[str]) -> Symbols:
        return self.lark.terminal(" & ".join([r"/[^<>\/\x00-\x1f]+/", *names]))

    def item(self, schema: Schema) -> Symbols | None:
        rest = self.after_key(name := self.key("item"), schema)
        return rest and self.before_key + name + rest

    def after_key(self, key: Symbols, schema: Schema) -> Symbols | None:
        content = self.lark.once((self, schema), lambda: self._content(schema))
        return content and characters(">") + content + characters("</") + key + characters(">")

    def _content(self, schema: Schema) -> Symbols | None:
        """With the marker that follows it."""
        lark, (strings, others) = self.lark, split(schema.shapes)
        marker = lark.literal(_MARKER)
        containers = [shape for shape in others if shape.kind in _CONTAINERS]
        scalars = [shape for shape in others if shape.kind not in _CONTAINERS]
        if containers and schema.document.strict:
            self._check_containers(containers, strings)
        ways = [(value := self._scalars.any_of(scalars)) and value + marker]
        for shape in containers:
            entries = self.items(shape) if shape.kind == "array" else self.members(shape)
            ways.append(None if entries is None else entries + lark.space + marker)
        if strings:
            text = bare_text(strings, scalars)
            any_text = lark.until([marker, characters(_MARKER)]) + marker
            ways.append(lark.closed(text, [_MARKER], marker) if text else any_text)
        return lark.any_of(ways)
