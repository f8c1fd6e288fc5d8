"""A server on its default limit, beside processes that want its only core."""

import os

from bench.harness.servers import serve, wait_until
from expertd.engine.protocol.config import CONTENTION_LIMIT
from expertd.engine.protocol.routing import Step
from expertd.tuning.routing_log.trace import read_trace
from tests.tools import busy, engines

FLAGS = ("--device", "emulated", "-t", 1, "-c", 1024, "--moe-cache-mib", 4, "--autotune", "off")
REQUEST = {"prompt": "Hi", "max_tokens": 32, "ignore_eos": True}


def test_the_metrics_the_status_and_the_log_tell_of_busy_programs_across_a_restart(synthetic, tmp_path):
    core = min(os.sched_getaffinity(0))
    with serve(synthetic("tiny"), *FLAGS, "--state-dir", tmp_path) as server:

        def idle():
            metrics = server.metrics()
            return metrics["expertd_engine_core_wait_ratio"] == metrics["expertd_cpu_contended"] == 0

        def contended():
            server.http.post("/v1/completions", json=REQUEST).raise_for_status()
            cpu, metrics = server.http.get("/status").json()["cpu"], server.metrics()
            waits = cpu["core_wait"], metrics["expertd_engine_core_wait_ratio"]
            return cpu["contended"] and metrics["expertd_cpu_contended"] and min(waits) > CONTENTION_LIMIT

        engines(server)[0].kill()
        wait_until(lambda: server.metrics()["expertd_engine_restarts_total"] and server.healthy())
        wait_until(idle)
        engines(server)[0].cpu_affinity([core])
        with busy(core, 3):
            wait_until(contended)
            server.http.post("/v1/completions", json=REQUEST).raise_for_status()
        wait_until(idle)
        assert server.http.get("/status").json()["cpu"] == {"core_wait": 0, "contended": False}
    waits = [
        step.core_wait for step in read_trace(next(tmp_path.glob("*/routing"))) if isinstance(step, Step)
    ]
    assert max(waits) > CONTENTION_LIMIT
