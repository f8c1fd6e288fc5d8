"""Remembers the results of the speed tests, for as long as the machine and its software stay the same."""

import hashlib
import json
import math
import os
import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from expertd.engine.system import host
from expertd.engine.system.files import write_whole
from expertd.engine.system.paths import make_private_folder

VERSION = 1
KEPT = 3  # results of each test. The best counts, since other programs can only slow a test down.
TRIAL_SECONDS = 3600  # before a test is repeated, until it has that many results
REPEAT_SECONDS = 24 * 3600  # from then on
FORGET_SECONDS = 30 * 24 * 3600

_VARIABLES = ("EXPERTD_EMULATED_", "GGML_", "CUDA_", "HIP_", "ROCR_")


class Result(NamedTuple):
    time: float
    gibs: float


def remembered(path: Path | None, test: object, measure: Callable[[], float]) -> float:
    """`test` is all that sets this one apart from others on the machine. A result of 0 is not kept."""
    if not path:
        return measure()
    key, now = hashlib.sha256(repr((_machine(), test)).encode()).hexdigest()[:16], time.time()
    tests = _read(path, now)
    results = tests.get(key, [])
    if not results or now - results[-1].time > (TRIAL_SECONDS if len(results) < KEPT else REPEAT_SECONDS):
        if not (gibs := measure()):
            return gibs
        tests[key] = results = [*results, Result(now, gibs)][-KEPT:]
        with suppress(OSError):  # the front end has warned of a state folder that cannot be written
            make_private_folder(path.parent)
            write_whole(path, json.dumps({"version": VERSION, "tests": tests}).encode())
    return max(result.gibs for result in results)


def _read(path: Path, now: float) -> dict[str, list[Result]]:
    """Empty for a file that is damaged, or of another version: the tests take under a second."""

    def counts(result: Result) -> bool:
        return 0 <= now - result.time < FORGET_SECONDS and 0 < result.gibs < math.inf

    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        if (stored := json.loads(path.read_bytes()))["version"] == VERSION:
            tests = {key: [*filter(counts, map(Result._make, rows))] for key, rows in stored["tests"].items()}
            return {key: results for key, results in tests.items() if results}
    return {}


@cache
def _machine() -> object:
    """The loaded libraries stand for the build and for the driver, whatever the backend."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    libraries = []
    for name in sorted(set(re.findall(r" (/.*/lib[^/]*\.so[.\d]*)$", maps, re.MULTILINE))):
        with suppress(OSError):
            status = Path(name).stat()
            libraries.append((name, status.st_size, status.st_mtime_ns))
    processors = set(
        re.findall(r"^(?:model name|CPU part).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    )
    variables = sorted(each for each in os.environ.items() if each[0].startswith(_VARIABLES))
    return libraries, platform.release(), sorted(processors), host.cpus(), variables
