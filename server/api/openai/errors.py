"""OpenAI's error envelope."""

from pydantic import BaseModel

from expertd.engine.protocol.text import Json
from expertd.server.api.core.exceptions import Fault, fault_of
from expertd.server.api.core.replies.delivery import error_responses

_CODES = {
    "context_length": "context_length_exceeded",
    "overloaded": "server_overloaded",
    "unavailable": "engine_unavailable",
    "engine": "engine_failed",
}
_STATUS_CODES = {(401, None): "invalid_api_key", (404, "model"): "model_not_found"}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorEnvelope(BaseModel):
    error: ErrorDetail


ERROR_RESPONSES = error_responses(ErrorEnvelope)


def openai_envelope(fault: Fault) -> Json:
    detail = ErrorDetail(
        message=fault.message,
        type="invalid_request_error" if fault.status < 500 else "server_error",
        param=fault.param,
        code=_STATUS_CODES.get((fault.status, fault.param)) or _CODES.get(fault.kind),
    )
    return ErrorEnvelope(error=detail).model_dump()


def openai_error(error: Exception, request_id: str | None) -> Json:
    return openai_envelope(fault_of(error))
