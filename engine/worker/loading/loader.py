"""Loads a model as it is placed. For child processes alone."""

import ctypes
import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.llama.library import llama, quiet
from expertd.engine.placement.choices import (
    with_link_work,
    with_pinning,
    with_share,
)
from expertd.engine.protocol.config import MIB, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import (
    Machine,
    PinMethod,
    Placement,
    Plan,
    round_up,
)
from expertd.engine.system.progress import Report
from expertd.engine.vision.projector import Projector
from expertd.engine.worker.loading import probe, vision
from expertd.engine.worker.loading.devices import find_machine
from expertd.engine.worker.loading.draft_model import Draft
from expertd.engine.worker.loading.failures import aborts_reported
from expertd.engine.worker.loading.opening import (
    cacheable_layers,
    head_paths,
    join_head,
    load_draft,
    load_model,
    new_context,
)
from expertd.engine.worker.loading.params import (
    context_params,
    experts_of,
    model_params,
)
from expertd.engine.worker.loading.trials import forget_outline, measure_speeds, propose
from expertd.engine.worker.loading.weights.disk_tier import ExpertRam
from expertd.engine.worker.loading.weights.pinning import MappedWeights
from expertd.engine.worker.loading.weights.read_ahead import ReadAhead
from expertd.engine.worker.memory.workspace import Workspace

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
    forget_outline()
    config = replace(config, ubatch_size=placement.n_ubatch, drafts=placement.drafts)
    at_start = replace(placement.plan, n_ctx=placement.first_cells)
    pins_mapping = bool(placement.pinned_layers) and config.load_mode in (None, "auto")
    load_mode = "mmap" if pins_mapping else placement.load_mode
    params = model_params(config, machine, placement.plan, load_mode)
    params.use_extra_bufts = placement.repack
    reader = _reader(config, machine, placement, load_mode, report)
    with ExitStack() as on_failure:
        reader.before_load()
        model = load_model(config, params)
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
        context = new_context(config, model, serving)
        on_failure.callback(llama.llama_free, context)
        draft = load_draft(config, machine, at_start, model, context)
        on_failure.pop_all()
    bridge.call("attach_threads", context, threads=placement.threads, threads_batch=placement.threads_batch)
    if draft:
        llama.llama_set_n_threads(draft.context, placement.threads, placement.threads_batch)
        join_head(config, draft, context)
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
    ram = ExpertRam(context, (*config.paths, *head_paths(config)), placement.disk) if placement.disk else None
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


def _settle(
    config: EngineConfig, machine: Machine, placement: Placement, model: Any, methods: Sequence[PinMethod]
) -> Placement:
    """Adds what only the loaded model can tell: whether its experts are pinned, and how fast they run."""
    layers = cacheable_layers(model)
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
    speeds = measure_speeds(config, machine, placement, layers[0]["type"])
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
