"""The fields that every dialect has, or takes over from llama-server: how to sample and how to stream."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from expertd.engine.protocol.senders import Tier
from expertd.engine.protocol.text import BadInput, Chat, Continuation, Json, Options, is_unfinished
from expertd.server.api.core.requests.body import Body, Fields, Items
from expertd.server.api.core.requests.fields import GENERATION, Table
from expertd.server.api.core.requests.turns import Effort, Mode
from expertd.server.sampling import Sampling

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1

Schema = Json | bool
TokenId = Annotated[int, Field(ge=0, le=INT32_MAX)]
Bias = Annotated[float, Field(ge=-100, le=100, strict=True)]
Word = Annotated[str, Field(max_length=256)]
Stops = str | Items[str]
Switch = Literal["enabled", "disabled", "between_tools"]  # the last allows only short notes between calls

MAX_WORDS = 1024  # in bad_words and in guided_choice
_TIERS = {"priority": Tier.PRIORITY, "fast": Tier.PRIORITY, "flex": Tier.FLEX}
_ANY_OBJECT = {"type": "object"}


def _as_schema(given: Any) -> Any:
    """Ollama has a word for any object, and vLLM and SGLang take a schema as text."""
    if not isinstance(given, str):
        return given
    try:
        return _ANY_OBJECT if given == "json" else from_json(given, allow_inf_nan=False)
    except ValueError:
        raise ValueError('give a JSON schema, or "json" for any object') from None


class NamedSchema(Fields):
    schema_: Schema | None = Field(None, alias="schema")
    strict: bool = False


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Schema | None = Field(None, alias="schema", description="Where llama-server's clients put it.")
    strict: bool = False

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.schema_ is None:
            raise ValueError('type "json_schema" needs a schema')
        return self

    def is_strict(self) -> bool:
        return (self.json_schema or self).strict

    def constraint(self) -> Schema | None:
        if self.type == "text":
            return None
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        return _ANY_OBJECT if schema is None else schema


class GenerationRequest(Body, Sampling, use_attribute_docstrings=False):  # reading them slows the start
    known: ClassVar[Table] = GENERATION

    model: str | None = Field(None, description="Picks one of several. A single model takes any name.")
    stream: bool = False
    sse_ping_interval: float = Field(10, le=3600, description="Seconds of silence before a heartbeat.")
    return_progress: bool = Field(False, description="A stream says how much of the prompt is computed.")
    timings_per_token: bool = Field(False, description="A stream's events have the timings so far.")
    seed: int | None = Field(None, ge=-INT64_MAX - 1, le=INT64_MAX, description="-1 is random.")
    logit_bias: dict[TokenId, Bias] = Field({}, fail_fast=True)
    allowed_token_ids: Items[TokenId] = Field([])
    bad_words: Items[Word] = Field([], max_length=MAX_WORDS)
    min_keep: int | None = Field(
        None, ge=0, le=INT32_MAX, description="The fewest tokens that a sampler leaves."
    )
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    stop_token_ids: Items[TokenId] = Field([])
    grammar: str | None = Field(None, description="GBNF, with a rule named root.")
    guided_choice: Items[Word] = Field([], max_length=MAX_WORDS, description="The reply is one of these.")
    response_format: ResponseFormat | None = None
    json_schema: Annotated[Json, BeforeValidator(_as_schema)] | None = Field(
        None, description="llama-server's short form of response_format."
    )
    cache_prompt: bool | None = None
    cache_salt: str | None = Field(None, max_length=1024, description="Reuses only prompts with the same.")
    priority: int = Field(
        0, description="The lowest starts first. Below 0 asks for the priority tier, above for flex."
    )
    service_tier: str | None = Field(None, description="priority or flex. Any other is the default.")

    def heartbeat_seconds(self) -> float | None:
        """As in llama-server, an interval that is not positive turns heartbeats off."""
        return max(self.sse_ping_interval, 0.01) if self.sse_ping_interval > 0 else None

    def constraint(self) -> Schema | None:
        schema = self.response_format.constraint() if self.response_format else None
        if self.json_schema is None:
            return schema
        if schema not in (None, _ANY_OBJECT, self.json_schema):
            raise BadInput("json_schema and response_format have different schemas: give one.", "json_schema")
        return self.json_schema

    def is_strict(self) -> bool:
        return bool(self.response_format and self.response_format.is_strict())

    def stops(self) -> Stops:
        """Each dialect has its own name for them."""
        raise NotImplementedError

    def options(self) -> Options:
        if self.guided_choice and self.grammar:
            raise BadInput("guided_choice cannot be used with grammar: give one.", "guided_choice")
        return Options(
            sampling=self.sampling() | ({"min_keep": self.min_keep} if self.min_keep else {}),
            seed=self.seed,
            logit_bias=self.logit_bias,
            allowed_token_ids=tuple(self.allowed_token_ids),
            bad_words=tuple(self.bad_words),
            ignore_eos=self.ignore_eos,
            stop=tuple(filter(None, [stops] if isinstance(stops := self.stops(), str) else stops)),
            include_stop=self.include_stop_str_in_output,
            stop_token_ids=frozenset(self.stop_token_ids),
            grammar=_one_of(self.guided_choice) if self.guided_choice else self.grammar,
            cache_prompt=self.cache_prompt,
            cache_salt=self.cache_salt,
            priority=self.priority or _TIERS.get(self.service_tier or "", 0),
        )


class TemplateRequest(GenerationRequest):
    """One whose prompt the chat template writes."""

    parallel_tool_calls: bool = True
    enable_thinking: bool | Switch | Effort | None = None
    reasoning_effort: Effort | None = None
    reasoning_budget_tokens: int | None = Field(None, ge=-1, le=INT32_MAX)
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"
    include_reasoning: bool = Field(True, description="With false the model thinks, and no thought is sent.")
    chat_template_kwargs: Json = Field({})
    continue_final_message: Continuation | None = None
    add_generation_prompt: bool | None = None

    def chat_of(self, messages: Sequence[Json], tools: Sequence[Json], mode: Mode, tool: str | None) -> Chat:
        """`tool` is the one that must be called."""
        effort, switch = self._thinking()
        continues = self._continuation(messages)
        return Chat(
            messages=messages,
            tools=tools,
            tool_choice=mode,
            tool_name=tool,
            parallel_tool_calls=self.parallel_tool_calls,
            json_schema=self.constraint(),
            strict_schema=self.is_strict(),
            reasoning_effort=effort,
            reasoning_budget=self.reasoning_budget_tokens,
            reasoning_format=self.reasoning_format,
            include_reasoning=self.include_reasoning,
            chat_template_kwargs=switch | self.chat_template_kwargs,
            options=self.options(),
            continue_final_message=continues,
            add_generation_prompt=bool(continues) or self.add_generation_prompt is not False,
        )

    def _thinking(self) -> tuple[str | None, Json]:
        """The effort, and the template's variables."""
        match self.enable_thinking:
            case None:
                return self.reasoning_effort, {}
            case False | "none" | "disabled" | "between_tools":
                return "none", {}
            case str(effort) if effort != "enabled":
                return self.reasoning_effort or effort, {"enable_thinking": True}
        return self.reasoning_effort, {"enable_thinking": True}

    def _continuation(self, messages: Sequence[Json]) -> Continuation | None:
        """None leaves it to the dialect or the server."""
        asked, opens = self.continue_final_message, self.add_generation_prompt
        if asked and opens:
            message = "add_generation_prompt must be the opposite of continue_final_message: leave it out."
            raise BadInput(message, "add_generation_prompt")
        return not opens and is_unfinished(messages) if asked is None and opens is not None else asked


def _one_of(texts: Iterable[str]) -> str:
    """In GBNF."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"'} | {chr(code): f"\\x{code:02X}" for code in range(32)})
    return "root ::= " + " | ".join(f'"{text.translate(escapes)}"' for text in texts)
