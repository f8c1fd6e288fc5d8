"""Packs what an install needs, and installs from that with no network. Needs only the standard library."""

import os
import platform
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "engine" / "native" / "build.py"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "expertd"
BUILDS = CACHE / "build"
PYTHON_VERSION = ".".join(platform.python_version_tuple()[:2])

SOURCE = "llama-cpp-python"
LIMIT_MB = 67
BENCH_NEEDS = ["httpx"]
# Most of the archive is history, test vocabularies, documents and a web app, which no build reads.
# The chat templates stay: the tests read them from the build folder that an install from the pack refreshes.
UNUSED = [".git/*", "vendor/llama.cpp/benches/*", "*/models/*.gguf*", "*/tests/*", "*docs/*"]
GLIBC_MINORS = range(17, 29)  # pip takes a manylinux tag only when it is named


def run(*command: object, **env: object) -> None:
    variables = os.environ | {name: str(value) for name, value in env.items()}
    subprocess.run(list(map(str, command)), env=variables, stdout=2, check=True)


def requirements() -> list[str]:
    """To build expertd, to run it and to run the checks."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needs = [*project["build-system"]["requires"], *project["project"]["dependencies"], *BENCH_NEEDS]
    return ["--constraint", str(ROOT / "constraints.txt"), *needs]


def write_pack(pack: Path, python_version: str) -> None:
    sdist = runpy.run_path(str(BUILD))["fetch_sdist"]()
    with tempfile.TemporaryDirectory() as folder:
        fetch_wheels(sdist, python_version, wheels := Path(folder, "wheels"))
        empty(pack)
        shutil.move(wheels, pack / f"wheels-{python_version}")
    _trim(sdist, pack / f"{SOURCE}.tar.gz")
    report_size(pack, python_version, LIMIT_MB)


def install(pack: Path, work: Path) -> None:
    """Leaves the source in `work`, and expertd in a virtual environment there."""
    require(wheels := pack / f"wheels-{PYTHON_VERSION}")
    if not shutil.which("cmake"):
        sys.exit("The build needs CMake 3.24 or later on PATH: install it, or pack with --prebuild.")
    (work / SOURCE).mkdir(parents=True, exist_ok=True)
    run("tar", "-xzf", pack / f"{SOURCE}.tar.gz", "-C", work / SOURCE, "--no-same-owner")
    install_expertd(wheels, work, "-v", EXPERTD_SDIST=work / SOURCE)


def empty(pack: Path) -> None:
    """Removes an earlier pack of either kind, and leaves other files alone."""
    pack.mkdir(parents=True, exist_ok=True)
    for old in pack.glob("wheels-*"):
        shutil.rmtree(old)
    for old in (*pack.glob("prebuilt-*.tar.xz"), pack / f"{SOURCE}.tar.gz"):
        old.unlink(missing_ok=True)


def report_size(pack: Path, python_version: str, limit_mb: int) -> None:
    size_mb = sum(path.stat().st_size for path in pack.rglob("*")) / 1e6
    print(f"{pack} holds {size_mb:.1f} MB, for Python {python_version} on {platform.machine()}.")
    if size_mb > limit_mb:
        sys.exit(f"That is more than {limit_mb} MB: look for a large wheel or a stray file there.")


def require(part: Path) -> None:
    if not part.exists():
        sys.exit(
            f"{part.parent} has no wheels for this Python: on a machine with a network, run "
            f"`bench/gpu-check pack --python-version {PYTHON_VERSION}`, and copy its folder here."
        )


def install_expertd(wheels: Path, work: Path, *options: str, **env: object) -> Path:
    """Into a new virtual environment, whose Python it returns."""
    # Debian's Python cannot put pip into an environment, but pip runs from its own wheel.
    run(sys.executable, "-m", "venv", "--clear", "--without-pip", work / "venv")
    python, local = work / "venv" / "bin" / "python", ["install", "--no-index", "--find-links", wheels]
    run(python, next(wheels.glob("pip-*.whl")) / "pip", *local, "--quiet", *requirements())
    # Isolation would break a cmake that pip installed elsewhere.
    run(python, "-m", "pip", *local, "--no-build-isolation", *options, ROOT, **env)
    return python


def fetch_wheels(sdist: Path, python_version: str, wheels: Path) -> None:
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    run(*pip, "wheel", "--no-deps", "--no-cache-dir", "-w", wheels, sdist, CMAKE_ARGS="-DLLAMA_BUILD=OFF")
    systems = ["linux", "manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    target = [f"--platform={system}_{platform.machine()}" for system in systems]
    target += [f"--python-version={python_version}", "--only-binary=:all:"]
    run(*pip, "download", *target, "--find-links", wheels, "--dest", wheels, *requirements())


def is_needed(name: str) -> bool:
    return not any(fnmatch(name, pattern) for pattern in UNUSED)


def _trim(sdist: Path, target: Path) -> None:
    with tarfile.open(sdist) as whole, tarfile.open(target, "w:gz") as trimmed:
        for member in whole:
            member.name = member.name.partition("/")[2]
            member.pax_headers = {}  # they would bring the old name back
            if member.isfile() and is_needed(member.name):
                trimmed.addfile(member, whole.extractfile(member))
