"""llama-server's error envelope."""

from pydantic import BaseModel

from expertd.engine.protocol.text import Json
from expertd.server.api.core.exceptions import ContextExceeded, Fault, fault_of
from expertd.server.api.core.replies.delivery import error_responses
from expertd.server.api.core.route import DialectRouter

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "unavailable_error",
    500: "server_error",
    503: "unavailable_error",
}


class LlamaErrorDetail(BaseModel):
    code: int
    message: str
    type: str


class LlamaErrorEnvelope(BaseModel):
    error: LlamaErrorDetail


def llama_envelope(fault: Fault) -> Json:
    kind = _TYPES.get(fault.status, "invalid_request_error")
    kind = "exceed_context_size_error" if fault.kind == "context_length" else kind
    return {"error": {"code": fault.status, "message": fault.message, "type": kind}}


def llama_error(error: Exception, request_id: str | None) -> Json:
    envelope = llama_envelope(fault_of(error))
    if isinstance(error, ContextExceeded):
        envelope["error"] |= {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.n_ctx}
    return envelope


def llama_router() -> DialectRouter:
    return DialectRouter(llama_error, responses=error_responses(LlamaErrorEnvelope))
