"""The body of POST /v1/messages, and of its count_tokens."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, Tag, field_validator, model_validator

from expertd.engine.protocol.text import Chat, Json, is_unfinished
from expertd.server.api.core.requests import turns
from expertd.server.api.core.requests.body import Fields, Items, Refusal, T
from expertd.server.api.core.requests.generation import INT32_MAX, INT64_MAX, ResponseFormat, TemplateRequest
from expertd.server.api.core.requests.turns import AnyPart, Attachment, Text, TextPart, part_types

_HOSTED = re.compile(r"(server|mcp)_tool_use|\w+_tool_result|container_upload|browser_state")
_KEEP_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_MODES: dict[str, turns.Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


def _blocks(content: str | list[T]) -> Sequence[T | TextPart]:
    return [TextPart(text=content)] if isinstance(content, str) else content


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def turn(self) -> Json:
        return turns.thought(self.thinking)


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str = Field(min_length=1)
    input: Json = Field({})

    def turn(self) -> Json:
        return turns.called(self.id, self.name, self.input)


class ToolReference(Fields):
    """How a client's own tool search loads a deferred tool."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return [_readable(item) for item in value]
    if not isinstance(value, dict):
        return value
    unreadable = ("encrypted_", "cache_control", *["data"] * (value.get("type") == "base64"))
    return {name: _readable(item) for name, item in value.items() if not name.startswith(unreadable)}


def _hosted_as_text(block: Any) -> Any:
    """The work of one of Anthropic's own tools, in a conversation that began there, is shown as JSON."""
    if isinstance(block, dict) and _HOSTED.fullmatch(str(block.get("type"))):
        return {"type": "text", "text": json.dumps(_readable(block), ensure_ascii=False)}
    return block


ResultPart = Annotated[
    AnyPart | Annotated[ToolReference, Tag("tool_reference")],
    part_types("tool_reference"),
    BeforeValidator(_hosted_as_text),
]


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[ResultPart] = ""
    is_error: bool = False

    def turn(self) -> Json:
        parts = [
            part if isinstance(part, Attachment) else TextPart(text=part.text)
            for part in _blocks(self.content or "")
        ]
        if self.is_error:  # templates have no flag
            first = parts.pop(0) if isinstance(parts[0], TextPart) else None
            parts.insert(0, TextPart(text=f"Error: {getattr(first, 'text', '')}"))
        return turns.returned(self.tool_use_id, parts)


Block = Annotated[
    AnyPart
    | Annotated[ThinkingBlock, Tag("thinking")]
    | Annotated[ThinkingBlock, Tag("redacted_thinking")]
    | Annotated[ToolUseBlock, Tag("tool_use")]
    | Annotated[ToolResultBlock, Tag("tool_result")],
    part_types("thinking", "redacted_thinking", "tool_use", "tool_result"),
    BeforeValidator(_hosted_as_text),
]


class BlockMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]

    @model_validator(mode="after")
    def _blocks_fit_the_role(self) -> Self:
        for block in _blocks(self.content):
            role = "user" if isinstance(block, ToolResultBlock) else "assistant"
            if not isinstance(block, TextPart | Attachment) and role != self.role:
                raise ValueError(f"a {block.type} block belongs in a message whose role is {role}")
        return self

    def as_turns(self) -> list[Json]:
        pieces = (
            turns.said(self.role, [block]) if isinstance(block, TextPart | Attachment) else block.turn()
            for block in _blocks(self.content or "")
        )
        return turns.joined(pieces, self.role)


class ClientTool(Fields):
    type: str = "custom"
    name: str = Field(min_length=1)
    description: str = ""
    input_schema: Json = Field(turns.NO_PARAMETERS)
    defer_loading: bool = False
    strict: bool = False

    @field_validator("type")
    @classmethod
    def _not_built_in(cls, kind: str) -> str:
        if kind != "custom":
            raise ValueError(f"{kind} is built into Anthropic's models. Give a tool with an input_schema.")
        return kind


class ToolUseChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_name(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise ValueError('type "tool" needs a name')
        return self


class Thinking(Fields):
    type: Literal["enabled", "disabled", "between_tools", "adaptive"] = "adaptive"
    budget_tokens: int | None = Field(None, ge=0, le=INT32_MAX)

    @property
    def off(self) -> bool:
        return self.type in ("disabled", "between_tools")  # which allows only short notes between calls


class OutputConfig(Fields):
    effort: turns.Effort | None = None
    format: ResponseFormat | None = None


class MessagesRequest(TemplateRequest):
    refused: ClassVar[Mapping[str, Refusal]] = {
        **TemplateRequest.refused,
        "container": Refusal("This server runs no code."),
        "context_management": Refusal("Compact the conversation in the client.", (_KEEP_THINKING,)),
        "mcp_servers": Refusal("Connect to them in the client, and list their tools in tools."),
        "output_format": Refusal("Use output_config.format."),
    }

    messages: Items[BlockMessage] = Field(min_length=1)
    system: Text = ""
    max_tokens: int | None = Field(None, ge=0, le=INT64_MAX, description="0 only fills the prefix cache.")
    stop_sequences: Items[str] = Field([])
    tools: Items[ClientTool] = Field([])
    tool_choice: ToolUseChoice = ToolUseChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()

    def chat(self) -> Chat:
        choice, thinking, output = self.tool_choice, self.thinking, self.output_config
        switch = {"enable_thinking": True} if thinking.type == "enabled" else {}
        messages, continues = turns.joined(self._turns(), "assistant"), self.continuation()
        return Chat(
            messages=messages,
            tools=self._tools(),
            tool_choice=_MODES[choice.type],
            tool_name=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            json_schema=output.format.constraint() if output.format else None,
            strict_schema=True,  # this dialect has no other kind
            reasoning_effort="none" if thinking.off else output.effort,
            reasoning_budget=thinking.budget_tokens,
            chat_template_kwargs=switch | self.chat_template_kwargs,
            options=self.options(self.stop_sequences),
            continue_final_message=is_unfinished(messages) if continues is None else continues,
        )

    def _tools(self) -> list[Json]:
        """A deferred one is shown once the conversation has named it."""
        named = {self.tool_choice.name}
        for message in self.messages:
            for block in _blocks(message.content):
                if isinstance(block, ToolUseBlock):
                    named.add(block.name)
                elif isinstance(block, ToolResultBlock):
                    parts = _blocks(block.content)
                    named |= {part.tool_name for part in parts if isinstance(part, ToolReference)}
        shown = [tool for tool in self.tools if not tool.defer_loading or tool.name in named]
        return [turns.function(tool.name, tool.description, tool.input_schema, tool.strict) for tool in shown]

    def _turns(self) -> Iterator[Json]:
        if system := turns.plain(self.system):
            yield turns.said("system", system)
        for message in self.messages:
            yield from message.as_turns()
