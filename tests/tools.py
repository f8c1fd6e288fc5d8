"""Other people's programs that tests run. .ci/run installs them."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from expertd.engine.system.paths import cache_dir


def tool(name):
    """Its path. Without it the test is skipped, or in CI fails."""
    folders = [str(cache_dir() / "tools" / "bin"), *os.get_exec_path(), "/usr/sbin"]
    if path := shutil.which(name, path=os.pathsep.join(folders)):
        return path
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return give_up(f"{name} is not installed: .ci/run installs it")


def run(name, *arguments, **options):
    """The output of a tool that must succeed."""
    done = subprocess.run([tool(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def background(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def busy(core, count):
    """The ids of processes that spin on that core until the block ends, or by themselves for a minute."""
    spin = f"import os, signal\nos.sched_setaffinity(0, [{core}])\nsignal.alarm(60)\nwhile True: pass"
    with ExitStack() as stack:
        yield [stack.enter_context(background(sys.executable, "-c", spin)).pid for _ in range(count)]


@contextmanager
def paused(pid):
    """The process does nothing during the block, and then finds all of the block's messages at once."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def engines(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if child.is_running() and "expertd.engine.worker" in child.cmdline()]
