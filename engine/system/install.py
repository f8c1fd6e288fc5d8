"""What is installed, and the commands that add to it."""

import json
import os
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from expertd.engine.protocol.errors import UserError
from expertd.engine.system import cards
from expertd.engine.system.paths import library_dir

GPU_BACKENDS = {"cuda": "CUDA", "hip": "ROCm", "vulkan": "Vulkan"}  # the library's name, and its registry's


def backend_library(backend: str) -> Path:
    return library_dir() / f"libggml-{backend}.so"


def gpu_backends() -> list[str]:
    """Those that were built with expertd, or that a wheel of their own has put beside it."""
    return [backend for backend in GPU_BACKENDS if backend_library(backend).exists()]


def default_gpus() -> str:
    """The names that `--device auto` stands for. Asked in a child, so that the caller holds no GPU memory."""
    command = [sys.executable, "-P", "-m", "expertd.engine.worker.loading.devices"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.strip()


def check_backend_wheels() -> None:
    """A backend shares ggml's structures with the other libraries, and nothing else would notice a change."""
    if os.environ.get("EXPERTD_LIB_DIR"):
        return
    ours = metadata.version("expertd")
    for backend in gpu_backends():
        for wheel in metadata.distributions(name=f"expertd-{backend}"):
            if wheel.version != ours:
                fix = command_for(backend)
                if not _is_prebuilt():
                    fix = f"{_pip('uninstall', wheel.name)} && {fix}"
                raise UserError(
                    f"{wheel.name} is version {wheel.version}, but expertd is {ours}: run `{fix}`."
                )


def unused_gpu(backends: list[str], root: Path = Path("/")) -> str | None:
    """The warning for when these backends have found no GPU, if a driver shows that there is one."""
    if not (maker := cards.maker(root)):
        return None
    suitable = {"NVIDIA": ["cuda", "vulkan"], "AMD": ["vulkan", "hip"], "Intel": ["vulkan"]}[maker]
    if present := [backend for backend in suitable if backend in backends]:
        cause = (
            f"the {present[0]} backend does not see it. Check that the driver works and no variable hides it."
        )
    else:
        cause = f"no backend for it is installed. Run `{command_for(suitable[0])}`."
    return f"THE {maker.upper()} GPU IS NOT USED: {cause}"


def command_for(backend: str) -> str:
    """It adds the backend to this very install, from where that came."""
    expertd = metadata.distribution("expertd")
    origin = json.loads(expertd.read_text("direct_url.json") or "{}")
    url = origin.get("url", "")
    path = unquote(urlsplit(url).path) if url.startswith("file:") else None
    if _is_prebuilt():
        folder = str(Path(path).parent) if path else url.rpartition("/")[0] or "FOLDER_OF_THE_WHEELS"
        return _pip("install", "--find-links", folder, f"expertd-{backend}=={expertd.version}")
    if vcs := origin.get("vcs_info"):
        source = [f"{vcs['vcs']}+{url}@{vcs['commit_id']}"]
    elif "dir_info" in origin:
        source = ["--editable"] * origin["dir_info"].get("editable", False) + [path or url]
    else:
        source = ["PATH_OF_THE_CHECKOUT"]
    again = _pip("install", "--force-reinstall", "--no-deps", "--no-cache-dir", *source)
    return f"EXPERTD_BACKEND={backend} {again}"


def _is_prebuilt() -> bool:
    return "manylinux" in (metadata.distribution("expertd").read_text("WHEEL") or "")


def _pip(verb: str, *arguments: str) -> str:
    """uv puts no pip into the environments that it makes."""
    if (metadata.distribution("expertd").read_text("INSTALLER") or "").strip() == "uv":
        return shlex.join(["uv", "pip", verb, "--python", sys.executable, *arguments])
    return shlex.join([sys.executable, "-m", "pip", verb, *arguments])
