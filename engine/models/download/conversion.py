"""Turns the starter model's safetensors into a Q4_K_M GGUF. Loads llama.cpp: for child processes only."""

import ctypes
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, without which safetensors cannot read the weights)
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from expertd.engine.llama.library import llama
from expertd.engine.models.download.storage import progress_bar, require_space, wait_for_lock
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.files import publish

SOURCE_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")

_QUANTIZED_FRACTION = 0.32  # Q4_K_M's size over bfloat16's, rounded up
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.output_linear": "ffn_down_exps",
}


def convert(source: Path, target: Path) -> None:
    """Create `target` from the Granite MoE checkpoint in `source`, unless another process just has.

    `target` appears whole or not at all.
    """
    partial = target.with_suffix(".partial")
    with wait_for_lock(target.with_suffix(".lock"), f"converting {target.name}"):
        if target.exists():
            return
        partial.unlink(missing_ok=True)
        weights_bytes = (source / "model.safetensors").stat().st_size
        require_space(target.parent, int(weights_bytes * (1 + _QUANTIZED_FRACTION)), "XDG_CACHE_HOME")
        try:
            # The unquantized copy has no name, so even a killed process leaves none of it on disk.
            with tempfile.TemporaryFile(dir=target.parent) as scratch:
                unquantized = Path(f"/proc/self/fd/{scratch.fileno()}")
                quantize(unquantized, partial, tensor_count=write_unquantized(source, unquantized))
            publish(partial, target)
        finally:
            partial.unlink(missing_ok=True)


def write_unquantized(source: Path, target: Path) -> int:
    """Write the checkpoint as a GGUF with no loss of precision. Returns the number of tensors."""
    config = _read_json(source / "config.json")
    writer = gguf.GGUFWriter(target, "granitemoe")
    _add_dimensions(writer, config)
    _add_tokenizer(writer, source, config)

    # The header lists every tensor before any is written. Reading twice keeps only one in memory.
    for name, values in _tensors(source, config):
        is_float32 = values.dtype == np.float32
        type = gguf.GGMLQuantizationType.F32 if is_float32 else gguf.GGMLQuantizationType.BF16
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes, type)
    count = len(writer.tensors[0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    with progress_bar("Converting", count, "tensor") as progress:
        for _, values in _tensors(source, config):
            writer.write_tensor_data(np.ascontiguousarray(values))
            progress.update()
    writer.close()
    return count


def quantize(source: Path, target: Path, *, tensor_count: int) -> None:
    params = llama.llama_model_quantize_default_params()
    params.ftype = llama.LLAMA_FTYPE_MOSTLY_Q4_K_M
    params.nthread = len(os.sched_getaffinity(0))
    params.max_buf_size = 64 * MIB
    last_message = b""

    with progress_bar("Quantizing", tensor_count, "tensor") as progress:

        def on_log(level: int, text: bytes, data: object) -> None:
            nonlocal last_message
            last_message = text
            if text.startswith(b"["):  # "[  12/ 242] name": the only sign of progress that it gives
                progress.update()

        callback, previous = llama.llama_log_callback(on_log), llama.llama_log_callback()
        llama.llama_log_get(ctypes.byref(previous), ctypes.byref(ctypes.c_void_p()))
        llama.llama_log_set(callback, None)
        try:
            failed = llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params))
        finally:
            llama.llama_log_set(previous, None)
    if failed:
        # llama.cpp does not say why a write failed.
        require_space(target.parent, MIB, "XDG_CACHE_HOME")
        reason = last_message.decode(errors="replace").strip()
        raise UserError(f"cannot write {target} ({reason}): set XDG_CACHE_HOME to another folder")


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _add_dimensions(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_name("Granite 3.1 1B A400M Instruct")
    writer.add_license("apache-2.0")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path, config: dict[str, Any]) -> None:
    tokenizer = _read_json(source / "tokenizer.json")
    settings = _read_json(source / "tokenizer_config.json")
    special = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    tokens = {id: text for text, id in tokenizer["model"]["vocab"].items()} | special
    ids = range(config["vocab_size"])

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")  # llama.cpp's name for this vocabulary's way of splitting words
    writer.add_token_list([tokens[id] for id in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in ids])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_add_bos_token(settings["add_bos_token"])
    writer.add_chat_template(settings["chat_template"])


def _tensors(source: Path, config: dict[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Every tensor, with the name, layout and type that llama.cpp expects."""
    path = source / "model.safetensors"
    with safe_open(path, "numpy") as checkpoint:
        keys = checkpoint.keys()
    for key in keys:
        # Pages of the file count as this process's memory for as long as it is open.
        with safe_open(path, "numpy") as checkpoint:
            values = checkpoint.get_tensor(key)
        prefix, part = "", key.removeprefix("model.").removesuffix(".weight")
        if part.startswith("layers."):
            _, layer, part = part.split(".", 2)
            prefix = f"blk.{layer}."
        for name, piece in _translate(part, values, config["hidden_size"] // config["num_attention_heads"]):
            yield f"{prefix}{name}.weight", piece


def _translate(part: str, values: NDArray[Any], head_size: int) -> list[tuple[str, NDArray[Any]]]:
    if part == "block_sparse_moe.input_linear":  # each expert's gate rows, then its up rows
        return list(zip(("ffn_gate_exps", "ffn_up_exps"), np.split(values, 2, axis=1), strict=True))
    name = _NAMES[part]
    if name in ("attn_q", "attn_k"):
        # The checkpoint rotates row i of a head with row i + head_size / 2; llama.cpp rotates neighbours.
        order = np.arange(head_size).reshape(2, -1).T.ravel()
        values = values.reshape(-1, head_size, values.shape[1])[:, order].reshape(values.shape)
    if values.ndim == 1 or name == "ffn_gate_inp":  # never quantized, and computed in float32
        values = values.astype(np.float32)
    return [(name, values)]
