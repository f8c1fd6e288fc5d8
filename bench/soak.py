"""Two models on the emulated GPU, under clients, disconnects, tuning jobs, sleeps and kills, all at once.

`main` sees images and is tuned. It is killed only during the warm-up, so that one process shows whether
memory grows. `guest` has visitors for part of each minute, sleeps in between, and is killed throughout.
The clients have two keys, of which `script` also sends bursts, and other processes keep the cores busy.
"""

import argparse
import asyncio
import json
import os
import random
import re
import signal
import statistics
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import psutil

from bench.harness.load import spinning
from bench.harness.report import print_checks
from bench.harness.servers import ADMIN_KEY, Server, expertd, start, wait_until
from bench.harness.soak_clients import HANG_SECONDS, Clients
from bench.synthetic import write_model, write_projector
from expertd.engine.system.logs import MODEL_VARIABLE

PRESETS = """
[*]
device = emulated
moe-cache-mib = 2
t = 1
c = 8192
cache-ram = 16
routing-log-mib = 8

[main]
model = {main}
mmproj = {projector}
load-on-startup = true

[guest]
model = {guest}
sleep-idle-seconds = 5
"""
KEYS = {"person": "key-of-the-person", "script": "key-of-the-script"}
BURST, BURST_SECONDS = 12, 15  # requests at once, and the time until the next burst and reload
ENGINE, TEXT_HELPER = "expertd.engine.worker", "expertd.engine.text.process"
WATCHED = {"front end": None, "text helper": TEXT_HELPER, "engine": ENGINE}  # of `main`
ADMIN: dict[str, Any] = {"headers": {"Authorization": f"Bearer {ADMIN_KEY}"}, "params": {"model": "main"}}
RETUNE_SECONDS = 3
VISIT_SECONDS, ROUND_SECONDS = 35, 60
RUNNING = 4  # requests that one kill can end
MEMORY_SLACK = 1.05
FILES_SLACK = 2

Row = tuple[str, Any, bool]


