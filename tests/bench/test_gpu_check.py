import json
import math
import os
import re
import subprocess
import sys
import tarfile
import tomllib
from contextlib import suppress

import psutil
import pytest

from bench.agreement import differences
from bench.gpu import prebuilt
from bench.gpu.budget import Budget, record
from bench.gpu.routed_race import fitting
from bench.gpu.slim_cuda import HEAD_SIZES, WEIGHT_TYPES, keep_needed
from bench.harness.offline import PYTHON_VERSION, is_needed
from bench.harness.servers import ROOT
from bench.machines import MACHINES
from bench.models.shapes import SHAPES, tensors
from bench.switches import Run, report
from expertd.engine.protocol.errors import UserError


def gpu_check(folder, *arguments):
    command = [ROOT / "bench" / "gpu-check", "--work", folder, "--out", folder, *arguments]
    env = {**os.environ, "PYTHON": sys.executable}
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.race
@pytest.mark.timeout(1800)  # the first run builds llama-server
def test_it_runs_on_the_emulated_gpu(tmp_path):
    stages = ("model", "agree", "peer", "race", "busy", "live", "doctor", "lengths", "switches", "calibrate")
    (tmp_path / "turns.json").write_text(json.dumps({"short": [[100, 8], [150, 8]]}))
    result = gpu_check(
        tmp_path,
        *(*stages, "--installed", sys.executable, "--device", "emulated", "--pack", tmp_path),
        "--agree=--sizes 3 --shares 0.5 --requests 10 --threads 1",
        "--lengths=--lengths 40 300 --threads 1",
        "--switches=--row= --lengths 32 400 --tokens 8 --threads 1",
        "--live=--tokens 32 --threads 1",
        "--calibrate=--settings 1 --lengths 40 --tokens 8 --threads 1 "
        "--card='--mib 17 --tokens 1 --seconds 0'",
        f"--race=--vram-mib 1200 --peer-ubatch 256 --rounds 1 --turns {tmp_path / 'turns.json'}",
        "--busy=--counts 0 1 --seconds 0 --threads 1",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    agreement, race, busy = ((tmp_path / f"{name}.md").read_text() for name in ("agreement", "race", "busy"))
    assert "Emulated0" in agreement and "| equal |" in agreement and "whole model on the device" in agreement
    assert "no real GPU" in race and "1,200 MiB" in race and "made up" in race
    ours, theirs = json.loads((tmp_path / "race.json").read_text())["runs"]
    assert ours["cache"]["hit_rate"] > 0 and "--moe-cache-mib" in theirs["command"]
    assert len(re.findall(r"\| Tokens a second \| [\d.]+ \| [\d.]+ \|$", busy, re.MULTILINE)) == 2
    assert (tmp_path / "live_check.md").read_text().count("| yes |") == 11
    assert "| 300 |" in (tmp_path / "lengths.md").read_text()
    assert (tmp_path / "switches.md").read_text().count("| yes |") == 2
    calibration = (tmp_path / "calibrate.md").read_text()
    numbers = tomllib.loads(calibration.split("```")[1].removeprefix("toml"))["this-machine"]
    assert numbers.keys() == MACHINES["12gb-pinned"].keys() and calibration.count("% |") == 2
    assert (tmp_path / "summary.md").read_text().count("| passed |") == len(stages)


def test_the_start_is_timed_with_the_file_pinned_and_with_a_copy(tmp_path):
    result = gpu_check(
        *(tmp_path, "model", "start", "--installed", sys.executable, "--device", "emulated"),
        "--start=--ways default llama.cpp --tokens 2 --flags='-t 1'",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "start.md").read_text()
    assert re.search(r"\| default \| in the mapped file, with no copy( \| [\d.]+){4} \|", report)
    assert re.search(r"\| llama.cpp \| as a copy in the driver's own memory.*( \| [\d.]+){4} \|", report)


def test_a_stage_run_too_early_names_the_one_before(tmp_path):
    result = gpu_check(tmp_path, "agree")
    assert result.returncode == 1
    assert "run the install stage first." in result.stderr


def test_time_is_kept_for_the_stages_that_must_report():
    budget = Budget(600)
    assert budget.deadline([]) == budget.deadline(["lengths", "rest"])
    assert budget.deadline([]) - budget.deadline(["race", "busy", "rest"]) == pytest.approx(360)
    assert Budget().deadline(["race"]) == math.inf


@pytest.mark.parametrize(("stage", "status"), [("lengths", 0), ("agree", 1)])
def test_only_an_important_stage_fails_the_check_by_getting_no_time(tmp_path, stage, status):
    assert gpu_check(tmp_path, stage, "--minutes", "0.01").returncode == status
    assert f"| {stage} | 0 | no time left |" in (tmp_path / "summary.md").read_text()


def test_a_stage_that_is_cut_short_keeps_its_rows_and_leaves_no_process(tmp_path):
    report = tmp_path / "report"

    class OnceItHasWritten(float):
        def __lt__(self, now):
            return report.read_text().endswith("\n")

    with pytest.raises(subprocess.TimeoutExpired):
        record(["sh", "-c", "sleep 600 & echo $!; wait"], report, OnceItHasWritten(), os.environ)
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(int(report.read_text())).status() == psutil.STATUS_ZOMBIE


def test_a_pack_of_other_native_code_is_refused(tmp_path):
    (tmp_path / "native.sha256").write_text("of an earlier checkout")
    with tarfile.open(prebuilt.archive(tmp_path, PYTHON_VERSION), "w:xz") as file:
        file.add(tmp_path / "native.sha256", "native.sha256")
    result = gpu_check(tmp_path, "--pack", tmp_path)
    assert result.returncode == 1 and result.stderr.endswith("pack it again.\n")


def test_the_slim_backend_keeps_only_the_kernels_that_the_checks_run():
    kept = [
        '#include "../mmq.cuh"',
        "DECL_MMQ_CASE_W4A4(GGML_TYPE_MXFP4);",
        "DECL_FATTN_VEC_CASE( 64, GGML_TYPE_F16, GGML_TYPE_F16);",
        "DECL_MMF_CASE(3);",
    ]
    left_out = ["DECL_MMQ_CASE(GGML_TYPE_Q4_0);", "DECL_FATTN_MMA_F16_CASE(192, 128, 8, 8);"]
    assert keep_needed("\n".join([*left_out, *kept, *left_out])).splitlines() == kept
    for shape in (SHAPES["gpt-oss-120b"], SHAPES["qwen3-30b-a3b"]):
        assert {tensor.type.name for tensor in tensors(shape)} <= {"F32", *WEIGHT_TYPES}
        assert str(shape.head_size) in HEAD_SIZES


def test_the_cap_holds_the_rest_of_a_card():
    code = "from bench.gpu.vram_cap import hold_all_but; print(hold_all_but('Emulated0', 1500) >> 20)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "1500\n"


def test_the_races_model_loses_layers_until_it_fits():
    shape = SHAPES["gpt-oss-120b"]
    assert [fitting(shape, gib << 30).layers for gib in (60, 30)] == [36, 17]
    with pytest.raises(UserError, match="Not even one layer"):
        fitting(shape, 1 << 30)


def test_differences_count_unlisted_tokens_and_stop_at_a_fork():
    expected = [[("a", {"a": -1.0, "b": -2.0}), ("x", {"x": -1.0})]]
    found = [[("c", {"c": -0.5, "a": -1.5, "d": -5.0}), ("x", {"x": -9.0})]]
    assert sorted(differences(expected, found)) == [0.5, 3.0]


def test_one_wrong_length_fails_a_switch_however_many_are_right():
    right, wrong = [("a", {"a": -1.0})], [("a", {"a": -2.0})]
    run = Run(expected := [right] * 4, [1.0] * 4, 1.0, 0, 0)
    assert report("", run, expected, 0.5)
    assert not report("", run._replace(replies=[right] * 3 + [wrong]), expected, 0.5)
    assert not report("", run._replace(restarts=1), expected, 0.5)


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("models/templates/Qwen3.5-4B.jinja", True),
        ("scripts/moe-cache-tune.py", True),
        ("models/ggml-vocab-phi-3.gguf", False),
    ],
)
def test_the_trimmed_source_keeps_what_the_tests_read(name, kept):
    assert is_needed(f"vendor/llama.cpp/{name}") == kept
