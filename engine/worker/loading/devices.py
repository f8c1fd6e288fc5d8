"""Loads ggml's backends from our own library folder and chooses devices. For child processes alone."""

import ctypes
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.llama.library import llama, quiet, recent_errors
from expertd.engine.protocol.config import MIB, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Device, Machine
from expertd.engine.system import cards, host, install
from expertd.engine.system.paths import library_dir
from expertd.engine.worker.loading import options
from expertd.engine.worker.loading.failures import CHECK_THE_DRIVER, explain, take_errors

_log = logging.getLogger(__name__)

_EMULATOR = "Emulated"


@quiet(logging.ERROR)
def find_machine(config: EngineConfig) -> Machine:
    """The devices that `config` chooses, with the memory that is free now."""
    wanted = [name.strip().lower() for name in config.device.split(",")]
    _load_backends()
    options.init_numa(config)
    if any(name.startswith(_EMULATOR.lower()) for name in wanted):
        _load_emulator(config)
    for endpoint in config.rpc:
        if not bridge.call("add_rpc_server", endpoint=endpoint):
            raise UserError(
                f"No RPC server answers at {endpoint}: start one there, or correct --rpc HOST:PORT."
            )
    chosen = _choose(wanted, bridge.call("devices"))
    if "auto" in wanted and (failure := gpu_failure()):
        _log.warning("%s", failure)
    elif wanted == ["auto"] and not chosen and (warning := install.unused_gpu(install.gpu_backends())):
        _log.warning("%s", warning)
    if any(device["backend"] == "CUDA" for device in chosen):
        check_cuda_driver()
    _refuse_one_card_twice(chosen)
    devices = options.split_devices(config, tuple(map(_unopened, chosen)))
    pin_limit = host.pin_limit(vulkan=any(device.name.startswith("Vulkan") for device in devices))
    return Machine(tuple(map(_opened, devices)), _available_ram(devices), host.cores(), pin_limit)


def gpu_failure() -> UserError | None:
    """Why a GPU backend does not start, if one does not and no other has found a card."""
    cause = _load_backends()
    if not cause or any(not device["integrated"] for device in _local(bridge.call("devices"))):
        return None
    return explain("THE GPU IS NOT USED", cause, CHECK_THE_DRIVER)


def check_cuda_driver() -> None:
    """CUDA 12.8 and later start on a driver that is too old to read ggml's compressed kernels."""
    runtime = cards.cuda_version(str(install.backend_library("cuda")), "cudaRuntimeGetVersion")
    if runtime >= (12, 8) and cards.driver_cuda() < (12, 4):
        raise UserError(
            f"NVIDIA's driver is too old: install version {cards.DRIVERS[12, 4]} or later "
            f"({cards.UPGRADE_DRIVER}), or use --device cpu."
        )


def all_gpus() -> list[Device]:
    """Those of the backends that `find_machine` has loaded. It opens every one."""
    return [_opened(_unopened(found)) for found in bridge.call("devices") if found["gpu"]]


def handles(key: str) -> dict[str, int]:
    """Addresses by name: of the devices for "device", of their buffer types for "buffer_type"."""
    by_name = {found["name"]: found["address"] for found in bridge.call("devices")}
    return by_name if key == "device" else buffer_types(by_name)


def buffer_types(names: Iterable[str]) -> dict[str, int]:
    """Addresses by name: of these devices' buffer types."""
    by_name = handles("device")
    types = (bridge.call("buffer_type", by_name[name]) for name in names)
    return {found["name"]: found["address"] for found in types}


@cache
@quiet(logging.ERROR)
def _load_backends() -> str:
    """Returns what went wrong with those for GPUs."""
    os.environ.setdefault("GGML_CUDA_REGISTER_HOST", "1")  # or CUDA and ROCm refuse to register memory
    install.check_backend_wheels()
    recent_errors.clear()
    started = bridge.call("load_backends", folder=str(library_dir()))
    if "CPU" not in started:
        cause = next(_loader_errors("cpu*"), f"none in {library_dir()} suits this processor")
        raise explain("No CPU backend runs", cause, "install expertd again")
    llama.llama_backend_init()
    return take_errors(
        *(
            next(_loader_errors(library), f"{name} found no driver")
            for library, name in install.GPU_BACKENDS.items()
            if name not in started and library in install.gpu_backends()
        )
    )


