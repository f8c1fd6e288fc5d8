"""What holds a reply to its request's tools, schema or grammar. For the text helper."""

import re

from expertd.engine.llama import bridge
from expertd.engine.llama.bridge import NativeError
from expertd.engine.llama.sampler import Sampler
from expertd.engine.protocol.text import BadInput, Chat, Json, Raw
from expertd.engine.text import schemas
from expertd.engine.text.vocabulary import Vocabulary, well_formed

# llama.cpp allows 20 tabs or spaces at each gap in JSON, and a model that is at a loss fills them all.
_SPACE_RULE = re.compile(r"^space ::= .*$", re.MULTILINE)
_LESS_SPACE = r'space ::= | " " | "\n"{1,2} " "{0,12}'
# For formats that mark each call by itself, llama-common repeats calls whatever was asked, and blanks too.
_REPEATED_CALLS = re.compile(r"^tool-calls ::= \(tool-call\?? space\)\+$", re.MULTILINE)


class Constraints:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def tightened(self, grammar: str, request: Json) -> str:
        calls = "(tool-call space)+" if request["parallel_tool_calls"] else "tool-call space"
        grammar = _with_less_space(self.vocabulary.unescape(grammar))
        return _REPEATED_CALLS.sub(f"tool-calls ::= {calls}", grammar)

    def relaxed(self, request: Chat | Raw, unenforced: list[str]) -> tuple[str, ...]:
        strict = ["response"] * request.strict_schema + strict_tools(request)
        owners = tuple(owner + step for owner in strict for step in ".[:")
        entries = (self.vocabulary.unescape(well_formed(entry)) for entry in unenforced)
        return tuple(dict.fromkeys(entry for entry in entries if entry.startswith(owners)))

    def check_grammar(self, grammar: str, has_another: bool) -> None:
        if has_another:
            raise BadInput("`grammar` cannot be used with tools or a JSON schema.", "grammar")
        try:
            self.try_out({"grammar": grammar})
        except NativeError as error:
            fix = "give GBNF with a rule named root, no undefined rule and no left recursion"
            raise BadInput(f"`grammar` cannot be used ({error.brief}): {fix}.", "grammar") from None

    def check_ranges(self, sampling: Json) -> None:
        try:
            self.try_out(sampling)
        except NativeError as error:
            raise BadInput(f"A sampling setting is out of range: {error.brief}") from None

    def schema_grammar(
        self, schema: Json, param: str, unenforced: list[str], owner: str = "the response"
    ) -> str:
        try:
            made = bridge.call("schema_grammar", schema=schema)
            unenforced += made["relaxed"]
            grammar = _with_less_space(made["grammar"])
            self.try_out({"grammar": grammar})
        except NativeError as error:
            raise BadInput(f"The schema of {owner} cannot be used: {error.brief}", param) from None
        return grammar

    def try_out(self, sampling: Json) -> None:
        """What works here cannot fail in the engine, where a fault would cost every request."""
        Sampler(self.vocabulary.model, sampling, []).close()


def tools(chat: Chat, unenforced: list[str]) -> list[Json]:
    """Only those that may be called: a model that is shown others writes their calls as content."""
    functions = [tool.get("function") or {} for tool in chat.tools]
    if not all(isinstance(function.get("name"), str) and function["name"] for function in functions):
        raise BadInput("Each tool needs a `function` with a `name`.", "tools")
    if chat.tool_name is not None:
        if not (functions := [function for function in functions if function["name"] == chat.tool_name]):
            raise BadInput(f"`tool_choice` names {chat.tool_name!r}, which is not in `tools`.", "tool_choice")
    elif chat.tool_choice == "none":
        return []
    elif chat.tool_choice == "required" and not functions:
        raise BadInput("`tool_choice` requires a call, but there are no `tools`.", "tool_choice")
    return [
        {
            "type": "function",
            "function": {
                "name": function["name"],
                "description": function.get("description") or "",
                "parameters": schemas.relax_parameters(
                    function.get("parameters"), unenforced, function["name"]
                ),
            },
        }
        for function in functions
    ]


def strict_tools(request: Chat | Raw) -> list[str]:
    tools = request.tools if isinstance(request, Chat) else ()
    return [tool["function"]["name"] for tool in tools if tool["function"].get("strict")]


def answer_schema(schema: Json | bool | None, unenforced: list[str]) -> Json | None:
    if schema is False:
        raise BadInput("No reply fits the schema `false`.", "response_format")
    # llama-common takes an empty schema for none at all.
    return None if schema is None else schemas.relax(schema, unenforced) or {"description": "any JSON value"}


def _with_less_space(grammar: str) -> str:
    return _SPACE_RULE.sub(lambda _: _LESS_SPACE, grammar)
