"""A server whose model file, text helper, open files and state folder are taken from under it."""

import resource
import shutil
import socket
import sqlite3
import stat
from contextlib import ExitStack, closing

import httpx
import psutil
import pytest

from bench.harness.servers import expertd, serve, start, wait_until
from bench.synthetic import write_model
from expertd.server.state import claim_folder
from tests.chats import user
from tests.tools import engines

EMULATED = ("--device", "emulated", "-t", 1, "-c", 512, "--moe-cache-mib", 2)
HI = {"model": "model", "prompt": "Hi", "max_tokens": 4, "temperature": 0}
DIALECTS = {
    "/v1/completions": HI,
    "/v1/chat/completions": {"messages": user("hello"), "stream": True},
    "/v1/responses": {"input": "hello"},
    "/v1/messages": {"model": "any", "max_tokens": 1, "messages": user("hello")},
    "/completion": {"prompt": "hello"},
    "/tokenize": {"content": "hello"},
}


@pytest.fixture(scope="module")
def folder(synthetic, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    shutil.copy(synthetic("tiny"), folder / "model.gguf")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    """It starts with a low soft limit on open files, and makes its own admin key."""
    command = expertd("serve", folder / "model.gguf", *EMULATED, "--state-dir", folder / "state")
    shell = 'ulimit -Sn 200; unset EXPERTD_ADMIN_KEY; exec "$@"'
    with start("sh", "-c", shell, "sh", *command, "--load-mode", "mmap") as server:
        server.admin.headers["Authorization"] = f"Bearer {(folder / 'state/admin.key').read_text().strip()}"
        yield server
        assert "Traceback" not in server.log()


def complete(server):
    return server.http.post("/v1/completions", json=HI).raise_for_status().json()["choices"][0]["text"]


def health(server, **query):
    return server.http.get("/health", params=query).json()["status"]


def kill_helper(server):
    children = psutil.Process(server.process.pid).children()
    (helper,) = [child for child in children if "expertd.engine.text.process" in child.cmdline()]
    helper.kill()


def assert_all_refuse(server, words):
    for path, body in DIALECTS.items():
        reply = server.http.post(path, json=body)
        assert (path, reply.status_code, words in reply.text) == (path, 503, True)
    wait_until(lambda: words in server.http.get("/health").json().get("reason", ""))
    assert (server.http.get("/health").status_code, health(server)) == (503, "failed")
    assert (server.metrics()["expertd_engine_up"], server.http.get("/status").json()["state"]) == (
        0,
        "failed",
    )


def with_another_tokenizer(data):
    """The weights stay, and so do the fingerprint and the size."""
    assert b"<|im_end|>" in data
    return data.replace(b"<|im_end|>", b"<|im_fin|>")


def test_a_file_that_is_replaced_during_sleep_is_refused_until_it_is_back(synthetic, tmp_path):
    model = shutil.copy(synthetic("tiny"), tmp_path / "model.gguf")
    with serve(model, *EMULATED, "--sleep-idle-seconds", 0.1) as server:
        wait_until(lambda: health(server) == "sleeping" and not engines(server))
        write_model(tmp_path / "new.gguf", "tiny", seed=1, extra_tokens=("new",)).replace(model)
        assert_all_refuse(server, "has changed")
        assert server.admin.patch("/admin/cache", json={"size_mib": 3}).status_code == 503  # it would wake
        assert (engines(server), server.log().count(f"{model} has changed")) == ([], 1)
        shutil.copy(synthetic("tiny"), tmp_path / "old.gguf").replace(model)
        assert complete(server)


def test_a_new_helper_does_not_read_a_new_file_beside_the_old_engine(server, folder):
    model, text, (engine,) = folder / "model.gguf", complete(server), engines(server)
    old = model.rename(folder / "old.gguf")
    model.write_bytes(with_another_tokenizer(old.read_bytes()))
    assert (complete(server), health(server)) == (text, "ok")
    kill_helper(server)
    wait_until(lambda: health(server) == "failed")
    assert_all_refuse(server, "has changed")
    old.replace(model)
    wait_until(server.healthy)
    assert (complete(server), engines(server)) == (text, [engine])


def test_a_mapped_file_that_is_overwritten_is_not_served(server, folder):
    model, text = folder / "model.gguf", complete(server)
    old = model.read_bytes()
    with model.open("r+b", buffering=0) as file:
        file.write(with_another_tokenizer(old))
        assert_all_refuse(server, "has changed")
        file.seek(0)
        file.write(old)
    assert complete(server) == text


def test_health_tells_of_a_helper_that_cannot_start_and_mends_with_no_request(server, folder):
    away = (folder / "model.gguf").rename(folder / "away")
    kill_helper(server)
    wait_until(lambda: health(server) == "failed")
    assert_all_refuse(server, "text helper does not start")
    assert server.http.get("/health/live").status_code == 200
    away.rename(folder / "model.gguf")
    wait_until(server.healthy)
    assert complete(server)


def test_idle_connections_starve_neither_health_nor_a_request(server):
    front, address = psutil.Process(server.process.pid), ("127.0.0.1", httpx.URL(server.url).port)
    soft, hard = front.rlimit(resource.RLIMIT_NOFILE)
    assert soft >= min(hard, 65536)
    front.rlimit(resource.RLIMIT_NOFILE, (200, hard))
    with ExitStack() as stack:
        stack.callback(front.rlimit, resource.RLIMIT_NOFILE, (soft, hard))
        idle = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(300)]
        with httpx.Client(base_url=server.url, timeout=50, trust_env=False, verify=False) as newcomer:
            newcomer.get("/health/live").raise_for_status()
            newcomer.post("/v1/completions", json=HI).raise_for_status()
        assert idle[0].recv(1) == b""
    assert server.log().count("connections are open") == 1


