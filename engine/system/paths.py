"""Where expertd keeps things on disk."""

import os
from importlib import metadata
from pathlib import Path


def cache_dir() -> Path:
    """What can be made again: converted models and builds."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "expertd"


def state_dir() -> Path:
    """The default for what cannot: the admin key, routing logs and tuning history."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "expertd"


def library_dir() -> Path:
    """The native libraries. EXPERTD_LIB_DIR points at another build of them."""
    other = os.environ.get("EXPERTD_LIB_DIR")
    return Path(other or str(metadata.distribution("expertd").locate_file("expertd/lib")))


def make_private_folder(path: Path) -> None:
    """Each level that is missing gets mode 0700. `Path.mkdir` gives its mode to the last one alone."""
    try:
        path.mkdir(mode=0o700, exist_ok=True)
    except FileNotFoundError:
        make_private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)


if __name__ == "__main__":
    print(library_dir())
