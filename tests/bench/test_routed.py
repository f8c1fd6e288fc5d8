"""Generated models whose routers replay a trace, as stock llama-server runs them."""

import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest

from bench.agreement import TOLERANCE, ask, differences
from bench.harness.servers import ROOT, build_peer, serve, start
from bench.models.routed import FIRST_TOKEN, ROUTABLE, read_routes
from bench.synthetic import SHAPES, write_model
from bench.turns.timing_mode import generated_trace
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.paths import library_dir

POSITIONS = 150  # more than a tiny shape's code has values
QUANTIZED = replace(
    SHAPES["tiny"],
    embedding=512,
    heads=4,
    feed_forward=256,
    weight_type=gguf.GGMLQuantizationType.Q4_K,
    expert_type=gguf.GGMLQuantizationType.MXFP4,
)
TINY = {name: shape for name, shape in SHAPES.items() if shape.arch in ROUTABLE and name.startswith("tiny")}


@pytest.fixture(scope="module")
def llama_server():
    binary, backend = build_peer(), {"GGML_BACKEND_PATH": str(library_dir() / "libggml-emulated.so")}

    def run(model, **env):
        flags = ["--device", "Emulated0", "-ngl", 99, "-cmoe", "--moe-cache-mib", 6, "--no-repack"]
        return start(binary, "-m", model, *flags, "-c", 512, "-t", 1, "--no-warmup", env=backend | env)

    return run


@pytest.mark.race
@pytest.mark.timeout(1800)  # the first run builds llama-server
@pytest.mark.parametrize("shape", [*TINY.values(), QUANTIZED], ids=[*TINY, "quantized"])
def test_llama_servers_own_trace_is_the_one_that_the_model_was_made_from(tmp_path, llama_server, shape):
    made_from, recorded = generated_trace(shape, POSITIONS), tmp_path / "recorded.mct"
    model = write_model(tmp_path / "m.gguf", shape, routing=made_from)
    request = {"prompt": [FIRST_TOKEN], "n_predict": 2 * POSITIONS, "return_tokens": True}
    with llama_server(model, LLAMA_MOE_CACHE_TRACE=str(recorded)) as server:
        reply = server.http.post("/completion", json=request).raise_for_status().json()

    assert reply["tokens"] == [FIRST_TOKEN + 1 + count for count in range(2 * POSITIONS)]
    # A looped model's middle layers choose the same experts on each pass.
    layers = [*range(shape.layers), *[*range(1, shape.layers - 1)] * (shape.passes - 1)]
    found = read_routes(recorded, replace(shape, layers=len(layers)))[-2 * POSITIONS :]
    assert np.array_equal(found, np.tile(read_routes(made_from, shape)[:, layers], (2, 1, 1)))


@pytest.mark.parametrize("name", ["tiny", "tiny-looped"])
def test_one_wrong_expert_fails_the_agreement_check(tmp_path, name):
    trace = generated_trace(SHAPES[name], POSITIONS)
    model = write_model(tmp_path / "m.gguf", name, routing=trace)

    def reply():
        with serve(model, "--device", "cpu", "-c", 256, "-t", 1) as server:
            return [ask(server, [FIRST_TOKEN])[:1]]

    right = reply()
    (down,) = (t for t in gguf.GGUFReader(model, "r+").tensors if t.name == "blk.0.ffn_down_exps.weight")
    down.data[read_routes(trace, SHAPES[name])[0, 0, 0]] *= -1
    assert np.mean(list(differences(right, reply()))) > TOLERANCE


@pytest.mark.parametrize(
    ("shape", "positions", "advice"),
    [
        (SHAPES["tiny-dense"], 4, "choose one with experts"),
        (SHAPES["tiny-qwen4exp"], 4, "No qwen4exp model can replay"),
        (replace(SHAPES["tiny"], experts=16), 4, "picks 4 of 32 experts, and this shape 4 of 16"),
        (replace(SHAPES["tiny"], layers=41), 4, "give --layers 40"),
        (replace(SHAPES["tiny"], layers=40), 200, "up to 64 positions always fits"),
    ],
)
def test_a_trace_that_does_not_suit_the_shape_is_refused(tmp_path, shape, positions, advice):
    trace = generated_trace(replace(SHAPES["tiny"], layers=40), positions)
    with pytest.raises(UserError, match=advice):
        write_model(tmp_path / "m.gguf", shape, routing=trace)
    assert not (tmp_path / "m.gguf").exists()


def test_the_command_names_a_missing_trace(tmp_path):
    command = [
        sys.executable,
        "-m",
        "bench.synthetic",
        "tiny",
        tmp_path / "m",
        "--routing",
        tmp_path / "no.mct",
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and "no.mct" in result.stderr and "Traceback" not in result.stderr