class Soak:
    def __init__(self, server: Server, http: httpx.AsyncClient, seconds: float) -> None:
        self.server, self.http, self.seconds = server, http, seconds
        self.clients = Clients(http)
        self.changes = self.reloads = 0
        self.kills = Counter[str]()
        self.jobs = Counter[str]()  # by how they ended
        self.faults: list[str] = []
        self.samples: dict[str, list[tuple[float, int]]] = {name: [] for name in WATCHED}  # MiB, files
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def running(self) -> bool:
        return self.elapsed < self.seconds

    async def client(self, number: int, pause: float) -> None:
        rng, key = random.Random(number), list(KEYS.values())[number % len(KEYS)]
        while self.running:
            visits = self.elapsed % ROUND_SECONDS < VISIT_SECONDS and rng.random() < 0.3
            await self.clients.ask("guest" if visits else "main", not visits, key, rng)
            await asyncio.sleep(rng.uniform(0, 2 * pause))

    async def flood(self) -> None:
        rng = random.Random(-1)
        while self.running:
            self.server.process.send_signal(signal.SIGHUP)
            self.reloads += 1
            await asyncio.gather(*(self.clients.ask("main", True, KEYS["script"], rng) for _ in range(BURST)))
            await asyncio.sleep(BURST_SECONDS)

    async def retune(self) -> None:
        rng = random.Random(0)
        while self.running:
            await asyncio.sleep(RETUNE_SECONDS)
            if rng.random() < 0.1:
                response = await self.http.post("/admin/tune", json={"apply": True}, **ADMIN)
                if response.is_success:
                    await self._follow(response.json())
            else:
                change = {"size_mib": rng.choice([0, 1, 2, 3]), "cpu_share": rng.choice([0, 0.3, 0.7, 1])}
                response = await self.http.patch("/admin/cache", json=change, **ADMIN)
                self.changes += response.is_success
            if not response.is_success and response.status_code != 503:  # which a restart explains
                self.faults.append(response.text)

    async def _follow(self, job: dict[str, Any]) -> None:
        kills = self.kills["main"]
        while job["status"] in ("queued", "running"):
            await asyncio.sleep(1)
            job = (await self.http.get(f"/admin/tune/{job['id']}", **ADMIN)).json()
        if job["status"] == "succeeded":
            self.jobs[job["change"]["outcome"]] += 1
        elif self.kills["main"] > kills:
            self.jobs["killed"] += 1
        else:
            self.faults.append(f"a job ended with: {job['error']}")

    async def kill(self, model: str, times: int, within_seconds: float) -> None:
        for left in range(times, 0, -1):
            await asyncio.sleep((within_seconds - self.elapsed) / (left + 1))
            with suppress(TimeoutError):
                # Just after an answer, since an engine that dies as it loads is a model that cannot load.
                async with asyncio.timeout(self.seconds - self.elapsed):
                    await self.clients.next_answer(model)
                self._process(ENGINE, model).kill()
                self.kills[model] += 1

    async def watch(self) -> None:
        before: dict[str, float] = {}
        while self.running:
            await asyncio.sleep(min(5, self.seconds / 60))
            now = await asyncio.to_thread(self.server.metrics)
            self.faults += [f"{name} fell" for name, value in before.items() if now.get(name, 0) < value]
            # The engine's series of a model that sleeps leave with it.
            before = {name: value for name, value in now.items() if "_total" in name and "guest" not in name}
            for name, module in WATCHED.items():
                with suppress(psutil.Error, LookupError):  # between two lives
                    process = self._process(module, "main")
                    sockets = len(process.net_connections())  # clients come and go: these are checked at rest
                    self.samples[name].append(
                        (process.memory_info().rss / 2**20, process.num_fds() - sockets)
                    )

    def _process(self, module: str | None, model: str) -> psutil.Process:
        front = psutil.Process(self.server.process.pid)
        if not module:
            return front
        for child in front.children():
            with suppress(psutil.Error):
                if module in child.cmdline() and child.environ().get(MODEL_VARIABLE) == model:
                    return child
        raise LookupError(f"{model} has no {module}")


