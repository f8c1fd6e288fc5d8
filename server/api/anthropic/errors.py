"""Anthropic's error envelope."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel

from expertd.engine.protocol.text import Json
from expertd.server.api.core.exceptions import ContextExceeded, Fault, fault_of
from expertd.server.api.core.replies.delivery import error_responses

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# The internal request has chat's names.
_NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
}


class AnthropicDetail(BaseModel):
    type: str
    message: str


class AnthropicEnvelope(BaseModel):
    type: Literal["error"] = "error"
    error: AnthropicDetail
    request_id: str | None


ANTHROPIC_ERROR_RESPONSES = error_responses(AnthropicEnvelope)


def anthropic_envelope(fault: Fault, request_id: str | None) -> Json:
    """It has no place for the field but the message."""
    named = fault.kind != "invalid_request" or not fault.param or fault.param in fault.message
    message = fault.message if named else f"{fault.param}: {fault.message}"
    detail = AnthropicDetail(type=_TYPES.get(fault.status, "invalid_request_error"), message=message)
    return AnthropicEnvelope(error=detail, request_id=request_id).model_dump()


def anthropic_error(error: Exception, request_id: str | None) -> Json:
    fault = fault_of(error)
    if isinstance(error, ContextExceeded):  # Claude Code reads the numbers, and compacts its history
        message = f"prompt is too long: {error.prompt_tokens} tokens > {error.n_ctx - 1} maximum"
        fault = replace(fault, message=message)
    return anthropic_envelope(fault.renamed(_NAMES), request_id)
