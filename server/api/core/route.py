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
from expertd.server.api.core.exceptions import fault_of
from expertd.server.api.core.inference import Inference
from expertd.server.api.core.requests.body_reader import BodyReader
from expertd.server.monitoring.refusals import refusal_log
from expertd.server.monitoring.request_metrics import Meter, RequestMetrics

Envelope = Callable[[Exception, str | None], Json]  # from an error and the request's id to a response's body


class Served(Protocol):
    inference: Inference


class Models(Protocol):
    """The model router, at `app.state.models`."""

    bodies: BodyReader
    metrics: RequestMetrics

    @property
    def sole(self) -> Served | None: ...

    async def hold(self, name: str | None, autoload: bool, meter: Meter | None = None) -> Served: ...


class MeteredRoute(APIRoute):
    """Meters a request from before its body is read, so that a refusal is counted and logged too.

    FastAPI would read a body of any size, and validate it on the event loop. So it only documents the
    endpoint's argument `body`, and the handler gets that from our own reader, as a dependency.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        shape = inspect.signature(self.endpoint).parameters["body"].annotation
        handle = APIRoute(self.path, partial(self.endpoint, body=Depends(_body))).get_route_handler()

        async def metered(request: Request) -> Response:
            models: Models = request.app.state.models
            request.state.meter = Meter(models.metrics, request.state.caller)
            try:
                # Where the body cannot name another model, a full queue refuses before it is read.
                inference = await _admit(request, None) if models.sole else None
                with models.bodies.room() as hold:
                    body, size = await models.bodies.read(request, shape, hold)
                    request.state.body = body
                    inference = inference or await _admit(request, getattr(body, "model", None))
                    inference.admission.reserve(size)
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
        super().__init__(route_class=MeteredRoute, **options)
        self.envelope = envelope
        self._unserved = [Route(path, self.not_found) for path in unserved]

    def owns(self, scope: Scope) -> bool:
        """Whatever the method, and before routing too."""
        return any(route.matches(scope)[0] is not Match.NONE for route in (*self.routes, *self._unserved))


async def current_inference(request: Request) -> Inference:
    """Of the model that the request is for."""
    return getattr(request.state, "inference", None) or await _hold(request, None, None)


async def _hold(request: Request, name: str | None, meter: Meter | None) -> Inference:
    models: Models = request.app.state.models
    query = request.query_params
    autoload = (query.get("autoload") or "1").lower() in ("true", "1")
    return (await models.hold(name or query.get("model"), autoload, meter)).inference


async def _admit(request: Request, name: str | None) -> Inference:
    inference = request.state.inference = await _hold(request, name, request.state.meter)
    inference.admission.admit()
    return inference


async def _meter(request: Request) -> Meter:
    meter: Meter = request.state.meter
    return meter


async def _body(request: Request) -> BaseModel:
    body: BaseModel = request.state.body
    return body


CurrentInference = Annotated[Inference, Depends(current_inference)]
CurrentMeter = Annotated[Meter, Depends(_meter)]
