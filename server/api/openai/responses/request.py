"""The body of POST /v1/responses."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

from pydantic import Field, ModelWrapValidatorHandler, TypeAdapter, field_validator, model_validator

from expertd.engine.protocol.text import BadInput, Chat, Json
from expertd.server.api.core.requests import turns
from expertd.server.api.core.requests.body import Items
from expertd.server.api.core.requests.content import check_newest
from expertd.server.api.core.requests.generation import INT64_MAX, Stops, TemplateRequest
from expertd.server.api.openai.responses.items import (
    AdditionalTools,
    ConfigurationUpdate,
    InputMessage,
    Item,
    ItemReference,
    ReasoningSettings,
    TextSettings,
)
from expertd.server.api.openai.responses.session import StoreSession
from expertd.server.api.openai.responses.tools import (
    AllowedToolChoice,
    NamedChoice,
    Offered,
    Tool,
    ToolChoice,
    flatten,
)

_ITEM: TypeAdapter[Item] = TypeAdapter(Item)


class ResponsesRequest(TemplateRequest):
    input: str | Items[Item]
    instructions: str | None = None
    tools: Items[Tool] = Field([])
    tool_choice: ToolChoice = "auto"
    max_output_tokens: int | None = Field(None, ge=1, le=INT64_MAX)
    stop: Stops = Field([])
    # The table of fields copies the values of these two to their flat names.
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
            raise ValueError("Use /v1/chat/completions for logprobs.")
        return include

    @cached_property
    def offered(self) -> Offered:
        """Of two definitions in the conversation, the later holds."""
        offered = flatten(self.tools)
        known = dict(offered)
        for item in () if isinstance(self.input, str) else self.input:
            if isinstance(item, AdditionalTools):
                known |= (more := flatten(item.tools))
                offered |= more
            elif isinstance(item, ConfigurationUpdate):
                offered = item.tools.apply(known, offered)
        return offered

    def stops(self) -> Stops:
        return self.stop

    def with_past(self, session: StoreSession) -> Self:
        """With the stored items that it names in its input, and their updates made. Raises BadInput."""
        self._check_last()
        items = [_ITEM.validate_python(item) for item in session.recall(self.previous_response_id)]
        for item in [_ITEM.validate_python(*self._sent)] if isinstance(self.input, str) else self.input:
            items.append(
                _ITEM.validate_python(session.item(item.id)) if isinstance(item, ItemReference) else item
            )
        session.renew()
        if self.store:
            session.expect(self.previous_response_id, self._sent)
        request = self.model_copy(update={"input": items})
        for update in (item for item in items if isinstance(item, ConfigurationUpdate)):
            request.reasoning_effort = update.reasoning.effort or request.reasoning_effort
            request.response_format = update.text.format or request.response_format
        return request

    def chat(self) -> Chat:
        tools, choice = [tool.function() for tool in self.offered.values()], self.tool_choice
        name = choice.flat_name() if isinstance(choice, NamedChoice) else None
        if isinstance(choice, AllowedToolChoice):
            tools, choice = turns.only(tools, flatten(choice.tools).keys()), choice.mode
        mode = choice if isinstance(choice, str) else "required"
        return self.chat_of(turns.joined(self._turns(), "assistant"), tools, mode, name)

    def _check_last(self) -> None:
        if isinstance(self.input, str) or not self.input:
            return
        last, param = self.input[-1], f"input[{len(self.input) - 1}]"
        if isinstance(last, InputMessage) and last.role == "user":
            check_newest(last.content or "", f"{param}.content")
        if last.type == "compaction_trigger":
            raise BadInput(
                f"{param}: this server cannot compact. Ask the model for a summary instead.", param
            )

    def _turns(self) -> Iterator[Json]:
        if self.instructions:
            yield turns.said("system", self.instructions)
        if isinstance(self.input, str):
            yield turns.said("user", self.input)
        else:
            yield from filter(None, (item.turn() for item in self.input))