async def run(server: Server, args: argparse.Namespace) -> Soak:
    limits = httpx.Limits(keepalive_expiry=2)  # below the server's, which would race with a new request
    async with httpx.AsyncClient(base_url=server.url, timeout=None, limits=limits, trust_env=False) as http:
        soak = Soak(server, http, args.minutes * 60)
        async with asyncio.timeout(soak.seconds + 2 * HANG_SECONDS):
            await asyncio.gather(
                *(soak.client(number, args.pause) for number in range(args.clients)),
                soak.kill("main", args.kills // 2, soak.seconds / 5),
                soak.kill("guest", args.kills - args.kills // 2, soak.seconds),
                soak.flood(),
                soak.retune(),
                soak.watch(),
            )
    return soak


def judge(soak: Soak) -> list[Row]:
    server, clients, outcomes = soak.server, soak.clients, soak.clients.outcomes
    wait_until(lambda: server.admin.get("/health").is_success)  # on the connection that reads the metrics
    time.sleep(1)  # for the last disconnects to be noticed
    metrics = server.metrics()
    log = [json.loads(line) for line in server.log().splitlines()]
    ends = Counter(line["request_id"] for line in log if "request_id" in line)
    unlogged = sum(ends[request_id] != 1 for request_id in {*clients.ids, *ends})
    odd = {name: count for name, count in outcomes.items() if re.match("hung|broken", name)}
    stuck = sum(value for name, value in metrics.items() if re.search("requests_(running|waiting)", name))
    sockets = len(psutil.Process(server.process.pid).net_connections())
    tracebacks = sum("traceback" in line for line in log)
    restarts = metrics['expertd_engine_restarts_total{model_name="main"}']
    wakes = metrics['expertd_model_loads_total{model_name="guest"}'] - 1
    kinds = [clients.answered[kind] for kind in ("guest", "image", "long")]
    logged = Counter(line.get("key") for line in log if "request_id" in line)
    series = 'expertd_key_requests_total{{key="{}"'.format
    counted = {key: sum(v for name, v in metrics.items() if name.startswith(series(key))) for key in KEYS}
    reloads = sum(line["message"].startswith("Read the keys again") for line in log)
    return [
        ("Requests sent", clients.sent, ends.total() <= clients.sent),
        ("Answered in full", outcomes["answered"], outcomes["answered"] > 0),
        ("Of those: by `guest`, with an image, with a long prompt", ", ".join(map(str, kinds)), all(kinds)),
        (
            "Ended by a kill, with an error",
            outcomes["killed"],
            outcomes["killed"] <= RUNNING * soak.kills.total(),
        ),
        ("Left by their client", outcomes["left"], outcomes["left"] > 0),
        ("Hung, broken off, or ended twice", odd or 0, not odd),
        ("Holding another's text, id or model", outcomes["foreign"], not outcomes["foreign"]),
        ("Without exactly one log line", unlogged, not unlogged),
        ("By key, in the log as in the metrics", dict(logged), logged == counted and all(counted.values())),
        ("Reloads of the keys and presets", reloads, reloads == soak.reloads),
        ("Still in an engine at the end", f"{stuck:g}", not stuck),
        ("Sockets at the end: the listener and this probe", sockets, sockets <= 2),
        ("Cache changes", soak.changes, soak.changes > 0),
        ("Tuning jobs, by their end", dict(soak.jobs), soak.jobs.total() > soak.jobs["killed"]),
        ("Wakes from sleep", f"{wakes:g}", wakes > 0),
        ("Kills; restarts of `main`", f"{dict(soak.kills)}; {restarts:g}", restarts == soak.kills["main"]),
        (
            "Failed jobs, refused changes, counters that fell",
            list(dict.fromkeys(soak.faults))[:5] or 0,
            not soak.faults,
        ),
        ("Tracebacks", tracebacks, not tracebacks),
        *(growth(name, samples) for name, samples in soak.samples.items()),
    ]


def growth(name: str, samples: list[tuple[float, int]]) -> Row:
    quarter = len(samples) // 4  # the first is warm-up
    (mib, files), (last_mib, last_files) = (
        map(statistics.median, zip(*part, strict=True))
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    figure = f"{mib:.1f} to {last_mib:.1f} MiB, {files:g} to {last_files:g} files"
    flat = last_mib <= mib * MEMORY_SLACK and last_files <= files + FILES_SLACK
    return f"The {name}, second quarter to last", figure, flat


def write_presets(folder: Path) -> Path:
    text = PRESETS.format(
        main=write_model(folder / "main.gguf", "tiny"),
        projector=write_projector(folder / "mmproj.gguf", "tiny"),
        guest=write_model(folder / "guest.gguf", "tiny-swa"),
    )
    (presets := folder / "presets.ini").write_text(text)
    return presets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--pause", type=float, default=3, help="a client's mean seconds between requests")
    parser.add_argument("--busy", type=int, default=len(os.sched_getaffinity(0)), help="spinning processes")
    parser.add_argument("--keep-log", type=Path, help="where to save the server's log")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        command = expertd("serve", "--models-preset", write_presets(Path(folder)), "--log-json")
        (keys := Path(folder, "keys.txt")).write_text(
            "".join(f"{key} # {name}\n" for name, key in KEYS.items())
        )
        command += ["--api-key-file", str(keys)]
        command += ["--contention-limit", "1"]  # or the clients' own load would stop every trial
        with start(*command, env={"HF_HUB_CACHE": folder}) as server, spinning(args.busy):
            try:
                rows = judge(asyncio.run(run(server, args)))
            finally:
                if args.keep_log:
                    args.keep_log.write_text(server.log())
    title = f"{args.minutes:g} minutes, {args.clients} clients, {args.busy} busy processes (emulated GPU)"
    print_checks((title, "Result", "Met"), rows)


if __name__ == "__main__":
    main()
