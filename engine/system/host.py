"""What Linux says of this machine: RAM and cores within the cgroup's limits (v1 or v2)."""

import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
DRIVER_PINS = 0.45  # of all RAM: such a driver stops at half, and needs some of that for itself

# The limit, the usage, and the prefix of the fields in memory.stat that include child groups.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def available_ram(root: Path = ROOT) -> int:
    """Bytes that can be taken without swapping. Cached files count as free, since the kernel drops them.

    It cannot drop those that a driver has pinned for another engine, yet it counts them as available.
    """
    system, pinned = _fields(root / "proc/meminfo"), _pinned(root)
    available = system["MemAvailable:"] * 1024 - min(pinned, system.get("Mapped:", 0) * 1024)
    for group in _cgroups(root, "memory"):
        stat = _fields(group / "memory.stat")
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            if limit := _numbers(group / limit_file):
                cached = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                cached -= min(pinned, cached, stat.get("total_mapped_file" if prefix else "file_mapped", 0))
                held = max(0, sum(_numbers(group / usage_file)) - cached)
                available = min(available, limit[0] - held)
    return max(0, available)


def total_ram(root: Path = ROOT) -> int:
    """Bytes, with nothing else running."""
    files = (group / limit_file for group in _cgroups(root, "memory") for limit_file, _, _ in _MEMORY_FILES)
    limits = [limit for file in files for limit in _numbers(file)]
    return min([_fields(root / "proc/meminfo")["MemTotal:"] * 1024, *limits])


def pin_limit(*, vulkan: bool, root: Path = ROOT) -> int | None:
    """Bytes that a GPU's driver will pin, under Vulkan and WSL2. Elsewhere only the RAM limits it."""
    if vulkan or "microsoft" in _text(root / "proc/sys/kernel/osrelease").lower():
        return int(DRIVER_PINS * _fields(root / "proc/meminfo")["MemTotal:"] * 1024)
    return None


def cores(root: Path = ROOT, allowed: set[int] | None = None) -> int:
    """Physical cores among `cpus`: two threads on one core read RAM no faster than one."""
    folder = root / "sys/devices/system/cpu"
    allowed = allowed or os.sched_getaffinity(0)
    count = len({_text(folder / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed})
    return min(count, cpus(root, allowed))


def cpus(root: Path = ROOT, allowed: set[int] | None = None) -> int:
    """Threads that can run at once. Past a quota, the kernel stops them all for the rest of its period."""
    count = len(allowed or os.sched_getaffinity(0))
    for group in _cgroups(root, "cpu"):
        v1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or v1:
            case [quota, period]:
                count = min(count, max(1, math.floor(quota / period)))
    return count


def last_level_cache(root: Path = ROOT) -> int:
    """Bytes of L3 cache over all of its slices; 0 where the system does not say."""
    slices = {
        _text(index / "shared_cpu_list"): int(_text(index / "size").removesuffix("K") or 0) * 1024
        for index in root.glob("sys/devices/system/cpu/cpu*/cache/index3")
    }
    return sum(slices.values())


def _pinned(root: Path) -> int:
    """Bytes of programs' own memory that drivers hold, whether of files or not."""
    pages = _fields(root / "proc/vmstat")
    return max(0, pages.get("nr_foll_pin_acquired", 0) - pages.get("nr_foll_pin_released", 0)) * mmap.PAGESIZE


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors. In a container only the top one may exist."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
            yield from (mount / part for part in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """Leaves out "max" and "-1", which mean no limit."""
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _text(path).splitlines())}
