"""Reads a snapshot of the cache, as native/cache/policy/snapshot.h writes it, in Python."""

import struct
from typing import NamedTuple

from expertd.engine.protocol.routing import Layout

_HEAD = struct.Struct("<4If")  # version, layers, experts in a layer, residents, half-life


class LayerUse(NamedTuple):
    layer: int
    use: list[float]  # by expert: about the fraction of recent tokens that chose it
    cached: list[int]  # the experts in the cache


def read_use(snapshot: bytes, layout: Layout) -> list[LayerUse]:
    """The layers that a cache can serve, in order. The snapshot is the running engine's, so it is trusted."""
    if not snapshot:
        return []
    _, n_layer, stride, n_resident, half_life = _HEAD.unpack_from(snapshot)
    n_keys, at = n_layer * stride, _HEAD.size
    arrays = []
    for code, count in [("f", n_keys), ("q", n_keys), ("q", n_layer), ("I", n_layer), ("i", n_resident)]:
        arrays.append(struct.unpack_from(f"<{count}{code}", snapshot, at))
        at += count * struct.calcsize(code)
    scores, last_uses, clocks, _, residents = arrays
    held = set(residents)

    def read(layer: int, n_expert: int) -> LayerUse:
        keys = range(layer * stride, layer * stride + n_expert)
        uses = [scores[key] * 0.5 ** ((clocks[layer] - last_uses[key]) / half_life) for key in keys]
        scale = layout.n_used / (sum(uses) or 1)
        cached = [expert for expert, key in enumerate(keys) if key in held]
        return LayerUse(layer, [min(1.0, use * scale) for use in uses], cached)

    return sorted(read(layer, group.n_expert) for group in layout.groups for layer in group.layers)
