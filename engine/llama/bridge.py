"""Calls into libexpertd, the C face of what llama.cpp offers only in C++. For child processes alone."""

import ctypes
import json
from collections.abc import Callable
from functools import cache
from typing import Any

from expertd.engine.protocol.errors import UserError
from expertd.engine.system.paths import library_dir


class NativeError(Exception):
    """A C++ exception, with its message."""

    @property
    def brief(self) -> str:
        """One line. A template's error ends with its cause, after a trace."""
        cause = str(self).rpartition("\nError: ")[2].removeprefix("Jinja Exception: ")
        return cause.strip().replace("\n", " ")[:2000]


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library_dir() / "libexpertd.so"))
    except OSError as error:
        raise UserError(f"The engine's libraries do not load ({error}): install expertd again.") from None


@cache
def function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """`expertd_NAME` with plain C types, for the hot path and for bytes."""
    native = _library()[f"expertd_{name}"]
    native.restype, native.argtypes = result, arguments
    return native


def call(name: str, /, *pointers: Any, **request: Any) -> Any:
    """`expertd_NAME(pointers..., request)`, with JSON both ways: see native/bridge/reply.h.

    A dataclass goes as an object of its fields, many times faster than through `asdict`.
    """
    native = function(name, ctypes.c_char_p, *[ctypes.c_void_p] * len(pointers), ctypes.c_char_p)
    reply = json.loads(native(*pointers, json.dumps(request, default=vars).encode()))
    if "error" in reply:
        raise NativeError(reply["error"])
    return reply["value"]


def clock() -> float:
    """Seconds, for timing steps: the steady clock, or the emulated machine's where that skips its waits."""
    return int(function("now_ns", ctypes.c_int64)()) / 1e9
