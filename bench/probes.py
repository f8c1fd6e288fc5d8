"""How long /health and /metrics take while the engine is in a long prefill, on the emulated GPU."""

import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from bench.harness.servers import serve, wait_until
from bench.synthetic import SHAPES, write_model

TARGET_MS = 50
PROBES = 500
CONTEXT = 131072
FLAGS = ("--device", "emulated", "--moe-cache-mib", 2, "-t", 1, "-c", CONTEXT, "--shutdown-seconds", 0)


def main() -> None:
    times: dict[str, list[float]] = {"/health": [], "/metrics": []}
    body = {"prompt": "x" * (CONTEXT - 100), "max_tokens": 1, "stream": True}
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "tiny.gguf"), replace(SHAPES["tiny"], context=CONTEXT))
        with serve(model, *FLAGS) as server, server.http.stream("POST", "/v1/completions", json=body):
            wait_until(lambda: server.metrics()["expertd_num_requests_running"])
            for _ in range(PROBES):
                for path, milliseconds in times.items():
                    time.sleep(0.005)
                    began = time.perf_counter()
                    server.http.get(path).raise_for_status()
                    milliseconds.append(1000 * (time.perf_counter() - began))
            after = server.metrics()
    if after["expertd_generation_tokens_total"] or not after["expertd_num_requests_running"]:
        sys.exit("The prefill ended before the probes did, so they measured nothing.")
    slowest = {path: statistics.quantiles(milliseconds, n=100)[-1] for path, milliseconds in times.items()}
    print(
        "| During a prefill (emulated GPU) | Median, ms | 99th percentile, ms | Target |\n|---|---|---|---|"
    )
    for path, milliseconds in times.items():
        print(f"| `{path}` | {statistics.median(milliseconds):.1f} | {slowest[path]:.1f} | {TARGET_MS} |")
    sys.exit(max(slowest.values()) > TARGET_MS)


if __name__ == "__main__":
    main()
