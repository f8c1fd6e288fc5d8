"""What GET /props says of a model, in llama-server's words."""

from dataclasses import asdict

from expertd.engine.client.state import State
from expertd.engine.protocol.text import Json, Options
from expertd.server.api.core.inference import Inference
from expertd.server.api.openai.replies import build_name


def properties_of(inference: Inference) -> Json:
    n_ctx, info, engine = inference.context_length(), inference.text.info, inference.engine
    flags = asdict(inference.defaults.fill_options(Options()))
    params = info.sampling_defaults | flags.pop("sampling")
    params |= {name: value for name, value in flags.items() if value is not None}
    return {
        "default_generation_settings": {
            "n_ctx": n_ctx,
            "params": params | {"n_predict": inference.defaults.n_predict or -1},
        },
        "total_slots": engine.config.parallel,
        "model_alias": inference.model_name,
        "model_path": engine.config.paths[0].name,  # its folder is the operator's own business
        "modalities": {"vision": inference.attachments.sees, "audio": False},
        "chat_template": info.chat_template,
        "chat_template_caps": info.chat_template_caps,
        "bos_token": info.bos_token,
        "eos_token": info.eos_token,
        "build_info": build_name(),
        "is_sleeping": engine.state is State.SLEEPING,
    }
