"""The recipes that put something in front of expertd."""

import shlex
from contextlib import ExitStack, suppress

import httpx
import yaml

from bench.harness.servers import ROOT, expertd, free_port, serve, start, wait_until
from tests.tools import background, tool

NGINX = """
daemon off; master_process off; pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    include expertd.conf;
}
"""
SMALL = ("--device", "cpu", "-t", 1, "-c", 2048)
SESSIONS = range(24)  # all on one replica once in eight million runs


def test_llama_swaps_command_serves_the_model_under_its_name(synthetic):
    config = yaml.safe_load((ROOT / "deploy/llama-swap.yaml").read_text())
    name, model = next(iter(config["models"].items()))
    line = model["cmd"].replace("${expertd}", config["macros"]["expertd"]).replace("${MODEL_ID}", name)
    _, *words, _ = shlex.split(line.replace("--port ${PORT}", ""))  # the port and the model file are ours
    with start(*expertd(*words, synthetic("tiny"), *SMALL)) as server:
        reply = server.http.post("/v1/completions", json={"model": name, "prompt": "Hello", "max_tokens": 1})
        assert reply.json()["model"] == name
        server.process.terminate()
        assert server.process.wait() == 0


def test_behind_nginx_sessions_keep_their_prefix_and_outlive_a_replica(synthetic, tmp_path):
    nginx, address = tool("nginx"), f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        replicas = [stack.enter_context(serve(synthetic("tiny"), *SMALL)) for _ in range(2)]
        config = (ROOT / "deploy/nginx.conf").read_text().replace("listen 8000", f"listen {address}")
        for number, replica in enumerate(replicas, 1):
            config = config.replace(f"gpu{number}.internal:8080", replica.url.removeprefix("http://"))
        (tmp_path / "expertd.conf").write_text(config)
        (tmp_path / "nginx.conf").write_text(NGINX)
        stack.enter_context(background(nginx, "-e", "stderr", "-p", tmp_path, "-c", tmp_path / "nginx.conf"))
        http = stack.enter_context(httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False))

        def listening():
            with suppress(httpx.ConnectError):
                return http.get("/v1/models").is_success
            return False

        def reused(session):
            body = {"prompt": [100 + session] * 8, "max_tokens": 1}
            reply = http.post("/v1/completions", json=body, headers={"X-Session-Id": f"chat-{session}"})
            return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        wait_until(listening)
        assert {(reused(session), reused(session)) for session in SESSIONS} == {(False, True)}
        assert all(replica.metrics()["expertd_prompt_tokens_total"] for replica in replicas)
        assert http.get("/admin/cache").status_code == 404
        replicas[0].process.kill()
        assert all([reused(session), reused(session)][1] for session in SESSIONS)
