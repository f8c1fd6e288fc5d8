"""How long /health and /metrics take while the engine is in a long prefill, on the emulated GPU."""

import statistics
import sys
import time

from bench.harness.report import print_columns, print_row
from bench.harness.servers import serve, wait_until
from bench.synthetic import tiny_model

TARGET_MS = 50
PROBES = 500
CONTEXT = 131072
FLAGS = ("--device", "emulated", "--moe-cache-mib", 2, "-t", 1, "-c", CONTEXT, "--shutdown-seconds", 0)


def main() -> None:
    times: dict[str, list[float]] = {"/health": [], "/metrics": []}
    body = {"prompt": "x" * (CONTEXT - 100), "max_tokens": 1, "stream": True}
    with (
        tiny_model(CONTEXT) as model,
        serve(model, *FLAGS) as server,
        server.http.stream("POST", "/v1/completions", json=body),
    ):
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
    print_columns("During a prefill (emulated GPU)", "Median, ms", "99th percentile, ms", "Target")
    slowest = {path: statistics.quantiles(milliseconds, n=100)[-1] for path, milliseconds in times.items()}
    for path, milliseconds in times.items():
        print_row(f"`{path}`", f"{statistics.median(milliseconds):.1f}", f"{slowest[path]:.1f}", TARGET_MS)
    sys.exit(max(slowest.values()) > TARGET_MS)


if __name__ == "__main__":
    main()
