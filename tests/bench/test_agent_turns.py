import json
import math
import os
import re
import subprocess
import sys

import pytest

from bench.agent_turns import speedups
from bench.harness.servers import ROOT, build_peer
from bench.machines import MACHINES
from bench.models.shapes import SHAPES
from bench.turns.speed_limit import SpeedLimit
from bench.turns.timing_mode import Spent, generated_trace
from expertd.server.bench.workloads import AgentConversation
from tests.tools import tool

SHAPE = "tiny-swa"
TURNS = [[300, 8], [340, 8], [344, 4]]
# Slow ops cost no real time, and make each phase far longer than the clock's error on a busy host.
MACHINE = 'like = "12gb-pinned"\nvram_mib = 1037\nnode_us = 5000'


def race(folder, *flags, turns=TURNS, machine=MACHINE):
    (folder / "turns.json").write_text(json.dumps({"short": turns}), "utf-8-sig")
    (folder / "machine.toml").write_text(f"[small]\n{machine}", "utf-8-sig")
    command = [sys.executable, "-m", "bench.agent_turns", "--shape", SHAPE, "--context", "512", *flags]
    command += ["--machine", folder / "machine.toml", "--turns", folder / "turns.json"]
    command += ["--routing", generated_trace(SHAPES[SHAPE])]
    env = os.environ | {"XDG_CACHE_HOME": str(folder)}  # so that it sweeps
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.mark.race
@pytest.mark.timeout(1800)  # the first run builds llama-server
def test_a_short_race_sweeps_the_peer_and_shows_where_the_wait_goes(tmp_path):
    tool("cmake"), tool("ninja")
    result = race(tmp_path, "--json", "--peer", build_peer())

    assert result.returncode == 0, result.stderr
    ratios = json.loads(result.stdout.splitlines()[-1])
    assert set(ratios) == {"total", "decode", "first_prompt", "later_prompts"}
    assert all(0 < ratio < math.inf for ratio in ratios.values())
    assert (
        "Simulated timing" in result.stdout and "| Link | CPU | Device | Waiting | Limit |" in result.stdout
    )
    assert len(re.findall(r"^\| \w+ \| (expertd|llama-server) \|", result.stdout, re.M)) == 6
    for choice in ("ubatch", "cache_part", "share", "device_biases", "min_batch"):
        assert len(set(re.findall(rf"{choice}=([\w.]+)", result.stderr))) > 1, choice
    free = re.search(r"llama-server (\d+) MiB, expertd (\d+) MiB", result.stdout)
    assert min(map(int, free.groups())) >= 1023  # one may be lost to rounding


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"turns": [[300, 8], [200, 8]]}, "a longer prompt than the last"),
        ({"turns": [[600, 8]]}, "give a larger --context"),
        ({"turns": 3}, "does not hold conversations"),
        ({"machine": 'like = "12gb-pinned"\nvram = 5'}, "lacks or misspells vram"),
    ],
)
def test_bad_input_is_named(tmp_path, given, error):
    result = race(tmp_path, **given)
    assert result.returncode == 1 and error in result.stderr


def test_a_phase_that_did_not_run_has_no_ratio_and_one_below_zero_is_refused():
    ours = {"first_prompt": Spent(2), "decode": Spent()}
    assert speedups(ours | {"first_prompt": Spent(3)}, ours) == {"total": 1.5, "first_prompt": 1.5}
    with pytest.raises(SystemExit, match="give longer turns"):
        speedups(ours | {"first_prompt": Spent(-0.001)}, ours)


def test_a_prompt_shorter_than_the_last_with_its_reply_extends_the_last_alone():
    turns = AgentConversation(((100, 50), (170, 40), (190, 5))).turns()
    assert [(turn.new_tokens, turn.keeps_reply) for turn in turns] == [(100, True), (20, True), (20, False)]


def test_the_limit_runs_from_reading_every_expert_in_ram_to_reading_it_in_vram():
    shape, routing = SHAPES["tiny"], generated_trace(SHAPES["tiny"])
    machine = MACHINES["12gb-pinned"] | {"vram_gibs": 1e9}
    none, some, every = (
        SpeedLimit(machine | {"vram_mib": 1024 + mib}, shape, routing, True).token(0) for mib in (0, 4, 20)
    )
    assert none == pytest.approx(4 * 4 * (96 << 10) / (machine["ram_gibs"] * (1 << 30)), rel=1e-3)
    assert every < 1e-9 < some < none / 2
