"""A deployment that was written for llama-server, run as it is."""

import os
import subprocess
import sys

import pytest

from bench.harness.servers import expertd, serve

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}!"


@pytest.fixture(scope="module")
def log_file(tmp_path_factory):
    return tmp_path_factory.mktemp("logs") / "server.log"


@pytest.fixture(scope="module")
def server(synthetic, log_file):
    variables = {
        "MODEL": "overruled.gguf",
        "DEVICE": "none",
        "CTX_SIZE": "0",
        "ALIAS": "first,second",
        "CHAT_TEMPLATE": TEMPLATE,
        "LOG_FILE": str(log_file),
        "CACHE_RAM": "-1",
        "CHECK_TENSORS": "1",
        "SPECIAL": "0",
        "CTXSIZE": "1",
    }
    env = {f"LLAMA_ARG_{name}": value for name, value in variables.items()} | {"LLAMA_API_KEY": "old-secret"}
    overrides = "qwen3moe.context_length=int:256,tokenizer.ggml.add_bos_token=bool:true"
    flags = ("-s", 7, "-t", 1, "-v", "--rope-scaling", "yarn", "--rope-scale", 2, "--override-kv", overrides)
    with serve(synthetic("tiny"), *flags, env=env) as server:
        server.http.headers["Authorization"] = "Bearer old-secret"
        yield server


def chat(server, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 24, "temperature": 2} | fields
    return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()


def run(*arguments, **env):
    return subprocess.run(expertd(*arguments), capture_output=True, text=True, env=os.environ | env)


def test_the_key_still_guards_the_server(server):
    assert server.http.get("/v1/models", headers={"Authorization": "Bearer other"}).status_code == 401
    assert "old-secret" not in server.log()


def test_the_model_has_its_names_and_its_stretched_context(server):
    (model,) = server.http.get("/v1/models").json()["data"]
    assert (model["id"], model["aliases"], model["max_model_len"]) == ("first", ["first", "second"], 512)


def test_the_prompt_follows_the_template_and_the_tokenizers_override(server):
    assert chat(server)["usage"]["prompt_tokens"] == 1 + len("Hi!")


def test_the_seed_is_a_default_that_a_request_beats(server):
    chat(server)  # so that the others reuse the same prefix
    seeds = [{}, {"seed": 7}, {"seed": 8}, {"seed": -1}]
    default, *others = [chat(server, **seed)["choices"][0]["message"] for seed in seeds]
    assert [other == default for other in others] == [True, False, False]


def test_variables_that_do_nothing_are_named(server):
    assert (
        "LLAMA_ARG_CHECK_TENSORS stands for llama-server's --check-tensors, which is unsupported"
        in server.log()
    )
    assert "LLAMA_ARG_CTXSIZE is not a variable" in server.log()
    assert "LLAMA_ARG_SPECIAL" not in server.log()


def test_the_log_file_has_the_engines_lines_too(server, log_file):
    for line in ("Serving first at", "llama.cpp: llama_context: constructing"):
        assert log_file.read_text().count(line) == server.log().count(line) > 0
    assert log_file.stat().st_mode & 0o777 == 0o600


def test_the_log_file_says_why_a_start_failed(tmp_path):
    (path := tmp_path / "log").write_text("earlier\n")
    flags = ("--log-file", path, "--port", 0, "--api-key", "new")
    result = run("serve", tmp_path / "lost.gguf", *flags, LLAMA_API_KEY="old")
    earlier, warning, error = path.read_text().splitlines()
    assert earlier == "earlier"
    assert "--api-key wins over LLAMA_API_KEY" in warning
    assert error.endswith(result.stderr.rpartition("expertd: error: ")[2].strip())


def test_a_log_file_on_a_full_disk_costs_one_warning():
    program = """
import logging, pathlib
from expertd.engine.system import logs
logs.configure(logging.INFO)
logs.copy_to(pathlib.Path("/dev/full"))
for _ in range(1000):
    logging.info("a line")
"""
    lines = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    ).stderr.splitlines()
    (warning,) = [line for line in lines if "a line" not in line]
    assert "No space left on device" in warning and len(lines) == 1001


def test_a_log_file_that_cannot_be_written_is_refused(tmp_path):
    assert "change --log-file" in run("serve", "m.gguf", "--log-file", tmp_path).stderr


@pytest.mark.parametrize("command", ["serve", "doctor"])
def test_the_hubs_flags_reach_the_search_for_the_model(tmp_path, command):
    flags = (command, "--port", 0, "-hf", "nobody/nothing", "-hff", "one.gguf", "--offline")
    assert "offline" in run(*flags, HF_HUB_CACHE=str(tmp_path), HF_ENDPOINT="http://127.0.0.1:0").stderr
    assert "--hf-file names a file in a repo" in run(*flags, "-m", tmp_path / "m.gguf").stderr


def test_list_devices_needs_no_model():
    flags = ("--list-devices", "--device", "emulated", "--emulated-vram-mib", 100)
    result = run("serve", *flags, EXPERTD_EMULATED_DEVICES="2")
    title, *lines = result.stdout.splitlines()
    assert (result.returncode, title) == (0, "Available devices:")
    assert [line.split(":")[0] for line in lines if "(100 MiB, " in line] == ["  Emulated0", "  Emulated1"]
