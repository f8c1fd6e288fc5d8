"""The tuner's pick against a measured sweep, on emulated machines with the starter model."""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.harness.servers import NO_DRAFTS, Server, build_peer, serve
from bench.prediction import switch, tune
from expertd.engine.models.files import STARTER, resolve
from expertd.engine.protocol.config import CacheSettings
from expertd.tuning.reports.rendering import render_table
from expertd.tuning.reports.report import Report

MACHINES = {"slow-link": (2.5, 8), "balanced": (2, 2), "slow-cpu": (5, 0.7)}  # link and CPU, in GiB/s
SIZES = (192, 256)
SHARES = (0.0, 0.5, 0.8, 0.95)
START = CacheSettings(max(SIZES), 0.0)
TOKENS = 100  # for each measurement, over all streams
TICKETS = itertools.count(100)  # one opens each prompt, so that no prompt is skipped as a known prefix
FLAGS = ("-t", 1, "-c", 2048)

SEEN = (
    "How does a refrigerator move heat out of its cabinet?",
    "Write a Python class for a queue with a size limit.",
    "What should I consider before adopting an older dog?",
    "Summarise the causes of the French Revolution.",
    "Tell a story about a baker who cannot smell.",
)
UNSEEN = (
    "Explain how glaciers carve valleys and lakes.",
    "How should I prepare for my first job interview?",
    "Write a JavaScript function that debounces calls.",
    "Why did the Silk Road matter to medieval cities?",
)


@dataclass(frozen=True)
class Pick:
    tuner: str
    settings: CacheSettings | None  # None: it gave up
    predicted: float | None
    seconds: float
    restarts: int


