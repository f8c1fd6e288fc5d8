"""The server whose replies a check takes to be right."""

import argparse
from contextlib import AbstractContextManager
from typing import NamedTuple

from bench.harness.rig import Rig
from bench.harness.servers import Server, serve
from expertd.engine.models import files
from expertd.engine.protocol.config import GIB

BESIDE_WEIGHTS = 2 * GIB  # of VRAM: the margin, the KV cache and the compute buffers


class Reference(NamedTuple):
    name: str
    flags: list[object]

    def serve(self, *more: object) -> AbstractContextManager[Server]:
        return serve(*self.flags, *more)


def add_reference(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    for name, help in {
        "device": "compare with the whole model on the device; the default where it fits",
        "cpu": "compare with the CPU alone, so that the device's own rounding counts too",
    }.items():
        group.add_argument(f"--against-{name}", dest="against", action="store_const", const=name, help=help)


def find_reference(rig: Rig, against: str | None) -> Reference:
    """On the device where it can be, because a backend rounds differently from the CPU, cache or no cache."""
    size = sum(path.stat().st_size for path in files.resolve(str(rig.model)).paths)
    fits = size + BESIDE_WEIGHTS <= sum(device.free for device in rig.devices)
    if against == "device" or (fits and not against):
        return Reference(
            "the whole model on the device", [rig.model, *rig.common_flags(), "--moe-cache-mib", 0]
        )
    return Reference("the CPU alone", [rig.model, "--device", "cpu", "-c", 4096, "-np", 1, "-t", rig.threads])
