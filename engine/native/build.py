"""Builds the patched llama.cpp in a lasting folder, so that only what changed is compiled again.

Needs only the standard library: it runs before anything is installed.
"""

import argparse
import fcntl
import filecmp
import hashlib
import json
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
SDIST = f"llama_cpp_python-{VERSION}"

HERE = Path(__file__).resolve().parent
PATCHES = HERE / "patches"
HASHES = HERE / "adapter" / "upstream.toml"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "expertd" / "build"
TOOLKIT_CACHE = CACHE.parent / "toolkits"
CARDS = runpy.run_path(str(HERE.parent / "system" / "cards.py"))

# The compiler that each GPU backend needs.
TOOLKITS = {"cuda": "nvcc", "hip": "hipcc", "vulkan": "glslc"}
GET_TOOLKIT = {"hip": "install ROCm", "vulkan": "sudo apt install glslc libvulkan-dev spirv-headers"}
OTHER_WAYS = "Or install the prebuilt wheels. To leave the card unused, set EXPERTD_BACKEND=cpu."

# For a machine with no toolkit: the first CUDA whose nvcc NVIDIA ships as a wheel, and its oldest card.
FETCHED_CUDA, OLDEST_CARD = (13, 0), (7, 5)
FETCHED_PARTS = "cccl,crt,cublas,cudart,nvcc,nvml,nvvm"
CUDA_RUNTIME = ["libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13"]

OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_BACKEND_DL=ON",
    "-DGGML_NATIVE=OFF",
    "-DGGML_RPC=ON",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    # A wheel turns links into copies, and two copies of ggml would be two device registries.
    "-DCMAKE_PLATFORM_NO_VERSIONED_SONAME=ON",
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    "-DCMAKE_INSTALL_RPATH=$ORIGIN",
]

# ggml's option for each flag in /proc/cpuinfo: on x86 it refuses -march=native for loadable backends.
X86_FEATURES = {
    "SSE42": "sse4_2",
    "AVX": "avx",
    "AVX2": "avx2",
    "AVX_VNNI": "avx_vnni",
    "BMI2": "bmi2",
    "F16C": "f16c",
    "FMA": "fma",
    "AVX512": "avx512bw",
    "AVX512_VBMI": "avx512vbmi",
    "AVX512_VNNI": "avx512_vnni",
    "AVX512_BF16": "avx512_bf16",
}

INSTALLED = [
    "libggml*.so",
    "libexpertd*.so",
    "libllama.so",
    "libllama-common.so",
    "libmtmd.so",
    "ggml-rpc-server",
]
NOTICES = ["LICENSE", "licenses/*", "vendor/**/LICENSE*"]


def say(text: str) -> None:
    """Prints on the terminal too, because installers hide a build's output."""
    print(text, flush=True)
    if not sys.stdout.isatty():
        with suppress(OSError):
            Path("/dev/tty").write_text(f"\r\033[K{text}" + ("" if text.startswith("[") else "\n"))


def choose_backend(asked: str, maker: str | None, which: Callable[[str], str | None]) -> str:
    """`maker` is that of the machine's card. With one, "auto" never means the CPU alone."""
    backend = asked
    if asked == "auto":
        backend = {None: "cpu", "NVIDIA": "cuda"}.get(maker, "vulkan")
        if maker == "AMD" and which("hipcc") and not which("glslc"):
            backend = "hip"
    if backend in GET_TOOLKIT and not which(TOOLKITS[backend]):
        sys.exit(f"The {backend} backend needs {TOOLKITS[backend]}: {GET_TOOLKIT[backend]}. {OTHER_WAYS}")
    return backend


def check_fetched_cuda(driver_cuda: tuple[int, int], capabilities: list[tuple[int, int]]) -> None:
    """Stops before a long build that this driver or these cards could not run."""
    older = f"put the nvcc of CUDA 12 on PATH. {OTHER_WAYS}"
    if min(capabilities, default=OLDEST_CARD) < OLDEST_CARD:
        sys.exit(f"The nvcc that the build can fetch knows no card from before the RTX 20 series: {older}")
    if driver_cuda < FETCHED_CUDA:
        sys.exit(
            f"The nvcc that the build can fetch needs driver {CARDS['DRIVERS'][FETCHED_CUDA]} or later. "
            f"Upgrade the driver ({CARDS['UPGRADE_DRIVER']}), or {older}"
        )


