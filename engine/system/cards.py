"""The cards that Linux and NVIDIA's driver show, with no backend loaded. The build reads this file too."""

import ctypes
from pathlib import Path

# The files that show a maker's driver. Under WSL2, Windows provides NVIDIA's.
_DRIVER_FILES = {"NVIDIA": ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so"), "AMD": ("dev/kfd",)}
_INTEL, _INTEL_INTEGRATED = "0x8086", "0000:00:02.0"  # its PCI vendor, and the address of a processor's GPU
_COMPUTE_MAJOR, _COMPUTE_MINOR = 75, 76  # CUdevice_attribute

# NVIDIA's first driver for each CUDA that a build may need.
DRIVERS = {(12, 4): 550, (13, 0): 580}
UPGRADE_DRIVER = "on Ubuntu, `sudo ubuntu-drivers install`; under WSL2, upgrade it in Windows"


def maker(root: Path = Path("/")) -> str | None:
    """Of this machine's card, if it has one with a driver."""
    for name, files in _DRIVER_FILES.items():
        if any((root / file).exists() for file in files):
            return name
    for vendor in root.glob("sys/class/drm/renderD*/device/vendor"):
        if vendor.read_text().strip() == _INTEL and vendor.parent.resolve().name != _INTEL_INTEGRATED:
            return "Intel"
    return None


def cuda_version(library: str, function: str) -> tuple[int, int]:
    """The major and minor version that a function such as cuDriverGetVersion gives."""
    version = ctypes.c_int()
    ctypes.CDLL(library)[function](ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def driver_cuda() -> tuple[int, int]:
    """The newest CUDA that NVIDIA's driver runs. Raises OSError where its library is missing."""
    return cuda_version("libcuda.so.1", "cuDriverGetVersion")


def compute_capabilities() -> list[tuple[int, int]]:
    """Of NVIDIA's cards. None where the driver does not start."""
    driver, number = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()

    def attribute(which: int, card: int) -> int:
        driver.cuDeviceGetAttribute(ctypes.byref(number), which, card)
        return number.value

    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(number)):
        return []
    return [
        (attribute(_COMPUTE_MAJOR, card), attribute(_COMPUTE_MINOR, card)) for card in range(number.value)
    ]
