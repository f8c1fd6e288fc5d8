"""The model and its context length, in each place where clients look for them."""

from dataclasses import asdict

from fastapi import APIRouter

from expertd.engine.protocol.text import Json, Options
from expertd.server.api.core.inference import Inference
from expertd.server.api.core.route import CurrentInference

router = APIRouter()


@router.get("/models")
@router.get("/v1/models")
async def list_models(inference: CurrentInference) -> Json:
    return {"object": "list", "data": [describe_model(inference)]}


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, inference: CurrentInference) -> Json:
    """Any name gives the served model, as it does in a completion request."""
    return describe_model(inference)


@router.get("/props")
async def properties(inference: CurrentInference) -> Json:
    """The part of llama-server's reply that describes the model."""
    n_ctx, info = inference.context_length(), inference.text.info
    flags = asdict(inference.defaults.fill_options(Options()))
    params = info.sampling_defaults | flags.pop("sampling")
    params |= {name: value for name, value in flags.items() if value is not None}
    return {
        "default_generation_settings": {
            "n_ctx": n_ctx,
            "params": params | {"n_predict": inference.defaults.n_predict or -1},
        },
        "total_slots": inference.engine.config.parallel,
        "model_alias": inference.model_name,
        "modalities": {"vision": inference.attachments.sees, "audio": False},
        "chat_template": info.chat_template,
        "chat_template_caps": info.chat_template_caps,
        "bos_token": info.bos_token,
        "eos_token": info.eos_token,
    }


def describe_model(inference: Inference) -> Json:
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
