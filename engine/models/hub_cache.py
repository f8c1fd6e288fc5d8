"""What the Hugging Face cache holds, read one repo at a time. It asks no hub.

Other tools and users share the cache. huggingface_hub's scan stops at any folder that it cannot read, and
drops a whole repo for one broken link or ref. Here such a link or ref counts as absent.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from expertd.engine.models import gguf_names
from expertd.engine.protocol.errors import UserError


@dataclass(frozen=True)
class Snapshot:
    commit: str
    refs: list[str]
    files: dict[str, Path]  # by their paths in the repo

    @property
    def ggufs(self) -> list[str]:
        return gguf_names.ggufs(self.files)


def repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def read_repo(repo: str) -> list[Snapshot]:
    """Raises UserError: an unreadable repo must not pass for an empty one."""
    folder = repo_folder(repo)
    try:
        refs = {
            name: path.read_text(errors="replace").strip() for name, path in _files(folder / "refs").items()
        }
        return [
            Snapshot(path.name, [ref for ref in refs if refs[ref] == path.name], _files(path))
            for path in _children(folder / "snapshots")
        ]
    except OSError as error:
        raise UserError(f"cannot read {error.filename} ({error.strerror}): check its permissions") from None


def repo_names() -> list[str]:
    try:
        names = [path.name for path in _children(Path(constants.HF_HUB_CACHE))]
    except OSError as error:
        raise UserError(f"cannot read the Hugging Face cache ({error}): check HF_HOME") from None
    return [name.removeprefix("models--").replace("--", "/") for name in names if name.startswith("models--")]


def _children(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.exists() else []


def _files(folder: Path) -> dict[str, Path]:
    # Unlike Path.is_file, this passes over a link into a folder that cannot be entered.
    return {str(path.relative_to(folder)): path for path in filter(os.path.isfile, folder.rglob("*"))}
