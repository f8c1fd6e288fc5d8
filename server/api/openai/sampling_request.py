"""The fields that OpenAI's chat and text completion requests share, with llama-server's additions."""

from typing import Annotated, Literal

from pydantic import Field

from expertd.engine.protocol.text import BadInput, Raw
from expertd.server.api.core.requests.body import Fields
from expertd.server.api.core.requests.generation import INT32_MAX, INT64_MAX, GenerationRequest, Stops

MAX_TOP_LOGPROBS = 20

TokenLimit = Annotated[int, Field(ge=-1, le=INT64_MAX, description="-1 is the same as none.")]


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(False, description="Each chunk has the usage so far.")


class SamplingRequest(GenerationRequest):
    stream_options: StreamOptions = StreamOptions()
    include_usage: bool = Field(False, description="The same as in stream_options.")
    n: int = Field(1, ge=1, le=INT32_MAX)
    max_completion_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    stop: Stops = Field([])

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

    def stops(self) -> Stops:
        return self.stop


class RawRequest(SamplingRequest):
    """One whose prompt takes no template."""

    raw: Literal[True] = True
    add_special_tokens: bool = Field(
        True, description="Starts a text with the token that the model wants there."
    )
    skip_special_tokens: bool = Field(True, description="Leaves control tokens out of the reply's text.")

    def raw_of(self, prompt: str | list[int]) -> Raw:
        return Raw(
            prompt,
            self.constraint(),
            self.options(),
            self.is_strict(),
            add_special=self.add_special_tokens,
            skip_special=self.skip_special_tokens,
        )
