"""Measures a model with no memory behind it, and so finds its placement. For child processes alone."""

import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.llama.library import llama, quiet
from expertd.engine.llama.slots import cache_shape
from expertd.engine.placement.allocation import Use, together
from expertd.engine.placement.choices import (
    place,
    uploads_prompts,
)
from expertd.engine.protocol.config import EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import (
    GRAIN,
    Experts,
    Machine,
    Model,
    Needs,
    Placement,
    Plan,
    ProjectorNeeds,
    Speeds,
)
from expertd.engine.worker.batching.sequences import is_recurrent
from expertd.engine.worker.cache.live import find_layout
from expertd.engine.worker.loading import probe, vision
from expertd.engine.worker.loading.default_drafts import place_with_drafts
from expertd.engine.worker.loading.opening import (
    cacheable_layers,
    join_head,
    load_draft,
    load_model,
    new_context,
)
from expertd.engine.worker.loading.params import (
    context_params,
    holds_head,
    model_params,
)
from expertd.engine.worker.memory.workspace import memory_use


def propose(config: EngineConfig, machine: Machine) -> Placement:
    """How the model would be placed. It reads no weights and takes no memory for them."""
    with quiet(logging.WARNING):
        model = describe(config, machine)
    config = replace(config, min_ubatch_size=max(config.min_ubatch_size, model.projector.batch))
    return place_with_drafts(config, model, lambda trial: _place(trial, machine, model))


def _place(config: EngineConfig, machine: Machine, model: Model) -> Placement:
    with quiet(logging.WARNING):  # each trial would repeat the real load's warnings
        model = with_head(config, model)
        placement = place(config, machine, model, partial(measure, config, machine))
        too_small = config.ubatch_size and config.ubatch_size < GRAIN  # to be pipelined
        if too_small or not uploads_prompts(config, machine, bool(placement.cacheable)):
            return placement
        first = placement.cacheable[0]
        speeds = measure_speeds(config, machine, placement, model.experts[first].type)
    if not placement.largest_chunk:
        return replace(placement, speeds=speeds)
    sizes = f"{placement.n_ubatch} to {placement.largest_chunk}"
    link = speeds.prompt_upload_gibs
    reason = f"Prompts go in chunks of {sizes} tokens, for a link of {link:.3g} GiB/s; -ub sets it."
    return replace(placement, speeds=speeds, reasons=(*placement.reasons, reason))


def measure_speeds(config: EngineConfig, machine: Machine, placement: Placement, weight_type: str) -> Speeds:
    """Of the first device, which takes all the uploads of large batches."""
    pinned, threads = placement.pinned_part, placement.threads
    return probe.speeds(
        machine.devices[0],
        pinned=pinned,
        threads=threads,
        weight_type=weight_type,
        file=config.speeds_file,
        settings=(config.disable, config.numa),
    )


def describe(config: EngineConfig, machine: Machine | None = None) -> Model:
    """Without its MTP head. With a `machine`, the projector is measured too."""
    projector = ProjectorNeeds()
    model = _outline(replace(config, drafts=None, override_tensor=()), Machine((), 0, 0), Plan(0, 0)).model
    if llama.llama_model_is_diffusion(model) and not config.pooling:
        raise UserError(
            f"{config.paths[0].name} writes by diffusion, and expertd writes one token after another: "
            "run it with llama.cpp's llama-diffusion-cli."
        )
    if config.vision and machine:
        projector = vision.measure(config.vision, config, machine, model)
    return _describe(model, projector)


def with_head(config: EngineConfig, model: Model) -> Model:
    """With the layers of the MTP head that the drafts load into it, if they do."""
    if not holds_head(config):
        return model
    outline = _outline(replace(config, override_tensor=()), Machine((), 0, 0), Plan(0, 0)).model
    model = _describe(outline, model.projector)
    return replace(model, head_layers=range(llama.llama_model_n_layer(outline), model.n_layer))


def _describe(model: Any, projector: ProjectorNeeds) -> Model:
    found = bridge.call("describe_model", model)
    recurrent, has_head = is_recurrent(model), llama.llama_model_n_layer_nextn(model) > 0
    experts = {
        layer["layer"]: Experts(layer["kind"], layer["each"], layer["count"], layer["type"])
        for layer in found["experts"]
    }
    return Model(
        found["n_layer"], found["n_ctx_train"], found["n_used"], experts, recurrent, has_head, projector
    )


@contextmanager
def trial_context(config: EngineConfig, machine: Machine, plan: Plan) -> Iterator[tuple[Any, Any]]:
    """A model and its context as that plan would make them, with no memory behind either."""
    # Most trials differ from the last only in their context, so they share its outline.
    weights = replace(plan, n_ctx=0, cached=False, device_cells=0)
    model = _outline(replace(config, ubatch_size=None), machine, weights).model
    params = context_params(config, plan)
    if plan.cached:
        params.moe_cache_size, params.moe_cache_cpu_share = 1 << 50, config.moe_cache_cpu_share != 0
    context = new_context(config, model, params)
    try:
        yield model, context
    finally:
        llama.llama_free(context)


def measure(config: EngineConfig, machine: Machine, plan: Plan) -> Needs:
    with trial_context(config, machine, plan) as (model, context):
        can_spill = bridge.call("spill", context, device_cells=plan.device_cells)
        found = _uses(config, machine, plan, model, context)
        layout = find_layout(context)
    cacheable = {layer["layer"]: layer["device"] for layer in cacheable_layers(model)}
    *devices, host = together(uses for uses, _ in found)
    spilled = host.kv if plan.device_cells else 0
    return Needs(
        devices=tuple(use.demand for use in devices),
        context=sum(use.kv for use in devices),
        host_weights=host.weights,
        host_buffers=host.kv - spilled + host.buffers,
        cacheable=cacheable,
        movable=all(movable for _, movable in found),
        cache=cache_shape(layout),
        can_spill=can_spill,
        spilled=spilled,
    )


def _use(machine: Machine, context: Any, with_weights: bool = True) -> tuple[list[Use], bool]:
    """And whether its KV cache can be resized."""
    names = [device.name for device in machine.devices]
    return memory_use(context, names, with_weights=with_weights), bridge.call("is_movable", context)


def _uses(
    config: EngineConfig, machine: Machine, plan: Plan, model: Any, context: Any
) -> list[tuple[list[Use], bool]]:
    """The model's, then its draft context's."""
    if not (draft := load_draft(config, machine, plan, model, context, no_alloc=True)):
        return [_use(machine, context)]
    join_head(config, draft, context)
    found = [_use(machine, context), _use(machine, draft.context, with_weights=draft.model != model)]
    llama.llama_free(draft.context)
    if draft.model != model:
        llama.llama_model_free(draft.model)
    return found


class _Outline:
    """A model with all of its tensors placed and none of their data."""

    def __init__(self, config: EngineConfig, machine: Machine, plan: Plan) -> None:
        self._params = model_params(config, machine, plan, "none")
        self._params.no_alloc = True
        self.model = load_model(config, self._params)
        weakref.finalize(self, llama.llama_model_free, self.model).atexit = False


_outline = lru_cache(1)(_Outline)  # each one builds the vocabulary, which is most of a trial's time


def forget_outline() -> None:
    _outline.cache_clear()
