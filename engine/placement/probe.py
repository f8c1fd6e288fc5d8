"""Measures how fast experts reach a device and how fast the CPU computes them. For child processes alone."""

from statistics import median

from expertd.engine import bridge
from expertd.engine.config import GIB, MIB
from expertd.engine.errors import UserError
from expertd.engine.placement import host
from expertd.engine.placement.needs import Device, Speeds

QUICK = 0.1  # seconds for each figure
THOROUGH = 1.0


def speeds(device: Device, *, pinned: bool, threads: int, weight_type: str) -> Speeds:
    """The quick form, for start-up."""
    return Speeds(
        upload_gibs(device, pinned=pinned), cpu_gibs(device, threads=threads, weight_type=weight_type)
    )


def upload_gibs(device: Device, *, pinned: bool, seconds: float = QUICK) -> float:
    return _gibs("time_uploads", device=device.name, pinned=pinned, seconds=seconds)


def cpu_gibs(
    device: Device | None, *, threads: int, weight_type: str = "q4_K", seconds: float = QUICK
) -> float:
    """One token at a time, over more weights than L3 holds. An emulated `device` sets the pace."""
    size = min(max(host.last_level_cache() * 3 // 2, 64 * MIB), GIB, host.available_ram() // 2)
    name = device.name if device else "CPU"
    return _gibs("time_experts", device=name, threads=threads, type=weight_type, size=size, seconds=seconds)


def _gibs(probe: str, **request: object) -> float:
    try:
        bytes_per_second: list[float] = bridge.call(probe, **request)
    except bridge.NativeError as error:
        raise UserError(
            f"The speed test failed ({error}): free some memory, or set -ub, -t and --moe-cache-cpu-share."
        ) from None
    return median(bytes_per_second) / GIB
