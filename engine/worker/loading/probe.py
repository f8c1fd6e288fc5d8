"""Tries a device, and times how fast experts reach it and are computed. For child processes alone."""

import logging
import math
from collections.abc import Callable, Hashable
from functools import cache, partial
from pathlib import Path
from statistics import median

from expertd.engine.llama import bridge
from expertd.engine.llama.library import quiet, recent_errors
from expertd.engine.protocol.config import GIB, MIB
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import MOST, Device, Speeds, mixed_gibs
from expertd.engine.system import host
from expertd.engine.system.speed_store import remembered
from expertd.engine.worker.loading.failures import CHECK_THE_DRIVER, explain, take_errors

_log = logging.getLogger(__name__)

QUICK = 0.1  # seconds for each figure
THOROUGH = 1.0
DEVICE_BYTES = 128 * MIB  # more than a card's L2 cache holds
PROMPT_TOKENS = 1024
EXPERTS_PART = 0.3  # of a device's time for a prompt, until one has been timed; less in a hybrid model


@quiet(logging.ERROR)
def run_kernel(device: Device) -> None:
    """Raises UserError if the device does not compute, unless its backend aborts."""
    recent_errors.clear()
    try:
        bridge.call("run_kernel", device=device.name)
    except bridge.NativeError as error:
        raise explain(f"{device.name} does not work", take_errors() or str(error), CHECK_THE_DRIVER) from None


@quiet(logging.ERROR)
def pins(device: Device) -> bool:
    """Whether its driver really gives pinned memory, when asked for a little."""
    return device.can_pin and bool(bridge.call("pins", device=device.name))


@cache  # placement asks for each of its trials, and the loader again for what turned out to be pinned
def speeds(
    device: Device, *, pinned: float, threads: int, weight_type: str, file: Path | None, settings: Hashable
) -> Speeds:
    """The quick form, for start-up. `pinned` is the part of the experts that is.

    `file` remembers the results. `settings` are any others that they depend on.
    """

    def recall(measure: Callable[[], float], *test: object) -> float:
        return remembered(file, (str(device), device.total, settings, *test), measure)

    @cache
    def direct(is_pinned: bool) -> float:
        return recall(partial(upload_gibs, device, pinned=is_pinned), "upload", is_pinned)

    def in_prompts(is_pinned: bool) -> float:
        time_staging = partial(_gibs, "time_staging", device=device.name, seconds=QUICK)
        return (not is_pinned and recall(time_staging, "staging")) or direct(is_pinned)

    def on_device(tokens: int, seconds: float) -> float:
        return recall(
            partial(_device_gibs, device, weight_type, tokens, seconds), "device", weight_type, tokens
        )

    device_gibs = on_device(1, QUICK)
    # A card needs a large batch to be kept busy, over which a device that is no card would take long.
    batch_gibs = device_gibs and on_device(min(math.ceil(4 * device_gibs), PROMPT_TOKENS), QUICK / 4)
    time_cpu = partial(cpu_gibs, threads=threads, weight_type=weight_type)
    return Speeds(
        upload_gibs=mixed_gibs(pinned, direct),
        cpu_gibs=recall(time_cpu, "cpu", threads, weight_type),
        pinned=pinned > MOST,
        device_gibs=device_gibs or None,
        prompt_upload_gibs=mixed_gibs(pinned, in_prompts),
        prompt_device_gibs=EXPERTS_PART * batch_gibs or None,
    )


def upload_gibs(device: Device, *, pinned: bool, seconds: float = QUICK) -> float:
    return _gibs("time_uploads", device=device.name, pinned=pinned, seconds=seconds)


def cpu_gibs(*, threads: int, weight_type: str = "q4_K", seconds: float = QUICK) -> float:
    """One token at a time, over more weights than L3 holds. An emulated GPU sets the pace."""
    size = min(max(host.last_level_cache() * 3 // 2, 64 * MIB), GIB, host.available_ram() // 2)
    return _gibs("time_job", threads=threads, type=weight_type, size=size, seconds=seconds)


def _device_gibs(device: Device, weight_type: str, tokens: int, seconds: float) -> float:
    """Counted for each token. 0 where it cannot be measured: what needs it then does without."""
    size = min(DEVICE_BYTES, bridge.call("free_bytes", devices=[device.name])[0] // 4)
    request = {"device": device.name, "type": weight_type, "size": size, "tokens": tokens, "seconds": seconds}
    try:
        return _gibs("time_experts", **request)
    except UserError as error:
        _log.debug("%s", error)
        return 0


@quiet(logging.ERROR)
def _gibs(probe: str, **request: object) -> float:
    """0 where there was nothing to time."""
    recent_errors.clear()
    try:
        bytes_per_second: list[float] = bridge.call(probe, **request)
    except bridge.NativeError as error:
        fix = "free some memory, or set -ub, -t and --moe-cache-cpu-share"
        raise explain("The speed test failed", take_errors(str(error)), fix) from None
    return median(bytes_per_second or [0]) / GIB
