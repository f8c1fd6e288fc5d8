"""GET /slots: how busy the model is. It shows no text, and counts only for the caller's own requests."""

from itertools import zip_longest

from fastapi import APIRouter, Request

from expertd.engine.client.generations import Generation
from expertd.engine.protocol.errors import EngineUnavailable
from expertd.engine.protocol.text import Json
from expertd.server.api.core.owners import key_of
from expertd.server.api.core.route import CurrentInference

router = APIRouter()


@router.get("/slots")
async def list_slots(request: Request, inference: CurrentInference, fail_on_no_slot: str = "") -> list[Json]:
    """The running requests come first: no request belongs to a slot for good."""
    engine, count = inference.engine, inference.engine.config.parallel
    shared = {"n_ctx": inference.context_length(), "speculative": engine.placement.drafts is not None}
    key = await inference.owners.of(request.state.caller.key.secret)
    running = engine.running[:count]  # an embedder may have more
    if fail_on_no_slot and len(running) == count:
        raise EngineUnavailable("No slot is free.")
    return [
        {
            "id": id,
            **shared,
            "is_processing": bool(generation),
            **(
                _progress(generation)
                if generation and key_of(generation.submit.generate.owner) == key
                else {}
            ),
        }
        for id, generation in zip_longest(range(count), running)
    ]


def _progress(generation: Generation) -> Json:
    request, decoded = generation.submit.generate, generation.generated
    return {
        "id_task": generation.submit.id,
        "n_prompt_tokens": len(request.prompt),
        "next_token": [
            {"has_next_token": True, "n_remain": request.max_tokens - decoded, "n_decoded": decoded}
        ],
    }
