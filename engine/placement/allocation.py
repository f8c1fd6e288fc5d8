"""How the devices' memory is divided. Placement at start and every move while serving ask `divide`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from expertd.engine.protocol.config import MIB

BUFFER_GROWTH = 0.25  # a smaller graph can pack worse than the one reserved for, and the buffer then grows


class Use(NamedTuple):
    """Bytes, on one device or on the host."""

    weights: int = 0
    kv: int = 0
    buffers: int = 0
    cache: int = 0
    lookahead: int = 0  # where a pipelined batch's experts arrive
    scratch: int = 0  # that the backend takes by itself, and keeps

    @property
    def grown_buffers(self) -> int:
        return self.buffers + int(self.buffers * BUFFER_GROWTH)

    @property
    def demand(self) -> int:
        """What must be kept for it beside the cache."""
        return self.weights + self.kv + self.grown_buffers + self.lookahead + self.scratch


class Target(NamedTuple):
    """The cache that is wanted."""

    size: float  # bytes
    parts: Mapping[int, float]  # of it, by device


class Allocation(NamedTuple):
    """In bytes."""

    cache: float
    room: float  # the largest cache that would fit; below 0 where the demand does not fit even without one


def divide(free: Sequence[float], target: Target, demand: Sequence[float]) -> Allocation:
    """Each device meets its demand first. The cache gets what is left on the one that has the least."""
    room = math.inf
    for device, (has, needs) in enumerate(zip(free, demand, strict=True)):
        if (part := target.parts.get(device)) or has < needs:
            room = min(room, (has - needs) / (part or 1))
    return Allocation(max(0, min(target.size, room)), room)


def whole_mib(size: float) -> int:
    """Rounded down, but not for the error of dividing by a device's part."""
    return int((size + 1) / MIB)


def total(uses: Iterable[Use]) -> Use:
    return Use(*map(sum, zip(*uses, strict=True)))


def together(contexts: Iterable[Sequence[Use]]) -> list[Use]:
    """Of several contexts, place by place."""
    return [total(place) for place in zip(*contexts, strict=True)]
