"""Measures a model, places it and loads it. For child processes alone."""

import ctypes
import logging
import os
import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.llama.library import llama, quiet, recent_errors
from expertd.engine.llama.slots import cache_shape
from expertd.engine.placement.allocation import Use, together
from expertd.engine.placement.choices import (
    place,
    uploads_prompts,
    with_link_work,
    with_pinning,
    with_share,
)
from expertd.engine.protocol.config import MIB, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import (
    GRAIN,
    Experts,
    Machine,
    Model,
    Needs,
    PinMethod,
    Placement,
    Plan,
    ProjectorNeeds,
    Speeds,
    round_up,
)
from expertd.engine.system.progress import Report
from expertd.engine.vision.projector import Projector
from expertd.engine.worker.batching.sequences import is_recurrent
from expertd.engine.worker.cache.live import find_layout
from expertd.engine.worker.loading import draft_model, probe, vision
from expertd.engine.worker.loading.default_drafts import place_with_drafts
from expertd.engine.worker.loading.devices import find_machine
from expertd.engine.worker.loading.disk_tier import ExpertRam
from expertd.engine.worker.loading.draft_model import Draft
from expertd.engine.worker.loading.failures import aborts_reported, explain
from expertd.engine.worker.loading.params import (
    allow_drafts,
    context_params,
    experts_of,
    holds_head,
    model_params,
)
from expertd.engine.worker.loading.pinning import MappedWeights
from expertd.engine.worker.loading.read_ahead import ReadAhead
from expertd.engine.worker.memory.workspace import Workspace, memory_use

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    model: Any
    context: Any
    placement: Placement
    params: Any = field(repr=False)  # the model points into it
    draft: Draft | None = None
    workspaces: tuple[Workspace, ...] = ()  # the model's, then its draft context's
    logit_rows: int = 0  # the most tokens of one batch that can have logits
    projector: Projector | None = None
    expert_ram: ExpertRam | None = None

    def free_context(self) -> None:
        if self.expert_ram:
            self.expert_ram.close()
        if self.workspaces[0].has_buffers:  # llama.cpp aborts on a context that has lost them
            llama.llama_free(self.context)


@aborts_reported()
def load(config: EngineConfig, report: Report = lambda _: None) -> Loaded:
    """Raises UserError when the model cannot run as `config` asks."""
    machine = find_machine(config)
    for device in machine.devices:
        probe.run_kernel(device)
    placement = propose(config, machine)
    if not placement.pinned_layers:
        return _load_as_placed(config, machine, placement, report)
    try:
        with aborts_reported("If pinned memory ran out, --no-host pins none."):
            return _load_as_placed(config, machine, placement, report)
    except UserError as error:
        # A driver that has pinned all it can fails at whatever comes next, in words of its own.
        _log.warning("With pinned experts, %s Trying once more with none pinned.", error)
    config = replace(config, no_host=True)
    return _load_as_placed(config, machine, propose(config, machine), report)


@quiet(logging.ERROR)
def _load_as_placed(config: EngineConfig, machine: Machine, placement: Placement, report: Report) -> Loaded:
    _outline.cache_clear()
    config = replace(config, ubatch_size=placement.n_ubatch, drafts=placement.drafts)
    at_start = replace(placement.plan, n_ctx=placement.first_cells)
    pins_mapping = bool(placement.pinned_layers) and config.load_mode in (None, "auto")
    load_mode = "mmap" if pins_mapping else placement.load_mode
    params = model_params(config, machine, placement.plan, load_mode)
    params.use_extra_bufts = placement.repack
    reader = _reader(config, machine, placement, load_mode, report)
    with ExitStack() as on_failure:
        reader.before_load()
        model = _load_model(config, params)
        on_failure.callback(llama.llama_model_free, model)
        reader.after_load()
        weights = MappedWeights(model, config, machine)
        on_failure.callback(weights.unpin)
        if pins_mapping:
            weights.pin(partial(_is_to_be_pinned, placement), report)
        weights.map_pages(0 if placement.disk else machine.ram)
        placement = _settle(config, machine, placement, model, weights.methods or ("allocation",))
        if projector := vision.load(config, machine, model, placement.threads_batch):
            on_failure.callback(projector.close)
            projector.reserve()
        serving = _serving_params(config, placement, at_start)
        context = _new_context(config, model, serving)
        on_failure.callback(llama.llama_free, context)
        draft = _load_draft(config, machine, at_start, model, context)
        on_failure.pop_all()
    bridge.call("attach_threads", context, threads=placement.threads, threads_batch=placement.threads_batch)
    if draft:
        llama.llama_set_n_threads(draft.context, placement.threads, placement.threads_batch)
        _join_head(config, draft, context)
    ctypes.CDLL(None).malloc_trim(0)  # measuring built the vocabulary several times over
    # llama.cpp rounds the context up, and keeps a batch within it.
    n_ctx, n_batch = round_up(placement.n_ctx), min(placement.n_batch, placement.n_ctx)
    placement = replace(placement, n_ctx=n_ctx, n_batch=n_batch, n_ubatch=llama.llama_n_ubatch(context))
    open_workspace = partial(
        Workspace, devices=[device.name for device in machine.devices], n_ctx=n_ctx, n_batch=n_batch
    )
    workspaces = [open_workspace(context, serving, device_cells=placement.plan.device_cells)]
    if draft:
        extra_cells = llama.llama_n_ctx(draft.context) - placement.first_cells
        its = context_params(config, at_start)
        workspaces.append(
            open_workspace(draft.context, its, extra_cells=extra_cells, owns_model=draft.model != model)
        )
    ram = (
        ExpertRam(context, (*config.paths, *_head_paths(config)), placement.disk) if placement.disk else None
    )
    return Loaded(
        model, context, placement, params, draft, tuple(workspaces), serving.n_outputs_max, projector, ram
    )


