"""The server's life as an operator sees it: start, sleep, logs, a bad disk and the end."""

import json
import resource
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from bench.harness.servers import expertd, serve, wait_until
from bench.synthetic import write_model
from tests.chats import user
from tests.tools import engines, paused

CPU = ("--device", "cpu", "-t", "1")
EMULATED = ("--device", "emulated", "-t", "1", "-c", "512", "--moe-cache-mib", "2")
HI = {"prompt": "Hi", "max_tokens": 4, "temperature": 0}
LONG = {"prompt": "Hi", "stream": True, "ignore_eos": True}


def complete(server):
    return server.http.post("/v1/completions", json=HI).raise_for_status().json()["choices"][0]["text"]


def failed_start(tmp_path, *arguments):
    command = expertd("serve", *CPU, "--port", 0, "--state-dir", tmp_path / "state", *arguments)
    run = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (run.returncode, run.stdout) == (1, "")
    return run.stderr.splitlines()


def test_it_goes_to_sleep_while_scraped_and_wakes_with_its_settings(synthetic):
    flags = ("--sleep-idle-seconds", 1, "--autotune", "apply", "--autotune-interval", 0.2)
    with serve(synthetic("tiny"), *EMULATED, *flags) as server:

        def asleep():
            for path in ("/health", "/admin/cache", "/admin/tune", "/v1/models"):
                server.admin.get(path).raise_for_status()
            is_sleeping = server.http.get("/props").json()["is_sleeping"]
            return (
                is_sleeping and server.metrics()["expertd_engine_asleep"] and not server.metrics()[resident]
            )

        resident = "expertd_engine_resident_memory_bytes"
        wait_until(asleep)
        assert server.admin.patch("/admin/cache", json={"size_mib": 3, "cpu_share": 0.25}).status_code == 200
        text = complete(server)
        wait_until(asleep)
        assert all(asleep() for _ in range(20))
        assert (engines(server), server.http.get("/health").json()) == ([], {"status": "sleeping"})
        before = server.metrics()

        assert complete(server) == text
        cache, after = server.admin.get("/admin/cache").json(), server.metrics()
        assert (cache["size_mib"], cache["cpu_share"]) == (3, 0.25)
        assert after["expertd_cache_hits_total"] > before["expertd_cache_hits_total"] > 0
        assert (before["expertd_engine_up"], after["expertd_engine_restarts_total"]) == (1, 0)

        wait_until(asleep)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "ERROR" not in server.log()


@pytest.mark.parametrize("as_json", [False, True], ids=["text", "json"])
def test_no_text_of_a_client_or_a_child_breaks_a_log_line(synthetic, as_json):
    forged = "secret\r\n2026-01-01 ERROR forged\x1b[2J\u2028\x85"
    flags = ("--log-prompts", *["--log-json", "--verbose"] * as_json)
    with serve(synthetic("tiny"), *CPU, "-c", 256, *flags) as server:
        reply = server.http.post("/v1/chat/completions", json={"messages": user(forged), "max_tokens": 1})
        (engine,) = engines(server)
        Path(f"/proc/{engine.pid}/fd/2").write_text("an assertion \x1b failed\n")
        wait_until(lambda: "an assertion" in server.log())
        lines = server.log().split("\n")[:-1]
    assert all(line.isprintable() for line in lines)
    (prompt,) = [line for line in lines if "forged" in line and ": prompt=" in line]
    assert reply.headers["x-request-id"] in prompt
    assert "ERROR" in next(line for line in lines if "an assertion" in line)
    if as_json:
        records = [json.loads(line) for line in lines]
        assert "llama.cpp" in {record["logger"] for record in records}
        (end,) = [record for record in records if record.get("request_id") == reply.headers["x-request-id"]]
        assert (end["outcome"], end["generated"]) == ("length", 1)


def test_sigterm_lets_a_request_finish_and_exits_0(synthetic):
    with serve(synthetic("tiny"), *CPU) as server:
        with server.http.stream("POST", "/v1/completions", json=LONG | {"max_tokens": 300}) as response:
            server.process.terminate()
            assert response.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait(60) == 0


