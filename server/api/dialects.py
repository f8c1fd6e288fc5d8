"""The dialects that are served. A new one is a router in this list."""

from expertd.server.api.anthropic import messages
from expertd.server.api.llama_server import completion, retrieval, tokens
from expertd.server.api.openai import chat, completions, embeddings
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
