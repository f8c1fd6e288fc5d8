"""Designs the few weights that make a generated model's stock routers replay a trace.

Token id FIRST_TOKEN + p stands for position p of the trace, which starts again when it runs out. A token's
embedding has three parts:

    code  Each layer's router reads the recorded experts from it, in their recorded order.
    tag   The same part of the next id's row in the output head, so a reply counts on.
    free  Zeros. The layers' outputs add up here, and reach the logits.

The code and the tag are so large that the layers' outputs hardly change them.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from bench.models.shapes import Shape, Tensor, tensors
from bench.models.weights import random_blocks
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.routing import LOOKUP, CacheCheckpoint, Step
from expertd.tuning.routing_log.trace import read_trace

FIRST_TOKEN = 1024
# Those whose routers read the embedding through a plain residual stream, or that `design` knows the way to.
ROUTABLE = ("qwen3moe", "qwen35moe", "gpt-oss", "inkling2_loop")

_SCALE = 1024.0  # of the code and the tag, where a layer's output is about 1
_NEXT_LOGIT = 80.0  # far above any other, yet their probabilities still fit a float32
_RANK_STEP = 0.25  # between the router's logits for two chosen experts
_LEAST_GAP = _RANK_STEP / 2  # many times what rounding and the layers' outputs add
_MOST_ROUNDS = 200

Floats = NDArray[np.float32]
Routes = NDArray[np.intp]  # [position, layer, rank] -> expert


class Weight(NamedTuple):
    data: NDArray[np.generic]
    type: Type = Type.F32


def read_routes(trace: Path, shape: Shape) -> Routes:
    """From the trace's decode steps, for as many of its first layers as the shape has."""
    if not shape.experts:
        raise UserError("This shape is dense: choose one with experts to replay a trace.")
    if shape.arch not in ROUTABLE:
        raise UserError(f"No {shape.arch} model can replay a trace: choose a shape of {', '.join(ROUTABLE)}.")
    records = list(read_trace(trace))
    layout = next(record.layout for record in records if isinstance(record, CacheCheckpoint))
    found = (layout.n_used, max(group.n_expert for group in layout.groups))
    if found != (shape.experts_used, shape.experts):
        raise UserError(
            f"{trace} picks {found[0]} of {found[1]} experts, and this shape {shape.experts_used} of "
            f"{shape.experts}: give a trace and a shape of the same model."
        )
    routes = []
    for layers in _decode_passes(record for record in records if isinstance(record, Step)):
        if len(layers) < shape.layers:
            raise UserError(f"{trace} has only {len(layers)} layers: give --layers {len(layers)}.")
        by_layer = [layers[layer].reshape(-1, layout.n_used) for layer in sorted(layers)[: shape.layers]]
        if len(set(map(len, by_layer))) == 1:  # llama.cpp leaves a short prompt out of its last layer
            routes.append(np.stack(by_layer, axis=1))
    if not routes:
        raise UserError(f"{trace} holds no decode steps: record it while the server generates a reply.")
    return np.concatenate(routes).astype(np.intp)


def with_room(shape: Shape, positions: int) -> Shape:
    """With enough ids for the whole trace, and to count through the whole context."""
    return replace(shape, vocabulary=max(shape.vocabulary, FIRST_TOKEN + max(positions, shape.context)))