def chat(server: Server, prompts: Sequence[str], streams: int) -> tuple[int, float]:
    """Generated tokens and seconds by the client's clock, prefill included."""

    def ask(index: int, prompt: str) -> int:
        messages = [
            {"role": "system", "content": f"Ticket {next(TICKETS)}."},
            {"role": "user", "content": prompt},
        ]
        options = {"temperature": 0.8, "seed": index, "ignore_eos": True}
        request = {"messages": messages, "max_tokens": TOKENS // streams} | options
        return int(server.post("/v1/chat/completions", request)["usage"]["completion_tokens"])

    started = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        tokens = sum(pool.map(ask, range(len(prompts)), prompts))
    return tokens, time.perf_counter() - started


def tune_ours(server: Server) -> tuple[Pick, Report]:
    started = time.perf_counter()
    report = tune(server, max_size_mib=max(SIZES))
    best, restarts = report.recommendation, int(server.metrics()["expertd_engine_restarts_total"])
    seconds = time.perf_counter() - started
    return Pick("expertd", best.settings, best.tokens_per_second, seconds, restarts), report


def tune_upstream(model: Path, machine: dict[str, str]) -> Pick:
    """Its prediction is for decode alone. It starts the server anew for each of its runs."""
    llama_server = build_peer()
    script = llama_server.parents[2] / "llama.cpp" / "scripts" / "moe-cache-tune.py"
    command = [llama_server, "-m", model, "-dev", "Emulated0", "-ngl", 99, "-cmoe", "--no-repack"]
    command += ["-t", 1, "-c", 4096]
    env = os.environ | machine | {"GGML_BACKEND_PATH": str(llama_server.with_name("libggml-emulated.so"))}
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        words = [sys.executable, script, "--max-mib", max(SIZES), "--out", out, "--", *command]
        text = subprocess.run(
            list(map(str, words)), env=env, stdout=subprocess.PIPE, text=True, check=False
        ).stdout
        restarts = len(list(Path(out).glob("run-*.log")))
    print(text, file=sys.stderr)
    found = re.search(r"--moe-cache-mib (\d+) --moe-cache-cpu-share ([\d.]+) \(([\d.]+) t/s", text)
    settings, predicted = (
        (CacheSettings(int(found[1]), float(found[2])), float(found[3])) if found else (None, None)
    )
    return Pick("upstream", settings, predicted, time.perf_counter() - started, restarts)


def sweep(server: Server, points: list[CacheSettings], streams: int) -> dict[CacheSettings, float]:
    """Every point answers the same prompts, forwards and then backwards, so that a drift favours none."""
    totals = dict.fromkeys(points, (0, 0.0))
    chat(server, UNSEEN[:streams], streams)  # else only the first point would meet them cold
    for settings in points + points[::-1]:
        switch(server, settings)
        tokens, seconds = chat(server, UNSEEN[:streams], streams)
        totals[settings] = (totals[settings][0] + tokens, totals[settings][1] + seconds)
    return {settings: tokens / seconds for settings, (tokens, seconds) in totals.items()}


def check(machine: str, args: argparse.Namespace) -> bool:
    (link, cpu), model, streams = MACHINES[machine], resolve(STARTER).paths[0], args.streams
    env = {"EXPERTD_EMULATED_LINK_GIBS": str(link), "EXPERTD_EMULATED_CPU_GIBS": str(cpu)}
    others = [tune_upstream(model, env)] if args.upstream else []
    flags = [*FLAGS, "--device", "emulated", "--emulated-link-gibs", link, "--emulated-cpu-gibs", cpu]
    flags += [
        "--moe-cache-mib",
        START.size_mib,
        "--moe-cache-cpu-share",
        START.cpu_share,
        "--autotune",
        "off",
    ]
    flags += NO_DRAFTS  # as under upstream's tuner
    with serve(model, *flags, *(["--state-dir", args.keep / machine] if args.keep else [])) as server:
        chat(server, SEEN * streams, streams)
        ours, report = tune_ours(server)
        fresh = {}
        for pick in (ours, *others):
            if pick.settings:
                switch(server, pick.settings)
                tokens, seconds = chat(server, UNSEEN * streams, streams)
                fresh[pick] = tokens / seconds
        grid = [CacheSettings(0, 0.0), *(CacheSettings(size, share) for size in SIZES for share in SHARES)]
        measured = sweep(server, list(dict.fromkeys([*grid, *(pick.settings for pick in fresh)])), streams)

    best = max(measured.values())
    predicted = {prediction.settings: f"{prediction.tokens_per_second:.1f}" for prediction in report.table}
    points = [[str(point), f"{speed:.1f}", predicted.get(point, "")] for point, speed in measured.items()]
    picks = [["Tuner", "Pick", "Of the best point", "Predicted t/s", "Measured t/s", "Took, s", "Restarts"]]
    for pick in (ours, *others):
        result = ["gave up", "", "", ""]
        if pick.settings:
            speeds = [f"{pick.predicted:.1f}", f"{fresh[pick]:.1f}"]
            result = [str(pick.settings), f"{measured[pick.settings] / best:.1%}", *speeds]
        picks.append([pick.tuner, *result, f"{pick.seconds:.0f}", str(pick.restarts)])
    met = measured[ours.settings] >= 0.95 * best and abs(ours.predicted / fresh[ours] - 1) <= 0.1
    print(f"### Emulated GPU, {machine}: link {link} GiB/s, CPU {cpu} GiB/s, streams: {streams}\n")
    print(render_table([["Sweep", "Measured t/s", "Predicted t/s"], *points], markdown=True), end="\n\n")
    print(render_table(picks, markdown=True), end="\n\n")
    print(
        f"Within 5% of the best point, and predicted within 10%: {'met' if met else 'MISSED'}.\n", flush=True
    )
    print(report.render(), file=sys.stderr)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machine", choices=MACHINES, action="append", help="by default, all three")
    parser.add_argument("--streams", type=int, choices=(1, 2, 4), default=1)
    parser.add_argument("--upstream", action="store_true", help="run llama.cpp's tuner too, for 9,216 tokens")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="a new folder to leave the routing logs in"
    )
    args = parser.parse_args()
    results = [check(machine, args) for machine in args.machine or MACHINES]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
