"""The version of a build, for pyproject.toml. Needs only the standard library.

It always has a part after "+", which the public index refuses. So a requirement that names it is met only by
our own wheels, and an installer takes a later commit for an upgrade.
"""

import hashlib
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

RELEASE = "0.1.0"
ROOT = Path(__file__).resolve().parents[2]
SOURCES = ["engine", "server", "tuning", "pyproject.toml"]
BACKEND_WHEELS = ["vulkan", "cuda"]


def version(root: Path = ROOT) -> str:
    """RELEASE+TIME.gCOMMIT, with a digest of the sources where they are not a commit's."""
    if given := os.environ.get("EXPERTD_VERSION"):
        return given
    try:
        commit = _git(root, "log", "-1", "--abbrev=8", "--date=format-local:%Y%m%d%H%M%S", "--format=%cd.g%h")
        edited = _git(root, "status", "--porcelain", *SOURCES)
    except (OSError, subprocess.CalledProcessError):  # no git, or no checkout
        return f"{RELEASE}+{_digest(root)}"
    return f"{RELEASE}+{commit}" + (f".{_digest(root)}" if edited else "")


def dynamic_metadata(_settings: Mapping[str, Any], _project: Mapping[str, Any]) -> dict[str, Any]:
    ours = version()
    extras = {backend: [f"expertd-{backend}=={ours}"] for backend in BACKEND_WHEELS}
    return {"version": ours, "optional-dependencies": extras}


def _git(root: Path, *arguments: str) -> str:
    command = ["git", "-c", "log.showSignature=false", "--no-optional-locks", *arguments]
    env = os.environ | {"TZ": "UTC", "GIT_CEILING_DIRECTORIES": str(root.parent)}
    return subprocess.run(
        command, cwd=root, env=env, capture_output=True, text=True, check=True
    ).stdout.strip()


def _digest(root: Path) -> str:
    paths = sorted(path for name in SOURCES for path in (root / name, *(root / name).rglob("*")))
    contents = (path.read_bytes() for path in paths if path.is_file() and path.suffix != ".pyc")
    return "s" + hashlib.sha256(b"".join(contents)).hexdigest()[:8]


if __name__ == "__main__":
    print(version())
