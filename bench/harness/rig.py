"""The model and the device that a check runs on, and the head of its report."""

import argparse
import math
import multiprocessing
import os
import shlex
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bench.harness.servers import Server, build_peer, serve, start
from expertd.engine.models import files
from expertd.engine.placement.choices import PINNABLE, default_threads
from expertd.engine.protocol.config import MIB, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Device
from expertd.engine.system import host, install

T = TypeVar("T")
MARGIN_MIB = 1024  # of VRAM, which expertd leaves free by default on a card of 8 GB or more
TEXT = (
    "The ferry leaves the north quay at seven, and the crossing takes two hours in fair weather. "
    "Most passengers are farmers who sell cheese, wool and apples in the town, and who come home with flour, "
    "tools and news. In winter the boat sails only twice a week, so every house on the island keeps a store"
)


@dataclass(frozen=True)
class Rig:
    model: Path
    devices: tuple[Device, ...]
    backend_library: Path
    expert_bytes: int
    n_layer: int
    threads: int
    extra_flags: tuple[str, ...]

    @property
    def can_pin(self) -> bool:
        return self.expert_bytes < PINNABLE * host.available_ram()

    def cache_mib(self, part: float) -> int:
        """That part of the experts, or of the devices' free memory where it is less."""
        return math.ceil(part * min(self.expert_bytes, sum(device.free for device in self.devices)) / MIB)

    def common_flags(self) -> list[object]:
        """The same for expertd and llama-server."""
        return [
            *("--device", ",".join(device.name for device in self.devices), "-ngl", 999, "-c", 4096),
            *("-np", 4, "--kv-unified", "-t", self.threads, *self.extra_flags),
        ]

    def serve(self, *flags: object, **env: str) -> AbstractContextManager[Server]:
        """With every expert in RAM, and a cache that only the check changes."""
        return serve(self.model, *self.common_flags(), "-cmoe", "--autotune", "off", *flags, env=env)

    def cache_flags(self, part: float, share: float) -> list[object]:
        return ["--moe-cache-mib", self.cache_mib(part), "--moe-cache-cpu-share", share]

    def spare_mib(self, server: Server) -> int:
        """How much more to leave free, so that even a large card has room for only a part of the experts."""
        return max(0, int(server.cache()["largest_size_mib"]) - self.cache_mib(0.375))

    def start_peer(self, peer: Path, *flags: object, **env: str) -> AbstractContextManager[Server]:
        """llama-server, with our build of the backend. A GPU cannot take repacked experts.

        It pins them only without a mapping, whereas expertd does by default.
        """
        command = [peer, "-m", self.model, "--load-mode", "none", *self.common_flags(), "--no-repack", *flags]
        return start(*command, env={"GGML_BACKEND_PATH": str(self.backend_library), **env})

    def print_head(self, title: str, module: str) -> None:
        print(f"# {title}\n")
        print(f"- Device: {', '.join(f'{device.name} ({device.description})' for device in self.devices)}")
        if any(device.emulated or "llvmpipe" in device.description for device in self.devices):
            print("- **This is no real GPU: its speeds say nothing about one.**")
        if machine := [f"{name}={value}" for name, value in os.environ.items() if "EMULATED" in name]:
            print(f"- Emulation: `{' '.join(machine)}`")
        print(f"- Model: {self.model.name}, with {self.expert_bytes // MIB} MiB of experts")
        print(f"- CPU threads: {self.threads}")
        print(f"- Command: `{shlex.join(['python', '-m', module, *sys.argv[1:]])}`\n")


def rig_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", help="as for expertd serve")
    parser.add_argument("--device", default="auto", help="as for expertd serve")
    parser.add_argument("--threads", type=int, help="by default, what expertd would choose")
    parser.add_argument("--flags", default="", help="more for the servers, as --flags='--load-mode mmap'")
    return parser


def existing(text: str) -> Path:
    """For argparse."""
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"there is no {text}")
    return Path(text)


def add_routing(parser: argparse.ArgumentParser, required: bool = False) -> None:
    help = "an MCT1 trace or a routing log, of a model of that shape"
    parser.add_argument("--routing", type=existing, required=required, metavar="TRACE", help=help)


def add_peer(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--peer", type=existing, help="a llama-server; by default it is built with only the emulator's hook")
    add("--no-peer", action="store_true", help="time expertd alone")


def find_peer(args: argparse.Namespace) -> Path | None:
    return None if args.no_peer else args.peer or build_peer()


def in_child(function: Callable[..., T], *arguments: object) -> T:
    """For what loads llama.cpp, so that this process holds none of the device's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except UserError as error:
            sys.exit(str(error))


def find_rig(args: argparse.Namespace) -> Rig:
    return in_child(_find_rig, args)


def _find_rig(args: argparse.Namespace) -> Rig:
    from expertd.engine.system import paths
    from expertd.engine.worker.loading import devices, trials

    config = EngineConfig(files.resolve(args.model).paths, args.device)
    machine = devices.find_machine(config)
    if not machine.devices:
        raise UserError("No GPU is in use: `expertd doctor` says why, and --device emulated needs none.")
    experts = trials.describe(config).experts.values()
    if not experts:
        raise UserError("This model is dense: give one with experts.")
    backend = "emulated" if machine.devices[0].emulated else next(iter(install.gpu_backends()), "cpu")
    return Rig(
        config.paths[0],
        machine.devices,
        paths.library_dir() / f"libggml-{backend}.so",
        sum(layer.size for layer in experts),
        len(experts),
        args.threads or default_threads(machine),
        tuple(shlex.split(args.flags)),
    )
