"""Chat templates as llama-common applies them, with tool calls added to those that have none."""

import ctypes
import json
import re
import string
import weakref
from functools import cached_property
from typing import Any, NamedTuple

from expertd.engine.llama import bridge
from expertd.engine.protocol.text import Json, Message
from expertd.engine.text import scans, schemas
from expertd.engine.text.grammar.formats import ReplyFormat
from expertd.engine.text.grammar.forms import ANSWER_STAND_IN
from expertd.engine.text.history.examples import TOOL, Probe, example
from expertd.engine.text.history.turns import Turns, results_as_user
from expertd.engine.text.vocabulary import Vocabulary

# Goes before a template that cannot show a tool call, and writes each one into its turn's content.
# llama-common then derives the grammar and the parser from the whole, as it does for any template.
_CALLS_AS_CONTENT = """
{%- set rewritten = [] -%}
{%- for message in messages -%}
  {%- if message.tool_calls -%}
    {%- set text -%}
      {{- message.content or '' }}$opening[
      {%- for call in message.tool_calls -%}
        $call
        {{- '' if loop.last else ', ' -}}
      {%- endfor -%}]$closing
    {%- endset -%}
    {%- set thought = {'reasoning_content': message.reasoning_content}
        if message.reasoning_content else {} -%}
    {%- set _ = rewritten.append(dict(role=message.role, content=text, **thought)) -%}
  {%- elif message.role == 'tool' -%}
    {#- Only llama-common's probes have this role. A strict template would fail them. -#}
    {%- set _ = rewritten.append({'role': 'user', 'content': message.content}) -%}
  {%- else -%}
    {%- set _ = rewritten.append(message) -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = rewritten -%}
"""
_MARKER = "<tool_call>"


class _CallForm(NamedTuple):
    opening: str = _MARKER
    closing: str = ""
    call: str = (
        """{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}"""
    )
    example: str = '{"name": "<tool name>", "arguments": {<arguments>}}'