def _reader(
    config: EngineConfig, machine: Machine, placement: Placement, load_mode: str, report: Report
) -> ReadAhead:
    maps = load_mode in ("auto", "mmap")
    room = machine.ram if maps or load_mode == "mmap+mlock" else machine.ram // 2  # a copy needs the rest
    if placement.disk:  # it reads the experts itself, and they do not fit this
        room = placement.disk.room
    if load_mode == "dio" or not bridge.call("reads_weights"):
        room = 0
    experts = re.compile(experts_of({*placement.plan.host_layers, *placement.cacheable}))
    paths = [*config.paths, *(config.drafts.paths if config.drafts else ())]
    return ReadAhead(paths, lambda name: maps and bool(experts.match(name)), room, report)


def _is_to_be_pinned(placement: Placement, name: str) -> bool:
    """Where there is room, all weights in RAM are: a prompt uploads those of the CPU's layers too."""
    return placement.load_mode == "none" or name.startswith(
        tuple(f"blk.{layer}." for layer in placement.pinned_layers)
    )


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
        speeds = _speeds(config, machine, placement, model.experts[first].type)
    if not placement.largest_chunk:
        return replace(placement, speeds=speeds)
    sizes = f"{placement.n_ubatch} to {placement.largest_chunk}"
    link = speeds.prompt_upload_gibs
    reason = f"Prompts go in chunks of {sizes} tokens, for a link of {link:.3g} GiB/s; -ub sets it."
    return replace(placement, speeds=speeds, reasons=(*placement.reasons, reason))


def _speeds(config: EngineConfig, machine: Machine, placement: Placement, weight_type: str) -> Speeds:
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
    context = _new_context(config, model, params)
    try:
        yield model, context
    finally:
        llama.llama_free(context)


def measure(config: EngineConfig, machine: Machine, plan: Plan) -> Needs:
    with trial_context(config, machine, plan) as (model, context):
        can_spill = bridge.call("spill", context, device_cells=plan.device_cells)
        found = _uses(config, machine, plan, model, context)
        layout = find_layout(context)
    cacheable = {layer["layer"]: layer["device"] for layer in _cacheable(model)}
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
    if not (draft := _load_draft(config, machine, plan, model, context, no_alloc=True)):
        return [_use(machine, context)]
    _join_head(config, draft, context)
    found = [_use(machine, context), _use(machine, draft.context, with_weights=draft.model != model)]
    llama.llama_free(draft.context)
    if draft.model != model:
        llama.llama_model_free(draft.model)
    return found


def _join_head(config: EngineConfig, draft: Draft, context: Any) -> None:
    if config.drafts and config.drafts.uses_head:
        bridge.call("head_join", draft.context, context)


