"""Where a race is run: a simulated machine, or a real device."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from bench.harness.rig import MARGIN_MIB, Rig
from bench.harness.servers import NO_DRAFTS, Server, expertd, start, wait_until
from bench.machines import Numbers
from bench.models.shapes import Shape, layer_of, tensors
from bench.turns.timing_mode import Clock, hollow_model, simulate
from bench.turns.workloads import Client
from expertd.engine.protocol.config import MIB
from expertd.engine.system.paths import library_dir


@dataclass(frozen=True)
class Track:
    model: Path
    device: str
    vram_mib: int
    expert_bytes: int
    n_layer: int
    can_pin: bool
    backend_library: Path = field(repr=False)
    context: int = 65_536
    machine: Numbers | None = None  # None on a real device
    routing: Path | None = None
    real_time: bool = field(default=False, repr=False)
    acceptance: str | None = None  # of the model's head, as the emulated GPU reads it. None: nobody drafts

    @classmethod
    def simulated(cls, machine: Numbers, shape: Shape, routing: Path, **more: object) -> "Track":
        experts = sum(
            t.nbytes for t in tensors(shape) if "_exps" in t.name and layer_of(t.name) < shape.layers
        )
        can_pin = experts <= machine.get("pinned_mib", machine["ram_mib"]) * MIB
        device = ("Emulated0", int(machine["vram_mib"]))
        library = library_dir() / "libggml-emulated.so"
        more |= {"machine": machine, "routing": routing}
        return cls(hollow_model(shape), *device, experts, shape.layers, can_pin, library, **more)

    @classmethod
    def real(cls, rig: Rig, context: int) -> "Track":
        device = (rig.devices[0].name, rig.devices[0].free // MIB)
        return cls(
            rig.model, *device, rig.expert_bytes, rig.n_layer, rig.can_pin, rig.backend_library, context
        )

    @contextmanager
    def ours(self, *flags: object) -> Iterator[Client]:
        command = expertd("serve", self.model, "--device", self.device, "-c", self.context)
        command += () if self.acceptance else NO_DRAFTS
        with self._serve([*command, "--fit-target", MARGIN_MIB, *flags], {}) as (server, clock):
            if clock.most_vram_bytes:  # the margin is for serving: start-up's speed tests may use it
                held = (size for name, size in server.metrics().items() if "expertd_vram_bytes" in name)
                clock.most_vram_bytes = int(sum(held))
            yield Client(server, clock)

    @contextmanager
    def peer(self, binary: Path, flags: Sequence[object], env: Mapping[str, str] = {}) -> Iterator[Client]:
        with self._serve(*self.peer_command(binary, flags, env)) as (server, clock):
            yield Client(server, clock)

    def peer_vram_mib(self, binary: Path, flags: Sequence[object]) -> float:
        """What llama-server says that it takes of the device with these flags."""
        with self._serve(*self.peer_command(binary, [*flags, "-lv", 4], {})) as (server, _):
            wait_until(lambda: "model loaded" in server.log())  # its log is written by another thread
            parts = server.log().split("constructing llama_context")  # a head has a context of its own
        mib = 0.0
        for part in parts:
            sizes = re.findall(rf"{self.device} +([\w ]+?) buffer size += +([\d.]+) MiB", part)
            # A context may reserve its compute buffer more than once.
            compute = [float(size) for use, size in sizes if use == "compute"]
            mib += sum(compute[-1:]) + sum(float(size) for use, size in sizes if use != "compute")
        return mib

    def peer_command(
        self, binary: Path, flags: Sequence[object], env: Mapping[str, str]
    ) -> tuple[list[object], dict[str, str]]:
        """A GPU cannot take repacked experts."""
        command = [binary, "-m", self.model, "--device", self.device, "-ngl", 999, "-c", self.context]
        command += ["-fa", "on", "--fit", "off", "--no-repack"]
        command += ["--load-mode", "none" if self.can_pin else "mmap", *flags]
        return command, {"GGML_BACKEND_PATH": os.fspath(self.backend_library), **env}

    @contextmanager
    def _serve(self, command: Sequence[object], env: Mapping[str, str]) -> Iterator[tuple[Server, Clock]]:
        if self.machine is not None and self.routing is not None:
            setting = simulate(
                {**self.machine, "acceptance": self.acceptance or 0}, self.routing, self.real_time
            )
        else:
            setting = nullcontext(({}, Clock()))
        with setting as (variables, clock), start(*command, env={**variables, **env}) as server:
            yield server, clock
