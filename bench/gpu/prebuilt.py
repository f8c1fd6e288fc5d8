"""A pack that holds both servers' libraries, so that nothing is compiled beside the card.

Needs only the standard library.
"""

import hashlib
import os
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from bench.gpu import slim_cuda
from bench.harness import offline
from bench.harness.offline import BUILD, BUILDS, PYTHON_VERSION, ROOT, run

LIMIT_MB = 50
AVX2 = ("SSE42", "AVX", "AVX2", "BMI2", "F16C", "FMA")
PEER = Path("prebuilt", "peer", "llama-server")  # in the work folder
_REPLAY = Path("llama.cpp/scripts/moe-cache-tune.py")  # bench.harness.oracle looks for it in any build


def archive(pack: Path, python_version: str) -> Path:
    return pack / f"prebuilt-{python_version}.tar.xz"


def is_in(pack: Path) -> bool:
    return any(pack.glob(archive(pack, "*").name))


def write_pack(pack: Path, python_version: str, target: str, cpu: str) -> None:
    """`target` is "cpu" or a CUDA architecture such as "sm_90"."""
    build = runpy.run_path(str(BUILD))
    sdist, ours, peer = build["fetch_sdist"](), f"pack-{cpu}", f"pack-peer-{cpu}"
    options = [f"-DGGML_{name}={'ON' if name in AVX2 else 'OFF'}" for name in build["X86_FEATURES"]]
    env = {"EXPERTD_CMAKE_ARGS": " ".join(options * (cpu == "avx2")), "EXPERTD_PORTABLE": int(cpu == "all")}
    with tempfile.TemporaryDirectory() as temporary:
        tree = Path(temporary)
        cuda = None if target == "cpu" else slim_cuda.build(sdist, target.removeprefix("sm_"))
        (tree / "native.sha256").write_text(native_digest())
        run(sys.executable, BUILD, "--backend=cpu", "--folder", ours, **env)
        run(sys.executable, BUILD, "--backend=cpu", "--folder", peer, "--peer", "--server", **env)
        build["install"](BUILDS / ours, tree / "lib", "cuda" if cuda else "cpu")
        shutil.copytree(BUILDS / peer / "build" / "bin", tree / "peer")
        shutil.copy(BUILDS / peer / _REPLAY, tree)
        if cuda:
            shutil.copy(cuda, tree / "lib")
        # A machine with no compiler may lack OpenMP's library.
        openmp = subprocess.check_output(["c++", "-print-file-name=libgomp.so.1"], text=True).strip()
        for folder in ("lib", "peer") * Path(openmp).is_absolute():
            shutil.copy(openmp, tree / folder)
        offline.fetch_wheels(sdist, python_version, tree / "wheels")
        for wheel in (tree / "wheels").iterdir():
            _inflate(wheel)

        offline.empty(pack)
        with tarfile.open(archive(pack, python_version), "w:xz") as file:
            # Side by side, the two servers' copies of a library compress as one.
            for path in sorted(filter(Path.is_file, tree.rglob("*")), key=lambda path: path.name):
                file.add(path, path.relative_to(tree))
    offline.report_size(pack, python_version, LIMIT_MB)


def install(pack: Path, work: Path) -> None:
    """Leaves expertd in a virtual environment in `work`, and llama-server at PEER there."""
    offline.require(packed := archive(pack, PYTHON_VERSION))
    tree = work / PEER.parents[1]
    shutil.rmtree(tree, ignore_errors=True)
    tree.mkdir(parents=True)
    with tarfile.open(packed) as file:
        file.extractall(tree, filter="data")
    if (tree / "native.sha256").read_text() != native_digest():
        sys.exit(f"{pack} was built from another engine/native than this checkout's: pack it again.")
    python = offline.install_expertd(tree / "wheels", work, "--quiet", "--config-settings=wheel.cmake=false")
    shutil.rmtree(tree / "wheels")
    libraries = next(python.parents[1].glob("lib/python*/site-packages")) / "expertd" / "lib"
    shutil.move(tree / "lib", libraries)
    build = runpy.run_path(str(BUILD))
    build["replace"](tree / _REPLAY.name, BUILDS / "prebuilt" / _REPLAY)


def native_digest() -> str:
    paths = [path for path in sorted((ROOT / "engine" / "native").rglob("*")) if path.is_file()]
    paths.append(ROOT / "engine" / "protocol" / "counters.py")  # the build makes a header from it
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.suffix != ".pyc")).hexdigest()


def cuda_path() -> dict[str, str]:
    """Tells the loader where the CUDA runtime and cuBLAS may be: in a toolkit, or in PyTorch's wheels."""
    wheels = (str(folder) for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*/lib")))
    folders = [os.environ.get("LD_LIBRARY_PATH"), "/usr/local/cuda/lib64", *wheels]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


def _inflate(wheel: Path) -> None:
    """Takes a wheel's own compression off, because xz packs it a third smaller."""
    with zipfile.ZipFile(wheel) as file:
        members = [(member, file.read(member)) for member in file.infolist()]
    with zipfile.ZipFile(wheel, "w") as file:
        for member, data in members:
            file.writestr(member, data, zipfile.ZIP_STORED)
