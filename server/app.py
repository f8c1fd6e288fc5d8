"""The HTTP application."""

from importlib import metadata

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from expertd.server import admin, api
from expertd.server.api.openai.responses.store import ResponseStore
from expertd.server.middleware.auth import ClosedRoutes, Guard, Keys
from expertd.server.middleware.origins import Origins
from expertd.server.router import routes as router_routes
from expertd.server.router.router import ModelRouter
from expertd.server.served_model import current_model
from expertd.server.service import Service
from expertd.server.status_page import routes as status_page

monitoring = APIRouter(tags=["monitoring"])


@monitoring.get("/health", responses={503: {"description": "Loading, restarting or failed."}})
@monitoring.get("/v1/health", include_in_schema=False)
async def health(request: Request) -> JSONResponse:
    return (await current_model(request)).health.response()


@monitoring.get("/health/live")
async def live() -> dict[str, str]:
    return {"status": "ok"}


@monitoring.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    model = await current_model(request)
    return Response(generate_latest(model.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def create_app(
    service: Service | ModelRouter,
    keys: Keys,
    origins: Origins,
    closed: ClosedRoutes | None = None,
    responses: ResponseStore | None = None,
) -> FastAPI:
    # FastAPI's documentation pages would fetch their scripts from outside.
    app = FastAPI(title="expertd", version=metadata.version("expertd"), docs_url=None, redoc_url=None)
    app.state.responses = responses
    if isinstance(service, ModelRouter):
        app.state.models = service
        app.include_router(router_routes.router)
    else:
        app.state.model = getattr(service, "model", service)  # a caller's own service may hold the parts
        # Released names, for other programs. The project reads `model`.
        app.state.service, app.state.inference = service, service.inference
        app.state.engine, app.state.tuner = service.engine, service.tuner
    for router in (api.router, admin.router, monitoring, status_page.router):
        app.include_router(router)
    api.install_error_handlers(app)
    app.add_middleware(Guard, keys=keys, origins=origins, closed=closed or ClosedRoutes())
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
