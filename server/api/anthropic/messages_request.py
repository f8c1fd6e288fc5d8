"""The body of POST /v1/messages, and of its count_tokens."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, Tag, field_validator, model_validator

from expertd.engine.protocol.text import Chat, Json, is_unfinished
from expertd.server.api.core.requests import content, turns
from expertd.server.api.core.requests.body import Fields, Items, T
from expertd.server.api.core.requests.content import (
    AnyPart,
    Arguments,
    CallName,
    LooseText,
    Part,
    Result,
    Text,
    TextPart,
    Thought,
)
from expertd.server.api.core.requests.generation import (
    INT32_MAX,
    INT64_MAX,
    ResponseFormat,
    Stops,
    TemplateRequest,
)

_HOSTED = re.compile(r"(server|mcp)_tool_use|\w+_tool_result|container_upload|browser_state")
_MODES: dict[str, turns.Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


def _blocks(content: str | list[T]) -> Sequence[T | TextPart]:
    return [TextPart(text=content)] if isinstance(content, str) else content


def _hosted_as_text(block: Any) -> Any:
    """The work of one of Anthropic's own tools is shown as JSON, in the newest message too."""
    if isinstance(block, dict) and _HOSTED.fullmatch(str(block.get("type"))):
        return {"text": content.readable(block)}
    return content.as_part(block)


class ClientTool(Fields):
    type: str = "custom"
    name: str = Field(min_length=1)
    description: str = ""
    input_schema: Json = Field(
        turns.NO_PARAMETERS, validation_alias=AliasChoices("input_schema", "parameters")
    )
    input_examples: Items[Json] = Field([])
    defer_loading: bool = False
    strict: bool = False

    @field_validator("type")
    @classmethod
    def _not_built_in(cls, kind: str) -> str:
        if kind != "custom":
            raise ValueError(f"{kind} is built into Anthropic's models. Give a tool with an input_schema.")
        return kind

    def function(self) -> Json:
        examples = "".join(
            f"\nAn example of its input: {content.as_text(each)}" for each in self.input_examples
        )
        return turns.function(self.name, self.description + examples, self.input_schema, self.strict)


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: LooseText
    name: CallName
    input: Arguments = Field({})

    def turn(self) -> Json:
        return turns.called(self.id, self.name, self.input)


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: LooseText
    content: Result = ""
    is_error: bool = False

    def turn(self) -> Json:
        parts = list(_blocks(self.content))
        if self.is_error:  # templates have no flag
            first = parts.pop(0) if isinstance(parts[0], TextPart) else None
            parts.insert(0, TextPart(text=f"Error: {getattr(first, 'text', '')}"))
        return turns.returned(self.tool_use_id, parts)


class ChangedTool(Fields):
    name: LooseText = ""
    definition: ClientTool | Json = Field({}, union_mode="left_to_right")  # a built-in one is passed over


class ToolChange(Fields):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool = ChangedTool()

    @property
    def name(self) -> str:
        return self.tool.definition.name if isinstance(self.tool.definition, ClientTool) else self.tool.name

    @property
    def text(self) -> str:
        can = "can now" if self.type == "tool_addition" else "can no longer"
        return f"The tool {self.name} {can} be called." if self.name else ""


class Compaction(Fields):
    """A summary that stands for earlier turns."""

    type: Literal["compaction"]
    text: LooseText = Field("", alias="content")
    tool_changes: Items[ToolChange] = Field([])


Block = Annotated[
    AnyPart
    | Annotated[Thought, Tag("thought")]
    | Annotated[ToolUseBlock, Tag("call")]
    | Annotated[ToolResultBlock, Tag("result")]
    | Annotated[ToolChange, Tag("change")]
    | Annotated[Compaction, Tag("summary")],
    content.part_types(
        **content.THOUGHTS,
        tool_use="call",
        tool_result="result",
        tool_addition="change",
        tool_removal="change",
        compaction="summary",
    ),
    BeforeValidator(_hosted_as_text),
]


class OutputConfig(Fields):
    effort: turns.Effort | None = None
    format: ResponseFormat | None = None


class BlockMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block] = ""
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: OutputConfig = OutputConfig()

    @model_validator(mode="after")
    def _blocks_fit_the_role(self) -> Self:
        for block in _blocks(self.content):
            role = "user" if isinstance(block, ToolResultBlock) else "assistant"
            if isinstance(block, Thought | ToolUseBlock | ToolResultBlock) and role != self.role:
                raise ValueError(f"a {block.type} block belongs in a message whose role is {role}")
        return self

    def as_turns(self) -> list[Json]:
        return turns.joined(map(self._turn, _blocks(self.content)), self.role)

    def _turn(self, block: Block) -> Json:
        if isinstance(block, Part):
            return turns.said(self.role, [block])
        if isinstance(block, Thought):
            return turns.thought(block.thinking)
        return (
            turns.said(self.role, block.text) if isinstance(block, ToolChange | Compaction) else block.turn()
        )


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


class MessagesRequest(TemplateRequest):
    messages: Items[BlockMessage] = Field(min_length=1)
    system: Text = ""
    max_tokens: int | None = Field(None, ge=0, le=INT64_MAX, description="0 only fills the prefix cache.")
    stop_sequences: Stops = Field([])
    tools: Items[ClientTool] = Field([])
    tool_choice: ToolUseChoice = ToolUseChoice()
    # The table of fields copies the values of these two to their flat names.
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()

    def stops(self) -> Stops:
        return self.stop_sequences

    def is_strict(self) -> bool:
        """This dialect has no other kind of schema."""
        return True

    def chat(self) -> Chat:
        if (last := self.messages[-1]).role == "user":
            content.check_newest(last.content, f"messages[{len(self.messages) - 1}].content")
        for message in self.messages:
            self.reasoning_effort = message.output_config.effort or self.reasoning_effort
        messages, choice = turns.joined(self._turns(), "assistant"), self.tool_choice
        name = choice.name if choice.type == "tool" else None
        chat = self.chat_of(messages, self._tools(), _MODES[choice.type], name)
        if chat.continue_final_message is None:
            return replace(chat, continue_final_message=is_unfinished(messages))
        return chat

    def _tools(self) -> list[Json]:
        """A deferred one is shown once the conversation has named it."""
        tools = {tool.name: tool for tool in self.tools}
        shown = {tool.name for tool in self.tools if not tool.defer_loading}
        for block in (block for message in self.messages for block in _blocks(message.content)):
            if isinstance(block, ToolUseBlock):
                shown.add(block.name)
            shown |= content.referenced(block.content if isinstance(block, ToolResultBlock) else [block])
            for change in block.tool_changes if isinstance(block, Compaction) else [block]:
                if isinstance(change, ToolChange):
                    (shown.add if change.type == "tool_addition" else shown.discard)(change.name)
                    if isinstance(change.tool.definition, ClientTool):
                        tools[change.name] = change.tool.definition
        return [
            tool.function() for name, tool in tools.items() if name in shown or name == self.tool_choice.name
        ]

    def _turns(self) -> Iterator[Json]:
        if system := content.plain(self.system):
            yield turns.said("system", system)
        last_user = max((at for at, each in enumerate(self.messages) if each.role == "user"), default=0)
        for at, message in enumerate(self.messages):
            is_cleared = message.clear_at != "never" and at < last_user
            if not is_cleared and (message.content or message.role != "system"):
                yield from message.as_turns()
