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


def _window(shape: Shape) -> int:
    return shape.window or 32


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
    "attention.sliding_window": _window,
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
    "attention.sliding_window": _window,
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
    "attention.sliding_window": _window,
    "attention.sliding_window_pattern": lambda s: [layer > 0 for layer in range(s.layers)],
    "attention.relative_length": _RANK,
    "attention.relative_extent": _window,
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

_MAMBA = _HYBRID | {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.inner_size": lambda s: 2 * s.embedding,
    "ssm.time_step_rank": 4,
    "ssm.group_count": 2,
}
_LAYER_NORM = {"attention.layer_norm_epsilon": 1e-6}
_LOGIT_SCALE = {"logit_scale": 1.0}
_LATENT = {"moe_latent_size": lambda s: s.embedding // 2}
_EVERY_LAYER = {"interleave_moe_layer_step": 1}
_FULL_KV = {"attention.head_count_kv": lambda s: s.heads}
_ONE_EXPERT = {"expert_used_count": 1}
_DEEPSEEK2 = _SHARED | _MLA
_DEEPSEEK32 = _DEEPSEEK2 | _INDEXER | {"rope.scaling.yarn_log_multiplier": 0.0}
_SHARED_INDEXERS = {"attention.indexer.types": _repeat(1, 0)}
_KIMI_K3 = _DEEPSEEK2 | _KDA | _SITU | {"attn_res.block_size": 2, "expert_latent_length": 64}
_QWEN3NEXT = _SHARED_WIDTH | _DELTA_NET
_NEMOTRON_H = (_SHARED | _MAMBA | _LAYER_NORM) | {
    "attention.head_count_kv": _repeat(0, 0, 1, 0),
    "feed_forward_length": _repeat(0, 64),
}

_NO_BIASES = r"attn_[qkv]\.bias|nextn\.(embed_tokens|shared_head)"
_PLAIN_GAINS = {"attn_q": 1.0, "attn_output": 1.0}
# Gemma multiplies its embeddings by the root of their width, and does not scale its attention.
_GEMMA_GAINS = {"token_embd": 0.1, "attn_q_norm": 0.3}


def _alike(names: str, keys: Keys) -> dict[str, Architecture]:
    return dict.fromkeys(names.split(), Architecture(keys))


ARCHITECTURES = {
    **_alike("arctic grok llama mistral3 olmoe phimoe", _FULL_KV),
    **_alike("hunyuan-moe qwen2moe", _SHARED_WIDTH),
    **_alike(
        "bailingmoe bailingmoe2 deepseek deepseek2-ocr dots1 glm4moe hy_v3 minimax-m2", _SHARED | _FULL_KV
    ),
    **_alike("afmoe beam exaone-moe kolibri1 laguna mimo2 smallthinker step35", _SHARED | _WINDOW),
    **_alike("granite granitemoe minicpm", _LOGIT_SCALE),
    **_alike("deepseek2 mistral4", _DEEPSEEK2),
    **_alike("deepseek32 glm-dsa", _DEEPSEEK32),
    **_alike("bailingmoe3 kimi-linear", _DEEPSEEK2 | _KDA),
    **_alike("nemotron_h nemotron_h_moe", _NEMOTRON_H),
    "clover_moe": Architecture(_SHARED | _QWEN3NEXT),
    "cohere2moe": Architecture(_SHARED | _WINDOW | _LOGIT_SCALE),
    "dbrx": Architecture(_LAYER_NORM | {"attention.clamp_kqv": 8.0}),
    "dots3note": Architecture(
        (_DEEPSEEK32 | _WINDOW | {f"{key}_swa": value for key, value in _MLA.items()})
        | {"rope.freq_base_swa": 10_000.0, "attention.indexer.types": _repeat(0, 1)}
    ),
    "ernie4_5-moe": Architecture(_SHARED | _EVERY_LAYER),
    "flint": Architecture(_SHARED | _WINDOW | {"attention.rope_pattern": _repeat(1, 0)}),
    "granite_swa": Architecture(_WINDOW | _LOGIT_SCALE),
    "granitehybrid": Architecture(_MAMBA | _SHARED_WIDTH),
    "grovemoe": Architecture({"expert_group_scale": 0.5, "experts_per_group": 2}),
    "hy_v4": Architecture(
        (_DEEPSEEK32 | _SHARED_INDEXERS | _HYPER_CONNECTIONS)
        | {"hyper_connection.magnitude": 2.0, "swiglu_clamp_exp": 1.5}
    ),
    "inkling2": Architecture(_INKLING2, gains=_PLAIN_GAINS),
    "jamba": Architecture(_MAMBA | {"ssm.group_count": None}),
    "k2-horizon": Architecture(
        _SHARED | {"attention.value_expert_count": 4, "attention.value_expert_used_count": 2}
    ),
    "kimi-k3": Architecture(_KIMI_K3),
    "kimi-k31": Architecture(_KIMI_K3 | _INDEXER),
    "lfm2moe": Architecture(_SHARED | _HYBRID | {"shortconv.l_cache": 3}),
    "llama4": Architecture(_EVERY_LAYER | _ONE_EXPERT),
    "maion-coder": Architecture(_WINDOW | _EVERY_LAYER | _LATENT),
    "maple": Architecture(_WINDOW | {"swiglu_clamp_exp": 1.5}),
    "mellum": Architecture(_WINDOW),
    "metis16": Architecture(
        (_SHARED_WIDTH | _MAMBA | _LATENT)
        | {
            "ssm.norm_epsilon": 1e-6,
            "hyper_connection.count": 4,
            "attention.pass_lora_rank": _RANK,
            "metis.pass_count": 2,
            "metis.memory_length": 64,
            "metis.route_length": 32,
            "metis.continuation_logit_limit": 4.0,
        }
    ),
    "minimax-01": Architecture({"residual_scale": 1.0, "full_attention_interval": 2}),
    "mistral-large4": Architecture(_DEEPSEEK32 | _SHARED_INDEXERS | _LAYER_NORM),
    "muse-spark": Architecture(
        (_SHARED | _WINDOW | _LATENT | _LOGIT_SCALE)
        | {"post_norm_epsilon": 1e-6, "rope.freq_base_swa": 10_000.0, "final_logit_softcapping": 30.0}
    ),
    "qwen3next": Architecture(_QWEN3NEXT),
    "qwen3vlmoe": Architecture(_ROPE_SECTIONS),
    "xing4_0": Architecture(_DEEPSEEK2 | _HYPER_CONNECTIONS),
    "zaya1": Architecture(_FULL_KV | _ONE_EXPERT | {"ssm.conv_kernel": 2, "router_hidden_size": 32}),
    "zonos3": Architecture(_SHARED | _DELTA_NET | _LATENT | {"ssm.group_count": 2}),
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
    "gpt-oss": Architecture({"attention.sliding_window": _window}),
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

NOT_RUN = {
    **dict.fromkeys(("llada-moe", "rnd1"), "it writes by diffusion, so the engine refuses it"),
    **dict.fromkeys(("llama-embed", "nomic-bert-moe"), "an embedder has no cache"),
    **dict.fromkeys(("ernie4_5", "lfm2", "paddleocr", "refact"), "llama.cpp computes it as a dense model"),
}
"""The others whose code in llama.cpp makes tensors of experts."""

_OTHERS = {
    "llada-moe": Architecture(),
    "bert": Architecture(
        _BERT, r"token_types|^cls\.[wb]|cls.output.bias|attn_qkv|(attn|ffn)_[a-z]+\.bias", _PLAIN_GAINS
    ),
    "gemma4-assistant": Architecture(_GEMMA4),
    "qwen3": Architecture(omit=f"{_NO_BIASES}|dense_2"),
}


def architecture_of(shape: Shape) -> Architecture:
    return (ARCHITECTURES | _OTHERS)[shape.arch]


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
