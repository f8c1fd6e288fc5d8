"""The body of POST /v1/responses."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    TypeAdapter,
    field_validator,
    model_validator,
)

from expertd.engine.protocol.text import BadInput, Chat, Json
from expertd.server.api.core.requests import turns
from expertd.server.api.core.requests.body import Fields, Items, Refusal
from expertd.server.api.core.requests.generation import INT64_MAX, ResponseFormat, TemplateRequest
from expertd.server.api.core.requests.turns import Text
from expertd.server.api.openai.responses.session import StoreSession, is_reference
from expertd.server.api.openai.responses.tools import (
    CUSTOM_ARGUMENT,
    AllowedToolChoice,
    CustomTool,
    FunctionTool,
    Named,
    NamedChoice,
    Tool,
    ToolChoice,
    flatten,
)

_NO_LOGPROBS = "Use /v1/chat/completions for logprobs."


class InputMessage(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text | None

    def turn(self) -> Json:
        return turns.said(self.role, self.content or "")


class PastReasoning(Fields):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""

    def turn(self) -> Json:
        return turns.thought(self.content or self.summary)


class FunctionCall(Named):
    type: Literal["function_call"]
    call_id: str
    arguments: str | Json = "{}"

    def turn(self) -> Json:
        return turns.called(self.call_id, self.flat_name(), self.arguments)


class CustomCall(Named):
    type: Literal["custom_tool_call"]
    call_id: str
    input: str = ""

    def turn(self) -> Json:
        return turns.called(self.call_id, self.flat_name(), {CUSTOM_ARGUMENT: self.input})


class CallOutput(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Text = ""

    def turn(self) -> Json:
        return turns.returned(self.call_id, self.output)


class AdditionalTools(Fields):
    type: Literal["additional_tools"]
    tools: Items[Tool] = Field([])


class ItemReference(Fields):
    type: Literal["item_reference"]
    id: str

    def turn(self) -> Json:
        raise BadInput("An item_reference needs the stored responses.", "input")


def _typed(item: Any) -> Any:
    """A message and a reference may both leave their type out."""
    if not isinstance(item, dict):
        return item
    return item | {"type": "item_reference" if is_reference(item) else item.get("type") or "message"}


Item = Annotated[
    InputMessage | PastReasoning | FunctionCall | CustomCall | CallOutput | AdditionalTools | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]
_ITEM: TypeAdapter[Item] = TypeAdapter(Item)


class TextSettings(Fields):
    format: ResponseFormat | None = None
    verbosity: str = Field("medium", description="Ignored.")


class ReasoningSettings(Fields):
    effort: turns.Effort | None = None


class ResponsesRequest(TemplateRequest):
    refused: ClassVar[Mapping[str, Refusal]] = {
        **TemplateRequest.refused,
        "background": Refusal("Set stream, and stay connected.", (False,)),
        "context_management": Refusal("Compact the conversation in the client."),
        "conversation": Refusal("Use previous_response_id."),
        "image": Refusal(turns.TEXT_ONLY),
        "prompt": Refusal("This server stores no prompts: use instructions and input."),
        "top_logprobs": Refusal(_NO_LOGPROBS, (0,)),
        "truncation": Refusal("A prompt is never truncated.", ("disabled",)),
    }

    input: str | Items[Item]
    instructions: str | None = None
    tools: Items[Tool] = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1, le=INT64_MAX)
    reasoning: ReasoningSettings = ReasoningSettings()
    text: TextSettings = TextSettings()
    include: Items[str] = Field([])
    previous_response_id: str | None = None
    store: bool = True
    _sent: list[Any]  # the input's items, as they came

    @model_validator(mode="wrap")
    @classmethod
    def _keep_input(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        request = validate(data)
        if isinstance(data, dict):
            sent = data["input"]
            request._sent = [{"role": "user", "content": sent}] if isinstance(sent, str) else sent
        return request

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError(_NO_LOGPROBS)
        return include

    @cached_property
    def offered(self) -> dict[str, FunctionTool | CustomTool]:
        items = () if isinstance(self.input, str) else self.input
        more = [tool for item in items if isinstance(item, AdditionalTools) for tool in item.tools]
        return flatten([*self.tools, *more])

    def with_past(self, session: StoreSession) -> Self:
        """With the stored items that it names in its input. Raises BadInput."""
        items = [_ITEM.validate_python(item) for item in session.recall(self.previous_response_id)]
        for item in [_ITEM.validate_python(*self._sent)] if isinstance(self.input, str) else self.input:
            items.append(
                _ITEM.validate_python(session.item(item.id)) if isinstance(item, ItemReference) else item
            )
        session.renew()
        if self.store:
            session.expect(self.previous_response_id, self._sent)
        return self.model_copy(update={"input": items})

    def chat(self) -> Chat:
        tools, choice = [tool.function() for tool in self.offered.values()], self.tool_choice
        name = choice.flat_name() if isinstance(choice, NamedChoice) else None
        if isinstance(choice, AllowedToolChoice):
            tools, choice = turns.only(tools, flatten(choice.tools).keys()), choice.mode
        return Chat(
            messages=turns.joined(self._turns(), "assistant"),
            tools=tools,
            tool_choice=choice if isinstance(choice, str) else "required",
            tool_name=name,
            parallel_tool_calls=self.parallel_tool_calls,
            json_schema=self.text.format.constraint() if self.text.format else None,
            strict_schema=bool(self.text.format and self.text.format.is_strict()),
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
            options=self.options(),
            continue_final_message=self.continuation(),
        )

    def _turns(self) -> Iterator[Json]:
        if self.instructions:
            yield turns.said("system", self.instructions)
        if isinstance(self.input, str):
            yield turns.said("user", self.input)
        else:
            yield from (item.turn() for item in self.input if not isinstance(item, AdditionalTools))
