"""One form of a reply, which is calls or a JSON answer: llama-common's parser for it, and its grammar."""

import json
import re
from functools import partial

from expertd.engine.protocol.text import Json
from expertd.engine.text.grammar.arguments import Arguments, Tags
from expertd.engine.text.grammar.elements import Elements
from expertd.engine.text.grammar.lark import Lark, Symbols
from expertd.engine.text.grammar.peg import Node, Parser, Path, Writer, Written
from expertd.engine.text.grammar.shapes import Schema
from expertd.engine.text.grammar.values import GemmaNotation, JsonNotation

# What native/bridge/text/forms.cpp gives llama-common in place of the schemas.
_STAND_IN = "expertd-{}-{}"
_ANSWER = "expertd-answer"
ANSWER_STAND_IN = json.dumps({"properties": {_ANSWER: {}}})


def whole_value(notation: JsonNotation | Arguments, schema: Schema, loose: bool) -> Symbols:
    """With `loose`, a schema that is not strict holds only in outline."""
    document = schema.document
    symbols = None if loose and not document.strict else notation.value(schema)
    if symbols is None and not document.strict:
        symbols = notation.value(schema.outline())
    if symbols is None:
        raise document.refusal("no value fits it")
    return symbols


class Form:
    def __init__(self, described: Json, tools: list[Schema]) -> None:
        self.parser = parser = Parser(described)
        self.has_grammar: bool = described["has_grammar"]
        self._format, self._triggers = described["format"], described["triggers"]
        self._arguments: dict[int, Schema] = {}  # by the node that reads them
        self._syntax: Tags | Elements | None = None
        self._paths = list(parser.walk(parser.root)) if parser.nodes else []
        self._put_in(tools)
        parser.save()
        self._enforced = set(self._arguments.values())
        # Some formats know nothing of schemas, and read an answer as any content.
        self._answers = self._find("schema", _ANSWER) or self._find("tag", "content")
        self.has_answer = bool(self._answers)
        # Where a format gives these, a call may start inside a thought too.
        self._starts = [id for rule in self._find("trigger") for id in parser.nodes[rule].children[1:]]
        self.scans = bool(self._starts)

    def _find(self, kind: str, *texts: str) -> list[int]:
        return [path[-1] for path in self._paths if self.parser.has(path[-1], kind, *texts)]

    def _put_in(self, tools: list[Schema]) -> None:
        parser = self.parser
        found = {(node.kind, node.text): path for path in self._paths for node in [parser.nodes[path[-1]]]}
        for at, parameters in enumerate(tools):
            text, number, required = (_STAND_IN.format(at, kind) for kind in ("text", "json", "required"))
            if path := found.get(("schema", text)):
                self._arguments[path[-1]] = parameters
                _mend_call_id(parser, path[-3])
            if ("literal", text) not in found:
                continue
            to_text = _within_list(parser, found["literal", text])
            if self._format == "peg-gemma4":
                read = max(id for id, node in enumerate(parser.nodes) if node[:2] == ("rule", "gemma4-dict"))
            else:
                if not self._syntax and self._format == "peg-minimax-m3":
                    self._syntax = Elements(parser)
                self._syntax = self._syntax or Tags(
                    parser, to_text, _within_list(parser, found["literal", number])
                )
                read = self._syntax.read(parameters)
            holder = parser.nodes[to_text[0]]
            parser.put(
                to_text[0],
                holder._replace(children=[read]) if holder.kind == "tag" else Node("sequence", "", [read]),
            )
            self._arguments[to_text[0]] = parameters
            # Outside the list, the required stand-in has a rule of its own.
            if (path := found.get(("literal", required))) and to_text[0] not in path:
                parser.put(next(id for id in reversed(path) if parser.has(id, "rule")), Node("sequence"))
        for path in self._paths:
            inside = parser.nodes[path[-1]].children
            if parser.has(path[-1], "tag", "tool-args") and parser.has(inside[0], "rule", "json-value"):
                self._name_each(path[-2], path[-1], tools)

    def _name_each(self, call: int, arguments: int, tools: list[Schema]) -> None:
        """Inkling's parser has one place for every tool's name and arguments. This makes it a choice."""
        parser, parts = self.parser, list(self.parser.nodes[call].children)
        inner = [parser.nodes[part].children for part in parts]
        names = [
            at for at, its in enumerate(inner) if len(its) == 1 and parser.has(its[0], "tag", "tool-name")
        ]
        if not names:
            return
        name, end = names[0], parts.index(arguments)
        own = parser.nodes[parser.nodes[inner[name][0]].children[0]]
        ways = []
        for parameters in tools:
            text = json.dumps(parameters.document.owner, ensure_ascii=False)[1:-1]
            if own.kind != "literal" or own.text == text:
                opening = parser.sequence(parser.whole("tool-name", text), *parts[name + 1 : end])
                read = parser.add("sequence", arguments, text=text)
                self._arguments[read] = parameters
                ways.append(parser.sequence(parser.add("atomic", opening), read))
        parser.put(call, Node("sequence", "", [*parts[:name], parser.choice(*ways), *parts[end + 1 :]]))

    def enforces(self, parameters: Schema) -> bool:
        return self.has_grammar and parameters in self._enforced

    @property
    def triggers(self) -> tuple[str, ...]:
        # Functionary's grammar starts after its trigger, with which its prompt ends.
        if self._triggers == [">>>(?!all)"]:
            names = (re.escape(each.document.owner) for each in self._arguments.values())
            return (f">>>((?:{'|'.join(names)})\n)",)
        starts = (each for id in self._starts for each in self.parser.spellings(id))
        return (*self._triggers, *(re.escape("".join(part.text for part in each)) for each in starts))

    @property
    def call_literals(self) -> list[str]:
        nodes = (self.parser.nodes[path[-1]] for path in self.parser.walk(*self._find("trigger")))
        return [node.text for node in nodes if node.kind == "literal"]

    def answers(self, lark: Lark, answer: Symbols, thought_end: str) -> Symbols:
        parser = self.parser
        own: Written = dict.fromkeys(self._answers, lambda: answer)
        own |= dict.fromkeys(self._arguments, lambda: None)
        writer = Writer(parser, lark, own)
        # Where the parser forgives a thought that is not closed, it would take the answer for more of it.
        ways = (id for choice in self._find("choice") for id in parser.nodes[choice].children)
        own |= dict.fromkeys((id for id in ways if parser.has(id, "and")), lambda: None)
        for id in self._find("repeat"):
            (inside,) = parser.nodes[id].children
            if parser.has(inside, "literal") and parser.nodes[inside].text == thought_end:
                own[id] = partial(writer.write, inside)
        return writer.write(parser.root) or ()

    def calls(
        self, lark: Lark, spellings: dict[str, str], loose: bool, forced: bool, parallel: bool
    ) -> Symbols:
        # LFM's parser reads any name, a tool's too, with any arguments.
        own: Written = dict.fromkeys(self._find("rule", "tool-undeclared"), lambda: None)
        writer = Writer(self.parser, lark, own)
        if forced:  # llama-common lets any text precede the call, and a model with nothing to call never ends
            own |= dict.fromkeys(self._find("tag", "content"), lambda: lark.space)
        for text, other in spellings.items():
            both = partial(lark.either, [lark.literal(text), lark.literal(other)])
            own |= dict.fromkeys(self._find("literal", text), both)
        for id in self._find("trigger", "tool-calls"):
            own |= self._repeated_calls(writer, id, parallel)
        notation = self._notation(writer)
        for id, parameters in self._arguments.items():
            own[id] = partial(whole_value, notation, parameters, loose)
        roots = self._find("trigger") if self.triggers and not forced else [self.parser.root]
        return lark.any_of(map(writer.write, roots)) or ()

    def _notation(self, writer: Writer) -> JsonNotation | Arguments:
        if self._syntax:
            return self._syntax.notation(writer)
        if self._format != "peg-gemma4":
            return JsonNotation(writer.lark)
        quote = next(id for id, node in enumerate(self.parser.nodes) if node.text == GemmaNotation.QUOTE)
        return GemmaNotation(writer.lark, writer.write(quote) or ())

    def _repeated_calls(self, writer: Writer, rule: int, parallel: bool) -> Written:
        """Where each call has its own marker, llama-common repeats calls and blanks whatever was asked."""
        parser, lark = self.parser, writer.lark
        loop = parser.nodes[parser.nodes[rule].children[0]]
        calls = [path for path in parser.walk(*loop.children) if parser.has(path[-1], "trigger", "tool-call")]
        if (loop.kind, loop.least, loop.most) != ("repeat", 1, -1) or not calls:
            return {}
        most = None if parallel else 1
        return {rule: lambda: lark.repeat((writer.write(calls[0][-1]) or ()) + lark.space, 1, most)}


def _within_list(parser: Parser, path: Path) -> Path:
    """From the innermost list of arguments that holds its end."""
    for at, id in reversed(list(enumerate(path))):
        if (parser.has(id, "repeat") and parser.nodes[id].most < 0) or parser.has(id, "tag", "tool-args"):
            return path[at:]
    raise AssertionError("this call format has no list of arguments")


def _mend_call_id(parser: Parser, call: int) -> None:
    """Mistral writes `name[CALL_ID]id[ARGS]`, and llama-common expects `[ARGS]` after the name as well.

    This also holds the name back until the id has been read, since a call's first delta has both.
    """
    parts = parser.nodes[call].children
    if len(parts) < 3 or not parser.has(parts[1], "repeat") or not parser.has(parts[2], "literal"):
        return
    last = parts[0]
    while parser.nodes[last].children:
        last = parser.nodes[last].children[-1]
    if parser.has(last, "literal", parser.nodes[parts[2]].text):
        parser.put(last, Node("literal"))
        opening = parser.add("atomic", parser.sequence(*parts[:3]))
        parser.put(call, Node("sequence", "", [opening, *parts[3:]]))
