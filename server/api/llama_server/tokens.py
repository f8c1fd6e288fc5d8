"""POST /tokenize, /detokenize and /apply-template."""

from dataclasses import replace

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import AliasChoices, Field

from expertd.engine.protocol.tokens import Tokenize
from expertd.server.api.core.replies.delivery import list_response
from expertd.server.api.core.requests.body import Body, Items
from expertd.server.api.core.route import CurrentInference, CurrentMeter
from expertd.server.api.llama_server.errors import llama_router
from expertd.server.api.openai.chat_request import ChatRequest
from expertd.server.api.openai.completions import TokenIds
from expertd.server.api.openai.embeddings import Part

_TOKENS_AT_ONCE = 4096

router = llama_router()


class TokenizeRequest(Body):
    model: str | None = None
    content: str | Items[Part] = Field("", validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = False
    add_special_tokens: bool = Field(False, description="vLLM's name for add_special.")
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds = Field([])


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, inference: CurrentInference, meter: CurrentMeter) -> Response:
    inference.log_prompt(meter, body.content)
    (tokens,) = await inference.tokenize(
        Tokenize([body.content], "content", body.add_special or body.add_special_tokens, body.parse_special)
    )
    pieces = await inference.text.pieces(tokens) if body.with_pieces else {}
    items = ({"id": token, "piece": _shown(pieces[token])} if pieces else token for token in tokens)
    meter.counted(len(tokens))
    return list_response(meter.id, items, _TOKENS_AT_ONCE, b'{"tokens":', b"}")


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, inference: CurrentInference, meter: CurrentMeter) -> Response:
    (tokens,) = await inference.tokenize(Tokenize([body.tokens], "tokens"))  # it checks them
    content = await inference.detokenize(tokens)
    meter.counted(len(tokens))
    return JSONResponse({"content": content}, headers={"X-Request-Id": meter.id})


@router.post("/apply-template")
async def apply_template(body: ChatRequest, inference: CurrentInference, meter: CurrentMeter) -> Response:
    prompt = await inference.render(meter, replace(body.chat(), keeps_text=True))
    return JSONResponse({"prompt": prompt.text}, headers={"X-Request-Id": meter.id})


def _shown(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
