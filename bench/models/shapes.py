"""Model shapes, and the tensors that llama.cpp expects for each."""

import functools
import math
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gguf import GGML_QUANT_SIZES, GGUFWriter
from gguf import GGMLQuantizationType as Type

from bench.models.architectures import add_metadata, architecture_of
from expertd.engine.llama import bridge
from expertd.engine.system.paths import library_dir

# How much larger a tensor's outputs are than its inputs. A flat softmax would average the context away.
_GAINS = {"output": 3.0, "attn_q": 2.5, "attn_q_b": 2.5, "attn_q_norm": 2.5, "attn_output": 0.7}
# The mean and the spread, by the first pattern that a name has. Any other tensor is a matrix.
_DISTRIBUTIONS = {
    r"\.bias$": (0.0, 0.02),
    r"exps\.scale$": (1.0, 0.3),
    r"norm|rope_f|scale|ssm_d$": (1.0, 0.0),
    r"ssm_a$": (-0.05, 0.0),  # a slow decay: the state remembers tens of tokens
    r"token_embd|attn_sinks": (0.0, 1.0),
    r"position_embd": (0.0, 0.5),
}
_NVFP4_SCALES = r"\.(input_|k_|v_)scale$|(?<!gate_inp)(?<!_exps)\.scale$"
_NEVER_QUANTIZED = r"norm|conv|gate_inp|position_embd|^cls|ssm_(alpha|beta)|_inject"


@dataclass(frozen=True)
class Shape:
    """A model's dimensions and storage types. The defaults are the "tiny" shape."""

    arch: str = "qwen3moe"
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
    window: int = 0  # tokens that the layers with a sliding window attend to
    attention_interval: int = 1  # of a hybrid: one layer in this many attends; the others are recurrent
    mtp_heads: int = 0  # more layers, which draft
    weight_type: Type = Type.F32
    expert_type: Type = Type.F32
    expert_scales: bool = False  # a factor for each expert's matrix, as NVFP4 has
    passes: int = 1  # inkling2_loop: how often the layers between the first and the last run
    labels: int = 0  # the scores of a reranker's head
    down_type: Type | None = None  # of the experts' last matrix, where their type does not fit its rows
    top_k: int = 32  # of sparse attention: the cells that an indexer selects
    lookup_heads: int = 4  # of a lookup table: the rows that a token reads
    lookup_rows: int = 509  # for each of those
    lookup_type: Type = Type.F32
    metadata: tuple[tuple[str, int | tuple[int, ...]], ...] = ()  # overrides the architecture's keys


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

_QWEN4 = Shape(arch="qwen4exp", attention_interval=2)


def _qwen_hybrid(value_heads: int) -> dict[str, int | tuple[int, ...]]:
    return {
        "rope.dimension_count": 64,
        "rope.dimension_sections": (11, 11, 10, 0),
        "ssm.state_size": 128,
        "ssm.inner_size": 128 * value_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.group_count": 16,
    }


_QWEN36 = Shape(
    arch="qwen35moe",
    layers=40,
    embedding=2048,
    heads=16,
    kv_heads=2,
    head_size=256,
    feed_forward=512,
    experts=256,
    experts_used=8,
    vocabulary=248_320,
    context=262_144,
    attention_interval=4,
    mtp_heads=1,
    weight_type=Type.Q4_K,
    expert_type=Type.Q4_K,
    metadata=tuple(_qwen_hybrid(32).items()),
)

_QWEN38_FLASH_NEXT = replace(
    _QWEN36,
    arch="qwen4exp",
    layers=48,
    embedding=2560,
    heads=24,
    feed_forward=640,
    experts=512,
    experts_used=10,
    weight_type=Type.Q8_0,
    down_type=Type.Q5_1,
    top_k=2048,
    lookup_heads=16,
    lookup_rows=20_000_000,
    lookup_type=Type.IQ4_NL,
    metadata=(
        *_qwen_hybrid(48).items(),
        ("attention.indexer.head_count", 4),
        ("attention.indexer.key_length", 128),
        ("hyper_connection.low_rank", 320),
    ),
)

