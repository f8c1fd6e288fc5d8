"""The inference routes. Each dialect translates to the one request path in `core`, and back."""

from fastapi import APIRouter

from expertd.server.api.dialects import DIALECTS
from expertd.server.api.envelopes import install_error_handlers
from expertd.server.api.llama_server import slots
from expertd.server.api.openai import models
from expertd.server.api.openai.errors import ERROR_RESPONSES
from expertd.server.api.openai.responses import routes as responses

__all__ = ["install_error_handlers", "router"]

router = APIRouter(tags=["inference"], responses=ERROR_RESPONSES)
for _routes in (*DIALECTS, models.router, responses.stored_router, slots.router):
    router.include_router(_routes)
