"""The routes that differ where there are several models. They go ahead of the single model's."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel

from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.text import Json
from expertd.server.admin import JsonRoute
from expertd.server.api.core.exceptions import UnknownModel
from expertd.server.api.core.route import served
from expertd.server.api.openai.models import describe_model, properties
from expertd.server.router.entry import Entry
from expertd.server.router.metrics import RouterCollector
from expertd.server.router.router import ModelRouter
from expertd.server.status_page.routes import figures_of

router = APIRouter(tags=["models"], route_class=JsonRoute)


class ModelChoice(BaseModel):
    model: str


async def _router(request: Request) -> ModelRouter:
    models: ModelRouter = request.app.state.models
    return models


Models = Annotated[ModelRouter, Depends(_router)]


@router.get("/models")
@router.get("/v1/models")
async def list_all_models(models: Models, reload: bool = False) -> Json:
    """It loads none. `reload` looks for models again."""
    if reload:
        await models.rescan()
    return {"object": "list", "data": [_describe(entry) for entry in models.entries.values()]}


@router.get("/v1/models/{model:path}")
async def show_model(model: str, models: Models) -> Json:
    return _describe(models.find(model))


@router.post("/models/load")
async def load_model(choice: ModelChoice, models: Models, wait: bool = False) -> Json:
    """Answers at once, or with `wait` once the model has loaded or failed to."""
    loading = models.load(entry := models.find(choice.model))
    if wait:
        await asyncio.wait([loading])
        if entry.failure:
            raise UserError(f"{entry.name} did not load: {entry.failure.cause}")
    return {"success": True}


@router.post("/models/unload")
async def unload_model(choice: ModelChoice, models: Models, wait: bool = False) -> Json:
    """Running requests finish first. Answers at once, or with `wait` once the model has gone."""
    unloading = models.unload(models.find(choice.model))
    if wait:
        await asyncio.wait([unloading])
    return {"success": True}


@router.get("/props")
async def router_properties(request: Request, models: Models, model: str | None = None) -> Json:
    """A model's, or with none the router's, by which llama-server's clients tell that it is one."""
    if model:
        return await properties((await served(request)).inference)
    settings = models.settings
    return {
        "role": "router",
        "max_instances": settings.models_max,
        "models_autoload": not settings.no_models_autoload,
    }


@router.get("/health")
@router.get("/v1/health")
async def router_health(models: Models, model: str | None = None) -> JSONResponse:
    """The server's, or one model's. It loads none."""
    try:
        return (models.find(model) if model else models).health.response()
    except UnknownModel:
        raise UnknownModel("There is no such model.") from None  # a health check lists none


@router.get("/metrics", response_class=PlainTextResponse)
async def router_metrics(models: Models, model: str | None = None) -> Response:
    entries = [models.find(model)] if model else list(models.entries.values())
    return Response(generate_latest(RouterCollector(models, entries)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/status", include_in_schema=False)
async def router_status(request: Request, models: Models, model: str | None = None) -> JSONResponse:
    """With no name, of a loaded model with a cache, or else of the one that was used last."""
    entries = models.entries.values()
    entry = models.find(model) if model else max(entries, key=_interest, default=None) or models.find(None)
    figures: Json = figures_of(entry.model) if entry.model else {"model": entry.name, "state": _state(entry)}
    figures["models"] = [{"name": each.name, "state": _state(each)} for each in entries]
    return JSONResponse(figures, headers={"Cache-Control": "no-store"})


def _interest(entry: Entry) -> tuple[bool, bool, float]:
    return bool(entry.is_open and entry.model and entry.model.engine.layout), entry.is_open, entry.used_at


def _state(entry: Entry) -> str:
    return "failed" if entry.has_failed and not entry.loading else entry.status


def _describe(entry: Entry) -> Json:
    described: Json = {"id": entry.name, "object": "model", "created": entry.created, "owned_by": "expertd"}
    sees = entry.listing.preset.settings.mmproj is not None
    if entry.model and entry.model.ready:
        described |= describe_model(entry.model.inference)
        sees = entry.model.inference.attachments.sees
    return described | {
        "aliases": list(entry.listing.aliases),
        "status": {"value": entry.status} | ({"failed": True} if _state(entry) == "failed" else {}),
        "architecture": {"input_modalities": ["text", *["image"] * sees], "output_modalities": ["text"]},
    }
