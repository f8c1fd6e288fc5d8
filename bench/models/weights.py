"""Seeded random values for a generated model's tensors."""

import functools
import math
from collections.abc import Iterator

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from bench.models.shapes import Tensor

_PRINTABLE = range(0x20, 0x7F)
_POOL_BYTES = 4 << 20
# Where a block keeps its float16 scales, and their ratio. A second one centres its values on zero.
_SCALES = {
    Type.Q4_0: {0: 1.0},
    Type.Q5_1: {0: 1.0, 2: -15.5},
    Type.Q8_0: {0: 1.0},
    Type.Q4_K: {0: 1.0, 2: 7.5},
    Type.Q6_K: {208: 1.0},
    Type.IQ4_NL: {0: 1.0},
}


def _rng(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, *name.encode()])


def random_chunks(tensor: Tensor, seed: int) -> Iterator[NDArray[np.generic]]:
    if tensor.choices:
        ids = _rng(seed, tensor.name).random((tensor.dims[0], tensor.choices)).argsort()
        yield ids[:, : tensor.dims[1]].astype(np.int32)
        return
    if tensor.type in (Type.F32, Type.F16):
        yield gguf.quantize(random_floats(tensor, seed), tensor.type)
        return
    # Drawing 60 GB afresh takes minutes; random stretches of one pool go at the disk's speed.
    pool, rng = _block_pool(tensor.type, tensor.std), _rng(seed, tensor.name)
    left = tensor.nbytes // pool.shape[1]
    while left:
        start = int(rng.integers(len(pool)))
        chunk = pool[start : start + left]
        left -= len(chunk)
        yield chunk


def random_floats(tensor: Tensor, seed: int) -> NDArray[np.float32]:
    rng = _rng(seed, tensor.name)
    values = rng.standard_normal(tensor.dims, np.float32)
    if tensor.name.endswith("ffn_gate_inp.weight"):
        # An expert with a longer router row wins more often, which skews the routing as training does.
        values *= rng.lognormal(sigma=0.4, size=(len(values), 1))
    elif tensor.name == "output.weight":
        # Leaning away from its own embedding keeps a token from predicting itself for ever.
        values -= 0.3 * _rng(seed, "token_embd.weight").standard_normal(tensor.dims, np.float32)
        values[: _PRINTABLE.start] = values[_PRINTABLE.stop :] = 0
    values *= tensor.std
    values += tensor.mean
    return values


@functools.cache
def _block_pool(type: Type, std: float) -> NDArray[np.uint8]:
    return random_blocks(type, std, _POOL_BYTES // gguf.GGML_QUANT_SIZES[type][1], np.random.default_rng(0))


def random_blocks(type: Type, std: float, count: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Quantized blocks, one a row: random bits, under scales that give their values about this spread."""
    blocks = rng.integers(256, size=(count, gguf.GGML_QUANT_SIZES[type][1]), dtype=np.uint8)

    def set_scale(scale: float) -> None:
        if type == Type.MXFP4:
            blocks[:, 0] = 127 + round(math.log2(scale))
        else:
            for offset, ratio in _SCALES[type].items():
                blocks[:, offset : offset + 2] = np.array([scale * ratio], np.float16).view(np.uint8)

    set_scale(1.0)
    set_scale(std / float(gguf.dequantize(blocks[:256], type).std()))
    return blocks
