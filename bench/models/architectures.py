"""The metadata that each architecture needs. Given that, llama.cpp itself names the tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import gguf
import numpy as np
from gguf import GGUFValueType as ValueType

if TYPE_CHECKING:
    from bench.models.shapes import Shape

# By key, less the architecture's name. A value may be a function of the shape. None leaves the key out.
Keys = Mapping[str, Any]

_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS = 1, 2, 4  # how a router scores the experts
_RANK = 8  # of the small gates and mixers


@dataclass(frozen=True)
class Architecture:
    keys: Keys = field(default_factory=dict)
    omit: str = ""  # a pattern for the optional tensors that its real files lack
    gains: Mapping[str, float] = field(default_factory=dict)  # by tensor, where the usual one does not suit
    split_gate_up: bool = False  # where llama.cpp would also take the two as one tensor


def _repeat(*pattern: Any) -> Callable[[Shape], list[Any]]:
    return lambda shape: [pattern[layer % len(pattern)] for layer in range(shape.layers + shape.mtp_heads)]


def _attends(shape: Shape) -> list[bool]:
    """For each layer of a hybrid model. A head's always does."""
    every = range(1, shape.layers + 1)
    return [layer % shape.attention_interval == 0 for layer in every] + [True] * shape.mtp_heads


def _lookup_table(layers: list[int]) -> dict[str, Any]:
    """Hashes of the last two and three tokens pick its rows. Each layer's heads have a range of their own."""
    return {
        "ple.layers": layers,
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": lambda s: s.lookup_heads // 2,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 256,
        "ple.layer_multipliers": np.random.default_rng(0).integers(2**44, size=3 * len(layers), dtype="u8")
        | 1,
        "ple.head_offsets": lambda s: np.arange(s.lookup_heads * len(layers), dtype="u8") * s.lookup_rows,
        "ple.head_vocab_sizes": lambda s: np.full(s.lookup_heads * len(layers), s.lookup_rows, "u8"),
        "embedding_length_per_layer_input": lambda s: s.embedding // s.lookup_heads,
    }


