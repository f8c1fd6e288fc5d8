"""Model shapes, and the tensors that llama.cpp expects for each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

CONV_KERNEL = 4
BIAS_STD = 0.02
LOOP_RANK = 8  # inkling2_loop: of the gates between passes, and of the positions' bias


@dataclass(frozen=True)
class Shape:
    """A model's dimensions and storage types. The defaults are the "tiny" shape."""

    arch: Literal["qwen3moe", "gpt-oss", "qwen35moe", "qwen3", "inkling2_loop", "bert"] = "qwen3moe"
    layers: int = 4
    embedding: int = 128
    heads: int = 2
    kv_heads: int = 1
    head_size: int = 64
    feed_forward: int = 64  # of one expert, or of a dense layer
    experts: int = 32
    experts_used: int = 4
    vocabulary: int = 260
    context: int = 8192
    window: int = 0  # gpt-oss: tokens that every other layer attends to
    attention_interval: int = 1  # qwen35moe: one layer in this many attends; the others are recurrent
    mtp_heads: int = 0  # qwen35moe: more layers, which draft
    weight_type: Type = Type.F32
    expert_type: Type = Type.F32
    expert_scales: bool = False  # a factor for each expert's matrix, as NVFP4 has
    passes: int = 1  # inkling2_loop: how often the layers between the first and the last run
    labels: int = 0  # the scores of a reranker's head


_GPT_OSS_20B = Shape(
    arch="gpt-oss",
    layers=24,
    embedding=2880,
    heads=64,
    kv_heads=8,
    feed_forward=2880,
    vocabulary=201_088,
    context=131_072,
    window=128,
    weight_type=Type.Q8_0,
    expert_type=Type.MXFP4,
)

_ENCODER = Shape(arch="bert", layers=2, kv_heads=2, feed_forward=256, experts=0, experts_used=0, context=500)

# A tiny expert is 96 KiB, so a layer holds 3 MiB and a model 12 MiB.
SHAPES = {
    "tiny": Shape(),
    "tiny-swa": Shape(arch="gpt-oss", window=32),
    "tiny-hybrid": Shape(arch="qwen35moe", attention_interval=2),
    "tiny-mtp": Shape(arch="qwen35moe", attention_interval=2, mtp_heads=1),
    "tiny-scaled": Shape(expert_scales=True),
    "tiny-looped": Shape(arch="inkling2_loop", window=32, passes=3),
    "tiny-dense": Shape(arch="qwen3", feed_forward=256, experts=0, experts_used=0),
    "tiny-embedder": _ENCODER,
    "tiny-reranker": replace(_ENCODER, labels=1),
    "gpt-oss-20b": _GPT_OSS_20B,
    "gpt-oss-120b": replace(_GPT_OSS_20B, layers=36, experts=128),
    # As large, but with no biases and no sliding window, as most models are.
    "plain-120b": replace(_GPT_OSS_20B, arch="qwen3moe", layers=36, experts=128, window=0),
    "qwen3-30b-a3b": Shape(
        layers=48,
        embedding=2048,
        heads=32,
        kv_heads=4,
        head_size=128,
        feed_forward=768,
        experts=128,
        experts_used=8,
        vocabulary=151_936,
        context=40_960,
        weight_type=Type.Q4_K,
        expert_type=Type.Q4_K,
    ),
}


@dataclass(frozen=True)
class Tensor:
    """One tensor, and the distribution of its values. `dims` has the row length last, as in numpy."""

    name: str
    dims: tuple[int, ...]
    type: Type = Type.F32
    std: float = 0.0
    mean: float = 0.0

    @property
    def nbytes(self) -> int:
        block_values, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.dims) // block_values * block_bytes


