"""llama-cpp-python's bindings, pointed at our libraries. It loads them: for child processes alone."""

import logging
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec, module_from_spec
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.system.paths import library_dir

bridge.call("quiet_common_log")  # and, before the bindings can fail with a traceback, proves that they load
os.environ["LLAMA_CPP_LIB_PATH"] = str(library_dir())
# The package's own __init__ would load its high-level API too, with Jinja, and leave two files open.
if package := find_spec("llama_cpp"):
    sys.modules.setdefault(package.name, module_from_spec(package))

import llama_cpp.llama_cpp as llama  # noqa: E402

__all__ = ["llama"]  # others get the bindings from here

# llama.cpp reports why a call failed only through its log.
recent_errors: deque[str] = deque(maxlen=16)

_log = logging.getLogger("llama.cpp")
_WARN, _ERROR = 3, 4  # ggml_log_level


@contextmanager
def quiet(level: int) -> Iterator[None]:
    """Drops llama.cpp's lines from `level` up, for a caller that reports failures itself."""

    def keep(record: logging.LogRecord) -> bool:
        return record.levelno < level or _log.isEnabledFor(logging.DEBUG)

    _log.addFilter(keep)
    try:
        yield
    finally:
        _log.removeFilter(keep)


def _forward(level: int, text: bytes, _: Any) -> None:
    line = text.decode(errors="replace").strip()
    if level == _ERROR:
        recent_errors.append(line)
    if line.startswith("model has unused tensor"):  # one for each tensor of a head that does not draft
        level = 0
    _log.log({_WARN: logging.WARNING, _ERROR: logging.ERROR}.get(level, logging.DEBUG), "%s", line)


_callback = llama.llama_log_callback(_forward)
llama.llama_log_set(_callback, None)
