"""Placement and `doctor` as a person meets them: through the command line."""

import re
import subprocess

import pytest

from bench.harness.servers import expertd, serve
from bench.synthetic import write_model

EMULATED = ("--device", "emulated")
MIB = 1 << 20


def capital_of_portugal(server):
    messages = [{"role": "user", "content": "What is the capital of Portugal?"}]
    reply = server.client.chat.completions.create(
        model="any", messages=messages, max_tokens=12, temperature=0
    )
    return reply.choices[0].message.content


def complete(server, prompt="Hello"):
    body = {"prompt": prompt, "max_tokens": 4, "ignore_eos": True}
    usage = server.http.post("/v1/completions", json=body).raise_for_status().json()["usage"]
    assert usage["completion_tokens"] == 4
    return usage


def run(*arguments):
    return subprocess.run(expertd(*arguments), capture_output=True, text=True, timeout=120)


def test_a_card_that_holds_the_starter_model_needs_no_cache(starter):
    with serve(starter, *EMULATED) as server:
        assert "Lisbon" in capital_of_portugal(server)
        assert "no cache is needed" in server.log()
        assert server.metrics()["expertd_cache_size_bytes"] == 0


def test_a_card_that_holds_part_of_it_gives_the_rest_to_the_cache(starter):
    with serve(starter, *EMULATED, "--emulated-vram-mib", 768) as server:
        assert "Lisbon" in capital_of_portugal(server)
        metrics = server.metrics()
        assert 256 * MIB < metrics["expertd_cache_size_bytes"] < 512 * MIB
        assert metrics["expertd_cache_hits_total"] > 0
        for words in (
            "as the model does not fit",
            "tokens instead of 131072",
            "are pinned",
            "the link uploaded them at",
        ):
            assert words in server.log()


def test_a_card_that_barely_holds_a_cache_serves_a_prompt_longer_than_a_ubatch(starter):
    with serve(starter, *EMULATED, "--emulated-vram-mib", 320) as server:
        assert complete(server, "one two " * 260)["prompt_tokens"] > 512
        metrics = server.metrics()
        assert 0 < metrics["expertd_cache_size_bytes"] < 64 * MIB
        assert metrics['expertd_upload_bytes_total{phase="decode"}'] > 0


def test_split_files_are_cached_on_two_cards(tmp_path):
    first = write_model(tmp_path / "split.gguf", "tiny", split=3)
    flags = ("-ncmoe", 4, "--moe-cache-mib", 6)
    with serve(first, *EMULATED, *flags, env={"EXPERTD_EMULATED_DEVICES": "2"}) as server:
        complete(server)
        assert re.search("Emulated0.*Emulated1", server.log())
        assert server.metrics()["expertd_cache_hits_total"] > 0


def test_a_dense_model_too_large_for_the_card_runs_partly_on_the_cpu(synthetic):
    flags = ("--emulated-vram-mib", 6, "-ub", 64)
    with serve(synthetic("tiny-dense"), *EMULATED, *flags) as server:
        complete(server, "x" * 200)
        assert re.search("Only [1-4] of 5 layers", server.log())


def test_the_cpu_alone_serves(synthetic):
    with serve(synthetic("tiny"), "--device", "cpu") as server:
        complete(server)
        assert "No GPU is in use" in server.log()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((*EMULATED, "--moe-cache-mib", 4), r"too small.*use at least \d+"),
        ((*EMULATED, "--moe-cache-mib", 5000), r"too large.*use at most \d+"),
        ((*EMULATED, "--emulated-vram-mib", 512, "-ngl", 99, "-ncmoe", 0), "does not fit.*leave out -ncmoe"),
        (("--device", "cpu", "--moe-cache-mib", 128), "needs a GPU.*leave it out"),
    ],
)
def test_a_placement_that_cannot_work_ends_in_one_line(starter, flags, words):
    result = run("serve", starter, "--port", 0, *flags)
    assert result.returncode == 1
    assert re.fullmatch(f"expertd: error: .*{words}.*\n", result.stderr)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b"qwen3moe", b"qwen9moe", "unknown model architecture.*upgrade expertd"),
        (b"blk.2.ffn_up_exps", b"blk.2.ffn_xx_exps", "blk.2.ffn_up_exps.*download it again"),
    ],
)
def test_a_model_that_llama_cpp_rejects_ends_in_one_line(synthetic, tmp_path, old, new, words):
    broken = tmp_path / "broken.gguf"
    broken.write_bytes(synthetic("tiny").read_bytes().replace(old, new))
    result = run("serve", broken, "--port", 0)
    assert result.returncode == 1
    assert re.fullmatch(f"expertd: error: .*{words}.*\n", result.stderr)


@pytest.mark.parametrize(
    ("link_gibs", "cpu_gibs", "verdict"), [(0.1, 1, "is likely to pay"), (100, 0.2, "is unlikely to pay")]
)
def test_doctor_says_whether_the_share_pays_and_how_a_model_is_placed(
    synthetic, link_gibs, cpu_gibs, verdict
):
    machine = ("--emulated-link-gibs", link_gibs, "--emulated-cpu-gibs", cpu_gibs)
    result = run("doctor", synthetic("tiny"), *EMULATED, *machine, "--moe-cache-mib", 4)
    assert (result.returncode, result.stderr) == (0, "")
    for words in ("Speed (emulated)", "RAM: ", "pageable: ", "pinned: ", verdict, "The cache has 4 MiB"):
        assert words in result.stdout
    assert result.stdout.endswith("What the model does not get\n  Nothing is missing.\n")


def test_doctor_needs_neither_a_model_nor_a_gpu():
    result = run("doctor", "--device", "cpu")
    assert result.returncode == 0
    assert "no GPU is in use" in result.stdout
