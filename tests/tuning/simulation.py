"""Routing logs of made-up machines. The policy is the engine's; the routing and the clocks are simulated."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from expertd.engine.protocol.config import GIB, CacheSettings
from expertd.engine.protocol.counters import MAX_CACHED_BATCH, CacheStats
from expertd.engine.protocol.routing import LOOKUP, CacheCheckpoint, Group, Layout, Step
from expertd.engine.tools.replay import Route, replay
from expertd.tuning.routing_log.writer import RoutingLog

FINGERPRINT = "simulated"
TIMED_EVERY = 61  # lookups with an upload, as in the engine
CHECKPOINT_STEPS = 4096


def make_layout(n_layer: int, n_expert: int, n_used: int, tensor_bytes: int) -> Layout:
    size = 3 * n_layer * n_expert * tensor_bytes
    group = Group(0, n_expert, tuple(range(n_layer)), 1.0, 1.0, size, size, 128, (tensor_bytes,) * 3)
    return Layout(n_layer, n_used, (group,))


SMALL = make_layout(8, 64, 4, 4 << 20)  # 6 GiB


class Router:
    """Some experts are popular, and each subject of a hundred tokens has favourites of its own."""

    def __init__(self, layout: Layout, seed: int = 0, variety: float = 0.8) -> None:
        self._variety = variety
        self._layout, self._random = layout, np.random.default_rng(seed)
        self._popular = self._subject = np.random.default_rng(0).normal(
            size=(layout.n_layer, layout.groups[0].n_expert)
        )
        self._steps = 0

    def step(self, n_tokens: int = 1, phase: str = "decode") -> Step:
        if self._steps % 100 == 0:
            self._subject = self._popular + 0.7 * self._random.normal(size=self._popular.shape)
        self._steps += 1
        scores = self._subject + self._variety * self._random.gumbel(size=(n_tokens, *self._subject.shape))
        lookups = b""
        for layer, chosen in enumerate(np.argsort(-scores)[..., : self._layout.n_used].swapaxes(0, 1)):
            ids = np.unique(chosen) if n_tokens > MAX_CACHED_BATCH else chosen
            lookups += LOOKUP.pack(layer, n_tokens, ids.size, 0) + ids.astype("<u2").tobytes()
        return Step(phase, n_tokens, n_tokens if phase == "decode" else 1, 0, 0.0, CacheStats(), lookups)

    def chat(self, n_steps: int, streams: int = 1, prompt: int = 0) -> list[Step]:
        """With a prompt of that many tokens before each 64 steps."""
        steps = []
        for index in range(n_steps):
            if prompt and index % 64 == 0:
                steps.append(self.step(prompt, "prefill"))
            steps.append(self.step(streams))
        return steps


@dataclass(frozen=True)
class Machine:
    upload_gibs: float
    cpu_gibs: float
    device_gibs: float = 200.0
    step_ms: float = 4.0
    token_ms: float = 0.3
    cpu_part_ms: float = 0.05  # for each layer
    overlap: float = 1.0
    noise: float = 0.03
    stalls: float = 0.0  # the fraction of steps that take several times as long
    core_wait: float = 0.0  # as its log says; the speeds above are what that leaves


@dataclass
class Simulation:
    """A server on that machine. `records` is what its engine has reported."""

    layout: Layout
    machine: Machine
    records: list[CacheCheckpoint | Step] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._state = CacheCheckpoint(self.layout, CacheSettings(0, 0.0), b"")
        self._random = np.random.default_rng(1)
        self._uploading = 0

    def run(self, settings: CacheSettings, steps: list[Step]) -> float:
        """Returns the seconds that the steps would take with no noise."""
        total = 0.0
        for first in range(0, len(steps), CHECKPOINT_STEPS):
            chunk = steps[first : first + CHECKPOINT_STEPS]
            self.records.append(start := replace(self._state, settings=settings))
            replayed = replay(start, chunk)
            self._state = replayed.end
            for step, outcomes in zip(chunk, replayed.outcomes.reshape(len(chunk), -1), strict=True):
                seconds, stats = self._clock(step, outcomes)
                stall = self._random.uniform(2, 10) if self._random.random() < self.machine.stalls else 1
                timed = seconds * stall * self._jitter()
                self.records.append(
                    replace(step, seconds=timed, stats=stats, core_wait=self.machine.core_wait)
                )
                total += seconds
        return total

    def write(self, folder: Path) -> None:
        """Moves the records into a log."""
        log = RoutingLog(folder, FINGERPRINT, 256 << 20)
        for record in self.records:
            log.append(record)
            log.flush()
        log.close()
        self.records.clear()

    def _jitter(self) -> float:
        return float(self._random.lognormal(0, self.machine.noise))

    def _clock(self, step: Step, outcomes: np.ndarray) -> tuple[float, CacheStats]:
        machine, size = self.machine, self.layout.groups[0].expert_bytes
        seconds = (machine.step_ms + machine.token_ms * step.n_tokens) / 1e3
        counts = dict.fromkeys(CacheStats._fields, 0)
        read = outcomes[["hits", "uploads", "cpu", "path", "filling"]]
        for hits, uploads, on_cpu, route, filling in read.tolist():
            link, cpu = uploads * size / GIB / machine.upload_gibs, on_cpu * size / GIB / machine.cpu_gibs
            device = (
                link + (hits + uploads + on_cpu) * (route != Route.ON_CPU) * size / GIB / machine.device_gibs
            )
            seconds += device + cpu - machine.overlap * min(device, cpu)
            if route in (Route.SHARED, Route.ON_CPU) and on_cpu:
                timer = "share" if route == Route.SHARED else "uncached"
                seconds += machine.cpu_part_ms / 1e3
                counts[f"{timer}_bytes"] += on_cpu * size
                counts[f"{timer}_ns"] += round(1e9 * cpu * self._jitter())
            if route in (Route.CACHED, Route.SHARED) and uploads:
                counts["filling_lookups"] += filling
                counts["upload_misses"] += uploads
                self._uploading += 1
                if self._uploading % TIMED_EVERY == 0:
                    counts["timed_bytes"] += uploads * size
                    counts["timed_ns"] += round(1e9 * link * self._jitter())
        return seconds, CacheStats(**counts)
