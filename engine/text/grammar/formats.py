"""The format of one request's replies: its schemas, and the forms that llama-common has for them."""

import re
import threading
from typing import NamedTuple

from expertd.engine.protocol.text import Json
from expertd.engine.text.grammar.forms import Form, whole_value
from expertd.engine.text.grammar.lark import Lark
from expertd.engine.text.grammar.shapes import Document, Schema
from expertd.engine.text.grammar.values import JsonNotation

_OBJECT, _NOTHING = {"type": "object"}, {"maxProperties": 0}
_OPENERS = ("required", "additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf")


class _Parts(NamedTuple):
    tools: list[Schema]
    answer: Schema | None
    forms: list[Form]


class ReplyFormat:
    """Making one puts the schemas into the forms' parsers. All of it raises BadInput."""

    def __init__(self, described: list[Json], own: Json | None) -> None:
        """`own` is from `constraints.own_schemas`."""
        own = own or {"tools": [], "answer": None, "must_call": False, "parallel": False}
        tools = [_parameters(tool) for tool in own["tools"]]
        answer = _answer(own["answer"]) if own["answer"] else None
        forms = [Form(each, tools) for each in described if tools or answer]
        self._source: _Parts | str = _Parts(tools, answer, forms)
        self._writing = threading.Lock()  # equal requests share this, and its schemas are worked out lazily
        self._parallel: bool = own["parallel"]
        self._is_forced = bool(own["must_call"] or answer)
        self._triggers = forms[0].triggers if tools else ()
        self.spellings: dict[str, str] = {}  # another for a marker of the format
        self.param = "response_format" if answer else "tools"
        self.call_text = " ".join(forms[0].call_literals) if tools else ""  # the fixed parts of its calls
        self.follows_template = bool(forms and (forms[-1].has_answer if answer else forms[-1].has_grammar))
        self.is_constrained = self.follows_template or bool(answer)
        self.scans = bool(forms and forms[-1].scans)
        self.is_strict = any(tool.document.strict for tool in tools)
        for tool in tools:
            if tool.document.strict and not forms[0].enforces(tool):
                cause = "it is `strict`, and this chat template does not mark calls"
                raise tool.document.refusal(f"{cause}. Require one with `tool_choice`, or turn `strict` off")

    @property
    def triggers(self) -> tuple[str, ...]:
        """Regular expressions for the start of a call. With none, the grammar is for the whole reply."""
        return () if self._is_forced else (*self._triggers, *map(re.escape, self.spellings.values()))

    def grammar(self, lark: Lark, loose: bool, thought_end: str) -> str:
        """With `loose`, schemas that are not strict hold only in outline."""
        with self._writing:
            source = self._source
            return source if isinstance(source, str) else self._write(source, lark, loose, thought_end)

    def _write(self, source: _Parts, lark: Lark, loose: bool, thought_end: str) -> str:
        ways = []
        if source.answer:
            answer = whole_value(JsonNotation(lark, keeps_order=True), source.answer, loose)
            if not self.follows_template:
                return lark.text(answer)
            ways.append(source.forms[-1].answers(lark, answer, thought_end))
        if source.tools:
            ways.append(source.forms[0].calls(lark, self.spellings, loose, self._is_forced, self._parallel))
        return lark.text(lark.either(ways))

    def settle(self, grammar: str) -> None:
        """Keeps it in place of all that it came from, which would make garbage collection slow."""
        with self._writing:
            source, self._source = self._source, grammar
        if not isinstance(source, str):
            for document in [each.document for each in (*source.tools, source.answer) if each]:
                document.dismantle()


def _parameters(tool: Json) -> Schema:
    given = tool["parameters"] if isinstance(tool["parameters"], dict) else {}
    takes_nothing = not given or (given.get("properties") == {} and not any(map(given.get, _OPENERS)))
    document = Document(given, tool["name"], "tools", tool["strict"])
    schema = document.schema([given, _OBJECT, _NOTHING if takes_nothing else True], tool["name"])
    if tool["strict"] and not schema.shapes:
        raise document.refusal("no object fits it")
    return schema if schema.shapes else document.schema([_OBJECT], tool["name"])


def _answer(answer: Json) -> Schema:
    document = Document(answer["schema"], "the response", "response_format", answer["strict"])
    return document.schema([document.root], "response")
