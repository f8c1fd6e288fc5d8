"""Builds expertd's C++ with a sanitizer and runs tests under it. A report from any process is a failure."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.harness.servers import ROOT
from expertd.engine.system.paths import cache_dir

RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
TESTS = [
    "tests/engine/native/test_job.py",
    "tests/engine/native/test_kernels.py",
    "tests/engine/worker/cache",
    "tests/engine/worker/memory",
    "tests/engine/worker/loading/test_split_modes.py",
    "tests/engine/client/test_cache_owner.py",
    "tests/engine/tools/test_replay.py",
]


def build(sanitizer: str) -> Path:
    libraries = cache_dir() / "sanitize" / sanitizer
    command = [sys.executable, str(ROOT / "engine" / "native" / "build.py"), "--backend=cpu"]
    if subprocess.run([*command, f"--sanitize={sanitizer}", f"--install={libraries}"]).returncode:
        sys.exit(1)  # the build has said why
    return libraries


def compilers_library(name: str) -> str:
    return subprocess.check_output(
        [os.environ.get("CXX", "c++"), f"-print-file-name={name}"], text=True
    ).strip()


def environment(sanitizer: str, reports: Path) -> dict[str, str]:
    # To files, one for each process: the engine is restarted when it dies, so a test can pass over a report.
    log = f"log_path='{reports / sanitizer}'"
    # Python is not instrumented, so it does not load the runtime, nor the C++ library that the runtime wraps.
    preload = {"LD_PRELOAD": " ".join(map(compilers_library, [RUNTIMES[sanitizer], "libstdc++.so"]))}
    if sanitizer == "address":
        # Python frees little at exit. Undefined behaviour is compiled to an illegal instruction.
        return preload | {"ASAN_OPTIONS": f"{log} detect_leaks=0 handle_sigill=1"}
    # The sanitizer cannot see OpenMP's barriers, and would take ggml's kernels to race with each other.
    return preload | {"TSAN_OPTIONS": log, "OMP_THREAD_LIMIT": "1"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sanitizer", choices=RUNTIMES)
    parser.add_argument("pytest", nargs=argparse.REMAINDER, help="pytest's arguments (the cache's tests)")
    args = parser.parse_args()
    libraries = build(args.sanitizer)
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | environment(args.sanitizer, Path(folder)) | {"EXPERTD_LIB_DIR": str(libraries)}
        # pytest collects its testpaths only when the arguments name no test.
        command = [sys.executable, "-m", "pytest", "-o", f"testpaths={' '.join(TESTS)}", *args.pytest]
        status = subprocess.run(command, cwd=ROOT, env=env).returncode
        reports = [path.read_text() for path in sorted(Path(folder).iterdir())]
    if reports:
        sys.exit(
            f"{''.join(reports)}\nThe {args.sanitizer} sanitizer reported in {len(reports)} process(es)."
        )
    sys.exit(status)


if __name__ == "__main__":
    main()
