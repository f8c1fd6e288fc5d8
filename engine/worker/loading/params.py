"""llama.cpp's parameter structs for a plan. For child processes alone."""

import ctypes
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.llama.library import llama
from expertd.engine.models.gguf_header import read_header
from expertd.engine.placement.choices import batch_sizes
from expertd.engine.protocol.config import POOLINGS, DraftConfig, EngineConfig
from expertd.engine.protocol.counters import MAX_CACHED_BATCH
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.overrides import tensor_rules
from expertd.engine.protocol.placement import Machine, Plan
from expertd.engine.system import host
from expertd.engine.worker.batching.sequences import is_recurrent
from expertd.engine.worker.loading import devices, options

MODEL_DRAFT_TOKENS = 3  # llama.cpp's default

_LOAD_MODES = {"auto": -1, "none": 0, "mmap": 1, "mlock": 2, "mmap+mlock": 3, "dio": 4}
_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
_KV_TYPES = ("f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def holds_head(config: EngineConfig) -> bool:
    """Whether the MTP head is loaded as the model's last layers, from whichever file.

    Otherwise it is a model of its own: Gemma 4's, or one that -ngld 0 keeps off the GPU.
    """
    if not (drafts := config.drafts) or not drafts.uses_head:
        return False
    return not drafts.paths or (
        drafts.n_gpu_layers != 0 and architecture(drafts.paths[0]) == architecture(config.paths[0])
    )


@cache
def architecture(path: Path) -> str:
    return read_header(path).architecture


def model_params(config: EngineConfig, machine: Machine, plan: Plan, load_mode: str) -> Any:
    """The result owns the arrays that it points at, so it must outlive the model."""
    bridge.call("configure", disable=config.disable, cpus=host.cpus())  # the structs have no field for them
    by_name = devices.handles("device")
    chosen = [by_name[device.name] for device in machine.devices]
    overrides = _overrides(config, machine, plan)
    params = llama.llama_model_default_params()
    # Both lists end with a null entry.
    params.devices = ctypes.cast((ctypes.c_void_p * (len(chosen) + 1))(*chosen), ctypes.c_void_p)
    params.tensor_buft_overrides = ctypes.cast(
        (_Override * (len(overrides) + 1))(*overrides), ctypes.c_void_p
    )
    params.tensor_split = (ctypes.c_float * llama.llama_max_devices())(*plan.tensor_split)
    params.kv_overrides = options.kv_overrides(config)
    params.n_gpu_layers = plan.n_gpu_layers
    params.load_mode = _look_up("--load-mode", load_mode, _LOAD_MODES)
    params.no_host = config.no_host
    params.use_extra_bufts = False
    params.load_mtp = holds_head(config)
    params.progress_callback = llama.llama_progress_callback(lambda *_: True)  # the default logs dots
    return params


def context_params(config: EngineConfig, plan: Plan) -> Any:
    params = llama.llama_context_default_params()
    params.n_ctx = plan.n_ctx
    params.n_batch, params.n_ubatch = batch_sizes(config)
    if config.parallel > min(params.n_batch, params.n_ctx):
        raise UserError(f"-np {config.parallel} is more than a batch holds: lower it, or raise -b and -c.")
    params.n_seq_max = params.n_outputs_max = config.parallel  # a sequence reads one row of logits a step
    if config.pooling:
        params.embeddings, params.pooling_type = True, POOLINGS.index(config.pooling.kind)
        params.n_outputs_max = params.n_batch  # every token is one
    params.kv_unified = True
    params.swa_full = config.swa_full
    params.offload_kqv = not config.no_kv_offload
    params.op_offload = not config.no_op_offload
    options.set_rope(params, config.rope)
    params.flash_attn_type = flash_attention(config)
    kv_types = {name: number for name, number in bridge.call("types").items() if name in _KV_TYPES}
    params.type_k = _look_up("-ctk", config.cache_type_k, kv_types)
    params.type_v = _look_up("-ctv", config.cache_type_v, kv_types)
    return params


def flash_attention(config: EngineConfig) -> int:
    return _look_up("-fa", config.flash_attn, _FLASH_ATTENTION)


def longest_draft(drafts: DraftConfig, model: Any, batch_tokens: int) -> int:
    """A recurrent model keeps a copy of its state for each drafted token, so its default is short."""
    usual = MODEL_DRAFT_TOKENS if is_recurrent(model) else MAX_CACHED_BATCH
    return min(drafts.n_max or usual, MAX_CACHED_BATCH - 1, batch_tokens - 2)


def allow_drafts(params: Any, drafts: DraftConfig, model: Any) -> None:
    """Gives a context's parameters room to verify drafts and to roll them back."""
    longest = longest_draft(drafts, model, min(params.n_ubatch, params.n_ctx))
    if longest < 1:
        raise UserError("Drafts need a batch of 3 tokens or more: raise -b, -ub and -c.")
    verified = min(params.n_seq_max * (1 + longest), MAX_CACHED_BATCH, params.n_batch)
    params.n_outputs_max = max(params.n_outputs_max, verified)
    params.n_rs_seq = longest if is_recurrent(model) else 0


def experts_of(layers: Iterable[int]) -> str:
    """A pattern for the names of their experts' tensors."""
    return rf"^blk\.({'|'.join(map(str, sorted(layers)))})\.ffn_(gate|up|gate_up|down)_(ch)?exps"


def _overrides(config: EngineConfig, machine: Machine, plan: Plan) -> list[_Override]:
    """The first match wins, so the user's come first."""
    buffer_types = devices.buffer_types(["CPU", *(device.name for device in machine.devices)])
    rules = [rule for value in config.override_tensor for rule in tensor_rules(value)]
    if plan.host_layers:
        rules.append(f"{experts_of(plan.host_layers)}=CPU")
    overrides = []
    for rule in rules:
        pattern, _, buffer_type = rule.rpartition("=")
        if not pattern or not bridge.call("is_regex", pattern=pattern):
            raise UserError(f"-ot '{rule}' cannot be read: write REGEX=BUFFER_TYPE, such as exps=CPU.")
        overrides.append(
            _Override(pattern.encode(), _look_up("The buffer type in -ot", buffer_type, buffer_types))
        )
    return overrides


def _look_up(flag: str, value: str, choices: dict[str, int]) -> int:
    for name, number in choices.items():
        if name.lower() == value.lower():
            return number
    raise UserError(f"{flag} cannot be '{value}': use one of {', '.join(choices)}.")
