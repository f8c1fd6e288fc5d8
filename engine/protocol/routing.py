"""The routing that the engine reports: checkpoints of the cache, and the steps between them."""

import struct
from dataclasses import dataclass
from typing import Any, Literal, Self

from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.counters import CacheStats

# A lookup is this header (layer, tokens, ids, flags), then its ids as little-endian u16: each token's
# experts in turn, or only the distinct experts where the batch is too large for any cache and is not split.
# native/cache/policy/layout.h has all the flags.
LOOKUP = struct.Struct("<4H")


@dataclass(frozen=True)
class Group:
    """Layers on one device whose experts have one shape. They share their slots."""

    device: int
    n_expert: int
    layers: tuple[int, ...]
    split: float  # the device gets split / split_sum of the cache
    split_sum: float
    host_bytes: int
    device_host_bytes: int
    alignment: int
    tensor_bytes: tuple[int, ...]  # of one expert

    @property
    def expert_bytes(self) -> int:
        return sum(self.tensor_bytes)


@dataclass(frozen=True)
class Layout:
    """The experts that a cache can serve."""

    n_layer: int
    n_used: int
    groups: tuple[Group, ...]
    offload_from: int = 32  # batches of this many tokens or more never run on the CPU; 0: no such limit
    head_layers: tuple[int, ...] = ()  # an MTP head's, which only drafting reads

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        groups = tuple(
            Group(**g | {"layers": tuple(g["layers"]), "tensor_bytes": tuple(g["tensor_bytes"])})
            for g in data["groups"]
        )
        return cls(data["n_layer"], data["n_used"], groups, data["offload_from"], tuple(data["head_layers"]))

    @property
    def host_bytes(self) -> int:
        return sum(group.host_bytes for group in self.groups)

    @property
    def token_bytes(self) -> int:
        """Of the experts that one token uses."""
        return self.n_used * sum(len(group.layers) * group.expert_bytes for group in self.groups)


@dataclass(frozen=True, slots=True)
class CacheCheckpoint:
    """Enough to replay the steps that follow exactly. Sent at start, at each change, and now and then."""

    layout: Layout
    settings: CacheSettings
    snapshot: bytes  # the hot set with its scores; empty for a cold cache
    older_engine: bool = False  # from log version 1 or 2: `value` kept zero slots, and the CPU was slower


@dataclass(frozen=True, slots=True)
class Step:
    phase: Literal["prefill", "decode"]
    n_tokens: int
    n_sequences: int
    depth: int  # tokens of context under the batch, summed over its sequences
    seconds: float  # from the start of the batch, or of a cached head's drafts, until its logits were ready
    stats: CacheStats
    lookups: bytes
    background: bool = False  # only a tuning job's own traffic was in the batch
    rejected: int = 0  # of `n_tokens`: drafted, computed and thrown away
    other_seconds: float = 0.0  # beside `seconds`: scheduling, moving memory, drafting and sampling
    pipelined: bool = False  # its uploads ran ahead of the layers that read them
    core_wait: float = 0.0  # `Engine.core_wait` when the front end heard of the step

    @property
    def kept(self) -> int:
        return self.n_tokens - self.rejected