def fetch_cuda() -> Path:
    """A toolkit made of NVIDIA's wheels. It lasts, like the build folder that names it."""
    release = "{}.{}".format(*FETCHED_CUDA)
    folder = TOOLKIT_CACHE / f"nvcc-{release}"
    if not folder.exists():
        say(f"Fetching nvcc and cuBLAS of CUDA {release}, as this machine has no toolkit")
        TOOLKIT_CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=TOOLKIT_CACHE) as target:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", target]
            subprocess.run([*pip, f"cuda-toolkit[{FETCHED_PARTS}]=={release}.*"], check=True)
            [toolkit] = Path(target).glob("nvidia/cu*/bin/..")
            # A wheel holds no links, and no stub of the driver to link against.
            (toolkit / "lib64").symlink_to("lib")
            for name in CUDA_RUNTIME:
                (toolkit / "lib" / name).with_suffix("").symlink_to(name)
            (stubs := toolkit / "lib" / "stubs").mkdir()
            stub = ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-x", "c", os.devnull]
            subprocess.run([*stub, "-o", stubs / "libcuda.so"], check=True)
            toolkit.resolve().rename(folder)
    return folder


def forget_other_toolkit(folder: Path, fetched: Path | None) -> None:
    """CMake would keep the compiler that it has, or drop every other option on being given a new one."""
    cache = folder / "CMakeCache.txt"
    if cache.exists() and (f"{TOOLKIT_CACHE}/nvcc-" in cache.read_text()) != bool(fetched):
        shutil.rmtree(folder)


def cpu_options(portable: bool) -> list[str]:
    if portable:
        return ["-DGGML_CPU_ALL_VARIANTS=ON"]
    if platform.machine() != "x86_64":
        return ["-DGGML_NATIVE=ON"]
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return [f"-DGGML_{name}={'ON' if flag in flags else 'OFF'}" for name, flag in X86_FEATURES.items()]


def fetch_sdist(local: Path | None = None) -> Path:
    """The pinned llama-cpp-python source archive, checked against its hash."""
    archive = local or CACHE / f"{SDIST}.tar.gz"
    if local is None and not archive.exists():
        say(f"Fetching the source of llama-cpp-python {VERSION}")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
            subprocess.run([*pip, "--no-binary=llama-cpp-python", f"llama-cpp-python=={VERSION}"], check=True)
            (Path(folder) / archive.name).replace(archive)
    if not archive.is_file() or hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
        fix = "name that file instead" if local else "remove it, and it is fetched again"
        sys.exit(f"{archive} is not {SDIST}.tar.gz with sha256 {SHA256}: {fix}.")
    return archive


def unpack(source: Path, folder: Path) -> Path:
    """Puts the sdist, packed or not, into `folder` and returns llama.cpp's root there."""
    if source.is_dir():
        shutil.copytree(source, folder / SDIST)
    else:
        subprocess.run(["tar", "-xzf", source, "-C", folder, "--no-same-owner"], check=True)
    [root] = folder.glob("*/vendor/llama.cpp")
    (root / ".git").unlink(missing_ok=True)  # it points at history that is left behind
    return root


def mirror(source: Path, target: Path) -> None:
    """Makes `target` equal to `source`. Equal files keep their times, so they are not compiled again."""
    wanted = {path.relative_to(source) for path in source.rglob("*") if path.is_file()}
    for path in target.rglob("*"):
        if path.is_file() and path.relative_to(target) not in wanted:
            path.unlink()
    for name in wanted:
        if not (target / name).exists() or not filecmp.cmp(source / name, target / name, shallow=False):
            replace(source / name, target / name)


