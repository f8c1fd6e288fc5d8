"""The cache on a device of `expertd rpc-server`, on loopback."""

import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import pytest

from bench.harness.servers import expertd, free_port, serve, wait_until
from tests.tools import background

FLAGS = ("-t", 1, "-c", 8192, "--moe-cache-mib", 4, "--moe-cache-cpu-share", 0.5, "--device", "RPC0")
BODY = {"prompt": "How do tides work?", "max_tokens": 24, "temperature": 0, "ignore_eos": True}


@contextmanager
def rpc_server(port):
    def listening():
        assert process.poll() is None
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    command = expertd("rpc-server", "--port", port, "--device", "CPU", "--threads", 1)
    with background(*command, stdout=subprocess.DEVNULL) as process:
        wait_until(listening)
        yield process


def complete(server):
    return server.http.post("/v1/completions", json=BODY)


def text(server):
    return complete(server).raise_for_status().json()["choices"][0]["text"]


def test_the_cache_serves_on_an_rpc_device_and_outlives_its_server(synthetic):
    port = free_port()
    with serve(synthetic("tiny"), "-t", 1, "-c", 8192, "--device", "cpu") as local:
        expected = text(local)
    with rpc_server(port) as remote, serve(synthetic("tiny"), *FLAGS, "--rpc", f"127.0.0.1:{port}") as server:
        assert text(server) == expected
        state = server.admin.get("/admin/cache").json()
        assert state["hits"] > 0
        assert state["misses"] > state["cpu_misses"] > 0

        with server.http.stream(
            "POST", "/v1/completions", json=BODY | {"max_tokens": 8000, "stream": True}
        ) as r:
            lines = r.iter_lines()
            next(lines)
            remote.kill()
            assert any('"error"' in line for line in lines)
        assert server.http.get("/health").status_code == 503
        assert complete(server).status_code in (500, 503)

        with rpc_server(port):
            wait_until(server.healthy)
            assert text(server) == expected
            assert server.admin.get("/admin/cache").json()["hits"] > state["hits"]


def test_an_rpc_server_that_goes_silent_gives_an_error_and_not_a_hang(synthetic):
    port = free_port()
    flags = (*FLAGS, "--rpc", f"127.0.0.1:{port}", "--hang-seconds", 3)
    with rpc_server(port) as remote, serve(synthetic("tiny"), *flags) as server:
        remote.send_signal(signal.SIGSTOP)  # as when a cable is pulled: nothing closes the connection
        assert complete(server).status_code in (500, 503)
        remote.send_signal(signal.SIGCONT)
        wait_until(server.healthy)
        assert complete(server).status_code == 200


@pytest.mark.parametrize("fault", ["device", "port"])
def test_an_rpc_server_that_cannot_start_says_so_and_fails(fault):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = {"device": ("--device", "nothing"), "port": ("--port", taken.getsockname()[1])}[fault]
        done = subprocess.run(expertd("rpc-server", *flags), capture_output=True, text=True)
    assert done.returncode == 1
    assert str(flags[1]) in done.stderr