def test_a_request_that_outlasts_the_grace_period_ends_with_an_error(synthetic):
    with serve(synthetic("tiny"), *CPU, "--shutdown-seconds", 0) as server, paused(engines(server)[0].pid):
        with server.http.stream("POST", "/v1/completions", json=LONG) as response:
            server.process.terminate()
            assert b"shutting down" in response.read().split(b"data: ")[-1]
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(("last", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_second_signal_stops_at_once_and_no_child_is_left(synthetic, last, status):
    with (
        serve(synthetic("tiny"), *CPU) as server,
        paused(engines(server)[0].pid),  # so that it can neither finish nor notice its parent's end
        server.http.stream("POST", "/v1/completions", json=LONG),
    ):
        children = psutil.Process(server.process.pid).children()
        server.process.terminate()
        wait_until(lambda: "second signal" in server.log())
        server.process.send_signal(last)
        assert server.process.wait(60) == status
        for child in children:
            wait_until(lambda: gone(child))  # noqa: B023


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_disk_that_takes_no_more_turns_the_routing_log_off_with_one_line(synthetic, tmp_path):
    with serve(synthetic("tiny"), *EMULATED, "--state-dir", tmp_path) as server:
        # As on a full disk, a write is cut short and the next one fails. The server's own log stays below it.
        front, unlimited = psutil.Process(server.process.pid), resource.RLIM_INFINITY
        for _ in range(3):
            server.http.post("/v1/completions", json=HI | {"max_tokens": 200}).raise_for_status()
        front.rlimit(resource.RLIMIT_FSIZE, (len(server.log()) + 2000, unlimited))
        assert complete(server)
        wait_until(lambda: server.metrics()["expertd_routing_log_dropped_records_total"])
        (line,) = [line for line in server.log().splitlines() if " INFO " not in line]
        assert "routing log cannot be written" in line


def test_a_state_folder_that_cannot_be_written_does_not_stop_serving(synthetic, tmp_path):
    (tmp_path / "file").touch()
    with serve(synthetic("tiny"), *EMULATED, "--state-dir", tmp_path / "file" / "state") as server:
        assert complete(server)
        wait_until(lambda: server.metrics()["expertd_routing_log_failed"])
        assert "--state-dir" in server.log() and "Traceback" not in server.log()


def test_two_servers_of_one_model_keep_their_state_apart(synthetic, tmp_path):
    flags = (*EMULATED, "--state-dir", tmp_path)
    with serve(synthetic("tiny"), *flags) as first, serve(synthetic("tiny"), *flags) as second:
        assert complete(first) and complete(second)
    assert len([folder for folder in tmp_path.glob("*/routing") if any(folder.iterdir())]) == 2


def test_a_port_in_use_is_one_line(synthetic, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (line,) = failed_start(tmp_path, synthetic("tiny"), "--port", taken.getsockname()[1])
    assert "already in use" in line and "--port" in line


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda first, second: second.write_bytes(second.read_bytes()[:-100]), "truncated"),
        (lambda first, second: second.unlink(), "00002-of-00002"),
        (
            lambda first, second: first.write_bytes(first.read_bytes().replace(b"qwen3moe", b"qwen9moe")),
            "qwen9moe",
        ),
    ],
    ids=["truncated", "missing split", "unknown architecture"],
)
def test_a_model_that_cannot_be_served_is_one_line(tmp_path, damage, said):
    first = write_model(tmp_path / "m.gguf", "tiny", split=2)
    damage(*sorted(tmp_path.glob("*.gguf")))
    (line,) = failed_start(tmp_path, first)
    assert line.startswith("expertd: error: ") and said in line


@pytest.mark.parametrize(
    ("flags", "said"), [((), "cannot write a new API key"), (("--api-key", "key"), "there is no file")]
)
def test_a_public_server_that_can_keep_no_key_does_not_start_without_one(tmp_path, flags, said):
    """With no model to serve, it ends before it accepts anyone."""
    (blocked := tmp_path / "a file").touch()
    lines = failed_start(
        tmp_path, tmp_path / "none.gguf", "--host", "0.0.0.0", "--state-dir", blocked, *flags
    )
    assert said in lines[-1]


def test_one_key_cannot_be_both_kinds(synthetic, tmp_path):
    (line,) = failed_start(tmp_path, synthetic("tiny"), "--api-key", "same-key", "--admin-key", "same-key")
    assert "also an API key" in line and "same-key" not in line
