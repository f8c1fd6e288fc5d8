"""How long a tuning job with `apply` takes while clients keep every core busy, on the emulated GPU.

The emulated link leaves the cores idle at times, so each also runs a process that spins, like a build.
"""

import argparse
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from bench.harness.load import spinning
from bench.harness.servers import Server, serve
from bench.turns.workloads import Client
from expertd.engine.models.files import STARTER
from expertd.tuning.jobs.traffic import PROMPTS

TARGET_SECONDS = 300
BUSY_PERCENT = 95
REPLY_TOKENS = 128
# Far from the best on this machine, so that the job has a change to try.
FLAGS = ("--device", "emulated", "--emulated-link-gibs", 2.5, "--emulated-cpu-gibs", 8, "-c", 4096)
FLAGS += ("--moe-cache-mib", 256, "--moe-cache-cpu-share", 0, "--autotune", "off", "--contention-limit", 1)


def client(server: Server, first: int, done: threading.Event) -> int:
    tokens, turns = 0, itertools.count(first)
    while not done.is_set():
        Client(server).complete(f"{PROMPTS[next(turns) % len(PROMPTS)]}\nAnswer:", REPLY_TOKENS)
        tokens += REPLY_TOKENS
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=STARTER)
    parser.add_argument("--clients", type=int, default=2)
    args = parser.parse_args()
    done = threading.Event()
    with serve(args.model, *FLAGS) as server, ThreadPoolExecutor(args.clients) as pool:
        clients = [pool.submit(client, server, 5 * index, done) for index in range(args.clients)]
        try:
            began = time.monotonic()
            psutil.cpu_percent()
            with spinning(psutil.cpu_count()):
                job = server.tune(2 * TARGET_SECONDS, apply=True, max_size_mib=256)
            seconds, busy = time.monotonic() - began, psutil.cpu_percent()
        finally:
            done.set()
        tokens = sum(each.result() for each in clients)
    outcome = job["change"]["outcome"] if job["change"] else job["error"] or job["stage"]
    print(
        f"Emulated GPU, {args.clients} clients, {tokens} tokens, {psutil.cpu_count()} cores {busy:.0f}% busy."
    )
    print(f"The job: {job['status']} ({outcome}) after {seconds:.0f} s. The target is {TARGET_SECONDS}.")
    sys.exit(job["status"] != "succeeded" or seconds > TARGET_SECONDS or busy < BUSY_PERCENT)


if __name__ == "__main__":
    main()
