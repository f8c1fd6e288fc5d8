"""Loads ggml's backends from our own library folder and chooses devices. For child processes alone."""

import ctypes
import json
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.llama.library import llama, quiet, recent_errors
from expertd.engine.protocol.config import MIB, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Device, Machine
from expertd.engine.system import host
from expertd.engine.system.paths import library_dir
from expertd.engine.worker.loading import options
from expertd.engine.worker.loading.failures import CHECK_THE_DRIVER, explain, take_errors

_log = logging.getLogger(__name__)

_EMULATOR = "Emulated"
_GPU_BACKENDS = {"cuda": "CUDA", "hip": "ROCm", "vulkan": "Vulkan"}  # the library's name, and its registry's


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
    elif wanted == ["auto"] and not chosen and (warning := host.unused_gpu(build()["backend"])):
        _log.warning("%s", warning)
    devices = options.split_devices(config, tuple(map(_unopened, chosen)))
    pin_limit = host.pin_limit(vulkan=any(device.name.startswith("Vulkan") for device in devices))
    return Machine(tuple(map(_opened, devices)), _available_ram(devices), host.cores(), pin_limit)


def gpu_failure() -> UserError | None:
    """Why a GPU backend of this build does not start, if one does not."""
    cause = _load_backends()
    return explain("THE GPU IS NOT USED", cause, CHECK_THE_DRIVER) if cause else None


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


def build() -> dict[str, str]:
    """How the libraries were built."""
    path = library_dir() / "build.json"
    described: dict[str, str] = json.loads(path.read_text()) if path.exists() else {}
    return {"backend": "unknown", "llama_cpp_python": "unknown"} | described


@cache
@quiet(logging.ERROR)
def _load_backends() -> str:
    """Returns what went wrong with those for GPUs."""
    os.environ.setdefault("GGML_CUDA_REGISTER_HOST", "1")  # or CUDA and ROCm refuse to register memory
    recent_errors.clear()
    started = bridge.call("load_backends", folder=str(library_dir()))
    if "CPU" not in started:
        cause = next(_loader_errors("cpu*"), f"none in {library_dir()} suits this processor")
        raise explain("No CPU backend runs", cause, "install expertd again")
    llama.llama_backend_init()
    return take_errors(
        *(
            next(_loader_errors(library), f"{name} found no driver")
            for library, name in _GPU_BACKENDS.items()
            if name not in started and (library_dir() / f"libggml-{library}.so").exists()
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
    local = [device for device in gpus if device not in remote + emulated]
    # An integrated GPU would only hold a card back.
    best = [device for device in local if not device["integrated"]] or local
    choices = {"auto": remote + best, "cpu": [], "none": [], "emulated": emulated}
    choices |= {device["name"].lower(): [device] for device in gpus}
    for name in wanted:
        if name not in choices:
            if cause := _load_backends():
                raise explain(f"There is no device '{name}'", cause, CHECK_THE_DRIVER)
            names = ", ".join(["auto", "cpu", "emulated", *(device["name"] for device in gpus)])
            raise UserError(f"There is no device '{name}': give --device one of {names}.")
    return list({id(device): device for name in wanted for device in choices[name]}.values())


def _unopened(found: dict[str, Any]) -> Device:
    emulated, remote = found["backend"] == _EMULATOR, found["backend"].startswith("RPC")
    return Device(found["name"], found["description"], 0, 0, emulated=emulated, remote=remote)


def _opened(device: Device) -> Device:
    """With its memory. Asking costs a card some hundred MiB until this process ends."""
    return replace(device, **bridge.call("device_memory", handles("device")[device.name]))


if __name__ == "__main__":  # exits 0 where `--device auto` would find a GPU
    raise SystemExit(not find_machine(EngineConfig(paths=())).devices)
