"""Writes the wheels from which expertd installs with no compiler. `make wheels` gives it its tools."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import build
from .version import BACKEND_WHEELS, ROOT, version

# Ubuntu 22.04's glibc and libstdc++. Debian 12's compiler stays within them, and auditwheel checks that.
PLATFORM = f"manylinux_2_35_{platform.machine()}"

# The last CUDA with the cards before the RTX 20 series. NVIDIA's wheels have no nvcc for it.
CUDA = "12.9"
CUDA_PACKAGES = ["cuda-nvcc-impl", "cuda-cudart-dev", "cuda-driver-dev", "cuda-nvml-dev", "libcublas-dev"]
# ggml's list, but with machine code for 75, 80 and 90: only driver 575 or later takes this CUDA's PTX.
CUDA_ARCHITECTURES = "50-virtual;61-virtual;70-virtual;75;80;86-real;89-real;90;103-real;120a-real;121a-real"
CUDA_WHEELS = {"cuda_runtime": "nvidia-cuda-runtime-cu12", "cublas": "nvidia-cublas-cu12"}  # by their folders

# What a backend gets from expertd's wheel, from NVIDIA's and from the system's driver.
NOT_BUNDLED = ["libggml-base.so", "libcudart.so.*", "libcublas*.so.*", "libcuda.so.1", "libvulkan.so.1"]


def run(*command: object, **env: str) -> None:
    if subprocess.run(list(map(str, command)), env=os.environ | env).returncode:
        sys.exit(f"{Path(str(command[0])).name} failed: see its message above.")


def pip_wheel(source: Path, folder: Path, *options: str, **env: str) -> None:
    run("pip", "wheel", "--quiet", "--no-deps", "--no-cache-dir", "-w", folder, *options, source, **env)


def repair(wheel: Path, out: Path, *options: str) -> None:
    """Checks the wheel against PLATFORM, bundles OpenMP's library, and replaces an earlier build in `out`."""
    repaired = wheel.parent / "repaired"
    run("auditwheel", "repair", "--plat", PLATFORM, "--only-plat", "-w", repaired, *options, wheel)
    for old in out.glob(f"{wheel.name.partition('-')[0]}-*.whl"):
        old.unlink()
    shutil.move(next(repaired.iterdir()), out)


def write_expertd(work: Path, out: Path) -> None:
    pip_wheel(ROOT, work, EXPERTD_BACKEND="cpu", EXPERTD_PORTABLE="1")
    repair(next(work.glob("*.whl")), out)
    # Only the bindings, which are pure Python.
    pip_wheel(build.fetch_sdist(), out, "--config-settings=wheel.cmake=false")


def cuda_compiler() -> Path:
    fetched = build.TOOLKIT_CACHE / "cuda"
    for nvcc in filter(None, (shutil.which("nvcc"), shutil.which(fetched / "bin" / "nvcc"))):
        if f"release {CUDA}," in subprocess.check_output([nvcc, "--version"], text=True):
            return Path(nvcc)
    if not shutil.which("micromamba"):
        sys.exit(f"The CUDA wheel needs CUDA {CUDA}'s nvcc on PATH, or micromamba to fetch it.")
    channel = ["--override-channels", "--channel", "conda-forge"]
    run(
        "micromamba", "create", "--yes", "--prefix", fetched, *channel, f"cuda-version={CUDA}", *CUDA_PACKAGES
    )
    return fetched / "bin" / "nvcc"


def compile_backend(backend: str) -> Path:
    """From the stock source: no patch touches a backend, so no edit of ours compiles it again."""
    env, folder = {}, f"wheel-{backend}"
    if backend == "cuda":
        nvcc = cuda_compiler()
        options = f"'-DCMAKE_CUDA_COMPILER={nvcc}' -DCMAKE_CUDA_ARCHITECTURES={CUDA_ARCHITECTURES}"
        env["EXPERTD_CMAKE_ARGS"] = (
            f"{options} -DGGML_CUDA_NCCL=OFF {os.environ.get('EXPERTD_CMAKE_ARGS', '')}"
        )
        env["PATH"] = f"{nvcc.parent}:{os.environ['PATH']}"
    flags = ["--stock", "--backend", backend, "--folder", folder, "--target", f"ggml-{backend}"]
    run(sys.executable, build.__file__, *flags, **env)
    return build.CACHE / folder


def write_backend(backend: str, work: Path, out: Path) -> None:
    """Its one library goes beside expertd's, where ggml looks for backends."""
    built, name, ours = compile_backend(backend), f"libggml-{backend}.so", version()
    tree, needs = work / "tree", CUDA_WHEELS if backend == "cuda" else {}
    library, info = tree / "expertd" / "lib" / name, tree / f"expertd_{backend}-{ours}.dist-info"
    build.replace(built / "build" / "bin" / name, library)
    build.replace(built / "llama.cpp" / "LICENSE", info / "licenses" / "LICENSE")
    runpath = ["$ORIGIN", *(f"$ORIGIN/../../nvidia/{folder}/lib" for folder in needs)]
    run("patchelf", "--set-rpath", ":".join(runpath), library)
    metadata = [
        "Metadata-Version: 2.4",
        f"Name: expertd-{backend}",
        f"Version: {ours}",
        f"Summary: llama.cpp's {backend} backend, for expertd",
        "License-Expression: MIT",
        "License-File: LICENSE",
        f"Requires-Dist: expertd=={ours}",
        *(f"Requires-Dist: {package}~={CUDA}" for package in needs.values()),
    ]
    (info / "METADATA").write_text("\n".join([*metadata, ""]))
    tag = f"py3-none-linux_{platform.machine()}"
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: expertd\nRoot-Is-Purelib: false\nTag: {tag}\n"
    )
    run("wheel", "pack", "--dest-dir", work, tree)
    repair(next(work.glob("*.whl")), out, *(f"--exclude={library}" for library in NOT_BUNDLED))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+", choices=["cpu", *BACKEND_WHEELS], help="cpu is expertd itself")
    parser.add_argument("--out", type=Path, default=ROOT / "dist" / "wheels")
    args = parser.parse_args()
    os.environ["EXPERTD_VERSION"] = version()  # one for all, whatever is edited during the hours of a build
    args.out.mkdir(parents=True, exist_ok=True)
    for backend in args.backends:
        with tempfile.TemporaryDirectory() as work:
            if backend == "cpu":
                write_expertd(Path(work), args.out)
            else:
                write_backend(backend, Path(work), args.out)
    print(*sorted(args.out.iterdir()), sep="\n")


if __name__ == "__main__":
    main()
