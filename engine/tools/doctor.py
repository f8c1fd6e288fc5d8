"""`expertd doctor` and --list-devices: the build, the devices, their speeds, and a model's placement."""

import platform
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from expertd.engine.placement.choices import choose_share, default_threads, with_share
from expertd.engine.protocol.cache.origins import CacheOrigins
from expertd.engine.protocol.cache.target import CacheTarget
from expertd.engine.protocol.config import GIB, MIB, Emulation, EngineConfig
from expertd.engine.protocol.placement import Device, Machine, Placement, Speeds, mixed_gibs
from expertd.engine.system import install
from expertd.engine.system.paths import library_dir
from expertd.engine.tools import disk_speed

# The modules that load llama.cpp are imported where they are used: `verdict` needs none of them.

# What tuning has saved for a placement, by field of `CacheSettings`, and the job that it came from.
FindSaved = Callable[[Placement], tuple[Mapping[str, Any], str]]


def run(config: EngineConfig, find_saved: FindSaved = lambda _: ({}, "")) -> int:
    """Prints the report. Raises UserError for a GPU that fails, and for a setting that `serve` refuses."""
    from expertd.engine.worker.loading.failures import aborts_reported

    with aborts_reported():
        for line in _report(config, find_saved):
            print(line, flush=True)
    return 0


def list_devices(device: str, rpc: tuple[str, ...], emulation: Emulation) -> None:
    """In llama-server's format."""
    from expertd.engine.worker.loading import devices

    devices.find_machine(
        EngineConfig((), "emulated" if "emulated" in device.lower() else "auto", rpc, emulation)
    )
    lines = [
        f"{gpu.name}: {gpu.description} ({gpu.total // MIB} MiB, {gpu.free // MIB} MiB free)"
        for gpu in devices.all_gpus()
    ]
    print("Available devices:", *lines or ["(none)"], sep="\n  ")


def verdict(speeds: Speeds) -> str:
    """It names no share: giving one would turn the value policy off."""
    ratio = speeds.cpu_gibs / speeds.upload_gibs
    if not choose_share(speeds):
        return f"is unlikely to pay: the link is {1 / ratio:.1f} times as fast as the CPU."
    if ratio < 2:
        return f"may pay a little: the CPU is {ratio:.1f} times as fast as the link."
    return f"is likely to pay: the CPU is {ratio:.1f} times as fast as the link."


def _report(config: EngineConfig, find_saved: FindSaved) -> Iterator[str]:
    from expertd.engine.tools import features
    from expertd.engine.worker.loading import devices, probe, trials

    yield "Build"
    yield f"  expertd {version('expertd')}, llama-cpp-python {version('llama-cpp-python')}"
    yield f"  Backends: {', '.join(['cpu', *install.gpu_backends()])}, in {library_dir()}"

    if "auto" in config.device.lower() and (failure := devices.gpu_failure()):
        raise failure
    machine = devices.find_machine(config)
    yield "Devices"
    yield f"  CPU ({platform.machine()}): {machine.cores} cores, {machine.ram / GIB:.1f} GiB of RAM available"
    chosen = {device.name for device in machine.devices}
    for gpu in devices.all_gpus():
        use = "" if gpu.name in chosen else ", not chosen"
        yield f"  {gpu}: {gpu.free // MIB} of {gpu.total // MIB} MiB free{use}"
    for device in machine.devices:
        probe.run_kernel(device)
        yield f"  {device.name} runs a kernel and gets the right answer."

    first = next(iter(machine.devices), None)
    threads = config.threads or default_threads(machine)
    yield "Speed (emulated)" if first and first.emulated else "Speed"
    cpu_gibs = probe.cpu_gibs(threads=threads, seconds=probe.THOROUGH)
    yield f"  RAM: {cpu_gibs:.1f} GiB/s of Q4_K experts computed by the CPU with -t {threads}"
    links: dict[tuple[Device, bool], Speeds] = {}
    for device in machine.devices:
        pins = probe.pins(device)
        if device.can_pin and not pins:
            yield f"  The driver of {device.name} refuses to pin memory."
        for pinned in (False, True) if pins else (False,):
            upload_gibs = probe.upload_gibs(device, pinned=pinned, seconds=probe.THOROUGH)
            links[device, pinned] = Speeds(upload_gibs, cpu_gibs, pinned)
            yield f"  Link to {device.name}, {_memory(pinned)}: {upload_gibs:.2f} GiB/s"

    yield "CPU share"
    for (device, pinned), speeds in links.items():
        yield f"  On {device.name} with {_memory(pinned)} experts it {verdict(speeds)}"
    if not links:
        yield "  It does not apply: no GPU is in use, so there is no cache. `--device emulated` plays one."

    if config.paths:
        yield f"Placement of {config.paths[0].name}"
        placement = trials.propose(config, machine)
        yield from (f"  {line}" for line in _placement(config, machine, placement, links, find_saved))
        if not config.pooling:
            yield "What the model does not get"
            yield from (f"  {line}" for line in features.explain(config, machine))
        if placement.disk:
            yield "Disk"
            gibs = disk_speed.read_gibs(max(config.paths, key=lambda path: path.stat().st_size))
            lines = disk_speed.expectations(placement.disk, placement.cache.size_mib * MIB, gibs)
            yield from (f"  {line}" for line in lines)
    elif links:
        yield "  Name a model to see the cache size, the policy and the share that `serve` would use."


def _placement(
    config: EngineConfig,
    machine: Machine,
    placement: Placement,
    links: dict[tuple[Device, bool], Speeds],
    find_saved: FindSaved,
) -> Iterator[str]:
    if placement.cache.size_mib and config.moe_cache_cpu_share is None:
        first = machine.devices[0]
        pageable = links[first, False]
        by_kind = {False: pageable, True: links.get((first, True), pageable)}
        link = mixed_gibs(placement.pinned_part, lambda pinned: by_kind[pinned].upload_gibs)
        speeds = replace(by_kind[placement.mostly_pinned], upload_gibs=link)
        placement = with_share(placement, speeds, config.moe_cache_policy)
    yield from placement.reasons
    if placement.pinned:
        yield "The experts in RAM would be pinned, if the driver allows it."
    saved, job = find_saved(placement)
    target = CacheTarget.from_flags(config).with_saved(saved)
    used = target.overrides.over(placement.cache)
    room_mib = max(placement.cache_room_mib, placement.cache.size_mib)
    used = replace(used, size_mib=min(used.size_mib, room_mib))
    yield from CacheOrigins(config, placement, target, job).explain(used)


def _memory(pinned: bool) -> str:
    return "pinned" if pinned else "pageable"