def test_a_deleted_state_folder_comes_back_private_and_with_its_history(server, folder):
    def ended_job():
        job = server.admin.post("/admin/tune").raise_for_status().json()
        return server.admin.delete(f"/admin/tune/{job['id']}").raise_for_status().json()["id"]

    state, before = folder / "state", ended_job()
    (own,) = [path for path in state.iterdir() if path.is_dir()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (state / "admin.key", own / "lock")} == {0o600}
    with claim_folder(state, own.name) as other:
        assert other != own
    complete(server)
    shutil.rmtree(state.rename(folder / "deleted"))
    complete(server)
    after = ended_job()
    wait_until(lambda: (own / "hot-set").exists() and list(own.glob("routing/*.routing")))

    paths = [state, own, *(own / name for name in ("hot-set", "routing", "tuning.sqlite"))]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
    with closing(sqlite3.connect(own / "tuning.sqlite")) as db:
        assert {id for (id,) in db.execute("SELECT id FROM jobs")} == {before, after}


def test_among_several_models_a_new_file_is_loaded_wholly_with_its_own_state(synthetic, tmp_path):
    def tokens():
        reply = server.http.post("/tokenize", json={"model": "model", "content": "<|new|>"})
        return reply.json().get("tokens")

    (models := tmp_path / "models").mkdir()
    shutil.copy(synthetic("tiny"), models / "model.gguf")
    (models / "cut.gguf").write_bytes(b"GGUF")
    command = expertd("serve", "--models-dir", models, *EMULATED, "--state-dir", tmp_path / "state")
    with start(
        *command, env={"HF_HUB_CACHE": str(tmp_path / "hub"), "XDG_CACHE_HOME": str(tmp_path)}
    ) as server:
        assert health(server, model="model") == "unloaded"
        assert server.http.post("/v1/completions", json=HI | {"model": "cut"}).status_code == 503
        assert complete(server) and len(tokens()) > 1
        assert [health(server, model=name) for name in ("model", "cut", "")] == ["ok", "failed", "ok"]
        assert "cut" not in server.http.get("/health", params={"model": "other"}).text

        write_model(tmp_path / "new", "tiny", seed=1, extra_tokens=("<|new|>",)).replace(
            models / "model.gguf"
        )
        wait_until(lambda: list(tmp_path.glob("state/*/hot-set")))
        engines(server)[0].kill()
        wait_until(lambda: health(server, model="model") == "sleeping")
        assert complete(server) and len(tokens()) == 1
    assert len({path.parent for path in tmp_path.glob("state/*/hot-set")}) == 2
    assert len({path.parent for path in tmp_path.glob("state/*/routing/*.routing")}) == 2
