"""The chat templates that come with llama.cpp's source."""

import json
from pathlib import Path

from expertd.engine.system.paths import cache_dir, library_dir


def template_names() -> list[str]:
    """Those for speech and music are left out: they refuse any conversation, even one word."""
    return sorted(path.stem for path in _folder().glob("*.jinja") if not path.stem.endswith("-tts"))


def template_path(name: str) -> Path:
    return _folder() / f"{name}.jinja"


def _folder() -> Path:
    backend: str = json.loads((library_dir() / "build.json").read_text())["backend"]
    return cache_dir() / "build" / backend / "llama.cpp/models/templates"
