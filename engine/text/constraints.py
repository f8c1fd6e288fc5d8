"""What holds a reply to its request's tools, schema or GBNF. For the text helper.

Each grammar is tried here. What works here cannot fail in the engine, where a fault would cost every request.
"""

import json
import re
from contextlib import suppress

from expertd.engine.llama.grammars import BadOpening, GrammarError, Grammars
from expertd.engine.protocol.text import BadInput, Chat, Grammar, Json, Raw
from expertd.engine.text import schemas
from expertd.engine.text.grammar import gbnf
from expertd.engine.text.grammar.formats import ReplyFormat
from expertd.engine.text.grammar.lark import Lark
from expertd.engine.text.templates import Rendering
from expertd.engine.text.vocabulary import Vocabulary, well_formed

_LONGEST_HEADER = 64  # characters of a turn's header, with which some formats' calls start


class Constraints:
    """All of this raises BadInput."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self.grammars = vocabulary, Grammars(vocabulary.model, sparse=True)

    @property
    def end_tokens(self) -> list[int]:
        return self.grammars.tokenizer.eos_tokens

    def _lark(self) -> Lark:
        return Lark(self._vocabulary.control_ids, self._vocabulary.control_text, self.end_tokens)

    def for_gbnf(self, request: Chat | Raw) -> Grammar:
        if request.constrained:
            raise BadInput("`grammar` cannot be used with tools or a JSON schema.", "grammar")
        lark, text = self._lark(), well_formed(request.options.grammar or "")
        try:
            grammar = Grammar(lark.text(gbnf.Reader(text, lark, self._token).rule("root")))
            self.grammars.start(grammar, request.options.owner)
        except (ValueError, GrammarError, RecursionError) as error:
            cause = "its rules are nested too deeply" if isinstance(error, RecursionError) else error
            fix = "give GBNF with a rule named root and no undefined rule"
            raise BadInput(f"`grammar` cannot be used ({cause}): {fix}.", "grammar") from None
        return grammar

    def for_raw(self, raw: Raw) -> Grammar:
        return self._tried(ReplyFormat([], own_schemas(raw)), Grammar(""), raw.options.owner)

    def for_chat(self, rendering: Rendering, opening: str, owner: str) -> Grammar | None:
        """`opening` is what the prompt has of the reply. Raises BadOpening too."""
        reply, thought = rendering.format, rendering.thought
        if not reply.is_constrained:
            return None
        if not reply.follows_template:
            return self._tried(reply, Grammar(""), owner)
        if not reply.triggers:
            ends = rendering.sampling["reasoning_ends"] if thought.start else []
            return self._tried(reply, Grammar("", self._tokens(opening)), owner, *ends[:1])
        # A format that scans for its calls reads the opening too.
        start = (opening * reply.scans + thought.start).lstrip()
        settings = Grammar(
            "",
            self._tokens(opening) if reply.scans else (),
            reply.triggers,
            before="" if reply.scans else opening[-_LONGEST_HEADER:],
            thought_start="" if thought.is_open(opening) else start,
            thought_ends=tuple(map(re.escape, thought.ends)) if thought.start else (),
            is_strict=reply.is_strict,
        )
        return self._tried(reply, settings, owner)

    def _tried(self, reply: ReplyFormat, settings: Grammar, owner: str, thought_end: str = "") -> Grammar:
        def tried(loose: bool) -> Grammar:
            grammar = settings._replace(text=reply.grammar(self._lark(), loose, thought_end))
            self.grammars.start(grammar, owner)
            reply.settle(grammar.text)
            return grammar

        try:
            return tried(loose=False)
        except BadOpening:
            raise
        except (GrammarError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        with suppress(GrammarError, RecursionError):
            return tried(loose=True)
        fix = "simplify it, or do not ask for a strict schema"
        raise BadInput(f"A schema is too complex for a grammar ({cause}): {fix}.", reply.param)

    def _token(self, text: str) -> int:
        if text not in self._vocabulary.special_texts:
            raise ValueError(f"{text[:100]} is not one token")
        return self._vocabulary.encode(text, parse_special=True)[-1]

    def _tokens(self, text: str) -> tuple[int, ...]:
        """With exactly these bytes, to which some tokenizers would add spaces."""
        vocabulary, tokens = self._vocabulary, []
        specials = sorted(
            (each for each in vocabulary.special_texts if each.strip() and each in text), key=len
        )
        parts = re.split(f"({'|'.join(map(re.escape, reversed(specials)))})", text) if specials else [text]
        for at, part in enumerate(parts):
            tokens += (
                [self._token(part)]
                if at % 2
                else self.grammars.tokenizer.greedy_tokenize(vocabulary.unescape(part))
            )
        return tuple(tokens)


def shown_tools(chat: Chat) -> list[Json]:
    return [
        {
            "type": "function",
            "function": {
                "name": function["name"],
                "description": function.get("description") or "",
                "parameters": schemas.shown_parameters(function.get("parameters"), function["name"]),
            },
        }
        for function in _functions(chat)
    ]


def own_schemas(request: Chat | Raw) -> Json:
    """For `ReplyFormat`, as the client wrote them."""
    own: Json = {"tools": [], "must_call": False, "parallel": False, "answer": None}
    if isinstance(request, Chat):
        own["tools"] = [
            {"name": each["name"], "parameters": each.get("parameters"), "strict": bool(each.get("strict"))}
            for each in _functions(request)
        ]
        own["must_call"] = request.tool_name is not None or request.tool_choice == "required"
        own["parallel"] = request.parallel_tool_calls and request.tool_name is None
    if request.json_schema is not None and not own["must_call"]:
        if request.json_schema is False:
            raise BadInput("No reply fits the schema `false`.", "response_format")
        own["answer"] = {"schema": request.json_schema, "strict": request.strict_schema}
    return dict(json.loads(well_formed(json.dumps(own, ensure_ascii=False))))


def _functions(chat: Chat) -> list[Json]:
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
    return functions
