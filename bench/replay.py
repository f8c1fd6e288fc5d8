"""Replay's speed, and a tuning job's time and memory, on simulated routing of gpt-oss-120b's size."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.harness.simulation import FINGERPRINT, GPT_OSS_120B, Machine, Router, Simulation
from expertd.engine.protocol.config import CacheSettings
from expertd.engine.tools.replay import total
from expertd.tuning.analysis.answers import analyse
from expertd.tuning.reports.rendering import render_table
from expertd.tuning.reports.report import AnalysisRequest, Report
from expertd.tuning.routing_log.trace import read_trace

SERVING = CacheSettings(12_000, 0.5)
TOKENS = 10_000
RUNS = 3


def write_log(folder: Path, tokens: int) -> None:
    server, router = Simulation(GPT_OSS_120B, Machine(10, 45, step_ms=10)), Router(GPT_OSS_120B)
    server.run(SERVING, router.chat(tokens - 192, prompt=200))
    for probe in (CacheSettings(12_000, 0.0), CacheSettings(12_000, 0.9), CacheSettings(0, 0.5)):
        server.run(probe, router.chat(64))
    server.write(folder)


def job(folder: Path) -> None:
    """In a process of its own, as the server runs it."""
    answer = analyse(AnalysisRequest(folder, FINGERPRINT, SERVING, max_size_mib=20_000), lambda _: None)
    assert isinstance(answer, Report), answer
    peak = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")
    )
    print(json.dumps({"mib": int(peak.split()[1]) / 1024, "tokens": answer.workload.decode_tokens}))


def time_job(folder: Path) -> dict[str, float]:
    started = time.perf_counter()
    found = json.loads(subprocess.check_output([sys.executable, "-m", "bench.replay", "--job", folder]))
    return found | {"seconds": time.perf_counter() - started}


def lookups_per_second(trace: Path, settings: CacheSettings) -> float:
    runs = [total(read_trace(trace), settings) for _ in range(RUNS)]
    return sorted(run.lookups / run.replay_seconds for run in runs)[RUNS // 2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "traces", nargs="*", type=Path, help="MCT1 files to time too, with a fifth of their experts cached"
    )
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        job(args.job)
        return 0

    with tempfile.TemporaryDirectory() as folder:
        short, long = Path(folder, "short"), Path(folder, "long")
        write_log(short, TOKENS)
        write_log(long, 10 * TOKENS)
        rates = {"simulated": lookups_per_second(short, SERVING)}
        one, ten = time_job(short), time_job(long)
    for trace in args.traces:
        size_mib = next(read_trace(trace)).layout.host_bytes // 5 >> 20
        rates[trace.name] = lookups_per_second(trace, CacheSettings(size_mib, 0.5))

    growth = ten["seconds"] / one["seconds"]
    checks = [
        *(
            (f"Replay, {name}", f"{rate / 1e6:.2f} M lookups/s", "1.5 or more", rate >= 1.5e6)
            for name, rate in rates.items()
        ),
        (f"Job over {TOKENS} tokens", f"{one['seconds']:.1f} s", "under 10", one["seconds"] < 10),
        ("Its peak memory", f"{one['mib']:.0f} MiB", "under 200", one["mib"] < 200),
        (
            f"Ten times the log (it reads the last {ten['tokens']} tokens)",
            f"{growth:.1f} times the time",
            "11 at most",
            growth <= 11,
        ),
        ("Its peak memory", f"{ten['mib']:.0f} MiB", "under 200", ten["mib"] < 200),
    ]
    rows = [[name, found, target, "met" if met else "MISSED"] for name, found, target, met in checks]
    print(render_table([["CPU", "Measured", "Target", ""], *rows], markdown=True))
    return 0 if all(met for *_, met in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
