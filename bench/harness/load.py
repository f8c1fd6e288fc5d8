"""Other work beside a stream, and what the stream loses by it."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from bench.harness.servers import Server, wait_until

T = TypeVar("T")
# It ends with its parent, however that ends.
SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: pass"


@contextmanager
def spinning(count: int) -> Iterator[None]:
    """With enough for every core, each keeps to one, or Linux may stack them and leave a core free."""
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        for index in range(count):
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", SPIN], stdout=subprocess.PIPE)
            )
            stack.callback(process.kill)
            if count >= len(cores):
                os.sched_setaffinity(process.pid, {cores[index % len(cores)]})
            process.stdout.readline()
        yield


def longest_gap(server: Server, work: Callable[[], T], **sampling: object) -> tuple[float, T]:
    """The most seconds between two lines of a stream while `work` runs, and what that returned."""
    request = {"prompt": "a", "stream": True, "ignore_eos": True, **sampling}
    longest, working = 0.0, None
    with ThreadPoolExecutor(1) as pool:
        while not (working and working.done()):  # the stream may reach the context's end first
            with server.http.stream("POST", "/v1/completions", json=request) as response:
                next(lines := response.iter_lines())
                working, last = working or pool.submit(work), time.perf_counter()
                while not working.done() and next(lines, None) is not None:
                    longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
    wait_until(lambda: not server.metrics()["expertd_num_requests_running"])
    return longest, working.result()
