"""The fields that every dialect has, or takes over from llama-server: how to sample and how to stream."""

from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from expertd.engine.protocol.text import BadInput, Continuation, Json, Options
from expertd.server.api.core.requests.body import Body, Fields, Items, Refusal
from expertd.server.sampling import Sampling

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1

Schema = Json | bool
TokenId = Annotated[int, Field(ge=0, le=INT32_MAX)]
Bias = Annotated[float, Field(ge=-100, le=100, strict=True)]

_CONSTRAINTS = "Give a JSON schema as the format of the reply, or GBNF in grammar."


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
        return {"type": "object"} if schema is None else schema


class GenerationRequest(Body, Sampling, use_attribute_docstrings=False):  # reading them slows the start
    refused: ClassVar[Mapping[str, Refusal]] = {
        "best_of": Refusal("Use n, and choose by the logprobs.", (1,)),
        "echo": Refusal("Only /v1/completions repeats its prompt.", (False,)),
        "guided_choice": Refusal(_CONSTRAINTS),
        "guided_grammar": Refusal(_CONSTRAINTS),
        "guided_json": Refusal(_CONSTRAINTS),
        "guided_regex": Refusal(_CONSTRAINTS),
        "lora": Refusal("Merge the adapter into the model."),
        "min_tokens": Refusal("Use ignore_eos with max_tokens.", (0,)),
        "n_probs": Refusal("Use logprobs.", (0,)),
        "prompt_logprobs": Refusal("Use echo with logprobs, on /v1/completions."),
        "structured_outputs": Refusal(_CONSTRAINTS),
    }

    model: str | None = Field(None, description="Picks one of several. A single model takes any name.")
    stream: bool = False
    sse_ping_interval: float = Field(10, le=3600, description="Seconds of silence before a heartbeat.")
    seed: int | None = Field(None, ge=-INT64_MAX - 1, le=INT64_MAX, description="-1 is random.")
    logit_bias: dict[TokenId, Bias] = Field({}, fail_fast=True)
    ignore_eos: bool = False
    stop_token_ids: Items[TokenId] = Field([])
    grammar: str | None = Field(None, description="GBNF, with a rule named root.")
    cache_prompt: bool | None = None
    cache_salt: str | None = Field(None, max_length=1024, description="Reuses only prompts with the same.")

    def heartbeat_seconds(self) -> float | None:
        """As in llama-server, an interval that is not positive turns heartbeats off."""
        return max(self.sse_ping_interval, 0.01) if self.sse_ping_interval > 0 else None

    def options(self, stops: Iterable[str] = ()) -> Options:
        return Options(
            sampling=self.sampling(),
            seed=self.seed,
            logit_bias=self.logit_bias,
            ignore_eos=self.ignore_eos,
            stop=tuple(stop for stop in stops if stop),
            stop_token_ids=frozenset(self.stop_token_ids),
            grammar=self.grammar,
            cache_prompt=self.cache_prompt,
            cache_salt=self.cache_salt,
        )


class TemplateRequest(GenerationRequest):
    """One whose prompt the chat template writes."""

    refused: ClassVar[Mapping[str, Refusal]] = {
        **GenerationRequest.refused,
        "chat_template": Refusal("Start the server with --chat-template-file."),
        "moderation": Refusal("This server has no moderation model."),
    }

    chat_template_kwargs: Json = Field({})
    continue_final_message: Continuation | None = None
    add_generation_prompt: bool | None = None

    def continuation(self) -> Continuation | None:
        """None leaves it to the dialect or the server."""
        asked, opens = self.continue_final_message, self.add_generation_prompt
        if asked is not None and opens is bool(asked):
            message = "add_generation_prompt must be the opposite of continue_final_message: leave it out."
            raise BadInput(message, "add_generation_prompt")
        return not opens if asked is None and opens is not None else asked
