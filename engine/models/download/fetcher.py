"""The child process that downloads a model, and converts the starter.

Its argument is a JSON object with those of `fetch`. It prints one line of JSON: a path or an error.
"""

import errno
import json
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from expertd.engine.models.download import hub
from expertd.engine.models.files import STARTER, STARTER_REVISION, starter_path
from expertd.engine.models.selection import Selection
from expertd.engine.models.snapshots import MAIN
from expertd.engine.protocol.errors import UserError


def fetch(
    repo: str,
    revision: str | None = None,
    update: bool = False,
    head_of: str | None = None,
    **selection: str | None,
) -> Path:
    if head_of:
        return hub.fetch_head(repo, Path(head_of), patient=update)
    if repo != STARTER:
        return hub.fetch_gguf(repo, Selection(**selection), revision or MAIN, update)
    from expertd.engine.models.download import (
        conversion,  # loads llama.cpp, which a plain download does not need
    )

    print(f"First use of {STARTER}: fetching it (2.7 GB) and converting it to GGUF", file=sys.stderr)
    conversion.convert(hub.fetch_files(STARTER, STARTER_REVISION, conversion.SOURCE_FILES), starter_path())
    return starter_path()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(repo: str, **wanted: Any) -> None:
    # Stopping at any moment is safe: nothing is published before it is whole.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        reply = {"path": str(fetch(repo, **wanted))}
    except UserError as error:
        reply = {"error": str(error)}
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)  # numpy gives no errno
        fix = "free some space" if is_full else "make the cache writable"
        reply = {"error": f"cannot store {repo} ({error}): {fix}, or move it with XDG_CACHE_HOME and HF_HOME"}
    print(json.dumps(reply), flush=True)