# A tiny expert is 96 KiB, so a layer holds 3 MiB and a model 12 MiB.
SHAPES = {
    "tiny": Shape(),
    "tiny-swa": Shape(arch="gpt-oss", window=32),
    "tiny-hybrid": Shape(arch="qwen35moe", attention_interval=2),
    "tiny-mtp": Shape(arch="qwen35moe", attention_interval=2, mtp_heads=1),
    "tiny-scaled": Shape(expert_scales=True),
    "tiny-looped": Shape(arch="inkling2_loop", window=32, passes=3),
    "tiny-qwen4exp": _QWEN4,
    "tiny-qwen4exp-mtp": replace(_QWEN4, mtp_heads=1),
    "tiny-deepseek4": Shape(arch="deepseek4", window=32),
    "tiny-deepseek41": Shape(arch="deepseek41", layers=5, window=32),
    "tiny-glm5-next": Shape(arch="glm5-next", attention_interval=2),
    "tiny-minimax-m3": Shape(arch="minimax-m3"),
    "tiny-gemma4": Shape(arch="gemma4", window=32),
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
    "qwen3.6-35b-a3b": _QWEN36,
    "qwen3.8-flash-next": _QWEN38_FLASH_NEXT,
}


@dataclass(frozen=True)
class Tensor:
    """One tensor, and the distribution of its values. `dims` has the row length last, as in numpy."""

    name: str
    dims: tuple[int, ...]
    type: Type = Type.F32
    std: float = 0.0
    mean: float = 0.0
    choices: int = 0  # of a table of ids: each row holds different ones below this

    @property
    def nbytes(self) -> int:
        block_values, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.dims) // block_values * block_bytes


@functools.cache
def tensors(shape: Shape) -> tuple[Tensor, ...]:
    """Those outside the layers, and then each layer's."""
    found = (_tensor(shape, name, dims) for name, dims in _wanted(shape))
    return tuple(sorted(found, key=lambda tensor: layer_of(tensor.name)))


def layer_of(name: str) -> int:
    """-1 for a tensor outside the layers."""
    return int(name.split(".")[1]) if name.startswith("blk.") else -1


def _possible(shape: Shape) -> dict[str, list[int]]:
    with tempfile.NamedTemporaryFile() as file:
        writer = GGUFWriter(file.name, shape.arch)
        add_metadata(writer, shape)
        writer.add_tokenizer_model("none")
        writer.kv_data[0].pop(f"{shape.arch}.vocab_size", None)
        writer.add_vocab_size(shape.vocabulary)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        return dict(bridge.call("possible_tensors", path=file.name, backends=str(library_dir())))


def _wanted(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    architecture = architecture_of(shape)
    omitted = [_NVFP4_SCALES, architecture.omit]
    omitted += [] if shape.expert_scales else [r"_exps\.scale$"]
    omitted += [] if shape.labels else ["^cls"]
    omit = re.compile("|".join(filter(None, omitted)))
    for name, dims in _possible(shape).items():
        if omit.search(name):
            continue
        if architecture.split_gate_up and "gate_up_exps" in name:
            halves = (dims[0], dims[1] // 2, dims[2]) if len(dims) == 3 else tuple(dims)
            yield from ((name.replace("gate_up", part), halves) for part in ("gate", "up"))
        else:
            yield name, tuple(dims)


def _tensor(shape: Shape, name: str, dims: tuple[int, ...]) -> Tensor:
    if "tid2eid" in name:
        return Tensor(name, dims, Type.I32, choices=shape.experts)
    kind = re.sub(r"^blk\.\d+\.|\.weight$", "", name)
    gain = {**_GAINS, **architecture_of(shape).gains}.get(kind, 1.0)
    matching = (values for pattern, values in _DISTRIBUTIONS.items() if re.search(pattern, name))
    mean, std = next(matching, (0.0, 1 / math.sqrt(dims[-1])))
    is_matrix = len(dims) > 1 and name.endswith(".weight") and not re.search(_NEVER_QUANTIZED, name)
    type = _type(shape, kind, layer_of(name)) if is_matrix else Type.F32
    return Tensor(name, dims, type, gain * std, gain * mean)


def _type(shape: Shape, kind: str, layer: int) -> Type:
    match kind:
        case "per_layer_token_embd":
            return shape.lookup_type
        case "output":
            return _wider(shape.weight_type)
        case "ffn_down_exps" if shape.down_type:
            return shape.down_type
    type = shape.expert_type if kind.endswith("exps") else shape.weight_type
    is_mixed = kind in ("attn_v", "attn_qkv") or kind.startswith("ffn_down")
    return _mixed(type, layer, shape.layers) if is_mixed else type


def _wider(type: Type) -> Type:
    return Type.Q6_K if type == Type.Q4_K else type


def _mixed(type: Type, layer: int, layers: int) -> Type:
    """Q4_K_M spends more bits on the first and last eighth of the layers, and on every third between."""
    eighth = layers // 8
    middle = eighth <= layer < 7 * layers // 8
    return type if middle and (layer - eighth) % 3 != 2 else _wider(type)
