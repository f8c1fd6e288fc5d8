"""Turns llama.cpp's reason for a failure into one line with its fix. For child processes alone."""

import ctypes
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from expertd.engine.llama import bridge
from expertd.engine.llama.library import recent_errors
from expertd.engine.protocol.errors import UserError
from expertd.engine.system import logs
from expertd.engine.system.cards import UPGRADE_DRIVER
from expertd.engine.system.parent import Parent

CHECK_THE_DRIVER = "check the GPU's driver, or use --device cpu"

# What to do about a failure, by the words in llama.cpp's or the driver's message. The first match wins.
_FIXES = {
    "no kernel image|invalid device function": (
        "this build has no code for the card, so install expertd again on this machine"
    ),
    "driver version is insufficient|unsupported toolchain|not supported in the installed CUDA driver": (
        f"upgrade the GPU's driver ({UPGRADE_DRIVER}), or install expertd again with an older toolkit"
    ),
    r"libcuda\.so\S* cannot open": "install NVIDIA's driver, or start the container with --gpus all",
    r"libvulkan\.so\S* cannot open": "run `sudo apt install libvulkan1 mesa-vulkan-drivers`",
    "cannot open shared object": "install that library, or add its folder to LD_LIBRARY_PATH",
    "busy or unavailable": "stop the program that holds the card, or choose another with --device",
    "unknown model architecture": "this version of llama.cpp does not know it, so upgrade expertd",
    "alloc|out of memory|OutOf(Device|Host)Memory": "free some memory, raise --fit-target or lower -c",
    "(CUDA|ROCm) error|vk::": CHECK_THE_DRIVER,
    "flash_attn|cache type|V cache|K cache": "change -ctk, -ctv or -fa",
    "ctx_other": "it is a head that drafts for another model, so give it with -md",
    "n_seq_max": "lower -np",
    "MoE cache": "change --moe-cache-mib or leave it out",
}


def explain(what: str, cause: str, otherwise: str) -> UserError:
    """`otherwise` is the fix for a cause that is not known."""
    fix = next((fix for words, fix in _FIXES.items() if re.search(words, cause)), otherwise)
    return UserError(f"{what} ({' '.join(cause.split())}): {fix}.")


def take_errors(*more: str) -> str:
    """What llama.cpp has logged as errors, then `more`. A driver's reason is not always the first line."""
    lines = dict.fromkeys([*recent_errors, *more])
    recent_errors.clear()
    return re.sub(r"\S*/(?=[\w.-]+:\d+)", "", "; ".join(lines))  # the folders of its source files


@contextmanager
def aborts_reported(advice: str = "") -> Iterator[None]:
    """Inside it, an abort in llama.cpp ends the process as a UserError would. CUDA aborts on any error."""
    swap = bridge.function("set_abort_callback", ctypes.c_void_p, ctypes.c_void_p)
    callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(partial(_report_abort, advice))
    previous = swap(callback)
    try:
        yield
    finally:
        swap(previous)


def _report_abort(advice: str, message: bytes) -> None:
    """It may run on any thread, and no exception can leave it."""
    cause = take_errors(message.decode(errors="replace"))
    error = explain("llama.cpp aborted", cause, f"try other flags, {CHECK_THE_DRIVER}")
    error = UserError(f"{error} {advice}".strip())
    if Parent.current:
        Parent.current.send(error)
    elif logs.is_json():
        logging.critical("%s", error)
    else:
        print(f"expertd: error: {error}", file=sys.stderr, flush=True)
    os._exit(1)
