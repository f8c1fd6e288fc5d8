"""Installs the last commit as users would, outside the checkout, and asks each install a question.

The checks of the wheels take them from dist/wheels, so `make wheels` comes first.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from bench.harness.offline import CACHE, run
from bench.harness.servers import ROOT, start
from expertd.engine.models.files import STARTER
from expertd.engine.native.wheels import PLATFORM

# Only the bindings are used. Plain pip would spend minutes on their own copy of llama.cpp.
SKIP_COMPILE = {"CMAKE_ARGS": "-DLLAMA_BUILD=OFF"}
WHEELS = ROOT / "dist" / "wheels"
LIMIT_SECONDS = 60


def ask(name: str, *command: object, **env: str) -> None:
    with start(*command, env=env) as server:
        request = {"model": "any", "max_tokens": 12, "temperature": 0}
        request["messages"] = [{"role": "user", "content": "What is the capital of Portugal?"}]
        create = server.client.chat.completions.create
        whole = create(**request).choices[0].message.content
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in create(**request, stream=True))
    print(f"{name}: {whole!r}, and streamed {streamed!r}", flush=True)
    if "Lisbon" not in whole or "Lisbon" not in streamed:
        sys.exit("That is not the capital of Portugal.")


def install(folder: Path, what: object) -> Path:
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin" / "pip", "install", "--quiet", "--no-cache-dir", what, **SKIP_COMPILE)
    return folder / "bin" / "expertd"


def check_make(folder: Path) -> None:
    """The README's command, from a checkout that is gone by the time that expertd runs."""
    checkout, prefix = folder / "checkout", folder / "prefix"
    run("git", "clone", "--quiet", ROOT, checkout)
    run("make", "-C", checkout, "install-cli", f"PREFIX={prefix}")
    shutil.rmtree(checkout)
    copies = {path.resolve() for path in prefix.rglob("libllama.so*")}
    if len(copies) != 1:
        sys.exit(f"There should be one build of llama.cpp, not {copies}.")
    ask("From make install-cli", prefix / "bin" / "expertd", "demo")


def check_pip(folder: Path) -> None:
    url = f"git+{ROOT.as_uri()}"
    ask("From a git URL", install(folder / "git", url), "demo")
    run(
        folder / "git" / "bin" / "pip",
        "wheel",
        "--quiet",
        "--no-deps",
        "--wheel-dir",
        folder,
        url,
        **SKIP_COMPILE,
    )
    wheel = next(folder.glob("*.whl"))
    tops = {entry.partition("/")[0] for entry in zipfile.ZipFile(wheel).namelist()}
    print(f"{wheel.name}, {wheel.stat().st_size >> 20} MiB, installs {', '.join(sorted(tops))}")
    ask("From a wheel", install(folder / "wheel", wheel), "demo")


def wheel_of(name: str) -> Path:
    return next(WHEELS.glob(f"{name}-*.whl"), None) or sys.exit(f"{WHEELS} has no {name}: run `make wheels`.")


def install_prebuilt(folder: Path, extra: str = "") -> Path:
    """The manual's command, with no program but the environment's own on PATH."""
    if not folder.exists():
        run(sys.executable, "-m", "venv", folder)
    options = ["--quiet", "--no-cache-dir", "--only-binary=:all:", "--find-links", WHEELS]
    run(folder / "bin" / "pip", "install", *options, f"{wheel_of('expertd')}{extra}", PATH=folder / "bin")
    return folder / "bin" / "expertd"


def expect(name: str, wanted: str, *command: object, **env: str) -> None:
    words, both = list(map(str, command)), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    output = subprocess.run(words, env=os.environ | env, text=True, **both).stdout
    if wanted not in " ".join(output.split()):
        sys.exit(f"{name}: no {wanted!r} in:\n{output}")
    print(f"{name}: {wanted}", flush=True)


def check_wheels(folder: Path) -> None:
    started = time.monotonic()
    expertd = install_prebuilt(folder / "prebuilt")
    print(f"pip made the environment in {(seconds := time.monotonic() - started):.0f} s.", flush=True)
    ask("From the wheels", expertd, "serve", STARTER, PATH=str(expertd.parent))

    run(sys.executable, "-m", "venv", tools := folder / "tools")
    run(tools / "bin" / "pip", "install", "--quiet", "auditwheel", "uv")
    expect(
        "auditwheel", f'platform tag: "{PLATFORM}"', tools / "bin" / "auditwheel", "show", wheel_of("expertd")
    )
    places = {"UV_TOOL_DIR": folder / "uv", "UV_TOOL_BIN_DIR": folder / "bin", "PATH": folder / "bin"}
    options = ["--quiet", "--no-cache", "--no-build", "--python", sys.executable, "--find-links", WHEELS]
    run(tools / "bin" / "uv", "tool", "install", *options, wheel_of("expertd"), **places)
    ask("From uv tool install", folder / "bin" / "expertd", "serve", STARTER, PATH=str(folder / "bin"))
    if seconds > LIMIT_SECONDS:
        sys.exit(f"pip took more than {LIMIT_SECONDS} s.")


def check_vulkan(folder: Path) -> None:
    """On the software driver that bench/vulkan-check fetches."""
    toolkit = CACHE / "toolkits" / "vulkan"
    if not (driver := next(toolkit.glob("share/vulkan/icd.d/lvp_icd.*.json"), None)):
        sys.exit("There is no software driver: run bench/vulkan-check once.")
    expertd = install_prebuilt(folder / "prebuilt", "[vulkan]")
    (loader := folder / "loader").mkdir()  # it stands for the system's, and brings no other library along
    (loader / "libvulkan.so.1").symlink_to(toolkit / "lib" / "libvulkan.so.1")
    env = {"LD_LIBRARY_PATH": str(loader), "VK_DRIVER_FILES": str(driver), "GGML_VK_VISIBLE_DEVICES": "0"}
    flags = [
        "--device",
        "Vulkan0",
        "-cmoe",
        "--moe-cache-mib",
        128,
        "-c",
        256,
        "-t",
        1,
        "--hang-seconds",
        3600,
    ]
    ask("From the Vulkan wheel", expertd, "serve", STARTER, *flags, **env)


def check_cuda(folder: Path) -> None:
    """Against NVIDIA's wheels, and the stub of the driver in the toolkit that `make wheels` fetches."""
    if not (stub := next(CACHE.glob("toolkits/cuda/targets/*/lib/stubs/libcuda.so"), None)):
        sys.exit("There is no stub of the driver: run bench/cuda-check once.")
    expertd = install_prebuilt(folder / "prebuilt", "[cuda]")
    (driver := folder / "driver").mkdir()
    (driver / "libcuda.so.1").symlink_to(stub)
    [library] = folder.glob("prebuilt/lib/*/site-packages/expertd/lib/libggml-cuda.so")
    env = {"LD_LIBRARY_PATH": str(driver)}
    needs = subprocess.check_output(["ldd", "-r", library], env=os.environ | env, text=True)
    if "not found" in needs or "undefined symbol" in needs or needs.count("/nvidia/") != 3:
        sys.exit(f"The backend should link against three of NVIDIA's libraries:\n{needs}")
    # Only a backend that has loaded and called the runtime can give this reason.
    expect("From the CUDA wheel", "CUDA driver is a stub library", expertd, "doctor", **env)


def main() -> None:
    checks = {"make": check_make, "pip": check_pip, "wheels": check_wheels}
    checks |= {"vulkan": check_vulkan, "cuda": check_cuda}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=checks, default=list(checks))
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        for way in only:
            checks[way](Path(name))


if __name__ == "__main__":
    main()
