"""Whether the engine's measurements are true, and what taking them costs. Starter model, emulated GPU."""

import sys

from bench.harness.report import print_columns, print_row
from bench.harness.rig import TEXT
from bench.harness.servers import serve
from expertd.engine.models.files import STARTER
from expertd.engine.protocol.config import GIB

CASES = ((0.5, 0.5), (2, 0), (2, 0.25), (2, 0.5), (2, 1), (8, 0.5))  # link in GiB/s, share
TOKENS = 128
SAMPLE_EVERY = 61  # as in native/cache/context/meter.cpp


def measure(link_gibs: float, share: float) -> tuple[dict[str, float], float]:
    """What the metrics gained over one reply on a full cache, and the seconds of its steps."""
    flags = ("--emulated-link-gibs", link_gibs, "--moe-cache-mib", 256, "--moe-cache-cpu-share", share)
    with serve(STARTER, "--device", "emulated", "-c", 1024, "--autotune", "off", *flags) as server:
        request = {"ignore_eos": True, "seed": 1}
        server.http.post("/v1/completions", json=request | {"prompt": TEXT, "max_tokens": 16})
        before = server.metrics()
        reply = server.http.post("/v1/completions", json=request | {"prompt": "Once", "max_tokens": TOKENS})
        gained = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    return gained, reply.json()["timings"]["predicted_ms"] / 1000


def main() -> None:
    print_columns("Link, GiB/s", "Share", "Measured, GiB/s", "CPU share, ms/token", "Meter", "Lost overlap")
    good, share_seconds = True, []
    for link, share in CASES:
        gained, seconds = measure(link, share)
        timed, on_cpu = (
            gained["expertd_upload_timed_seconds_total"],
            gained["expertd_cpu_share_seconds_total"],
        )
        speed = gained["expertd_upload_timed_bytes_total"] / timed / GIB if timed else None
        meter = gained["expertd_measuring_seconds_total"] / seconds
        # In a timed lookup, the CPU's part waits for the uploads instead of running beside them.
        overlap = min(timed, on_cpu / SAMPLE_EVERY) / seconds
        cells = f"{on_cpu / TOKENS * 1000:.1f}", f"{meter:.2%}", f"{overlap:.2%}"
        print_row(link, share, f"{speed:.2f}" if speed else "no uploads", *cells)
        good &= meter + overlap < 0.01 and (share == 1 or abs((speed or 0) / link - 1) <= 0.1)
        share_seconds += [on_cpu] if link == 2 else []
    sys.exit(not (good and share_seconds[0] == 0 and share_seconds == sorted(set(share_seconds))))


if __name__ == "__main__":
    main()
