"""The body of POST /v1/chat/completions."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, Field

from expertd.engine.protocol.text import BadInput, Chat, Json
from expertd.server.api.core.requests.body import Fields, Items, Refusal
from expertd.server.api.core.requests.generation import INT32_MAX, TemplateRequest
from expertd.server.api.core.requests.turns import NO_PARAMETERS, TEXT_ONLY, Effort, Mode, Text, only
from expertd.server.api.openai.sampling_request import MAX_TOP_LOGPROBS, SamplingRequest


class CalledFunction(Fields):
    name: str = Field(min_length=1)
    arguments: str | Json = "{}"


class PastCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class PromptMessage(Fields):
    role: Literal["system", "developer", "user"]
    content: Text
    name: str | None = None


class ToolMessage(Fields):
    role: Literal["tool"]
    content: Text = ""
    tool_call_id: str | None = None
    name: str | None = None


class AssistantMessage(Fields):
    role: Literal["assistant"]
    content: Text = Field("", validation_alias=AliasChoices("content", "refusal"))
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Items[PastCall] = Field([])
    audio: None = None
    function_call: None = None


Message = Annotated[PromptMessage | AssistantMessage | ToolMessage, Field(discriminator="role")]


class Function(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json = Field(NO_PARAMETERS)
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Items[Tool] = Field(min_length=1)


class AllowedChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(SamplingRequest, TemplateRequest):
    refused: ClassVar[Mapping[str, Refusal]] = {
        **TemplateRequest.refused,
        "audio": Refusal(TEXT_ONLY),
        "function_call": Refusal("Use tool_choice.", ("none", "auto")),
        "functions": Refusal("Use tools."),
        "modalities": Refusal(TEXT_ONLY, (["text"],)),
        "web_search_options": Refusal("Give the model a search function in tools."),
    }

    messages: Items[Message] = Field(min_length=1)
    tools: Items[Tool] = Field([])
    tool_choice: Mode | Annotated[Tool | AllowedChoice, Field(discriminator="type")] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    reasoning_effort: Effort | None = None
    reasoning_budget_tokens: int | None = Field(None, ge=-1, le=INT32_MAX)
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"

    def wanted_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise BadInput("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

    def chat(self) -> Chat:
        tools, mode, name = self._offer()
        return Chat(
            messages=[message.model_dump(exclude_none=True) for message in self.messages],
            tools=tools,
            tool_choice=mode,
            tool_name=name,
            parallel_tool_calls=self.parallel_tool_calls,
            json_schema=self.constraint(),
            strict_schema=self.is_strict(),
            reasoning_effort=self.reasoning_effort,
            reasoning_budget=self.reasoning_budget_tokens,
            reasoning_format=self.reasoning_format,
            chat_template_kwargs=self.chat_template_kwargs,
            options=self.options(self.stops()),
            continue_final_message=self.continuation(),
        )

    def _offer(self) -> tuple[list[Json], Mode, str | None]:
        """The tools that the model sees, how it may use them, and the one that it must call."""
        tools, choice = [tool.model_dump() for tool in self.tools], self.tool_choice
        if isinstance(choice, str):
            return tools, choice, None
        if isinstance(choice, Tool):
            return tools, "required", choice.function.name
        allowed = choice.allowed_tools
        return only(tools, {tool.function.name for tool in allowed.tools}), allowed.mode, None
