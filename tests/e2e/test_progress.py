"""What an operator sees of a slow load."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import httpx

from bench.harness.servers import expertd, free_port, wait_until
from tests.tools import background


def test_a_slow_load_shows_on_the_terminal_in_the_log_and_on_the_status_page(synthetic, tmp_path):
    port, log, (screen, terminal) = free_port(), tmp_path / "log", pty.openpty()
    flags = ["--device", "emulated", "--moe-cache-mib", 4, "-c", 256, "-t", 1, "--port", port]
    command = expertd("serve", synthetic("tiny"), *flags, "--state-dir", tmp_path, "--log-file", log)
    env = os.environ | {"EXPERTD_EMULATED_REGISTER_FILE_GIBS": "0.004"}
    with background(*command, stderr=terminal, stdout=subprocess.DEVNULL, env=env):
        os.close(terminal)
        shown = []

        def is_ready():
            with suppress(httpx.TransportError):
                status = httpx.get(f"http://127.0.0.1:{port}/status", trust_env=False, verify=False).json()
                shown.append(status.get("progress"))
                return status["state"] == "ready"

        wait_until(is_ready, poll_seconds=0.1)
        with os.fdopen(screen, "rb", buffering=0) as file:
            printed = file.read(1 << 16).decode()
    under_way = r"Pinning the experts: \d+% of 0\.01 GiB"
    assert shown[-1] is None
    assert any(each and 0 < each["fraction"] < 1 and re.match(under_way, each["text"]) for each in shown)
    assert re.search(rf"\[#+ +\] {under_way}[^\n]*\033\[K\r", printed)
    assert re.search(r"INFO .*Pinning the experts: 0\.01 GiB in [\d.]+ s", log.read_text())
    assert "\033" not in log.read_text()
    assert (tmp_path / "speeds.json").exists()  # so the next load is shorter
