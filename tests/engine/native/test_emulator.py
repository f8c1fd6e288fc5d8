import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench.machines import MACHINES, variables
from bench.models.shapes import SHAPES
from bench.turns.timing_mode import generated_trace, hollow_model, simulate
from expertd.engine.protocol.config import MIB, DraftConfig
from expertd.engine.protocol.routing import LOOKUP, Step
from expertd.tuning.routing_log.trace import read_trace
from tests.engine.engines import ask, running, text

POISON = 0xFF


def run(scene, env):
    command = [sys.executable, Path(__file__).with_name("ggml_calls.py"), scene]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=300)


def test_a_copy_is_poison_until_something_waits_for_it():
    assert json.loads(run("copies", {}).stdout) == {
        "after another stream's wait": POISON,
        "after its event": 7,
        "download": POISON,
        "download after its wait": 7,
        "pageable": 9,
    }


def test_the_machine_books_what_its_numbers_say():
    """Its waits are skipped, and it is so slow that the host's own time is nothing beside them."""
    slow = {"link_gibs": 0.001, "pageable_gibs": 0.00125, "cpu_gibs": 0.001, "ram_gibs": 0.0015}
    slow |= {"cpu_gflops": 0.001, "copy_us": 1e6, "cpu_split_us": 1e6}
    with simulate(slow, generated_trace(SHAPES["tiny"])) as (env, clock):
        took = json.loads(run("times", env | {"GGML_OP_OFFLOAD_MIN_BATCH": "8"}).stdout)
        spent = clock.read()

    upload, read, row = 1 + 62.5, 62.5 / 16, 2 * 1024 * 1024 / 1e6
    left_for_the_cpu = 1.5 - 62.5 / upload
    beside = (1 + read) * (read / (1 + read)) / left_for_the_cpu
    expected = {"small copy": 1, "queueing": 0, "small copy behind it": upload + 1, "pageable": 1 + 50}
    expected |= {"one row": 1 + read, "many rows": 1 + read + 7 * row, "one row beside the link": beside}
    expected |= {"rest of that upload": upload - beside, "offloads 8 rows": True}
    assert took == pytest.approx(expected, abs=0.45)
    assert spent.cpu == pytest.approx(took["one row"] + took["many rows"] + beside / 2, abs=1)
    assert spent.link == pytest.approx(2 + 2 * upload + took["pageable"] - beside / 2, abs=1)


@pytest.mark.parametrize(
    ("registers", "allowed", "file", "own"),
    [("all", "1", 4, 2), ("anonymous", "1", 0, 2), ("none", "1", 0, 0), ("all", "0", 0, 0)],
)
def test_memory_is_registered_as_cuda_does_it_and_at_its_price(registers, allowed, file, own):
    machine = {"registers": registers, "register_file_gibs": 1 / 4096, "register_gibs": 1 / 2048}
    with simulate(machine, generated_trace(SHAPES["tiny"])) as (env, _):
        result = run("registered", env | {"GGML_CUDA_REGISTER_HOST": allowed, "GGML_NO_BACKTRACE": "1"})
    seen = json.loads(result.stdout.splitlines()[0])
    assert seen == {"file": [file > 0, file], "own": [own > 0, own], "same page": [False, 0]}
    assert ("crosses the end of a pinned range" in result.stderr) == (own > 0)


def simulated(scene, **machine):
    with simulate(machine, generated_trace(SHAPES["tiny"])) as (env, _):
        return json.loads(run(scene, env).stdout)


def test_tiles_are_sized_by_the_whole_tensor_so_a_large_bank_slows_a_batch():
    took = simulated("tiles", device_gflops=2 * 1024 * 1024 / 1e9, matmul_us=1e6)  # a row takes a second
    # 100 rows make two tiles of 64, or thirteen of 8. Each also unpacks the matrix.
    expected = {"one token": 1 + 1, "own tensor": 1 + 2 * 64, "large bank": 1 + 13 * (8 + 64) / 2}
    assert took == pytest.approx(expected, abs=0.45)


def test_the_cpu_pays_for_each_product_and_stalls_once_in_a_batch_that_uses_it():
    assert simulated("stalls", cpu_matmul_us=1e6, cpu_stall_us=1e6) == pytest.approx([2, 1, 1, 2], abs=0.45)


def test_a_slower_host_stretches_the_servers_own_code_and_not_its_sleep():
    took = simulated("host_code", host_sort_us=1e6)
    assert 1 / 3 < took["worked 20 ms"] / (0.02 * 1e6 / took["sort_us"]) < 3
    assert took["slept"] < took["worked 20 ms"] / 2


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"routing": __file__}, "is no MCT1 trace"),
        ({"clock_file": "clock"}, "is for the timing mode"),
        ({"registers": "some"}, "set it to all, anonymous or none"),
        ({"acceptance": "0.5,0.6"}, "set it to rates that fall"),
        ({"copy_us": "soon"}, "EXPERTD_EMULATED_COPY_US is 'soon'"),
    ],
)
def test_a_bad_setting_is_named(settings, error):
    result = run("copies", variables(settings))
    assert result.returncode == 1 and error in result.stderr


def most_ram(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def routed(steps, shape):
    """The experts of one-token steps, by step, layer and rank."""
    lookups = b"".join(step.lookups for step in steps if isinstance(step, Step) and step.n_tokens == 1)
    head = LOOKUP.size // 2
    return np.frombuffer(lookups, "<u2").reshape(-1, shape.layers, head + shape.experts_used)[..., head:]


@pytest.mark.anyio
@pytest.mark.parametrize("load_mode", ["none", "mmap"])
async def test_a_full_size_model_follows_the_trace_in_little_ram(monkeypatch, load_mode):
    shape = SHAPES["gpt-oss-120b"]
    trace, records = generated_trace(shape, 16), []
    settings = {"device": "emulated", "load_mode": load_mode}
    with simulate(MACHINES["12gb-pinned"], trace) as (env, clock):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        async with running(hollow_model(shape), records.append, **settings) as engine:
            await ask(engine, text(1, 40), 9, top_logprobs=0)
            most = most_ram(engine.pid)

    assert most < 2048 * MIB < engine.layout.host_bytes / 20
    assert routed(records, shape)[-8:].tolist() == routed(read_trace(trace), shape)[8:].tolist()
    assert engine.counters.stats().hits > 0 and clock.read().device > 0


@pytest.mark.anyio
@pytest.mark.parametrize(("acceptance", "accepted"), [("0.8,0.4,0.1", 1.3), ("0.5", 0.875), ("0", 0)])
async def test_a_head_is_right_at_the_given_rates_and_changes_no_text(monkeypatch, acceptance, accepted):
    shape, tokens = SHAPES["tiny-mtp"], 1000
    drafts = DraftConfig(("draft-mtp",), n_max=3, fixed=True)
    with simulate({"acceptance": acceptance}, generated_trace(shape)) as (env, _):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        async with running(hollow_model(shape), device="emulated", drafts=drafts) as engine:
            reply = await ask(engine, text(1, 40), tokens, top_logprobs=0)
            # Its tokens come straight from prompts, which no draft has a part in.
            firsts = [await ask(engine, text(seed, 40 + seed), 1) for seed in range(2, 12)]

    timings = reply.timings
    assert timings.accepted_tokens / (tokens - timings.accepted_tokens) == pytest.approx(accepted, rel=0.1)
    assert [each.tokens[0] for each in firsts] == reply.tokens[2:12]
    assert bytes(reply.tokens).islower() and len(set(reply.tokens)) == 26
