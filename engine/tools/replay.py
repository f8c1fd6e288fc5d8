"""Runs logged routing through the engine's own cache policy. For child processes alone."""

import base64
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expertd.engine.llama import bridge
from expertd.engine.llama.slots import count_slots as count_slots  # for the analyst
from expertd.engine.protocol.config import MIB, CacheSettings
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.routing import LOOKUP, CacheCheckpoint, Layout, Step

CHUNK_STEPS = 4096  # replayed in one call, which bounds the memory that a long trace takes
CHUNK_BYTES = 8 * MIB
NEURON_PARTS = 8

# These, and the parts above, mirror native/cache/policy/replay.h.
_COUNTS = ("layer", "n_tokens", "n_ids", "hits", "uploads", "cpu")
OUTCOME = np.dtype(
    [
        *((name, "<u2") for name in _COUNTS),
        *(("path", "u1"), ("filling", "?"), ("cpu_rows", "<u2"), ("later", "<u2"), ("device_parts", "<u2")),
    ]
)


class Route(IntEnum):
    CACHED = 0
    SHARED = 1
    ON_CPU = 2
    OFFLOADED = 3
    SPLIT = 4


@dataclass(frozen=True)
class Replayed:
    outcomes: NDArray[Any]  # an OUTCOME for each lookup
    step: NDArray[np.intp]  # for each lookup, the index of its step
    end: CacheCheckpoint


@dataclass
class ReplayTotals:
    """Hits, misses and uploads are those of the cache's lookups, as in the server's counters."""

    tokens: int = 0
    hits: int = 0
    misses: int = 0
    cpu_misses: int = 0
    uploaded_bytes: int = 0
    cpu_bytes: int = 0  # with the layers that the cache did not serve, and without a prompt's split batches
    lookups: int = 0
    replay_seconds: float = 0.0


def replay(start: CacheCheckpoint, steps: Sequence[Step]) -> Replayed:
    lookups = b"".join(step.lookups for step in steps)
    outcomes = np.empty(len(lookups) // LOOKUP.size, OUTCOME)
    try:
        reply = bridge.call(
            "replay",
            lookups,
            outcomes.ctypes.data,
            size=len(lookups),
            capacity=len(outcomes),
            layout=start.layout,
            settings=vars(start.settings) | {"zero_slots": start.older_engine},
            snapshot=base64.b64encode(start.snapshot).decode(),
        )
    except bridge.NativeError as error:
        raise UserError(f"The routing cannot be replayed: {error}. Record it again.") from None
    outcomes = outcomes[: reply["count"]].copy()
    lookup_ends = np.cumsum(LOOKUP.size + 2 * outcomes["n_ids"].astype(np.int64))
    step_ends = np.cumsum([len(step.lookups) for step in steps], dtype=np.int64)
    counts = np.diff(np.searchsorted(lookup_ends, step_ends, side="right"), prepend=0)
    end = replace(start, snapshot=base64.b64decode(reply["snapshot"]))
    return Replayed(outcomes, np.repeat(np.arange(len(steps)), counts), end)


def expert_bytes(layout: Layout) -> NDArray[np.int64]:
    """Of one expert, by layer."""
    sizes = np.zeros(layout.n_layer, np.int64)
    for group in layout.groups:
        sizes[list(group.layers)] = group.expert_bytes
    return sizes


def divided_bytes(layout: Layout, outcomes: NDArray[Any]) -> NDArray[np.int64]:
    """By lookup: the part of one of the CPU's misses that goes over the link."""
    down = np.zeros(layout.n_layer, np.int64)
    for group in layout.groups:
        down[list(group.layers)] = group.tensor_bytes[-1]
    down, whole, parts = (
        down[outcomes["layer"]],
        expert_bytes(layout)[outcomes["layer"]],
        outcomes["device_parts"],
    )
    return np.where(parts > 0, down + (whole - down) // NEURON_PARTS * (parts.astype(np.int64) - 1), 0)


def total(
    records: Iterable[CacheCheckpoint | Step], settings: CacheSettings | None = None, skip_tokens: int = 0
) -> ReplayTotals:
    """Under `settings`, from a cold cache; without any, as the log says that it ran."""
    totals, seen = ReplayTotals(), 0
    state: CacheCheckpoint | None = None
    for chunk in _chunks(records):
        if isinstance(chunk, CacheCheckpoint):
            if settings is None:
                state = chunk
            elif state is None or state.layout != chunk.layout:
                state = CacheCheckpoint(chunk.layout, settings, b"")
            continue
        assert state
        started = time.perf_counter()
        replayed = replay(state, chunk)
        state = replayed.end
        tokens = np.array([step.n_tokens for step in chunk])
        counted = seen + np.cumsum(tokens) > skip_tokens
        seen += int(tokens.sum())
        totals.tokens += int(tokens[counted].sum())
        _add(totals, state.layout, replayed.outcomes[np.count_nonzero(~counted[replayed.step]) :])
        totals.replay_seconds += time.perf_counter() - started
    return totals


def _chunks(records: Iterable[CacheCheckpoint | Step]) -> Iterator[CacheCheckpoint | list[Step]]:
    steps: list[Step] = []
    size = 0
    for record in records:
        if steps and (
            isinstance(record, CacheCheckpoint) or len(steps) == CHUNK_STEPS or size >= CHUNK_BYTES
        ):
            yield steps
            steps, size = [], 0
        if isinstance(record, CacheCheckpoint):
            yield record
        else:
            steps.append(record)
            size += len(record.lookups)
    if steps:
        yield steps


def _add(totals: ReplayTotals, layout: Layout, outcomes: NDArray[Any]) -> None:
    served = outcomes["path"] <= Route.SHARED
    size = expert_bytes(layout)[outcomes["layer"]]
    uploads, cpu_misses = outcomes["uploads"] * served, outcomes["cpu"] * served
    totals.lookups += len(outcomes)
    totals.hits += int((outcomes["hits"] * served).sum())
    totals.misses += int(uploads.sum() + cpu_misses.sum())
    totals.cpu_misses += int(cpu_misses.sum())
    divided = int(divided_bytes(layout, outcomes).sum())
    totals.uploaded_bytes += int((uploads + outcomes["later"]) @ size) + divided
    totals.cpu_bytes += int((outcomes["cpu"] * (outcomes["path"] != Route.SPLIT)) @ size) - divided
