"""The dialects that are served. A new one is a router in this list."""

from fastapi import FastAPI

from expertd.server.api.anthropic import messages
from expertd.server.api.llama_server import completion, retrieval, slots, tokens
from expertd.server.api.openai import chat, completions, embeddings
from expertd.server.api.openai.errors import ERROR_RESPONSES
from expertd.server.api.openai.responses import routes as responses

DIALECTS = (
    chat.router,
    completions.router,
    responses.router,
    embeddings.router,
    messages.router,
    retrieval.router,
    completion.router,
    tokens.router,
)


def include_in(app: FastAPI) -> None:
    """Each directly: FastAPI matches a request again at every level of routers."""
    for router in (*DIALECTS, responses.stored_router, slots.router):
        app.include_router(router, tags=["inference"], responses=ERROR_RESPONSES)
