"""Runs a server in the emulated GPU's timing mode: its model, its routing and its clock."""

import ctypes
import hashlib
import mmap
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bench.machines import Numbers, variables
from bench.models.shapes import SHAPES, Shape
from bench.synthetic import write_model
from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.routing import CacheCheckpoint, Group, Layout, Step
from expertd.engine.system.paths import cache_dir
from expertd.tuning.analysis.loops import find_loops
from expertd.tuning.routing_log.mct import write_mct
from expertd.tuning.routing_log.trace import read_trace

LABEL = "Simulated timing: no GPU ran, and nothing was computed."


def folder() -> Path:
    (path := cache_dir() / "timing").mkdir(parents=True, exist_ok=True)
    return path


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@contextmanager
def _whole(path: Path) -> Iterator[Path]:
    """Where to write `path`, so that a run beside this one never sees half of it."""
    with tempfile.TemporaryDirectory(dir=path.parent) as partial:
        yield Path(partial, path.name)
        Path(partial, path.name).replace(path)


def hollow_model(shape: Shape | str) -> Path:
    """A model of that shape whose weights are a hole in its file."""
    shape = SHAPES[shape] if isinstance(shape, str) else shape
    if not (path := folder() / f"{shape.arch}-{digest(shape)}.gguf").exists():
        with _whole(path) as partial:
            write_model(partial, shape, sparse=True)
    return path


def without_loops(trace: Path) -> Path:
    """A copy of a trace's decode steps, less those of looping output, which would flatter any cache."""
    records = list(read_trace(trace))
    start = next(record for record in records if isinstance(record, CacheCheckpoint))
    steps = [record for record in records if isinstance(record, Step) and record.phase == "decode"]
    return _store(
        start, [step for step, loops in zip(steps, find_loops(start.layout, steps), strict=True) if not loops]
    )


def generated_trace(shape: Shape, tokens: int = 256) -> Path:
    """Seeded routing in which some experts are more popular. It serves tests, and runs with no cache."""
    rng = np.random.default_rng(0)
    popularity = rng.normal(size=(shape.layers, shape.experts))
    chosen = np.argsort(-popularity - rng.gumbel(size=(tokens, *popularity.shape)))[..., : shape.experts_used]
    return trace_of(chosen, shape.experts)


def trace_of(chosen: NDArray[np.intp], experts: int) -> Path:
    """`chosen` is by token, layer and rank."""
    _, layers, experts_used = chosen.shape
    lookups = (
        b"".join(
            struct.pack(f"<{4 + len(ids)}H", layer, 1, len(ids), 0, *ids) for layer, ids in enumerate(token)
        )
        for token in chosen.tolist()
    )
    group = Group(0, experts, tuple(range(layers)), 1.0, 1.0, 0, 0, 1, ())
    start = CacheCheckpoint(Layout(layers, experts_used, (group,)), CacheSettings(0, 0.0), b"")
    return _store(start, [Step("decode", 1, 1, 0, 0.0, CacheStats(), each) for each in lookups])


def _store(start: CacheCheckpoint, steps: list[Step]) -> Path:
    if not (path := folder() / f"routing-{digest([step.lookups for step in steps])}.mct").exists():
        with _whole(path) as partial, partial.open("wb") as file:
            write_mct(file, [start, *steps])
    return path


@dataclass(frozen=True)
class Spent:
    """Seconds, and how many of them each part of the machine was busy. Parts that overlap share them."""

    seconds: float = 0.0
    link: float = 0.0
    cpu: float = 0.0
    device: float = 0.0

    @property
    def waiting(self) -> float:
        return self.seconds - self.link - self.cpu - self.device

    def __add__(self, other: Self) -> "Spent":
        return Spent(*np.add(astuple(self), astuple(other)).tolist())

    def __sub__(self, other: Self) -> "Spent":
        return self + other * -1

    def __mul__(self, factor: float) -> "Spent":
        return Spent(*np.multiply(astuple(self), factor).tolist())


class Clock(ctypes.Structure):
    """The clock file of engine/native/emulator/timing/ledger.h. Made on its own, it keeps the host's time."""

    _fields_ = (
        ("ahead_ns", ctypes.c_int64),
        ("busy_ns", ctypes.c_int64 * 3),
        ("most_vram_bytes", ctypes.c_int64),
        ("awaits_token", ctypes.c_int64),
    )

    def read(self) -> Spent:
        return Spent(*(ns / 1e9 for ns in (time.monotonic_ns() + self.ahead_ns, *self.busy_ns)))


@contextmanager
def simulate(
    machine: Numbers, routing: Path, real_time: bool = False
) -> Iterator[tuple[dict[str, str], Clock]]:
    """The variables for one server, and the clock to time it by."""
    if real_time:
        yield variables({**machine, "routing": routing}), Clock()
        return
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(ctypes.sizeof(Clock))
        clock = Clock.from_buffer(mmap.mmap(file.fileno(), 0))
        yield variables({**machine, "routing": routing, "clock_file": file.name}), clock
