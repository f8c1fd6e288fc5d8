"""The format of one request's replies: its schemas, and the forms that llama-common has for them."""

from expertd.engine.protocol.text import Json
from expertd.engine.text.grammar.forms import Form, whole_value
from expertd.engine.text.grammar.lark import Lark
from expertd.engine.text.grammar.shapes import Document, Schema
from expertd.engine.text.grammar.values import JsonNotation

_OBJECT, _NOTHING = {"type": "object"}, {"maxProperties": 0}
_OPENERS = ("required", "additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf")


class ReplyFormat:
    """Making one puts the schemas into the forms' parsers. All of it raises BadInput."""

    def __init__(self, described: list[Json], own: Json | None) -> None:
        """`own` is from `constraints.own_schemas`."""
        own = own or {"tools": [], "answer": None, "must_call": False, "parallel": False}
        self._tools = [_parameters(tool) for tool in own["tools"]]
        self._answer = _answer(own["answer"]) if own["answer"] else None
        self._parallel: bool = own["parallel"]
        self._is_forced = bool(own["must_call"] or self._answer)
        self._forms = [Form(each, self._tools) for each in described if self._tools or self._answer]
        self.spellings: dict[str, str] = {}  # another for a marker of the format
        self.param = "response_format" if self._answer else "tools"

        main = self._forms[-1] if self._forms else None
        self.follows_template = bool(main and (main.has_answer if self._answer else main.has_grammar))
        self.is_constrained = self.follows_template or bool(self._answer)
        self.scans = bool(main and main.scans)
        strict = [tool for tool in self._tools if tool.document.strict]
        self.is_strict = bool(strict)
        for tool in strict:
            if not self._forms[0].enforces(tool):
                fix = "Require a call with `tool_choice`, or do not ask for a strict schema"
                raise tool.document.refusal(
                    f"it is `strict`, and this chat template does not mark calls. {fix}"
                )

    @property
    def triggers(self) -> tuple[str, ...]:
        """Regular expressions for the start of a call. With none, the grammar is for the whole reply."""
        return () if self._is_forced else self._forms[0].triggers(self.spellings)

    @property
    def call_text(self) -> str:
        """The fixed parts of its calls."""
        return " ".join(self._forms[0].call_literals) if self._tools else ""

    def grammar(self, lark: Lark, loose: bool, thought_end: str = "") -> str:
        """With `loose`, schemas that are not strict hold only in outline."""
        ways = []
        if self._answer:
            answer = whole_value(JsonNotation(lark, keeps_order=True), self._answer, loose)
            if not self.follows_template:
                return lark.text(answer)
            ways.append(self._forms[-1].answers(lark, answer, thought_end))
        if self._tools:
            ways.append(self._forms[0].calls(lark, self.spellings, loose, self._is_forced, self._parallel))
        return lark.text(lark.either(ways))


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