def tensors(shape: Shape) -> Iterator[Tensor]:
    table = (shape.vocabulary, shape.embedding)
    yield Tensor("token_embd.weight", table, shape.weight_type, std=1.0)
    if shape.labels:
        yield _matrix("cls.output", (shape.labels, shape.embedding))
    if shape.arch == "bert":
        yield from _encoder(shape)
        return
    yield _norm("output_norm", shape.embedding)
    yield _matrix("output", table, _wider(shape.weight_type), gain=3.0)
    if shape.arch == "inkling2_loop":
        yield _norm("token_embd_norm", shape.embedding)
        yield _matrix("output_res_query", (shape.embedding,))
        for layer in range(shape.layers):
            yield from (replace(t, name=f"blk.{layer}.{t.name}") for t in _looped_layer(shape, layer))
        return
    for layer in range(shape.layers + shape.mtp_heads):
        head = _mtp_input(shape) if layer >= shape.layers else ()
        mixer = _attention if head or (layer + 1) % shape.attention_interval == 0 else _delta_net
        for tensor in (*head, *_norms(shape), *mixer(shape, layer), *_feed_forward(shape, layer)):
            yield replace(tensor, name=f"blk.{layer}.{tensor.name}")


def _encoder(shape: Shape) -> Iterator[Tensor]:
    width, inner = shape.embedding, shape.feed_forward
    yield Tensor("position_embd.weight", (shape.context, width), std=0.5)
    norms = ["token_embd_norm"]
    for layer in range(shape.layers):
        dims = {f"attn_{part}": (width, width) for part in ("q", "k", "v", "output")}
        for name, size in (dims | {"ffn_up": (inner, width), "ffn_down": (width, inner)}).items():
            yield _matrix(f"blk.{layer}.{name}", size, shape.weight_type)
        norms += [f"blk.{layer}.attn_output_norm", f"blk.{layer}.layer_output_norm"]
    for name in norms:
        yield _norm(name, width)
        yield Tensor(f"{name}.bias", (width,), std=BIAS_STD)


