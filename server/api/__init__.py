"""The inference routes. Each dialect translates to the one request path in `inference`, and back."""

from fastapi import APIRouter

from expertd.server.api import chat, completions, messages, models, responses
from expertd.server.api.errors import ERROR_RESPONSES, install_error_handlers

__all__ = ["install_error_handlers", "router"]

router = APIRouter(tags=["inference"], responses=ERROR_RESPONSES)
router.include_router(chat.router)
router.include_router(completions.router)
router.include_router(responses.router)
router.include_router(messages.router)
router.include_router(models.router)
