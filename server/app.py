"""The HTTP application."""

from importlib import metadata

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from expertd.engine.client.state import State
from expertd.server import admin
from expertd.server.api import dialects
from expertd.server.api.core.exceptions import UnknownModel
from expertd.server.api.envelopes import install_error_handlers
from expertd.server.api.openai.responses.store import ResponseStore
from expertd.server.keys.keyring import Keyring
from expertd.server.middleware.auth import ClosedRoutes, Guard
from expertd.server.middleware.origins import Origins
from expertd.server.router import routes
from expertd.server.router.metrics import RouterCollector
from expertd.server.router.router import ModelRouter
from expertd.server.router.routes import Models
from expertd.server.status_page import routes as status_page

monitoring = APIRouter(tags=["monitoring"])


@monitoring.get("/health", responses={503: {"description": "Loading, restarting or failed."}})
@monitoring.get("/v1/health", include_in_schema=False)
async def health(models: Models, model: str | None = None) -> JSONResponse:
    """The server's, or that of one of several models. It loads none."""
    try:
        health = (models.find(model) if model else models).health
    except UnknownModel:
        raise UnknownModel("There is no such model.") from None  # a health check lists none
    body: dict[str, str] = {"status": "ok" if health.state is State.READY else health.state}
    if health.reason:
        body["reason"] = health.reason
    return JSONResponse(body, 200 if health.serves else 503)


@monitoring.get("/health/live")
async def live() -> dict[str, str]:
    return {"status": "ok"}


@monitoring.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request, models: Models, model: str | None = None) -> Response:
    entries = [models.find(model)] if model else list(models.entries.values())
    collector = RouterCollector(models, entries, request.app.state.keyring.names)
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def create_app(
    models: ModelRouter,
    keyring: Keyring,
    origins: Origins,
    closed: ClosedRoutes,
    responses: ResponseStore | None,
) -> FastAPI:
    # FastAPI's documentation pages would fetch their scripts from outside.
    app = FastAPI(title="expertd", version=metadata.version("expertd"), docs_url=None, redoc_url=None)
    app.state.models, app.state.responses, app.state.keyring = models, responses, keyring
    app.include_router(monitoring)  # first, since FastAPI builds each router that a request has to pass
    dialects.include_in(app)
    for router in (routes.router, admin.router, status_page.router):
        app.include_router(router)
    if not models.sole:
        app.include_router(admin.loading_router)
    install_error_handlers(app)
    app.add_middleware(Guard, keyring=keyring, origins=origins, closed=closed)
    if origins.cors_origins:  # outermost: a preflight carries no key, and a page must be able to read a 401
        app.add_middleware(
            CORSMiddleware,
            allow_origin_regex=origins.cors_pattern,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    return app