def _norm(name: str, size: int, gain: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", (size,), mean=gain)


def _matrix(name: str, dims: tuple[int, ...], type: Type = Type.F32, gain: float = 1.0) -> Tensor:
    """A matrix whose outputs are `gain` times as large as its inputs."""
    return Tensor(f"{name}.weight", dims, type, std=gain / math.sqrt(dims[-1]))


def _with_biases(shape: Shape, *matrices: Tensor) -> Iterator[Tensor]:
    for matrix in matrices:
        yield matrix
        if shape.arch == "gpt-oss":
            yield Tensor(matrix.name.replace(".weight", ".bias"), matrix.dims[:-1], std=BIAS_STD)


def _wider(type: Type) -> Type:
    return Type.Q6_K if type == Type.Q4_K else type


def _mixed(type: Type, layer: int, layers: int) -> Type:
    """Q4_K_M spends more bits on the first and last eighth of the layers, and on every third between."""
    eighth = layers // 8
    middle = eighth <= layer < 7 * layers // 8
    return type if middle and (layer - eighth) % 3 != 2 else _wider(type)


def _norms(shape: Shape) -> Iterator[Tensor]:
    yield _norm("attn_norm", shape.embedding)
    yield _norm("ffn_norm" if shape.arch in ("qwen3", "qwen3moe") else "post_attention_norm", shape.embedding)


def _mtp_input(shape: Shape) -> tuple[Tensor, ...]:
    """Joins a token's embedding to the hidden state that predicted it."""
    width = shape.embedding
    projection = _matrix("nextn.eh_proj", (width, 2 * width), shape.weight_type)
    return _norm("nextn.enorm", width), _norm("nextn.hnorm", width), projection


def _attention(shape: Shape, layer: int) -> Iterator[Tensor]:
    width, type = shape.embedding, shape.weight_type
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    gates = queries if shape.arch == "qwen35moe" else 0
    sharpness = 2.5  # a flat softmax would average the context away
    yield from _with_biases(
        shape,
        _matrix("attn_q", (queries + gates, width), type, sharpness),
        _matrix("attn_k", (keys, width), type),
        _matrix("attn_v", (keys, width), _mixed(type, layer, shape.layers)),
        _matrix("attn_output", (width, queries), type, gain=0.7),
    )
    if shape.arch == "gpt-oss":
        yield Tensor("attn_sinks.weight", (shape.heads,), std=1.0)
    else:
        yield _norm("attn_q_norm", shape.head_size, sharpness)
        yield _norm("attn_k_norm", shape.head_size)


def _delta_net(shape: Shape, layer: int) -> Iterator[Tensor]:
    width, type = shape.embedding, shape.weight_type
    values = shape.heads * shape.head_size
    channels = values + 2 * shape.kv_heads * shape.head_size
    yield _matrix("attn_qkv", (channels, width), _mixed(type, layer, shape.layers))
    yield _matrix("attn_gate", (values, width), type)
    yield _matrix("ssm_conv1d", (channels, CONV_KERNEL))
    yield Tensor("ssm_dt.bias", (shape.heads,), std=BIAS_STD)
    yield Tensor("ssm_a", (shape.heads,), mean=-0.05)  # a slow decay: the state remembers tens of tokens
    yield _matrix("ssm_alpha", (shape.heads, width))
    yield _matrix("ssm_beta", (shape.heads, width))
    yield _norm("ssm_norm", shape.head_size)
    yield _matrix("ssm_out", (width, values), type)


def _looped_layer(shape: Shape, layer: int) -> Iterator[Tensor]:
    """Inkling 2's. All but the first have a sliding window."""
    width, heads, experts = shape.embedding, shape.heads, shape.experts
    queries, keys = heads * shape.head_size, shape.kv_heads * shape.head_size
    rows = {"q": queries, "k": keys, "v": keys, "gate": queries, "sink_proj": heads, "rel": LOOP_RANK * heads}
    dims: dict[str, tuple[int, ...]] = {f"attn_{name}": (n, width) for name, n in rows.items()}
    channels = {"attn_k": keys, "attn_v": keys, "attn_post": width, "ffn_post": width}
    dims |= {f"{name}_conv": (n, CONV_KERNEL) for name, n in channels.items()}
    dims |= {
        "attn_output": (width, queries),
        "attn_q_clip": (heads, shape.head_size),
        "attn_rel_bias": (shape.window, LOOP_RANK),
        "attn_rel_clip": (heads, LOOP_RANK),
        "ffn_res_query": (width,),
        "ffn_gate_inp": (experts, width),
        "ffn_gate_up_exps": (experts, 2 * shape.feed_forward, width),
        "ffn_down_exps": (experts, width, shape.feed_forward),
    }
    if layer > 0:
        dims["attn_res_query"] = (1, width)
    else:
        dims["attn_k_conv_proj"] = dims["attn_v_conv_proj"] = (CONV_KERNEL * shape.kv_heads, width)
    if 0 < layer < shape.layers - 1:
        dims["loop_msg_query"] = (4, width)
        for part in ("q", "k", "v", "ffn"):
            dims[f"loop_{part}_ctrl_down"] = (LOOP_RANK, 2 * width)
            dims[f"loop_{part}_ctrl_gain"] = dims[f"loop_{part}_ctrl_forget"] = (width, LOOP_RANK)
    normed = ("attn",) if layer > 0 else ("attn_q_inp", "attn_k_inp", "attn_v_inp")
    yield from (_norm(f"{name}_norm", width) for name in (*normed, "ffn"))
    yield from (_matrix(name, size) for name, size in dims.items())


def _feed_forward(shape: Shape, layer: int) -> Iterator[Tensor]:
    def gated(suffix: str, stack: tuple[int, ...], type: Type) -> Iterator[Tensor]:
        inward = (*stack, shape.feed_forward, shape.embedding)
        outward = (*stack, shape.embedding, shape.feed_forward)
        return _with_biases(
            shape,
            _matrix(f"ffn_gate{suffix}", inward, type),
            _matrix(f"ffn_up{suffix}", inward, type),
            _matrix(f"ffn_down{suffix}", outward, _mixed(type, layer, shape.layers)),
        )

    if not shape.experts:
        yield from gated("", (), shape.weight_type)
        return
    yield from _with_biases(shape, _matrix("ffn_gate_inp", (shape.experts, shape.embedding)))
    yield from gated("_exps", (shape.experts,), shape.expert_type)
    for part in ("gate", "up", "down") if shape.expert_scales else ():
        yield Tensor(f"ffn_{part}_exps.scale", (shape.experts,), std=0.3, mean=1.0)
    if shape.arch == "qwen35moe":
        yield _matrix("ffn_gate_inp_shexp", (shape.embedding,))
        yield from gated("_shexp", (), shape.weight_type)
