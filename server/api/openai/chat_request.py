"""The body of POST /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, Tag, model_validator

from expertd.engine.protocol.text import BadInput, Chat, Json
from expertd.server.api.core.requests import content, turns
from expertd.server.api.core.requests.body import Fields, Items
from expertd.server.api.core.requests.content import (
    AnyPart,
    Arguments,
    Attachment,
    CallName,
    LooseText,
    Result,
    Text,
    TextPart,
    Thought,
)
from expertd.server.api.core.requests.generation import TemplateRequest
from expertd.server.api.openai.sampling_request import MAX_TOP_LOGPROBS, SamplingRequest

ReplyPart = Annotated[
    AnyPart | Annotated[Thought, Tag("thought")],
    content.part_types(**content.THOUGHTS),
    BeforeValidator(content.as_part),
]


class CalledFunction(Fields):
    name: CallName = Field("", validate_default=True)
    arguments: Arguments = "{}"


class PastCall(Fields):
    id: LooseText = ""
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(custom := data.get("custom"), dict):
            arguments = {turns.CUSTOM_ARGUMENT: custom.get("input")}
            return data | {"function": {"name": custom.get("name"), "arguments": arguments}}
        return data

    def turn(self) -> Json:
        return turns.called(self.id, self.function.name, self.function.arguments)


class Function(turns.Function):
    defer_loading: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function
    defer_loading: bool = Field(False, description="Hides it until a tool_reference or a call names it.")


class PromptMessage(Fields):
    role: Literal["system", "developer", "user"]
    content: Text | None
    name: LooseText = ""
    images: Items[str] = Field([], description="In base64, as Ollama takes them.")
    tools: Items[Tool] = Field([], description="More tools, as SGLang takes them.")

    def turn(self) -> Json:
        text = self.content or ""
        if self.images:
            parts = [TextPart(text=text)] if isinstance(text, str) else text
            text = [*(Attachment(type="image", data=image) for image in self.images), *parts]
        return turns.said(self.role, text)


class ToolMessage(Fields):
    role: Literal["tool", "function"]
    content: Result = ""
    tool_call_id: LooseText = ""
    name: LooseText = ""

    def turn(self) -> Json:
        return turns.returned(self.tool_call_id, self.content)


class ReasoningDetail(Fields):
    """OpenRouter's. One that is encrypted has no text."""

    text: LooseText = Field("", validation_alias=AliasChoices("text", "summary", "thinking"))


class AssistantMessage(Fields):
    role: Literal["assistant"]
    content: str | Items[ReplyPart] = Field("", validation_alias=AliasChoices("content", "refusal"))
    name: LooseText = ""
    reasoning_content: Result = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    reasoning_details: Items[ReasoningDetail] = Field(
        [], validation_alias=AliasChoices("reasoning_details", "thinking_blocks")
    )
    tool_calls: Items[PastCall | None] = Field([], description="A gap in a JavaScript array is null.")
    function_call: CalledFunction | None = None
    audio: Json | None = None

    def turn(self) -> Json:
        parts = [TextPart(text=self.content)] if isinstance(self.content, str) else self.content
        said = [part for part in parts if not isinstance(part, Thought)]
        if self.audio:
            said.append(Attachment(type="audio"))
        # A client that sends a thought in several forms sends the same one.
        reasoning = (
            self.reasoning_content
            or "\n".join(content.plain(part.thinking) for part in parts if isinstance(part, Thought))
            or "".join(detail.text for detail in self.reasoning_details)
        )
        pieces = [turns.thought(reasoning), turns.said("assistant", said)]
        (turn,) = turns.joined([*pieces, *(call.turn() for call in self.calls())], "assistant")
        return turn

    def calls(self) -> list[PastCall]:
        legacy = [PastCall(function=self.function_call)] if self.function_call else []
        return [call for call in self.tool_calls if call] or legacy


Message = Annotated[PromptMessage | AssistantMessage | ToolMessage, Field(discriminator="role")]


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Items[Tool] = Field(min_length=1)


class AllowedChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(SamplingRequest, TemplateRequest):
    messages: Items[Message] = Field(min_length=1)
    system: Text = Field("", description="Goes before the messages.")
    tools: Items[Tool] = Field([])
    tool_choice: turns.Mode | Annotated[Tool | AllowedChoice, Field(discriminator="type")] = "auto"
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    n_probs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS, description="logprobs and top_logprobs in one.")

    def wanted_logprobs(self) -> int | None:
        if self.top_logprobs and not (self.logprobs or self.n_probs):
            raise BadInput("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.top_logprobs or self.n_probs if self.logprobs or self.n_probs else None

    def chat(self) -> Chat:
        if (last := self.messages[-1]).role == "user":
            content.check_newest(last.content or "", f"messages[{len(self.messages) - 1}].content")
        messages = [each.turn() | ({"name": each.name} if each.name else {}) for each in self.messages]
        system = [turns.said("system", self.system)] if self.system else []
        return self.chat_of(system + messages, *self._offer())

    def _offer(self) -> tuple[list[Json], turns.Mode, str | None]:
        """The tools that the model sees, how it may use them, and the one that it must call."""
        choice = self.tool_choice
        if isinstance(choice, str):
            return self._tools(set()), choice, None
        if isinstance(choice, Tool):
            return self._tools({choice.function.name}), "required", choice.function.name
        names = {tool.function.name for tool in choice.allowed_tools.tools}
        return turns.only(self._tools(names), names), choice.allowed_tools.mode, None

    def _tools(self, chosen: set[str]) -> list[Json]:
        """A deferred one is shown once the choice or the conversation has named it."""
        tools, named = list(self.tools), set(chosen)
        for message in self.messages:
            named |= content.referenced(message.content or "")
            if isinstance(message, AssistantMessage):
                named |= {call.function.name for call in message.calls()}
            elif isinstance(message, PromptMessage):
                tools += message.tools
        return [
            tool.function.internal()
            for tool in tools
            if tool.function.name in named or not (tool.defer_loading or tool.function.defer_loading)
        ]
