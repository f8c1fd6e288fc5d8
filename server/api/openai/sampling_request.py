"""The fields that OpenAI's chat and text completion requests share, with llama-server's additions."""

from typing import Annotated

from pydantic import Field

from expertd.engine.protocol.text import BadInput, Json
from expertd.server.api.core.requests.body import Fields, Items
from expertd.server.api.core.requests.generation import (
    INT32_MAX,
    INT64_MAX,
    GenerationRequest,
    ResponseFormat,
    Schema,
)

MAX_TOP_LOGPROBS = 20

TokenLimit = Annotated[int, Field(ge=-1, le=INT64_MAX, description="-1 is the same as none.")]


class StreamOptions(Fields):
    include_usage: bool = False


class SamplingRequest(GenerationRequest):
    stream_options: StreamOptions = StreamOptions()
    return_progress: bool = Field(False, description="A stream says how much of the prompt is computed.")
    n: int = Field(1, ge=1, le=INT32_MAX)
    max_completion_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    stop: str | Items[str] = Field([])
    response_format: ResponseFormat | None = None
    json_schema: Json | None = Field(None, description="llama-server's short form of response_format.")

    def may_be_empty(self) -> bool:
        """Whether a reply of no tokens is of any use."""
        return False

    def token_limit(self) -> int | None:
        for name in ("max_completion_tokens", "max_tokens", "n_predict"):
            tokens: int | None = getattr(self, name)
            if tokens == 0 and not self.may_be_empty():
                raise BadInput(f"{name}: must be at least 1", name)
            if tokens is not None:
                return tokens
        return None

    def constraint(self) -> Schema | None:
        return self.response_format.constraint() if self.response_format else self.json_schema

    def is_strict(self) -> bool:
        return bool(self.response_format and self.response_format.is_strict())

    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop
