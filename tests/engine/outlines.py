"""GGUF files that have only what tells a model from a head, and one model's head from another's."""

import tempfile
from functools import cache
from pathlib import Path

import gguf
import numpy as np

TRUNK, NEXTN = ["token_embd", "blk.0.attn_norm"], ["blk.4.nextn.eh_proj"]
HEAD = {"embedding_length": 8, "block_count": 5, "nextn_predict_layers": 1}
OUTLINES = {
    "model": ("qwen35moe", {"embedding_length": 8, "block_count": 4}, TRUNK),
    "both": ("qwen35moe", HEAD, TRUNK + NEXTN),
    "head": ("qwen35moe", HEAD, ["token_embd", *NEXTN]),
    "shared": ("qwen35moe", HEAD, NEXTN),
    "wider": ("qwen35moe", HEAD | {"embedding_length": 16}, NEXTN),
    "deeper": ("qwen35moe", HEAD | {"block_count": 9}, ["blk.8.nextn.eh_proj"]),
    "gemma": ("gemma4", {"embedding_length": 8, "block_count": 4}, TRUNK),
    "assistant": ("gemma4-assistant", {"embedding_length": 4, "embedding_length_out": 8}, TRUNK),
    "eagle": ("eagle3", {}, TRUNK),
}


@cache
def outline(kind):
    arch, numbers, tensors = OUTLINES[kind]
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "x.gguf"), arch)
        for key, value in numbers.items():
            writer.add_uint32(f"{arch}.{key}", value)
        for name in tensors:
            is_large = name.startswith("blk.0.") and kind != "assistant"
            writer.add_tensor(f"{name}.weight", np.ones(4096 if is_large else 8, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()
