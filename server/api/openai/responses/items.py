"""The items of a Responses request's input. None that a conversation may hold is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, Tag

from expertd.engine.protocol.text import BadInput, Json
from expertd.server.api.core.requests import turns
from expertd.server.api.core.requests.body import Fields, Items, by_type
from expertd.server.api.core.requests.content import (
    Arguments,
    CallName,
    LooseText,
    Result,
    Text,
    as_text,
    readable,
)
from expertd.server.api.core.requests.generation import ResponseFormat
from expertd.server.api.openai.responses.session import is_reference
from expertd.server.api.openai.responses.tools import Named, Tool, ToolUpdate

COMPACTED = (
    "[Earlier turns were here. Another server summarized them, in a form that this model cannot read.]"
)

_BOOKKEEPING = ("id", "call_id", "status")


class TextSettings(Fields):
    format: ResponseFormat | None = None
    verbosity: str = Field("medium", description="Ignored.")


class ReasoningSettings(Fields):
    effort: turns.Effort | None = None


class InputMessage(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text | None

    def turn(self) -> Json:
        return turns.said(self.role, self.content or "")


class PastReasoning(Fields):
    type: Literal["reasoning"]
    content: Result = ""
    summary: Result = ""

    def turn(self) -> Json:
        return turns.thought(self.content or self.summary)


class PastCall(Named):
    type: Literal["function_call", "custom_tool_call"]
    name: CallName
    call_id: LooseText
    arguments: Arguments = "{}"
    input: LooseText = Field("", description="Of a custom tool.")

    def turn(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else {turns.CUSTOM_ARGUMENT: self.input}
        return turns.called(self.call_id, self.flat_name(), arguments)


class CallOutput(Fields):
    """Of a function, or of a tool that OpenAI defines and the client runs."""

    type: str
    call_id: LooseText = ""
    output: Result = ""

    def turn(self) -> Json:
        return turns.returned(self.call_id, self.output)


class AdditionalTools(Fields):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: LooseText = ""
    tools: Items[Tool] = Field([])

    def turn(self) -> Json | None:
        return (
            turns.returned(self.call_id, "The tools that were found can now be called.")
            if self.call_id
            else None
        )


class ConfigurationUpdate(Fields):
    type: Literal["configuration_update"]
    reasoning: ReasoningSettings = ReasoningSettings()
    text: TextSettings = TextSettings()
    tools: ToolUpdate = ToolUpdate()

    def turn(self) -> None:
        return None


class ItemReference(Fields):
    type: Literal["item_reference"]
    id: str

    def turn(self) -> Json:
        raise BadInput("An item_reference needs the stored responses.", "input")


class HostedItem(BaseModel, extra="allow"):
    """Any other, such as web_search_call or compaction, from a conversation that began on another server."""

    type: str

    def turn(self) -> Json | None:
        if self.type == "compaction_trigger":
            return None
        if "compaction" in self.type:
            return turns.said("user", COMPACTED)
        shown = {name: value for name, value in readable(dict(self)).items() if name not in _BOOKKEEPING}
        if not (call_id := as_text(dict(self).get("call_id"))):
            is_models = self.type.endswith("_call") or self.type == "mcp_approval_request"
            return turns.said("assistant" if is_models else "system", as_text(shown))
        if shown.pop("type").endswith("_output"):
            return turns.returned(call_id, as_text(shown))
        return turns.called(call_id, self.type.removesuffix("_call"), shown)


def _typed(item: Any) -> Any:
    """A message and a reference may both leave their type out."""
    if not isinstance(item, dict):
        return item
    return item | {"type": "item_reference" if is_reference(item) else item.get("type") or "message"}


Item = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[PastReasoning, Tag("reasoning")]
    | Annotated[PastCall, Tag("call")]
    | Annotated[CallOutput, Tag("result")]
    | Annotated[AdditionalTools, Tag("more_tools")]
    | Annotated[ConfigurationUpdate, Tag("update")]
    | Annotated[ItemReference, Tag("reference")]
    | Annotated[HostedItem, Tag("hosted")],
    by_type(
        message="message",
        reasoning="reasoning",
        function_call="call",
        custom_tool_call="call",
        function_call_output="result",
        custom_tool_call_output="result",
        computer_call_output="result",
        additional_tools="more_tools",
        tool_search_output="more_tools",
        configuration_update="update",
        item_reference="reference",
    ),
    BeforeValidator(_typed),
]
