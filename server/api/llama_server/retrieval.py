"""POST /embeddings, which may give a vector for each token, and POST /v1/rerank."""

from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field, model_validator

from expertd.engine.protocol.text import BadInput, Json
from expertd.server.api.core.replies.delivery import list_response
from expertd.server.api.core.requests.body import Body, Fields, Items
from expertd.server.api.core.requests.fields import INPUTS
from expertd.server.api.core.route import CurrentInference, CurrentMeter
from expertd.server.api.core.vectors import VectorRun, floats
from expertd.server.api.llama_server.errors import llama_router
from expertd.server.api.openai.embeddings import VECTORS_AT_ONCE, EmbeddingRequest

router = llama_router()


class Passage(Fields):
    text: str | Items[str]

    @model_validator(mode="before")
    @classmethod
    def _text_alone(cls, data: Any) -> Any:
        return INPUTS.translate(data, ())[0] if isinstance(data, dict) else data


class RerankRequest(Body):
    """Jina's and Cohere's shape, or with `texts` that of Hugging Face's text-embeddings-inference."""

    model: str | None = None
    query: str | Passage
    documents: Items[str | Passage] = Field([])
    texts: Items[str | Passage] = Field([])
    top_n: int | None = Field(None, ge=0)
    return_documents: bool = False
    return_text: bool = False


@router.post("/embeddings")
@router.post("/embedding", include_in_schema=False)
async def create_rows(
    body: EmbeddingRequest, request: Request, inference: CurrentInference, meter: CurrentMeter
) -> Response:
    run = VectorRun(inference, meter, request, ranks=False)
    embedded, row_bytes = await body.run(run), 4 * (body.dimensions or run.pooling.width)

    def item(index: int, vector: bytes) -> Json:
        rows = [body.encoded(vector[at : at + row_bytes]) for at in range(0, len(vector), row_bytes)]
        return {"index": index, "embedding": rows}

    return list_response(meter.id, (item(*each) for each in enumerate(embedded.vectors)), VECTORS_AT_ONCE)


@router.post("/v1/rerank")
@router.post("/v1/reranking", include_in_schema=False)
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/rerank", include_in_schema=False)
@router.post("/reranking", include_in_schema=False)
async def rerank(
    body: RerankRequest, request: Request, inference: CurrentInference, meter: CurrentMeter
) -> Response:
    run = VectorRun(inference, meter, request, ranks=True)
    if not (texts := [_text(each) for each in body.documents or body.texts]):
        raise BadInput("documents is empty: give a list of texts to rank.", "documents")
    ranked = await run.rank(_text(body.query), texts, "documents" if body.documents else "texts")
    scores = [floats(vector)[0] for vector in ranked.vectors]
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    headers = {"X-Request-Id": meter.id}
    if not body.documents:
        results: list[Json] = [
            {"index": index, "score": scores[index]} | ({"text": texts[index]} if body.return_text else {})
            for index in best
        ]
        return JSONResponse(results, headers=headers)
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in best
    ]
    usage = {"prompt_tokens": ranked.tokens, "total_tokens": ranked.tokens}
    reply = {"object": "list", "model": inference.model_name, "usage": usage, "results": results}
    return JSONResponse(reply, headers=headers)


def _text(passage: str | Passage) -> str:
    return passage if isinstance(passage, str) else "".join(passage.text)
