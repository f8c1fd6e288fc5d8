"""One server with several models, on an emulated card that cannot hold them all."""

import json
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import psutil
import pytest

from bench.harness.servers import ADMIN_KEY, expertd, start, wait_until
from bench.synthetic import SHAPES, write_model

PRESETS = """
version = 1

[*]
device = emulated
emulated-vram-mib = 18
fit-target = 1
t = 1
ub = 64

[chat]
alias = gpt-4o
cpu-moe = true
c = 2048
np = 2
moe-cache-cpu-share = 0
load-on-startup = true

[embedder]
ub = 256

[rival]
c = 4096

[mistyped]
model = {folder}/chat.gguf
ctx-sise = 512
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    write_model(folder / "chat.gguf", "tiny")
    write_model(folder / "embedder.gguf", "tiny-embedder")
    write_model(folder / "rival.gguf", replace(SHAPES["tiny-dense"], feed_forward=1536), seed=1)
    (folder / "cut.gguf").write_bytes((folder / "chat.gguf").read_bytes()[:100_000])
    (presets := folder / "presets.ini").write_text(PRESETS.format(folder=folder))
    command = expertd("serve", "--models-dir", folder, "--models-preset", presets)
    env = {"HF_HUB_CACHE": str(folder / "hub"), "XDG_CACHE_HOME": str(folder)}
    env["EXPERTD_EMULATED_LAUNCH_US"] = "10000"  # so that a long reply outlasts any test
    with start(*command, env=env) as server:
        yield server


def states(server):
    return {model["id"]: model["status"] for model in server.http.get("/models").json()["data"]}


def loaded(server):
    return {name for name, status in states(server).items() if status["value"] == "loaded"}


def cache(server):
    return server.admin.get("/admin/cache", params={"model": "chat"}).raise_for_status().json()


def order(server, action, model):
    return server.admin.post(f"/models/{action}", params={"wait": True}, json={"model": model})


def ask(server, model):
    if model == "embedder":
        return server.http.post("/v1/embeddings", json={"model": model, "input": "tides"})
    body = {"model": model, "prompt": "tides", "max_tokens": 2, "temperature": 0, "logprobs": 1}
    return server.http.post("/v1/completions", json=body | {"ignore_eos": True})


def substance(reply):
    """Numbers that only one model gives."""
    body = reply.raise_for_status().json()
    return (
        body["data"][0]["embedding"] if "data" in body else body["choices"][0]["logprobs"]["token_logprobs"]
    )


def long_stream(server, **more):
    body = {"model": "chat", "prompt": "x", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    return server.http.stream("POST", "/v1/completions", json=body | more)


def chunks(stream):
    return (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {"))


def test_the_list_has_every_model_and_its_state(server):
    assert states(server) == {
        "chat": {"value": "loaded"},
        "cut": {"value": "unloaded"},
        "embedder": {"value": "unloaded"},
        "rival": {"value": "unloaded"},
        "mistyped": {"value": "unloaded", "failed": True},
    }
    assert server.client.models.retrieve("GPT-4o").max_model_len == 2048
    assert server.http.get("/props").json()["role"] == "router"
    assert server.http.get("/props", params={"model": "chat"}).json()["total_slots"] == 2
    assert "ctx-sise in [mistyped]" in server.log()


def test_an_unknown_name_is_a_404_that_lists_the_models(server):
    with pytest.raises(openai.NotFoundError, match="chat, cut, embedder, mistyped, rival") as raised:
        server.client.embeddings.create(model="caht", input="x")
    assert raised.value.code == "model_not_found"
    body = {"model": "caht", "max_tokens": 1, "messages": [{"role": "user", "content": "x"}]}
    assert server.http.post("/v1/messages", json=body).json()["error"]["type"] == "not_found_error"
    assert server.http.post("/v1/completions", json={"prompt": "x"}).status_code == 400
    assert "caht" not in server.http.get("/metrics").text


def test_only_the_admin_key_loads_and_unloads_by_hand(server):
    for action in ("load", "unload"):
        assert server.http.post(f"/models/{action}", json={"model": "chat"}).status_code == 401
    assert server.admin.get("/admin/cache", params={"model": "rival"}).status_code == 400
    assert server.http.post(
        "/v1/completions?autoload=0", json={"model": "rival", "prompt": "x"}
    ).is_client_error
    assert server.http.get("/status", params={"model": "rival"}).json()["state"] == "unloaded"
    assert loaded(server) == {"chat"}


def test_a_broken_model_harms_no_other(server):
    reply = ask(server, "cut")
    assert (reply.status_code, "cut.gguf" in reply.text) == (503, False)
    assert "cut.gguf" in order(server, "load", "cut").json()["error"]["message"]
    assert states(server)["cut"]["failed"]
    assert server.metrics()['expertd_model_load_failed{model_name="cut"}'] == 1
    assert loaded(server) == {"chat"}
    assert server.healthy()


def test_an_embedder_loads_beside_a_stream_and_the_cache_gives_way(server):
    alone = cache(server)["size_mib"]
    with long_stream(server) as stream:
        events = chunks(stream)
        next(events)
        assert len(substance(ask(server, "embedder"))) == 128
        assert loaded(server) == {"chat", "embedder"}
        assert 0 < (beside := cache(server)["size_mib"]) < alone
        held = [size for name, size in server.metrics().items() if name.startswith("expertd_vram_bytes")]
        assert sum(held) <= 18 << 20
        too_large = server.admin.patch("/admin/cache?model=chat", json={"size_mib": alone})
        assert f"the largest that does is {beside} MiB" in too_large.text
        order(server, "unload", "embedder").raise_for_status()
        assert cache(server)["size_mib"] == alone
        tokens = 'expertd_generation_tokens_total{model_name="chat"}'
        before = server.metrics()[tokens]
        wait_until(lambda: server.metrics()[tokens] > before)
        assert not next(events)["choices"][0]["finish_reason"]
    assert server.metrics()['expertd_model_loads_total{model_name="chat"}'] == 1


def test_tune_takes_a_model(server):
    command = expertd("tune", "--url", server.url, "--admin-key", ADMIN_KEY, "--model", "rival")
    assert "rival is not loaded" in subprocess.run(command, capture_output=True, text=True).stderr
    job = server.admin.post("/admin/tune?model=chat").headers["Location"]
    assert server.admin.delete(job).json()["status"] == "cancelled"
    refusal = server.admin.post(job.replace("?", "/apply?"))
    assert (refusal.status_code, "has no recommendation" in refusal.text) == (409, True)


def test_two_that_cannot_share_wait_for_locks_and_running_requests_finish_first(server):
    def waiting(model):
        return server.metrics()[f'expertd_model_requests_waiting{{model_name="{model}"}}']

    with ThreadPoolExecutor() as pool:
        with long_stream(server) as stream:
            events = chunks(stream)
            next(events)
            rival = pool.submit(ask, server, "rival")
            wait_until(lambda: "To make room, unloading chat" in server.log())
            again = pool.submit(ask, server, "chat")  # it may not overtake, or the rival could starve
            wait_until(lambda: waiting("chat"))
            assert not next(events)["choices"][0]["finish_reason"]
            assert waiting("rival") == 1
        assert [each.result().json()["model"] for each in (rival, again)] == ["rival", "chat"]
    assert loaded(server) == {"chat"}


def test_each_request_is_answered_once_by_the_model_asked_whatever_is_killed(server):
    def kill_an_engine(name):
        for child in psutil.Process(server.process.pid).children():
            try:
                if "expertd.engine.worker" in child.cmdline() and name in child.environ().values():
                    os.kill(child.pid, signal.SIGKILL)
                    return True
            except psutil.Error:
                continue
        return False

    def ended():
        kinds = ("expertd_request_success_total", "expertd_request_errors_total")
        return sum(count for name, count in server.metrics().items() if name.startswith(kinds))

    chance, names = random.Random(17), ["chat", "embedder", "rival"]
    expected = {name: substance(ask(server, name)) for name in names[:2]}
    before, asked = ended(), chance.choices(names, k=24)
    with ThreadPoolExecutor(len(asked)) as pool:
        assert kill_an_engine("chat")
        replies = [pool.submit(ask, server, name) for name in asked[:12]]
        kill_an_engine("embedder")
        replies += [pool.submit(ask, server, name) for name in asked[12:]]
    answers = [(name, reply.result()) for name, reply in zip(asked, replies, strict=True)]
    for name, reply in answers:
        if reply.status_code != 200:  # only what ran on an engine as it was killed
            assert (reply.status_code, name != "rival") == (503, True)
            continue
        assert reply.json()["model"] == name
        assert substance(reply) == pytest.approx(expected.setdefault(name, substance(reply)), abs=0.02)
    assert expected["rival"] != pytest.approx(expected["chat"], abs=0.02)
    assert {name for name, reply in answers if reply.is_success} >= {"chat", "rival"}
    assert len({reply.headers["X-Request-Id"] for _, reply in answers}) == len(asked)
    wait_until(lambda: ended() >= before + len(asked))
    assert ended() == before + len(asked)
    assert "Traceback" not in server.log()
