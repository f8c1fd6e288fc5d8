"""The cost model: how long a step takes, given what its lookups ask of the link, the CPU and the device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from expertd.engine.protocol.config import GIB
from expertd.engine.protocol.routing import Layout, Step
from expertd.engine.tools.replay import Route, divided_bytes, expert_bytes

Floats = NDArray[np.float64]

BATCH_CLASSES = 2 * 33  # two phases, and up to 2**32 tokens


class Costs(NamedTuple):
    """In seconds, unless said otherwise. None is negative."""

    # Each step, whatever the cache does:
    step: float
    stream: float = 0.0  # each token of a decode batch after its first
    depth: float = 0.0  # each token of context under a decode batch
    prompt: float = 0.0  # more, for a prefill step
    prompt_token: float = 0.0
    prompt_depth: float = 0.0  # each pair of a prefilled token and a token before it

    # Each GiB of experts:
    upload: float = 0.0
    cpu: float = 0.0
    device: float = 0.0

    # As fractions of an expert's cost:
    cpu_row: float = 0.0  # each token after the first that chose it
    device_row: float = 0.0
    dropped_row: float = 1.0  # for each of the CPU's rows, the device computes one that is thrown away

    # Each lookup:
    cpu_start: float = 0.0  # the CPU's time to start and end a job, whatever its experts
    cpu_part: float = 0.0  # splitting a cached layer's work, and merging it again
    handoff: float = 0.0  # taking an uncached layer to the CPU and back

    overlap: float = 1.0  # the fraction of the shorter side that hides behind the longer one
    contention: float = 0.0  # the fraction of its uploads' time that the CPU loses, as they share the RAM

    admission: float = 0.0  # each GiB that is uploaded in the background
    split_part: float = 0.0  # as `cpu_part`, for each token of a prompt's split batch
    bulk: float = 1.0  # a large batch's uploads, as a fraction of `upload`: staging is faster


@dataclass(frozen=True)
class Work:
    """Some steps under one setting. Their lookups are of few kinds, and each kind is priced once."""

    # By step:
    decode: NDArray[np.bool_]
    tokens: Floats
    depth: Floats  # in a prefill step, the average under each token
    pipelined: NDArray[np.bool_]
    # By lookup:
    step: NDArray[np.intp]
    kind: NDArray[np.intp]
    # By kind:
    route: NDArray[np.uint8]
    hit_gib: Floats
    upload_gib: Floats
    cpu_gib: Floats
    extra_rows: Floats  # tokens for each expert, less one
    cpu_extra_rows: Floats  # in a split batch the CPU has experts that few tokens chose
    prefetched_gib: Floats
    split_tokens: Floats
    _goes: dict[tuple[Route, ...], NDArray[np.bool_]] = field(default_factory=dict, init=False)

    def by_step(self, by_kind: NDArray[Any]) -> Floats:
        return np.bincount(self.step, by_kind[self.kind], len(self.tokens)).astype(float)

    def goes(self, *routes: Route) -> NDArray[np.bool_]:
        """By kind. A fit asks this thousands of times, and numpy is slow to compare with an enum."""
        if routes not in self._goes:
            self._goes[routes] = np.isin(self.route, routes)
        return self._goes[routes]

    @cached_property
    def batch_class(self) -> NDArray[np.intp]:
        """Steps of one phase whose batch sizes are within a factor of two."""
        classes: NDArray[np.intp] = (
            2 * np.ceil(np.log2(np.maximum(self.tokens, 1))).astype(np.intp) + self.decode
        )
        return classes


def describe(layout: Layout, steps: Sequence[Step], outcomes: NDArray[Any], step: NDArray[np.intp]) -> Work:
    sizes, size_class = np.unique(expert_bytes(layout), return_inverse=True)
    key = size_class[outcomes["layer"]]
    for name in ("path", "n_tokens", "hits", "uploads", "cpu", "cpu_rows", "later", "device_parts"):
        key = key * (int(outcomes[name].max(initial=0)) + 1) + outcomes[name]
    _, example, kind = np.unique(key, return_index=True, return_inverse=True)
    kinds = outcomes[example]
    gib = sizes[size_class[kinds["layer"]]] / GIB
    divided = divided_bytes(layout, kinds) / GIB
    experts = kinds["hits"] + kinds["uploads"] + kinds["cpu"]
    split = kinds["path"] == Route.SPLIT
    rows = kinds["n_tokens"].astype(float) * layout.n_used
    on_device = np.where(split, experts - kinds["cpu"], experts)
    extra_rows = np.maximum((rows - kinds["cpu_rows"] * split) / np.maximum(on_device, 1) - 1, 0)
    cpu_extra_rows = np.maximum(kinds["cpu_rows"] / np.maximum(kinds["cpu"], 1) - 1, 0)
    return Work(
        decode=np.array([s.phase == "decode" for s in steps], bool),
        tokens=np.array([s.n_tokens for s in steps], float),
        depth=np.array([_depth(s) for s in steps], float),
        step=step,
        kind=kind,
        route=kinds["path"],
        hit_gib=kinds["hits"] * gib,
        upload_gib=kinds["uploads"] * gib + divided,
        cpu_gib=kinds["cpu"] * gib - divided,
        extra_rows=extra_rows,
        cpu_extra_rows=np.where(split, cpu_extra_rows, extra_rows),
        prefetched_gib=kinds["later"] * gib,
        split_tokens=kinds["n_tokens"] * split.astype(float),
        pipelined=np.array([s.pipelined for s in steps], bool),
    )


def step_seconds(costs: Costs, work: Work) -> Floats:
    """In a pipelined step, the uploads run beside all the rest."""
    in_turn = fixed_seconds(costs, work) + work.by_step(lookup_seconds(costs, work))
    if not work.pipelined.any():
        return in_turn
    uploads = work.by_step(upload_seconds(costs, work) * work.goes(Route.OFFLOADED))
    return np.where(work.pipelined, np.maximum(uploads, in_turn - uploads), in_turn)


def fixed_seconds(costs: Costs, work: Work) -> Floats:
    """By step."""
    decode = costs.stream * (work.tokens - 1) + costs.depth * work.depth
    prefill = costs.prompt + (costs.prompt_token + costs.prompt_depth * work.depth) * work.tokens
    return costs.step + np.where(work.decode, decode, prefill)


def lookup_seconds(costs: Costs, work: Work) -> Floats:
    """By kind. The device computes once its uploads are done, and the CPU works beside both."""
    device_side = upload_seconds(costs, work) + device_seconds(costs, work)
    cpu_side = cpu_seconds(costs, work)
    sharing = costs.cpu_part + costs.split_part * work.split_tokens
    switching = np.where(work.goes(Route.ON_CPU), costs.handoff, sharing * (work.cpu_gib > 0))
    switching += costs.admission * work.prefetched_gib
    seconds: Floats = switching + device_side + cpu_side - costs.overlap * np.minimum(device_side, cpu_side)
    return seconds


def upload_seconds(costs: Costs, work: Work) -> Floats:
    """By kind."""
    return costs.upload * work.upload_gib * np.where(work.goes(Route.OFFLOADED, Route.SPLIT), costs.bulk, 1)


def device_seconds(costs: Costs, work: Work) -> Floats:
    """By kind."""
    gib = work.hit_gib + work.upload_gib + costs.dropped_row * work.cpu_gib * work.goes(Route.SHARED)
    seconds: Floats = costs.device * gib * (1 + costs.device_row * work.extra_rows)
    return seconds


def cpu_seconds(costs: Costs, work: Work) -> Floats:
    """By kind. A lookup that leaves the CPU any experts is one job, and otherwise none."""
    gib = work.cpu_gib * (1 + costs.cpu_row * work.cpu_extra_rows)
    alone = costs.cpu_start * (work.cpu_gib > 0) + costs.cpu * gib
    beside = costs.overlap * np.minimum(
        upload_seconds(costs, work), 2 * alone
    )  # it runs at half speed or more
    seconds: Floats = alone + costs.contention * beside
    return seconds


def _depth(step: Step) -> float:
    return (
        step.depth if step.phase == "decode" else (step.depth + step.n_tokens / 2) / max(step.n_sequences, 1)
    )
