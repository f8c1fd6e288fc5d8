"""MCT1, the trace that llama.cpp writes under LLAMA_MOE_CACHE_TRACE: routing alone, with no timings."""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.counters import MAX_CACHED_BATCH, MAX_LAYERS, CacheStats
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.routing import LOOKUP, CacheCheckpoint, Group, Layout, Step

MAGIC = b"MCT1"
SUFFIX = ".mct"
MAX_DECODE_BATCH = 8  # tokens. The format has no phase, so a larger batch is taken for a prompt
MAX_TENSORS = 8

_RECORD = struct.Struct("<3I")  # layer, experts for each token, ids


def read_mct(path: Path) -> Iterator[CacheCheckpoint | Step]:
    """A cold checkpoint, then a step for each pass over the layers, up to the last whole record."""
    with path.open("rb") as file:
        if (magic := file.read(len(MAGIC))) != MAGIC:
            raise UserError(f"{path} is in format {magic!r}, and this expertd reads MCT1: upgrade expertd.")
        try:
            layout = _read_layout(file)
            yield CacheCheckpoint(layout, CacheSettings(0, 0.0), b"")
            yield from _read_steps(file, layout)
        except (ValueError, struct.error):
            raise UserError(f"{path} is damaged before byte {file.tell()}: record it again.") from None


def write_mct(file: BinaryIO, records: Iterable[CacheCheckpoint | Step]) -> None:
    """The format has no place for batches too large for a cache, so they are left out."""
    layout = None
    for record in records:
        if isinstance(record, Step):
            file.writelines(_encode_lookup(*lookup) for lookup in _lookups(record.lookups))
        elif layout is None:
            layout = record.layout
            file.write(_encode_layout(layout))
        elif record.layout != layout:
            raise UserError(
                "The model's placement changes within this log, and MCT1 holds only one: "
                "export its segments one at a time."
            )


def _require(holds: object) -> None:
    if not holds:
        raise ValueError


def _take(file: BinaryIO, fields: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{fields}", file.read(struct.calcsize(f"<{fields}")))


def _read_layout(file: BinaryIO) -> Layout:
    n_layer, n_used, n_groups = _take(file, "3I")
    _require(0 < n_groups <= n_layer <= MAX_LAYERS and n_used > 0)
    groups = []
    for _ in range(n_groups):
        device, n_expert, n_layers = _take(file, "3I")
        _require(0 < n_layers <= n_layer and n_used <= n_expert < 1 << 16)
        layers = _take(file, f"{n_layers}I")
        split, split_sum, host, device_host, alignment, n_tensors = _take(file, "2d3QI")
        _require(
            max(layers) < n_layer and 0 <= split <= split_sum < float("inf") and n_tensors <= MAX_TENSORS
        )
        sizes = _take(file, f"{n_tensors}Q")
        groups.append(Group(device, n_expert, layers, split, split_sum, host, device_host, alignment, sizes))
    return Layout(n_layer, n_used, tuple(groups))


def _read_steps(file: BinaryIO, layout: Layout) -> Iterator[Step]:
    n_expert = {layer: group.n_expert for group in layout.groups for layer in group.layers}
    lookups: list[bytes] = []
    last_layer = batch = 0
    while len(head := file.read(_RECORD.size)) == _RECORD.size:
        layer, n_used, n_ids = _RECORD.unpack(head)
        _require(layer in n_expert and 0 < n_used <= n_ids < 1 << 16 and n_ids % n_used == 0)
        if len(data := file.read(4 * n_ids)) < 4 * n_ids:
            break
        ids = struct.unpack(f"<{n_ids}I", data)
        _require(max(ids) < n_expert[layer])
        if lookups and layer <= last_layer:
            yield _step(batch, lookups)
            lookups = []
        if not lookups:
            batch = n_ids // n_used
        lookups.append(struct.pack(f"<{4 + n_ids}H", layer, n_ids // n_used, n_ids, 0, *ids))
        last_layer = layer
    if lookups:
        yield _step(batch, lookups)


def _step(n_tokens: int, lookups: list[bytes]) -> Step:
    if n_tokens > MAX_DECODE_BATCH:
        return Step("prefill", n_tokens, 1, 0, 0.0, CacheStats(), b"".join(lookups))
    return Step("decode", n_tokens, n_tokens, 0, 0.0, CacheStats(), b"".join(lookups))


def _lookups(data: bytes) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    at = 0
    try:
        while at < len(data):
            layer, n_tokens, n_ids, _ = LOOKUP.unpack_from(data, at)
            if 0 < n_tokens <= MAX_CACHED_BATCH:
                yield layer, n_tokens, struct.unpack_from(f"<{n_ids}H", data, at + LOOKUP.size)
            at += LOOKUP.size + 2 * n_ids
    except struct.error:
        raise UserError("A lookup in this log is damaged: record it again.") from None


def _encode_lookup(layer: int, n_tokens: int, ids: tuple[int, ...]) -> bytes:
    return struct.pack(f"<{3 + len(ids)}I", layer, len(ids) // n_tokens, len(ids), *ids)


def _encode_layout(layout: Layout) -> bytes:
    data = MAGIC + struct.pack("<3I", layout.n_layer, layout.n_used, len(layout.groups))
    for g in layout.groups:
        data += struct.pack(f"<{3 + len(g.layers)}I", g.device, g.n_expert, len(g.layers), *g.layers)
        data += struct.pack("<2d3Q", g.split, g.split_sum, g.host_bytes, g.device_host_bytes, g.alignment)
        data += struct.pack(f"<I{len(g.tensor_bytes)}Q", len(g.tensor_bytes), *g.tensor_bytes)
    return data
