"""Builds ggml's CUDA backend for one architecture, with only the kernels that the generated models use.

It works on a copy of the stock source, and needs nvcc but no card, driver or cuBLAS. Standard library only.
"""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.harness.offline import BUILD, BUILDS, run

WEIGHT_TYPES = ("Q4_K", "Q6_K", "Q8_0", "MXFP4")
HEAD_SIZES = ("64", "128")
KV_TYPES = ("f16", "q8_0")

# A template instance's line starts with its kind, then its weight type or the size of its keys' heads.
_INSTANCE = re.compile(r"^DECL_(?:MMQ|FATTN)_\w+\( ?(?:GGML_TYPE_)?(\w+).*\n?", re.MULTILINE)
_LEFT_OUT = (
    f"this pack has CUDA kernels only for {', '.join(WEIGHT_TYPES)}, "
    f"and heads of {' and '.join(HEAD_SIZES)}: for this model, pack again without --prebuild"
)


def keep_needed(source: str) -> str:
    """One file of template instances, less those that no check runs."""
    return _INSTANCE.sub(lambda line: line[0] * (line[1] in WEIGHT_TYPES + HEAD_SIZES), source)


def build(sdist: Path, architecture: str) -> Path:
    """Returns libggml-cuda.so."""
    if not shutil.which("nvcc"):
        sys.exit("The CUDA backend needs nvcc on PATH, of the same major version as the card machine's CUDA.")
    folder = f"pack-sm_{architecture}"
    library = BUILDS / folder / "build" / "bin" / "libggml-cuda.so"
    options = [
        *_dependencies(),
        f"-DCMAKE_CUDA_ARCHITECTURES={architecture}-real",
        f"-DGGML_CUDA_FA_QUANTS={','.join(f'{type}-{type}' for type in KV_TYPES)}",
        *(f"-DGGML_{name}=OFF" for name in ("CPU", "RPC", "CUDA_NCCL")),
    ]
    with tempfile.TemporaryDirectory() as temporary:
        tree = runpy.run_path(str(BUILD))["unpack"](sdist, Path(temporary))
        backend = tree / "ggml" / "src" / "ggml-cuda"
        for path in (backend / "template-instances").glob("*.cu"):
            path.write_text(kept := keep_needed(path.read_text()))
            if "DECL_" not in kept:
                path.write_text("")  # its header alone takes seconds

        def compile() -> None:
            flags = ["--backend=cuda", "--stock", "--folder", folder, "--sdist", tree.parents[1]]
            run(sys.executable, BUILD, *flags, EXPERTD_CMAKE_ARGS=shlex.join(options))

        # ggml loads no library with a missing symbol. The first link tells which those are.
        compile()
        (backend / "left-out.cu").write_text(_aborting(_missing_kernels(library)))
        compile()
    return library


def _dependencies() -> list[str]:
    """CMake's options for cuBLAS and NVML from NVIDIA's wheels, and for a stand-in for the driver."""
    release = subprocess.check_output(["nvcc", "--version"], text=True).partition("release ")[2].split(",")[0]
    folder = BUILDS.parent / "toolkits" / f"cuda-{release}-wheels"
    driver = folder / "libcuda.so"
    if not driver.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", folder]
        run(*pip, f"cuda-toolkit[cublas,nvml]=={release}.*")
        run("cc", "-shared", "-Wl,-soname,libcuda.so.1", "-x", "c", "/dev/null", "-o", driver)
    includes = {next(folder.rglob(header)).parent for header in ("cublas_v2.h", "nvml.h")}
    return [
        f"-DCMAKE_CUDA_FLAGS={shlex.join(f'-I{include}' for include in sorted(includes))}",
        *(
            f"-DCUDA_{name}_LIBRARY={next(folder.rglob(f'lib{name}.so.*'))}"
            for name in ("cublas", "cublasLt")
        ),
        f"-DCUDA_cuda_driver_LIBRARY={driver}",
        "-DCMAKE_MODULE_LINKER_FLAGS=-Wl,--no-as-needed",  # the stand-in has no symbols
    ]


def _missing_kernels(library: Path) -> list[str]:
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", library], text=True)
    return re.findall(r"\b_Z\w*(?:mul_mat_q|flash_attn_ext_\w+)_case\w+", symbols)


def _aborting(symbols: list[str]) -> str:
    functions = (
        f'extern "C" [[noreturn]] void {symbol}() {{ GGML_ABORT("{_LEFT_OUT}"); }}\n' for symbol in symbols
    )
    return '#include "ggml.h"\n' + "".join(functions)