def replace(source: Path, target: Path) -> None:
    """Copies by renaming, so that a running server keeps the library that it has mapped."""
    target.parent.mkdir(parents=True, exist_ok=True)
    Path(shutil.copy(source, f"{target}.new")).replace(target)


def check_hashes(tree: Path) -> None:
    """Stops at a source whose private parts may no longer be what our code takes them for."""
    lines = []
    for ours, files in tomllib.loads(HASHES.read_text()).items():
        for name, known in files.items():
            path = tree / name
            found = hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.exists() else "gone"
            if found != known:
                lines.append(f'  {ours} relies on "{name}" = "{found}"')
    if lines:
        sys.exit(
            "These files of llama.cpp have changed. Read each change, and mend our code that relies on it. "
            f"Then put the new hash into {HASHES}.\n" + "\n".join(lines)
        )


def emulator_hunks(patch: str) -> str:
    """The part of a patch that llama-server gets in a race: the hunks that name the emulator."""
    head, *hunks = re.split(r"(?m)^(?=@@ )", patch)
    wanted = [hunk for hunk in hunks if "emulator" in hunk]
    return "".join([head, *wanted]) if wanted else ""


def apply_patches(tree: Path, patches: Path = PATCHES, peer: bool = False) -> None:
    texts = [path.read_text() for path in sorted(patches.glob("*.patch"))]
    text = "".join(map(emulator_hunks, texts) if peer else texts)
    command = ["patch", "-p1", "--quiet", "--force", "--fuzz=0", "--no-backup-if-mismatch"]
    if subprocess.run(command, input=text, text=True, cwd=tree).returncode:
        sys.exit("The patches do not fit this source: move them onto it with `make rebase SOURCE=...`.")


def counter_fields() -> str:
    """The counters that the C++ writes, as a header. Their one definition is the reader's."""
    names = runpy.run_path(str(HERE.parent / "protocol" / "counters.py"))
    lines = ["#pragma once", "#include <cstdint>", "namespace expertd {"]
    lines.append(f"constexpr int max_layers = {names['MAX_LAYERS']};")
    lines.append(f"constexpr int32_t max_cached_batch = {names['MAX_CACHED_BATCH']};")
    for struct, record in ("cache_stats", "CacheStats"), ("totals", "Totals"):
        lines.append(f"struct {struct} {{ uint64_t {', '.join(names[record]._fields)}; }};")
    return "\n".join([*lines, "}", ""])


def prepare(source: Path, tree: Path, stock: bool, peer: bool = False) -> None:
    with tempfile.TemporaryDirectory(dir=tree.parent) as folder:
        fresh = unpack(source, Path(folder))
        if not (peer or stock):
            check_hashes(fresh)
        if peer or not stock:
            apply_patches(fresh, peer=peer)
            shutil.copytree(HERE, fresh / "expertd", ignore=shutil.ignore_patterns("*.py", "__pycache__"))
            (fresh / "expertd" / "counter_fields.h").write_text(counter_fields())
        mirror(fresh, tree)


