"""The models and their context lengths, in each place where clients look for them."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request

from expertd.engine.client.state import State
from expertd.engine.protocol.text import Json
from expertd.server.api.core.inference import Inference
from expertd.server.api.core.route import current_inference
from expertd.server.api.openai.errors import ERROR_RESPONSES
from expertd.server.router.entry import Entry
from expertd.server.router.properties import properties_of
from expertd.server.router.router import ModelRouter

router = APIRouter(tags=["inference"], responses=ERROR_RESPONSES)


async def _router(request: Request) -> ModelRouter:
    models: ModelRouter = request.app.state.models
    return models


Models = Annotated[ModelRouter, Depends(_router)]


@router.get("/models")
@router.get("/v1/models")
async def list_models(models: Models, reload: bool = False) -> Json:
    """It loads none. `reload` looks for models again."""
    if reload:
        await models.rescan()
    return {"object": "list", "data": [_describe(models, entry) for entry in models.entries.values()]}


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, models: Models) -> Json:
    """A server of one model answers to any name, as it does in a completion request."""
    return _describe(models, models.find(model))


@router.get("/props")
async def properties(request: Request, models: Models, model: str | None = None) -> Json:
    """The part of llama-server's reply that describes a model, or with no name a server of several."""
    if not (model or models.sole):
        autoload = not models.settings.no_models_autoload
        return {"role": "router", "max_instances": models.settings.models_max, "models_autoload": autoload}
    entry = models.find(model)
    if entry.asleep and entry.asleep_properties:  # a client that polls must not wake it
        return entry.asleep_properties
    return properties_of(await current_inference(request))


def listed_state(entry: Entry) -> str:
    """As the status page's list of models shows it."""
    return State.FAILED if entry.has_failed and not entry.loading else _status(entry)


def _status(entry: Entry) -> str:
    """In llama-server's words."""
    return "loaded" if entry.state is State.READY else entry.state


def _describe(models: ModelRouter, entry: Entry) -> Json:
    if models.sole:
        return _describe_loaded(models.sole.inference)
    described: Json = {"id": entry.name, "object": "model", "created": entry.created, "owned_by": "expertd"}
    sees = entry.listing.preset.settings.mmproj is not None
    if entry.model and entry.model.ready:
        described |= _describe_loaded(entry.model.inference)
        sees = entry.model.inference.attachments.sees
    failed = {"failed": True} if listed_state(entry) is State.FAILED else {}
    return described | {
        "aliases": list(entry.listing.aliases),
        "status": {"value": _status(entry)} | failed,
        "architecture": {"input_modalities": ["text", *["image"] * sees], "output_modalities": ["text"]},
    }


def _describe_loaded(inference: Inference) -> Json:
    n_ctx = inference.context_length()
    return {
        "id": inference.model_name,
        "aliases": list(inference.aliases),
        "object": "model",
        "created": inference.created,
        "owned_by": "expertd",
        "max_model_len": n_ctx,
        "meta": {"n_ctx": n_ctx, "n_vocab": inference.text.info.n_vocab},
    }