def design(shape: Shape, routes: Routes, seed: int) -> dict[str, Weight]:
    """By the tensors' names. All others keep their random values, the experts among them."""
    rng, width = np.random.default_rng(seed), shape.embedding
    by_name = {tensor.name: tensor for tensor in tensors(shape)}
    head_tensor = by_name["output.weight"]
    tag_width = max(min(width // 4, 256), gguf.GGML_QUANT_SIZES[head_tensor.type][0])
    free_width = min(width // 4, 128)
    code_width = width - tag_width - free_width
    tag, free = slice(tag_width), slice(width - free_width, width)
    code = slice(tag.stop, free.start)

    codes, routers = _factorize(routes, shape.experts, code_width, rng)
    head, tags = _head(head_tensor, tag_width, rng)
    # Each position's embedding, less its tag.
    rest = np.pad(codes, ((0, 0), (0, free_width)))
    length = math.sqrt(tag_width + code_width)
    output_norm, weights = np.zeros(width, np.float32), {}
    output_norm[free] = _SCALE * math.sqrt(width / free_width / shape.layers)  # as strong as in a plain model
    if shape.arch == "inkling2_loop":
        # It normalizes the layers' outputs before it mixes them, so size alone cannot protect the embedding.
        rest[:, -1], length = length, length * math.sqrt(2)
        output_norm[free], output_norm[-1] = 16, 0
        weights |= _attend_to_embedding(by_name, width)
    output_norm[tag] = _NEXT_LOGIT * length / (math.sqrt(width) * tag_width * head_tensor.std)

    # Ids below FIRST_TOKEN, which spell text, stand in for those above it. The last id leads to the first.
    positions = (np.arange(shape.vocabulary) - FIRST_TOKEN) % (shape.vocabulary - FIRST_TOKEN)
    following = FIRST_TOKEN + (positions + 1) % (shape.vocabulary - FIRST_TOKEN)
    type = Type.F32 if shape.weight_type == Type.F32 else Type.Q8_0
    parts = gguf.quantize(tags * _SCALE, type)[following], gguf.quantize(rest * _SCALE, type)
    weights["token_embd.weight"] = Weight(np.hstack([parts[0], parts[1][positions % len(routes)]]), type)
    weights |= {"output.weight": Weight(head, head_tensor.type), "output_norm.weight": Weight(output_norm)}
    for layer, rows in enumerate(routers):
        router = np.zeros((shape.experts, width), np.float32)
        router[:, code] = rows * length / math.sqrt(width)  # undoes the norm before the router
        weights[f"blk.{layer}.ffn_gate_inp.weight"] = Weight(router)
    return weights


def _decode_passes(steps: Iterable[Step]) -> list[dict[int, NDArray[np.uint16]]]:
    """Each layer's experts. A pass may span steps, because a looped model's layers run out of order."""
    passes: list[tuple[str, dict[int, NDArray[np.uint16]]]] = []
    for step in steps:
        at = 0
        while at < len(step.lookups):
            layer, _, n_ids, _ = LOOKUP.unpack_from(step.lookups, at)
            if not passes or layer <= min(passes[-1][1]):
                passes.append((step.phase, {}))
            passes[-1][1].setdefault(layer, np.frombuffer(step.lookups, "<u2", n_ids, at + LOOKUP.size))
            at += LOOKUP.size + 2 * n_ids
    # A recording that was cut off ends in part of a pass.
    return [layers for phase, layers in passes if phase == "decode" and len(layers) == len(passes[0][1])]


def _factorize(routes: Routes, experts: int, width: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Codes [position, width] and routers [layer, expert, width] whose products rank the experts as recorded.

    It alternates between the nearest logits that rank them so, and the nearest that have a rank of `width`.
    Where there are no more positions than `width`, the first round is exact.
    """
    positions, layers, used = routes.shape
    ranked = np.arange(used + 1, 1, -1, dtype=np.float32) * _RANK_STEP  # the others stay below 0
    logits = np.zeros((positions, layers, experts), np.float32)
    codes = rng.standard_normal((positions, width), np.float32)
    for _ in range(_MOST_ROUNDS):
        wanted = np.minimum(logits, 0)
        np.put_along_axis(wanted, routes, ranked, axis=2)
        # Overshooting takes fewer rounds.
        wanted = (wanted + 0.8 * (wanted - logits) * logits.any()).reshape(positions, -1)
        basis = np.linalg.qr(wanted @ (wanted.T @ codes) if positions > width else codes)[0]
        routers, codes = basis.T @ wanted, basis
        logits = (basis @ routers).reshape(logits.shape)
        if _least_gap(logits, routes) >= _LEAST_GAP:
            break
    else:
        raise UserError(
            f"This shape is too narrow for {positions} positions in {layers} layers: give fewer --layers, or "
            f"a shorter trace. One of up to {width} positions always fits."
        )
    # A code's length changes no ranking. Spread over the whole width, it suffers least from rounding.
    spread = np.linalg.qr(rng.standard_normal((width, basis.shape[1]), np.float32))[0]
    lengths = np.linalg.norm(basis, axis=1, keepdims=True) / math.sqrt(width)
    return basis / lengths @ spread.T, (routers.T @ spread.T * lengths.mean()).reshape(layers, experts, width)


def _least_gap(logits: Floats, routes: Routes) -> float:
    """Between a chosen expert's logit and that of the next in rank. Negative where the order is wrong."""
    others = logits.copy()
    np.put_along_axis(others, routes, -np.inf, axis=2)
    in_order = np.dstack([np.take_along_axis(logits, routes, axis=2), others.max(axis=2)])
    return float(-np.diff(in_order).max())


def _head(tensor: Tensor, tag_width: int, rng: np.random.Generator) -> tuple[NDArray[np.generic], Floats]:
    """A random output head in which no two rows start alike, and those starts with an RMS of 1."""
    if tensor.type in (Type.F32, Type.F16):
        values = rng.standard_normal(tensor.dims, np.float32)
        values[:, :tag_width] = _normalized(values[:, :tag_width])
        head = gguf.quantize(values * tensor.std, tensor.type)
    else:
        count = tensor.nbytes // gguf.GGML_QUANT_SIZES[tensor.type][1]
        head = random_blocks(tensor.type, tensor.std, count, rng).reshape(tensor.dims[0], -1)
    starts = head[:, : head.shape[1] * tag_width // tensor.dims[1]]
    return head, _normalized(gguf.dequantize(np.ascontiguousarray(starts), tensor.type))


def _normalized(rows: Floats) -> Floats:
    return rows / np.sqrt(np.square(rows).mean(axis=1, keepdims=True))


def _attend_to_embedding(by_name: dict[str, Tensor], width: int) -> dict[str, Weight]:
    """Inkling 2 mixes its layers' outputs by attention. The embedding's last value is the key that wins."""
    # The query that gives the embedding a score of 1.
    query = np.eye(1, width, width - 1, np.float32) * math.sqrt(2)
    weights = {"output_res_query.weight": Weight(4 * query)}  # leaves the layers a few percent
    for name, tensor in by_name.items():
        if name.endswith("ffn_res_query.weight"):
            weights[name] = Weight(100 * query)
        elif name.endswith("loop_ffn_ctrl_down.weight"):  # or each pass would change the code
            weights[name] = Weight(np.zeros(tensor.dims, np.float32))
    return weights
