"""POST /v1/embeddings."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

from fastapi import Request, Response
from pydantic import AliasChoices, BeforeValidator, Field
from pydantic_core import to_json

from expertd.engine.protocol.text import BadInput
from expertd.engine.protocol.tokens import Mixed
from expertd.server.api.core.replies.delivery import list_response
from expertd.server.api.core.requests.body import Body, Items
from expertd.server.api.core.requests.generation import INT32_MAX, TokenId
from expertd.server.api.core.route import CurrentInference, CurrentMeter, DialectRouter
from expertd.server.api.core.vectors import Embedded, VectorRun, floats
from expertd.server.api.openai.errors import openai_error

Part = str | Annotated[TokenId, Field(strict=True)]


def _unwrapped(prompt: Any) -> Any:
    """llama-server takes a text in an object too, where it may have images beside it."""
    if isinstance(prompt, list):
        return [_unwrapped(each) if isinstance(each, dict) else each for each in prompt]
    if not isinstance(prompt, dict):
        return prompt
    text = prompt.get("prompt_string", prompt.get("content"))
    if isinstance(text, list) and all(isinstance(part, dict) and "text" in part for part in text):
        text = "".join(str(part["text"]) for part in text)
    if prompt.get("multimodal_data") or not isinstance(text, str):
        raise ValueError("an object may hold only text here. Send images to /v1/chat/completions")
    return text


Prompts = Annotated[str | Items[Part | Items[Part]], BeforeValidator(_unwrapped)]

VECTORS_AT_ONCE = 32

_FOREIGN_IDS = (
    "input has token ids, and those of OpenAI's tokenizer would give meaningless vectors. Send text: in "
    "LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False. If the ids are this model's own, set "
    "embd_token_ids to true, or start the server with --embd-token-ids."
)

router = DialectRouter(openai_error)


class EmbeddingRequest(Body):
    model: str | None = None
    input: Prompts = Field(
        validation_alias=AliasChoices("input", "content"),
        description="A text, a list of token ids, or a list of either.",
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, description="Keeps the first values, before normalizing.")
    embd_normalize: int | None = Field(None, ge=-1, le=INT32_MAX, description="As --embd-normalize.")
    embd_token_ids: bool = Field(False, description="The token ids in the input are this model's own.")

    def inputs(self) -> Sequence[Mixed]:
        return prompts_of(self.input, "input")

    async def run(self, run: VectorRun) -> Embedded:
        return await run.embed(self.inputs(), "input", self.dimensions, self.embd_normalize)

    def encoded(self, vector: bytes) -> str | list[float]:
        return b64encode(vector).decode() if self.encoding_format == "base64" else floats(vector)


def prompts_of(given: str | Sequence[str | int | Sequence[str | int]], param: str) -> Sequence[Mixed]:
    """A list with a token id in it is one prompt. Any other list has one in each item."""
    if isinstance(given, str):
        return [given]
    if not given:
        raise BadInput(f"{param} is empty.", param)
    if not any(isinstance(item, int) for item in given):
        return cast(Sequence[Mixed], given)
    if not all(isinstance(item, str | int) for item in given):
        raise BadInput(f"{param} has both token ids and lists: put each prompt's ids in a list.", param)
    return [cast(Mixed, given)]


def _has_token_ids(inputs: Sequence[Mixed]) -> bool:
    return any(isinstance(part, int) for each in inputs if not isinstance(each, str) for part in each)


@router.post("/v1/embeddings")
async def create_embedding(
    body: EmbeddingRequest, request: Request, inference: CurrentInference, meter: CurrentMeter
) -> Response:
    run = VectorRun(inference, meter, request, ranks=False)
    if run.pooling.kind == "none":
        fix = "use /embeddings, or start the server with --pooling mean, cls or last"
        raise BadInput(f"With no pooling this model gives a vector for each token: {fix}.", "model")
    if not (body.embd_token_ids or inference.defaults.embd_token_ids) and _has_token_ids(body.inputs()):
        raise BadInput(_FOREIGN_IDS, "input")
    embedded = await body.run(run)
    usage = {"prompt_tokens": embedded.tokens, "total_tokens": embedded.tokens}
    head = to_json({"object": "list", "model": inference.model_name, "usage": usage})[:-1] + b',"data":'
    items = (
        {"object": "embedding", "index": index, "embedding": body.encoded(vector)}
        for index, vector in enumerate(embedded.vectors)
    )
    return list_response(meter.id, items, VECTORS_AT_ONCE, head, b"}")