def _load_draft(
    config: EngineConfig, machine: Machine, plan: Plan, model: Any, target: Any, *, no_alloc: bool = False
) -> Draft | None:
    """None where there are no drafts, or only n-grams. `target` is the model's context."""
    drafts = config.drafts
    if not drafts or not (drafts.paths or drafts.uses_head):
        return None
    source, params = model, None
    if drafts.paths and not holds_head(config):
        config = replace(config, paths=drafts.paths, override_tensor=())
        params = draft_model.model_params_for(drafts, config, machine, plan, no_alloc)
        source = _load_model(replace(config, drafts=None), params)
    try:
        draft_model.check(drafts, (drafts.paths or config.paths)[0].name, source, model)
        if drafts.uses_head or drafts.reads_layers:
            config = replace(config, drafts=None)  # a head has no recurrent state to roll back
        with quiet(logging.WARNING):  # Gemma 4's head has one for each layer whose cells it shares
            context = _new_context(
                config, source, draft_model.context_params_for(drafts, config, plan, target)
            )
    except UserError:
        if source != model:
            llama.llama_model_free(source)  # the load may be tried again
        raise
    return Draft(source, context, draft_model.has_cells(drafts), params)


def _settle(
    config: EngineConfig, machine: Machine, placement: Placement, model: Any, methods: Sequence[PinMethod]
) -> Placement:
    """Adds what only the loaded model can tell: whether its experts are pinned, and how fast they run."""
    layers = _cacheable(model)
    if not layers:
        if placement.cache.size_mib:
            raise UserError(
                "No layer's experts can be cached as they were loaded: leave out -ot or the cache."
            )
        return placement
    sizes = [layer["each"] * layer["count"] for layer in layers]
    pinned = sum(size for size, layer in zip(sizes, layers, strict=True) if layer["pinned"])
    placement = with_pinning(placement, pinned / sum(sizes), methods)
    placement = with_link_work(placement, config, machine.devices[layers[0]["device"]])
    finds_share = placement.cache.size_mib and config.moe_cache_cpu_share is None
    if not (finds_share or placement.speeds):
        return placement
    speeds = _speeds(config, machine, placement, layers[0]["type"])
    return (
        with_share(placement, speeds, config.moe_cache_policy)
        if finds_share
        else replace(placement, speeds=speeds)
    )


def _serving_params(config: EngineConfig, placement: Placement, at_start: Plan) -> Any:
    params = context_params(config, at_start)
    params.n_threads, params.n_threads_batch = placement.threads, placement.threads_batch
    params.moe_cache_size = placement.cache.size_mib * MIB
    params.moe_cache_cpu_share = placement.cache.cpu_share
    return params


def _cacheable(model: Any) -> list[dict[str, Any]]:
    layers = bridge.call("describe_model", model)["experts"]
    return [layer for layer in layers if layer["on_host"] and layer["device"] is not None]


class _Outline:
    """A model with all of its tensors placed and none of their data."""

    def __init__(self, config: EngineConfig, machine: Machine, plan: Plan) -> None:
        self._params = model_params(config, machine, plan, "none")
        self._params.no_alloc = True
        self.model = _load_model(config, self._params)
        weakref.finalize(self, llama.llama_model_free, self.model).atexit = False


_outline = lru_cache(1)(_Outline)  # each one builds the vocabulary, which is most of a trial's time


def _head_paths(config: EngineConfig) -> tuple[Path, ...]:
    return config.drafts.paths if config.drafts and holds_head(config) else ()


def _load_model(config: EngineConfig, params: Any) -> Any:
    recent_errors.clear()
    head = _head_paths(config)
    names: Sequence[Path | str] = (
        [*config.paths, "", *head] if head else config.paths
    )  # as native/head/file.h says
    paths = (ctypes.c_char_p * len(names))(*map(os.fsencode, names))
    return llama.llama_model_load_from_splits(paths, len(paths), params) or _fail(config)


def _new_context(config: EngineConfig, model: Any, params: Any) -> Any:
    recent_errors.clear()
    if config.drafts:
        allow_drafts(params, config.drafts, model)
    context = llama.llama_init_from_model(model, params) or _fail(config)
    if config.drafts and is_recurrent(model) and not llama.llama_n_rs_seq(context):
        raise UserError(
            f"llama.cpp cannot roll back the recurrent state of {config.paths[0].name} after a draft: "
            "leave out --spec-type and -md."
        )
    return context


def _fail(config: EngineConfig) -> Any:
    cause = " ".join(next(iter(recent_errors), "llama.cpp gave no reason").split())
    cause = re.sub(r"^(\w+: )?(error loading model[a-z ]*: )*", "", cause)
    if head := _head_paths(config):  # without it, the model has been seen to load
        raise explain(
            f"{head[0].name} cannot draft for this model", cause, "give -md one from the same family"
        )
    fix = "check that the file is a complete GGUF of a text model, or download it again"
    raise explain(f"{config.paths[0].name} does not load", cause, fix)