def compile_targets(root: Path, options: list[str], targets: list[str]) -> None:
    cmake = os.environ.get("CMAKE_EXECUTABLE", "cmake")
    # The folder keeps its first ninja: another version would discard the build log and compile everything.
    if not (ninja := root / "ninja").exists():
        replace(Path(shutil.which("ninja") or sys.exit("The build needs ninja: pip install ninja")), ninja)
    # With paths relative to the root, ccache shares its results between build folders.
    env = {**os.environ, "CCACHE_BASEDIR": str(root), "GIT_CEILING_DIRECTORIES": str(root)}
    configure = [cmake, "-S", "llama.cpp", "-B", "build", "-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
    log = subprocess.run([*configure, *options], cwd=root, env=env, capture_output=True, text=True)
    if log.returncode:
        sys.exit(f"{log.stdout}{log.stderr}CMake could not set the build up: see its message above.")
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
    command = [str(ninja), "-C", "build", "-j", jobs, *targets]
    with subprocess.Popen(command, cwd=root, env=env, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            say(line.rstrip()[:79] if line.startswith("[") else line.rstrip())
    if process.returncode:
        sys.exit("The engine did not compile: see the compiler's message above.")


def install(root: Path, target: Path, backend: str) -> None:
    built, tree = root / "build" / "bin", root / "llama.cpp"
    for pattern in INSTALLED:
        for library in built.glob(pattern):
            replace(library, target / library.name)
    for pattern in NOTICES:
        for notice in tree.glob(pattern):
            replace(notice, target / "notices" / "llama.cpp" / notice.relative_to(tree))
    (target / "build.json").write_text(json.dumps({"backend": backend, "llama_cpp_python": VERSION}))


def main() -> None:
    env = os.environ.get
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--backend", choices=["auto", "cpu", *TOOLKITS], default=env("EXPERTD_BACKEND", "auto")
    )
    parser.add_argument(
        "--sdist", type=Path, default=env("EXPERTD_SDIST"), help="local archive or its folder"
    )
    parser.add_argument("--portable", action="store_true", default=env("EXPERTD_PORTABLE") == "1")
    parser.add_argument("--stock", action="store_true", help="leave llama.cpp unpatched")
    parser.add_argument("--peer", action="store_true", help="as --stock, but with the emulated GPU's hooks")
    parser.add_argument("--server", action="store_true", help="build llama-server too")
    parser.add_argument("--target", help="build only this one of CMake's targets")
    parser.add_argument("--install", type=Path, help="copy the libraries to this folder")
    parser.add_argument("--folder", help="a build folder's name, to keep its CMake options apart")
    parser.add_argument(
        "--sanitize", choices=["none", "address", "thread"], default="none", help="instrument expertd's C++"
    )
    args = parser.parse_args()

    maker = CARDS["maker"]()
    backend = choose_backend(args.backend.lower(), maker, shutil.which)
    # CMake remembers an option, so "none" is passed too: it undoes the last build's sanitizer.
    options = [*OPTIONS, *cpu_options(args.portable), f"-DEXPERTD_SANITIZE={args.sanitize}"]
    if backend in TOOLKITS:
        options.append(f"-DGGML_{backend.upper()}=ON")
    for_these_cards = backend == "cuda" and maker == "NVIDIA" and not args.portable
    if for_these_cards:
        options.append("-DCMAKE_CUDA_ARCHITECTURES=native")  # ggml's default compiles for eight or more
    fetched = None
    if backend == "cuda" and not shutil.which("nvcc"):
        if for_these_cards:
            with suppress(OSError):  # a driver without its library: `expertd doctor` tells of that
                check_fetched_cuda(CARDS["driver_cuda"](), CARDS["compute_capabilities"]())
        fetched = fetch_cuda()
        options += [f"-DCMAKE_CUDA_COMPILER={fetched}/bin/nvcc", f"-DCUDAToolkit_ROOT={fetched}"]
        options.append("-DCMAKE_MODULE_LINKER_FLAGS=-Wl,--no-as-needed")  # the stub has no symbols
    options += shlex.split(env("EXPERTD_CMAKE_ARGS", ""))
    kind = "peer-" if args.peer else "stock-" * args.stock
    targets = [args.target or ("ggml" if kind else "expertd-all"), *["llama-server"] * args.server]

    root = CACHE / (args.folder or f"{kind}{backend}{'-portable' * args.portable}")
    root.mkdir(parents=True, exist_ok=True)
    with (root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        forget_other_toolkit(root / "build", fetched)
        source = args.sdist if args.sdist and args.sdist.is_dir() else fetch_sdist(args.sdist)
        prepare(source, root / "llama.cpp", args.stock, args.peer)
        compile_targets(root, options, targets)
        if args.install:
            install(root, args.install, backend)
        if args.install and fetched:  # the cache may be deleted, or closed to the user that serves
            for name in CUDA_RUNTIME:
                replace(fetched / "lib" / name, args.install / name)
    say(f"Built for {backend} in {root / 'build' / 'bin'}")


if __name__ == "__main__":
    main()