# llama-common knows these templates by a part of their source, and then reads calls in this form alone.
_KNOWN_FORMS = {
    "List of tools: ": _CallForm(
        "<|tool_call_start|>",
        "<|tool_call_end|>",
        "{{ call.function.name }}({% for name, value in call.function.arguments.items() %}"
        "{{ name }}={{ value | tojson }}{{ '' if loop.last else ', ' }}{% endfor %})",
        "<tool name>(<argument>=<value>)",
    ),
    "<｜tool▁call▁begin｜>' + tool['type']": _CallForm("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),  # noqa: RUF001
}

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_CALL_TOKEN = re.compile(r"[<\[|]+(tool|function)_calls?[|\]>]+", re.IGNORECASE)


class ThoughtTags(NamedTuple):
    start: str
    ends: tuple[str, ...]  # none if the format has no thoughts

    def is_open(self, opening: str) -> bool:
        """Whether a reply starts inside a thought. `opening` is what the prompt has of that reply."""
        thought = opening.partition(self.start)[2] if self.start else opening
        return bool(self.ends) and self.start in opening and not any(end in thought for end in self.ends)


class Rendering:
    """One request's prompt, and the format and the parser for its replies."""

    def __init__(self, applied: Json, vocabulary: Vocabulary, own_schemas: Json | None) -> None:
        self.text: str = applied["text"]
        self.sampling: Json = applied["sampling"]
        self.stop: list[str] = applied["stop"]
        # The control tokens that the parser must see, and as what text. It gets no others.
        self.markers = dict(zip(applied["markers"], vocabulary.pieces(applied["markers"]), strict=True))
        self._syntax = applied["syntax"]
        weakref.finalize(self, bridge.function("syntax_close", None, ctypes.c_void_p), self._syntax)
        self.format = ReplyFormat(applied["forms"], own_schemas)
        for text in vocabulary.control_text.findall(self.format.call_text):  # llama-common overlooks some
            self.markers[vocabulary.control_ids[text]] = text.encode()
        self.parallel = bool(
            own_schemas and own_schemas["parallel"]
        )  # whether a reply may have several calls
        # Among the ends of a thought, llama-common lists the start of a call where its parser stops at one.
        self._stops = [*dict.fromkeys(end.strip() for end in self.sampling["reasoning_ends"])]
        ends = tuple(stop for stop in self._stops if "call" not in stop.lower())
        self.thought = ThoughtTags(self.sampling["reasoning_start"].strip(), ends)
        self.before = Message()
        if applied["continues"]:  # the parser reads the message that is continued too
            self.before = self.parse(b"", b"", final=False)

    @cached_property
    def call_starts(self) -> list[str]:
        """The texts that a call may start with, in a format that has thoughts."""
        triggers = self.format.triggers if self.format.is_constrained else ()
        words = [re.sub(r"(?s)\\(.)", r"\1", trigger) for trigger in triggers]
        # Where a thought is a message of its own, as gpt-oss's is, so is a call.
        header = self.sampling["generation_prompt"].partition(self.thought.start or "\n")[0].strip()
        return [each for each in (*words, *self._stops, header) if each and each not in self.thought.ends]

    def user_turns(self, tokens: list[int]) -> list[int]:
        starts: list[int] = bridge.call("syntax_user_turns", self._syntax, tokens=tokens)
        return starts

    def parse(self, text: bytes, token_starts: bytes, final: bool) -> Message:
        read = bridge.call("syntax_parse", self._syntax, text, token_starts, size=len(text), final=final)
        content = read["content"].removeprefix(self.before.content)
        return Message(content, read["reasoning"].removeprefix(self.before.reasoning), read["calls"])


class Template:
    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        """An empty source takes the model's own template, or else ChatML."""
        opened = bridge.call("template_open", vocabulary.model, source=source)
        self.source: str = opened["source"]
        self.caps: Json = opened["caps"]
        self._vocabulary = vocabulary
        self._native = self._native_with_tools = self._narrowed(self.source, opened["templates"])
        if for_tools := opened["tool_use_source"]:  # some models have a second template
            self._native_with_tools = self._narrowed(for_tools, opened["templates"])
        self.probe = Probe(self._text_of, self.caps["supports_tool_calls"])

    def render(self, **request: Any) -> Rendering:
        """A tool that the template cannot print is shown in a plainer form. Its grammar stays the same."""
        try:
            return self._apply(**request)
        except bridge.NativeError:
            tools = request.get("tools", [])
            if (shown := [self._printable(tool) for tool in tools]) == tools:
                raise
        return self._apply(**request, shown_tools=shown)

    def _narrowed(self, source: str, native: int) -> int:
        if (narrowed := scans.narrowed(source)) != source:
            # llama-common takes a last newline off each time.
            native = bridge.call("template_open", self._vocabulary.model, source=narrowed + "\n")["templates"]
        return native

    def _apply(self, own_schemas: Json | None = None, **request: Any) -> Rendering:
        native = self._native_with_tools if request.get("tools") else self._native
        applied = bridge.call("template_apply", self._vocabulary.model, native, **request)
        if "json_schema" in request:  # a few templates print it
            shown = json.dumps(request["json_schema"], ensure_ascii=False)
            applied["text"] = applied["text"].replace(ANSWER_STAND_IN, shown)
        return Rendering(applied, self._vocabulary, own_schemas)

    def _printable(self, tool: Json) -> Json:
        try:
            self._apply(messages=example("user")[0], tools=[TOOL], shown_tools=[tool])
        except bridge.NativeError:
            function = tool["function"]
            return tool | {"function": function | {"parameters": schemas.printable(function["parameters"])}}
        return tool

    def _text_of(self, messages: Turns, **request: Any) -> str:
        return self._apply(messages=messages, **request).text

    def nearest_effort(self, effort: Any) -> Any:
        """In place of a level that the template refuses. Of two as near, the higher."""
        if effort not in self.caps["reasoning_effort_rejected"]:
            return effort
        taken = [level for level in _EFFORTS if level not in self.caps["reasoning_effort_rejected"]]
        wanted = _EFFORTS.index(effort)
        return min(reversed(taken), key=lambda level: abs(_EFFORTS.index(level) - wanted), default=effort)

    @cached_property
    def with_calls(self) -> "Template":
        rewriting = string.Template(_CALLS_AS_CONTENT).substitute(self._call_form._asdict())
        return _TemplateWithCalls(self._vocabulary, rewriting + self.source)

    @cached_property
    def _call_form(self) -> _CallForm:
        return next((form for sign, form in _KNOWN_FORMS.items() if sign in self.source), _CallForm())

    def tool_instructions(self, tools: list[Json]) -> str:
        """What the system prompt must say because the template does not."""
        lines = []
        if tools and not self.caps["supports_tools"]:
            lines += [
                "You have these tools:",
                *(json.dumps(t["function"], ensure_ascii=False) for t in tools),
            ]
        if tools and not self.caps["supports_tool_calls"]:
            form = self._call_form
            written = f"{form.opening}[{form.example}]{form.closing}"
            lines.append(f"To call tools, reply with {written}. If none is needed, answer directly.")
        return "\n".join(lines)


class _TemplateWithCalls(Template):
    """Takes the model's own token for a call, where it has one, as another spelling of the marker."""

    def _text_of(self, messages: Turns, **request: Any) -> str:
        return super()._text_of(results_as_user(messages), **request)

    def render(self, **request: Any) -> Rendering:
        rendering = super().render(**request)
        if (
            request["tools"]
            and self._call_form.opening == _MARKER
            and (own := next(filter(_CALL_TOKEN.fullmatch, self._vocabulary.special_texts), None))
        ):
            rendering.markers[self._vocabulary.tokenize(own)[0]] = _MARKER.encode()
            rendering.format.spellings[_MARKER] = own
        return rendering