_EVERY_MODEL = {
    "block_count": lambda s: s.layers + s.mtp_heads,
    "context_length": lambda s: s.context,
    "embedding_length": lambda s: s.embedding,
    "feed_forward_length": lambda s: s.feed_forward,
    "attention.head_count": lambda s: s.heads,
    "attention.head_count_kv": lambda s: s.kv_heads,
    "attention.key_length": lambda s: s.head_size,
    "attention.value_length": lambda s: s.head_size,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 10_000.0,
    "expert_count": lambda s: s.experts or None,
    "expert_used_count": lambda s: s.experts_used or None,
    "expert_feed_forward_length": lambda s: s.feed_forward if s.experts else None,
    "nextn_predict_layers": lambda s: s.mtp_heads or None,
    "attention.sliding_window": lambda s: s.window or None,
}
_SHARED_WIDTH = {"expert_shared_feed_forward_length": lambda s: s.feed_forward}
_SHARED = _SHARED_WIDTH | {
    "expert_shared_count": 1,
    "expert_gating_func": _SIGMOID,
    "expert_weights_scale": 1.5,
    "expert_weights_norm": True,
    "leading_dense_block_count": 1,
}
_WINDOW = {
    "attention.sliding_window": lambda s: s.window or 32,
    "attention.sliding_window_pattern": _repeat(True, False),
}
_ROPE_SECTIONS = {"rope.dimension_sections": lambda s: [s.head_size // 4, *[s.head_size // 8] * 2, 0]}
_DELTA_NET = {
    "full_attention_interval": lambda s: s.attention_interval,
    "ssm.conv_kernel": 4,
    "ssm.state_size": lambda s: s.head_size,
    "ssm.inner_size": lambda s: s.heads * s.head_size,
    "ssm.time_step_rank": lambda s: s.heads,
    "ssm.group_count": lambda s: s.kv_heads,
}
_HYBRID = {"attention.head_count_kv": lambda s: [s.kv_heads * attends for attends in _attends(s)]}
_KDA = _HYBRID | {"ssm.conv_kernel": 4, "kda.head_dim": lambda s: s.head_size, "kda.gate_lower_bound": -5.0}
_MLA = {
    "attention.q_lora_rank": 64,
    "attention.kv_lora_rank": 64,
    "attention.key_length": 96,
    "attention.value_length": 64,
    "attention.key_length_mla": 64,
    "attention.value_length_mla": 32,
    "rope.dimension_count": 32,
}
_INDEXER = {
    "attention.indexer.head_count": 16,  # each scores half of the cells zero, so fewer would leave ties
    "attention.indexer.key_length": 64,
    "attention.indexer.top_k": lambda s: s.top_k,
}
_HYPER_CONNECTIONS = {
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 2,
    "hyper_connection.epsilon": 1e-6,
}
_DEEPSEEK4 = (_SHARED | _INDEXER | _HYPER_CONNECTIONS) | {
    "expert_gating_func": _SQRT_SOFTPLUS,
    "swiglu_clamp_exp": 1.5,
    "rope.dimension_count": 32,
    "attention.sliding_window": lambda s: s.window or 32,
    "attention.q_lora_rank": 64,
    "attention.indexer.key_length": 128,  # llama.cpp divides by zero if it is as long as a head
    "attention.output_group_count": 2,
    "attention.output_lora_rank": 32,
    "attention.compress_rope_freq_base": 160_000.0,
}
_GEMMA4 = _WINDOW | {
    "attention.key_length_swa": lambda s: s.head_size,
    "attention.value_length_swa": lambda s: s.head_size,
    "embedding_length_per_layer_input": 0,
}
_SITU = {"activation.situ_beta": 4.0, "activation.situ_linear_beta": 4.0}
_INKLING2 = _SITU | {
    "vocab_size": lambda s: s.vocabulary,
    "vocab_size_unpadded": lambda s: s.vocabulary,
    "attn_res.block_size": 1,
    "shortconv.l_cache": 4,
    "attention.sliding_window": lambda s: s.window or 32,
    "attention.sliding_window_pattern": lambda s: [layer > 0 for layer in range(s.layers)],
    "attention.relative_length": _RANK,
    "attention.relative_extent": lambda s: s.window or 32,
    "attention.log_scale_floor": lambda s: s.context,
    "attention.log_scale_alpha": 8.0,
    "attention.qk_clip": 8.0,
    "attention.relative_clip": 8.0,
}
_LOOP = {
    "loop.start": 1,
    "loop.end": lambda s: s.layers - 1,
    "loop.count": lambda s: s.passes,
    "loop.gate_rank": _RANK,
}
_BERT = {
    "attention.layer_norm_epsilon": 1e-12,
    "attention.causal": False,
    "pooling_type": lambda s: int(gguf.PoolingType.NONE if s.labels else gguf.PoolingType.MEAN),
}

_NO_BIASES = r"attn_[qkv]\.bias|nextn\.(embed_tokens|shared_head)"
_PLAIN_GAINS = {"attn_q": 1.0, "attn_output": 1.0}
# Gemma multiplies its embeddings by the root of their width, and does not scale its attention.
_GEMMA_GAINS = {"token_embd": 0.1, "attn_q_norm": 0.3}

ARCHITECTURES = {
    "deepseek4": Architecture(
        _DEEPSEEK4 | {"attention.compress_ratios": _repeat(0, 4, 128, 4), "hash_layer_count": 1}
    ),
    "deepseek41": Architecture(
        (_DEEPSEEK4 | _lookup_table([1, 3]))
        | {
            "hash_layer_count": 0,
            "attention.compress_ratios": lambda s: [0, 2, 2] + [1] * (s.layers - 3),
            "attention.kv_source_layers": [1, 3],
            "attention.indexer.source_layers": lambda s: [1, *range(3, s.layers)],
            "attention.indexer.candidate_source_layer": np.int32(3),
            "attention.indexer.candidate_top_k_blocks": lambda s: s.top_k // 2,
            "attention.indexer.candidate_block_size": 4,
            "engram.pad_token_id": 256,
            "engram.token_map": lambda s: list(range(s.vocabulary)),
        }
    ),
    "gemma4": Architecture(_GEMMA4, gains=_GEMMA_GAINS),
    "glm5-next": Architecture(
        (_SHARED | _MLA | _KDA | _INDEXER | _HYPER_CONNECTIONS)
        | {"attention.key_length": 64, "rope.dimension_count": 0, "swiglu_clamp_exp": 1.5}
        | {"attention.indexer.kpool": 4, "attention.indexer.kpool_select_tail": True},
        omit=_NO_BIASES,
    ),
    "gpt-oss": Architecture(),
    "inkling2_loop": Architecture(_INKLING2 | _LOOP, "exp_probs_b", _PLAIN_GAINS),
    "minimax-m3": Architecture(
        (_SHARED | _INDEXER)
        | {
            "rope.dimension_count": 32,
            "attention.indexer.head_count": lambda s: s.kv_heads,
            "attention.indexer.top_k": lambda s: s.top_k // 4,  # it counts blocks
            "attention.indexer.block_size": 4,
            "attention.indexer.local_blocks": 1,
        }
    ),
    "qwen35moe": Architecture(_SHARED_WIDTH | _ROPE_SECTIONS | _DELTA_NET, _NO_BIASES, split_gate_up=True),
    "qwen3moe": Architecture(omit=_NO_BIASES),
    "qwen4exp": Architecture(
        (_SHARED_WIDTH | _ROPE_SECTIONS | _DELTA_NET | _INDEXER | _lookup_table([0]))
        | {
            "hyper_connection.count": 4,
            "hyper_connection.low_rank": 32,
            "attention.compress_ratios": lambda s: [4 * attends for attends in _attends(s)],
        },
        _NO_BIASES,
        split_gate_up=True,
    ),
}
"""Those with experts."""

DENSE = {
    "bert": Architecture(
        _BERT, r"token_types|^cls\.[wb]|cls.output.bias|attn_qkv|(attn|ffn)_[a-z]+\.bias", _PLAIN_GAINS
    ),
    "gemma4-assistant": Architecture(_GEMMA4),
    "qwen3": Architecture(omit=f"{_NO_BIASES}|dense_2"),
}


def architecture_of(shape: Shape) -> Architecture:
    return (ARCHITECTURES | DENSE)[shape.arch]


def add_metadata(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_name(f"synthetic {shape.arch}")
    if shape.arch == "bert":
        writer.add_token_type_count(1)
    for name, entry in {**_EVERY_MODEL, **architecture_of(shape).keys, **dict(shape.metadata)}.items():
        key, value = f"{shape.arch}.{name}", entry(shape) if callable(entry) else entry
        match value:
            case bool():
                writer.add_bool(key, value)
            case int():
                writer.add_uint32(key, value)
            case np.int32():
                writer.add_int32(key, int(value))
            case float():
                writer.add_float32(key, value)
            case np.ndarray():
                writer.add_key_value(key, value.tolist(), ValueType.ARRAY, ValueType.UINT64)
            case list() | tuple():
                writer.add_array(key, list(value))