def _loader_errors(backend: str) -> Iterator[str]:
    """ggml passes over a library that does not load without a word."""
    for path in library_dir().glob(f"libggml-{backend}.so"):
        try:
            ctypes.CDLL(str(path))
        except OSError as error:
            yield f"{path.name} does not load: {error}"


def _load_emulator(config: EngineConfig) -> None:
    for name, value in vars(config.emulation).items():
        if value is not None:
            os.environ[f"EXPERTD_EMULATED_{name.upper()}"] = str(value)
    recent_errors.clear()
    if not bridge.call("load_backend", name=_EMULATOR, path=str(library_dir() / "libggml-emulated.so")):
        raise UserError(
            f"The emulated GPU does not load: {next(iter(recent_errors), 'install expertd again')}."
        )
    if not any(found["backend"] == _EMULATOR for found in bridge.call("devices")):
        raise explain("The emulated GPU does not start", take_errors() or _load_backends(), CHECK_THE_DRIVER)


def _available_ram(devices: Iterable[Device]) -> int:
    """The emulated machine may have a size of its own, since its timing mode holds no weights."""
    name = "EXPERTD_EMULATED_RAM_MIB"
    if not (text := os.environ.get(name)) or not any(device.emulated for device in devices):
        return host.available_ram()
    if not text.isdecimal():
        raise UserError(f"{name} is '{text}': set it to a whole number.")
    return int(text) * MIB


def _choose(wanted: list[str], found: list[dict[str, Any]]) -> list[dict[str, Any]]:
    gpus = [device for device in found if device["gpu"]]
    remote = [device for device in gpus if device["backend"].startswith("RPC")]
    emulated = [device for device in gpus if device["backend"] == _EMULATOR]
    local = _local(found)
    # An integrated GPU would only hold a card back.
    best = [device for device in local if not device["integrated"]] or local
    # Vulkan, which ggml lists last, sees CUDA's cards again, even those that CUDA_VISIBLE_DEVICES hides.
    best = [device for device in best if device["backend"] == best[0]["backend"]]
    choices = {"auto": remote + best, "cpu": [], "none": [], "emulated": emulated}
    choices |= {device["name"].lower(): [device] for device in gpus}
    for name in wanted:
        if name not in choices:
            if cause := _load_backends():
                raise explain(f"There is no device '{name}'", cause, CHECK_THE_DRIVER)
            names = ", ".join(["auto", "cpu", "emulated", *(device["name"] for device in gpus)])
            raise UserError(f"There is no device '{name}': give --device one of {names}.")
    return list({id(device): device for name in wanted for device in choices[name]}.values())


def _local(found: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """This machine's real GPUs."""
    return [each for each in found if each["gpu"] and not each["backend"].startswith(("RPC", _EMULATOR))]


def _refuse_one_card_twice(chosen: list[dict[str, Any]]) -> None:
    """Its memory would be counted twice."""
    for one, other in combinations(_local(chosen), 2):
        if one["backend"] != other["backend"]:
            ids = {bridge.call("device_id", device["address"]) for device in (one, other)}
            if len(ids) == 1 and any(ids):
                raise UserError(f"{one['name']} and {other['name']} are one card: give --device one of them.")


def _unopened(found: dict[str, Any]) -> Device:
    emulated, remote = found["backend"] == _EMULATOR, found["backend"].startswith("RPC")
    return Device(found["name"], found["description"], 0, 0, emulated=emulated, remote=remote)


def _opened(device: Device) -> Device:
    """With its memory. Asking costs a card some hundred MiB until this process ends."""
    return replace(device, **bridge.call("device_memory", handles("device")[device.name]))


if __name__ == "__main__":  # for install.default_gpus
    try:
        print(",".join(device.name for device in find_machine(EngineConfig(paths=())).devices))
    except UserError as error:
        raise SystemExit(str(error)) from None
