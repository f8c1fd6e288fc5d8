"""What a user sees of a model that is larger than RAM."""

import subprocess

from bench.harness.servers import expertd, serve
from expertd.engine.protocol.config import GIB, MIB
from expertd.engine.protocol.placement import DiskTier
from expertd.engine.tools.disk_speed import expectations

FLAGS = ("--device", "cpu", "-t", 1, "-c", 512, "--expert-ram", 3)
SAID = "it holds 3 of 12 MiB of experts, and the others are read from disk"


def test_the_log_the_metrics_and_the_status_show_the_disks_part(synthetic):
    with serve(synthetic("tiny"), *FLAGS) as server:
        request = {"prompt": "abcdefghij" * 8, "max_tokens": 16, "ignore_eos": True}
        server.http.post("/v1/completions", json=request).raise_for_status()
        metrics, status = server.metrics(), server.http.get("/status").json()
        assert SAID in server.log()
    for phase in ("decode", "prefill"):
        assert metrics[f'expertd_disk_read_bytes_total{{phase="{phase}"}}'] > MIB
        assert metrics[f'expertd_disk_wait_seconds_total{{phase="{phase}"}}'] > 0
    assert metrics["expertd_expert_ram_bytes"] == metrics["expertd_expert_ram_limit_bytes"] == 3 * MIB
    assert status["disk"] == {"experts": 12 * MIB, "room": 3 * MIB}
    assert status["totals"]["disk_bytes"] == metrics['expertd_disk_read_bytes_total{phase="decode"}']


def test_doctor_measures_the_disk(synthetic):
    report = subprocess.check_output(expertd("doctor", synthetic("tiny"), *FLAGS), text=True)
    assert SAID in report
    assert "\nDisk\n  It reads " in report
    assert "9 MiB of the experts are only on disk" in report


def test_what_to_expect_counts_the_ram_and_the_cache():
    tier = DiskTier(experts=60 * GIB, per_token=2 * GIB, room=25 * GIB, keep_free=GIB)
    said = " ".join(expectations(tier, 5 * GIB, gibs=4))
    assert "30720 MiB" in said
    assert "would wait 250 ms" in said
    assert "at least 7.5 s" in said
    assert "few are read twice" in " ".join(expectations(tier, 35 * GIB, gibs=4))
