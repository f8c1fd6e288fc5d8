"""The draft model or head: its parameters, and whether it suits the model. For child processes alone."""

from dataclasses import dataclass, field, replace
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.llama.library import llama
from expertd.engine.protocol.config import LAYER_READERS, DraftConfig, EngineConfig, Rope
from expertd.engine.protocol.counters import MAX_CACHED_BATCH
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Machine, Plan
from expertd.engine.worker.loading.params import (
    MODEL_DRAFT_TOKENS,
    architecture,
    context_params,
    model_params,
)

GEMMA_HEAD = "gemma4-assistant"  # its architecture
HEAD_CHUNK = 128  # tokens of a prompt that a head reads at a time: its buffers are the cache's loss


@dataclass(frozen=True)
class Draft:
    model: Any  # the served model itself, where that holds the head
    context: Any
    has_cells: bool  # in a KV cache of its own; Gemma 4's head attends to the model's
    params: Any = field(repr=False)  # a model of its own points into it


def model_params_for(
    drafts: DraftConfig, config: EngineConfig, machine: Machine, plan: Plan, no_alloc: bool
) -> Any:
    """By default all of it is on the devices, experts included."""
    layers = -1 if drafts.n_gpu_layers is None else drafts.n_gpu_layers
    plan = replace(plan, n_gpu_layers=layers if machine.devices else 0, host_layers=frozenset())
    params = model_params(
        replace(_inherited(drafts, config), drafts=None), machine, plan, "none" if no_alloc else "auto"
    )
    params.load_mtp, params.no_alloc = drafts.uses_head, no_alloc
    return params


def context_params_for(drafts: DraftConfig, config: EngineConfig, plan: Plan, target: Any = None) -> Any:
    """`target` is the model's context, from which some heads borrow tensors."""
    params = context_params(_inherited(drafts, config), plan)
    ahead = min(drafts.n_max or MODEL_DRAFT_TOKENS, MAX_CACHED_BATCH)
    if drafts.reads_layers or drafts.uses_head:
        params.ctx_other = target
    if drafts.reads_layers == "dflash":  # each stream's whole block goes in one batch
        params.n_outputs_max_per_seq = ahead + 1
        params.n_outputs_max = config.parallel * params.n_outputs_max_per_seq
        ahead = MAX_CACHED_BATCH
        params.n_ubatch = max(params.n_ubatch, config.parallel * ahead)
        params.n_batch = max(params.n_batch, params.n_ubatch)
    # llama.cpp rounds the model's pool up to 256 cells, and drafting runs ahead of what that pool reserves.
    params.n_ctx += -params.n_ctx % 256 + config.parallel * ahead
    if drafts.uses_head:
        params.ctx_type = llama.LLAMA_CONTEXT_TYPE_MTP
        params.n_ubatch = min(params.n_ubatch, max(HEAD_CHUNK, config.parallel))
        params.op_offload = False  # or its buffers would have room for a copy of its experts
    return params


def has_cells(drafts: DraftConfig) -> bool:
    return not (drafts.paths and architecture(drafts.paths[0]) == GEMMA_HEAD)


def _inherited(drafts: DraftConfig, config: EngineConfig) -> EngineConfig:
    """A head is one more layer of the model. A draft model has its own metadata and its own RoPE."""
    return config if drafts.uses_head else replace(config, rope=Rope(), override_kv=())


def check(drafts: DraftConfig, name: str, source: Any, target: Any) -> None:
    """llama.cpp would abort on each of these."""
    found = bridge.call("drafts_describe", target, source)
    if drafts.reads_layers or found["architecture"] in LAYER_READERS.values():
        _check_layer_reader(drafts, name, found)
        return
    is_gemmas = found["architecture"] == GEMMA_HEAD
    if drafts.uses_head and not (found["has_head"] or is_gemmas):
        raise UserError(f"{name} has no MTP head: use a GGUF that kept it, or --spec-type ngram-simple.")
    if not drafts.uses_head and (is_gemmas or not found["has_layers"]):
        raise UserError(f"{name} is only an MTP head: add --spec-type draft-mtp.")
    fits = found["same_width"] and (not is_gemmas or bridge.call("head_fits_cells", source, target))
    if not found["same_vocabulary"] or (drafts.uses_head and not fits):
        raise UserError(f"{name} cannot draft for this model: give -md one from the same family.")


def _check_layer_reader(drafts: DraftConfig, name: str, found: dict[str, Any]) -> None:
    if (architecture := found["architecture"]) != drafts.reads_layers:
        fitting = f"draft-{architecture}" if architecture in LAYER_READERS.values() else "draft-simple"
        raise UserError(f"{name} is not that type of draft: use --spec-type {fitting}, or another file.")
    if not found["fits_layers"]:
        raise UserError(f"{name} cannot draft for this model: give -md a head that was trained for it.")
