"""What every inference route needs around it."""

import inspect
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Annotated, Any, Protocol

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.routing import Match, Route
from starlette.types import Scope

from expertd.engine.protocol.text import Json
from expertd.server.api.core.admission import Admission
from expertd.server.api.core.exceptions import fault_of
from expertd.server.api.core.inference import Inference
from expertd.server.monitoring.refusals import refusal_log
from expertd.server.monitoring.request_metrics import Meter, RequestMetrics

Envelope = Callable[[Exception, str | None], Json]  # from an error and the request's id to a response's body


class Models(Protocol):
    """A server's several models, at `app.state.models`. It reads a body before the model is known."""

    admission: Admission
    metrics: RequestMetrics

    async def hold(self, name: str | None, autoload: bool | None, meter: Meter | None = None) -> Any: ...


class MeteredRoute(APIRoute):
    """Meters a request from before its body is read, so that a refusal is counted and logged too.

    Admission reads the body, since FastAPI would take any size and validate it on the event loop. The
    endpoint gets it as a dependency, in the argument that must be named `body`.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        self._shape = inspect.signature(endpoint).parameters["body"].annotation
        options["name"] = options.get("name") or endpoint.__name__
        super().__init__(path, partial(endpoint, body=Depends(_body)), **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def metered(request: Request) -> Response:
            models = _models(request)
            door = models or await _inference(request)
            meter = request.state.meter = Meter(door.metrics)
            meter.api_key, meter.several_keys = request.state.api_key, request.state.several_keys
            try:
                if not models:
                    door.admission.admit()
                with door.admission.room() as hold:
                    body, size = await door.admission.read(request, self._shape, hold)
                    request.state.body = body
                    if models:
                        name = getattr(body, "model", None) or request.query_params.get("model")
                        request.state.model = await models.hold(name, _autoload(request), meter)
                        request.state.model.inference.admission.admit()
                    (inference := await _inference(request)).admission.reserve(size)
                    await inference.engine.check_files()
                    return await handle(request)
            except Exception as error:
                fault = fault_of(error)
                refusal_log(request).write(request, fault.status, fault.kind, fault.message)
                raise

        return metered


class DialectRouter(APIRouter):
    """A dialect's routes, and the envelope of their errors.

    `unserved` are paths of the dialect that have no route here: their 404 has its envelope too.
    """

    def __init__(self, envelope: Envelope, unserved: Sequence[str] = (), **options: Any) -> None:
        super().__init__(**options)
        self.envelope = envelope
        self._unserved = [Route(path, self.not_found) for path in unserved]

    def add_api_route(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        """FastAPI documents only a body that it would read itself, so a plain route follows for OpenAPI."""
        served: dict[str, Any] = {"route_class_override": MeteredRoute, "include_in_schema": False}
        super().add_api_route(path, endpoint, **options | served)
        super().add_api_route(path, endpoint, **options)  # never runs: the first match wins

    def owns(self, scope: Scope) -> bool:
        """Whatever the method, and before routing too."""
        return any(route.matches(scope)[0] is not Match.NONE for route in (*self.routes, *self._unserved))


async def served(request: Request, *, may_load: bool = True) -> Any:
    """The `ServedModel` that a request is for. No route reaches a model in any other way."""
    if not (models := _models(request)):
        state = request.app.state  # a caller's own app may hold the parts itself
        return getattr(state, "model", state)
    if not hasattr(request.state, "model"):
        name = request.query_params.get("model")
        request.state.model = await models.hold(name, may_load and _autoload(request))
    return request.state.model


def _models(request: Request) -> Models | None:
    return getattr(request.app.state, "models", None)


def _autoload(request: Request) -> bool | None:
    asked = request.query_params.get("autoload")
    return asked.lower() in ("true", "1") if asked else None


async def _inference(request: Request) -> Inference:
    inference: Inference = (await served(request)).inference
    return inference


async def _meter(request: Request) -> Meter:
    meter: Meter = request.state.meter
    return meter


async def _body(request: Request) -> BaseModel:
    body: BaseModel = request.state.body
    return body


CurrentInference = Annotated[Inference, Depends(_inference)]
CurrentMeter = Annotated[Meter, Depends(_meter)]
