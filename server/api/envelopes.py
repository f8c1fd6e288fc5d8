"""Answers an error in the envelope of the dialect whose route was asked for, whether or not it has run."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from expertd.engine.protocol.errors import EngineUnavailable, UserError
from expertd.engine.protocol.text import BadInput
from expertd.server.api.core.exceptions import ContextExceeded, GenerationFailed, Overloaded, fault_of
from expertd.server.api.dialects import DIALECTS
from expertd.server.api.openai.errors import openai_error
from expertd.server.monitoring.refusals import refusal_log


def install_error_handlers(app: FastAPI) -> None:
    # Starlette raises again after the handler of `Exception`, so only a fault of ours leaves a traceback.
    for kind in (
        RequestValidationError,
        HTTPException,
        BadInput,
        UserError,
        ContextExceeded,
        EngineUnavailable,
        GenerationFailed,
        Overloaded,
        ClientDisconnect,
        Exception,
    ):
        app.add_exception_handler(kind, respond)


async def respond(request: Request, error: Exception) -> JSONResponse:
    """What belongs to no dialect, such as an admin route, has OpenAI's envelope."""
    envelope = next((each.envelope for each in DIALECTS if each.owns(request.scope)), openai_error)
    request_id = meter.id if (meter := getattr(request.state, "meter", None)) else None
    fault = fault_of(error)
    response = JSONResponse(envelope(error, request_id), fault.status, fault.headers)
    if request_id:
        response.headers["X-Request-Id"] = request_id
    else:  # a meter writes its own line
        refusal_log(request).write(request, fault.status, fault.kind, fault.message)
    return response
