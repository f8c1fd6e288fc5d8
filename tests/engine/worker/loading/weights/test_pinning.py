"""What is pinned, mapped and opened, in the real engine on tiny models."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

import gguf
import numpy as np
import psutil
import pytest

from bench.harness.servers import serve
from bench.synthetic import SHAPES, write_model
from expertd.engine.protocol.config import GIB, MIB, EngineConfig
from expertd.engine.protocol.counters import Counters
from expertd.engine.protocol.placement import Placement, Plan
from tests.engine.children import in_a_child
from tests.engine.engines import DEFAULTS, TOLERANCE, text
from tests.tools import engines

LAYER = 3 * MIB  # of the tiny model's experts
CACHED = ("--device", "emulated", "--moe-cache-mib", 4, "-c", 256, "-ub", 64)


class Load(NamedTuple):
    placement: Placement
    pinned: list  # layers
    logits: list
    mapped: list  # the bytes in RAM of each mapping of a file of the model
    staged_bytes: int


def load_and_decode(paths, pin_limit=None, env=(), **flags):
    os.environ.update(env)
    from expertd.engine.llama import bridge
    from expertd.engine.llama.library import llama
    from expertd.engine.system import host
    from expertd.engine.worker.cache.live import ExpertCache
    from expertd.engine.worker.loading import loader

    host.pin_limit = lambda vulkan: pin_limit
    flags = DEFAULTS | {"device": "emulated", "moe_cache_mib": 4, "ctx_size": 256, "ubatch_size": 64} | flags
    loaded = loader.load(EngineConfig(tuple(paths), **flags))
    _cache = ExpertCache(loaded.context, loaded.placement, counters := Counters())
    parts = [part for part in psutil.Process().memory_maps(grouped=False) if part.path in map(str, paths)]
    for tokens in (text(1, 40), [7]):
        array = (llama.llama_token * len(tokens))(*tokens)
        assert llama.llama_decode(loaded.context, llama.llama_batch_get_one(array, len(tokens))) == 0
    layers = bridge.call("describe_model", loaded.model)["experts"]
    return Load(
        loaded.placement,
        [layer["layer"] for layer in layers if layer["pinned"]],
        llama.llama_get_logits_ith(loaded.context, -1)[:256],
        [part.rss for part in parts],
        counters.totals().staged_bytes,
    )


@pytest.fixture(scope="module")
def expected(synthetic):
    """With llama.cpp's own way of pinning."""
    load = in_a_child(load_and_decode, [synthetic("tiny")], load_mode="none")
    assert (load.pinned, load.mapped) == ([0, 1, 2, 3], [])
    assert np.ptp(load.logits) > 100 * TOLERANCE
    return pytest.approx(load.logits, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("registers", "flags", "how"),
    [
        ("all", {}, "in the mapped file, with no copy"),
        ("all", {"disable": ("file-pinning",)}, "as a copy that is registered with the driver"),
        ("anonymous", {}, "as a copy that is registered with the driver"),
        ("none", {}, "as a copy in the driver's own memory, which is slow to allocate"),
    ],
)
def test_the_quickest_way_that_the_driver_allows_is_taken(synthetic, expected, registers, flags, how):
    env = {"EXPERTD_EMULATED_REGISTERS": registers}
    load = in_a_child(load_and_decode, [synthetic("tiny")], env=env, **flags)
    assert (load.pinned, load.placement.pinned, load.staged_bytes) == ([0, 1, 2, 3], True, 0)
    assert f"They are pinned {how}." in load.placement.reasons
    assert (sum(load.mapped) >= 4 * LAYER) == ("no copy" in how)
    assert load.logits == expected


def test_split_files_are_pinned_in_place_and_so_are_the_cpus_layers(tmp_path, expected):
    write_model(tmp_path / "m.gguf", "tiny", split=3)
    load = in_a_child(load_and_decode, sorted(tmp_path.glob("m-*")), n_gpu_layers=3)
    assert (load.pinned, load.logits) == ([0, 1, 2, 3], expected)
    assert sum(load.mapped) >= 4 * LAYER
    assert "They are pinned in the mapped file, with no copy." in load.placement.reasons


@pytest.mark.parametrize(
    ("registers", "flags"), [("all", {}), ("all", {"override_tensor": ("exps=CPU",)}), ("none", {})]
)
def test_the_layers_that_fit_are_pinned_and_the_rest_stay_mapped(synthetic, expected, registers, flags):
    env = {"EXPERTD_EMULATED_REGISTERS": registers}
    load = in_a_child(load_and_decode, [synthetic("tiny")], 8 * MIB, env, **flags)
    placement, (resident,) = load.placement, load.mapped  # llama.cpp unmaps across a hole, with its contents
    assert (load.pinned, placement.pinned_part, placement.pinned) == ([0, 1], 0.5, False)
    assert resident >= 2 * LAYER
    assert (resident >= 4 * LAYER) == (registers == "all")
    assert placement.cache.terms.overlap == pytest.approx(0.45)
    assert "The experts in RAM are 50% pinned." in placement.reasons
    assert load.staged_bytes > 0
    assert load.logits == expected


@pytest.mark.parametrize("registers", ["all", "anonymous"])
def test_a_driver_that_stops_half_way_gets_room_back_for_the_buffers(synthetic, expected, registers):
    env = {"EXPERTD_EMULATED_REGISTERS": registers, "EXPERTD_EMULATED_PINNED_MIB": "8"}
    load = in_a_child(load_and_decode, [synthetic("tiny")], env=env)
    assert (load.pinned, load.logits) == ([], expected)
    assert any("the driver refused" in reason for reason in load.placement.reasons)


def test_pinned_experts_are_no_private_copy(tmp_path):
    layers = 24
    model = write_model(tmp_path / "deep.gguf", replace(SHAPES["tiny"], layers=layers))

    def private_bytes(*flags):
        with serve(model, *CACHED, *flags) as server:
            complete(server)
            assert server.metrics()["expertd_experts_pinned"] == 1
            return sum(part.anonymous for part in engines(server)[0].memory_maps())

    assert private_bytes("--disable", "file-pinning") - private_bytes() > 0.8 * layers * LAYER


def complete(server):
    body = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
    assert server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize(
    ("cap_mib", "flags"), [(13, ("-c", 1024, "-ub", 1024)), (8, ("--load-mode", "none"))]
)
def test_a_pinned_load_that_fails_is_tried_again_unpinned(synthetic, cap_mib, flags):
    """By default it is the buffers that fail, once the experts have taken all that the driver gives."""
    env = {"EXPERTD_EMULATED_PINNED_MIB": str(cap_mib), "EXPERTD_EMULATED_PINNED_FAILS": "1"}
    with serve(synthetic("tiny"), *CACHED, *flags, env=env) as server:
        complete(server)
        assert re.search("WARNING.*cannot be pinned.*once more with none pinned", server.log())
        assert server.metrics()["expertd_experts_pinned"] == 0


@pytest.mark.parametrize(("cap_mib", "pinned"), [(0, 0), (1000, 1)])
def test_what_the_driver_pinned_is_reported(synthetic, cap_mib, pinned):
    with serve(synthetic("tiny"), *CACHED, env={"EXPERTD_EMULATED_PINNED_MIB": str(cap_mib)}) as server:
        complete(server)
        assert ("the driver refused" in server.log()) != pinned
        metrics = server.metrics()
        assert metrics["expertd_experts_pinned"] == metrics["expertd_experts_pinned_ratio"] == pinned


@pytest.mark.parametrize("choice", [("--device", "Emulated1"), ("-sm", "none", "-mg", 1)])
def test_a_card_that_was_not_chosen_is_not_opened(synthetic, choice):
    flags = (*CACHED[2:], *(() if "--device" in choice else CACHED[:2]), *choice, "--verbose")
    with serve(synthetic("tiny"), *flags, env={"EXPERTD_EMULATED_DEVICES": "3"}) as server:
        complete(server)
        assert re.findall(r"(\w+): context opened", server.log()) == ["Emulated1"]


def write_gemma(path, table_width):
    """A Gemma 4 with no weights in its file. Its table has a row of `table_width` floats for each token."""
    width, words, head, layers = 64, 1 << 16, 32, 2
    each = table_width // layers
    writer = gguf.GGUFWriter(path, "gemma4")
    numbers = {"block_count": layers, "context_length": 256, "embedding_length": width}
    numbers |= {"feed_forward_length": width, "embedding_length_per_layer_input": each, "vocab_size": words}
    attention = dict.fromkeys(["key_length", "value_length", "key_length_swa", "value_length_swa"], head)
    attention |= {"head_count": 1, "head_count_kv": 1, "sliding_window": 32}
    for key, value in (numbers | {f"attention.{key}": value for key, value in attention.items()}).items():
        writer.add_uint32(f"gemma4.{key}", value)
    writer.add_sliding_window_pattern([True, False])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"]
    layer = dict.fromkeys(norms, (width,)) | dict.fromkeys(["attn_q_norm", "attn_k_norm"], (head,))
    layer |= dict.fromkeys(["attn_q", "attn_k", "attn_v"], (head, width)) | {"attn_output": (width, head)}
    layer |= dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], (width, width))
    layer |= {"inp_gate": (each, width), "proj": (width, each)}
    tensors = {"token_embd": (words, width), "output_norm": (width,), "rope_freqs": (head // 2,)}
    tensors |= {"per_layer_token_embd": (words, table_width), "per_layer_proj_norm": (each,)}
    tensors |= {"per_layer_model_proj": (table_width, width)}
    tensors |= {f"blk.{n}.{name}": dims for n in range(layers) for name, dims in layer.items()}
    sizes = [4 * int(np.prod(dims)) for dims in tensors.values()]
    for (name, dims), size in zip(tensors.items(), sizes, strict=True):
        writer.add_tensor_info(f"{name}.weight", dims, np.dtype(np.float32), size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + gguf.GGUF_DEFAULT_ALIGNMENT + sum(sizes))
    return path


def host_weights(path):
    from expertd.engine.worker.loading import devices, trials

    config = EngineConfig((path,), device="emulated", ubatch_size=8)
    return trials.measure(
        config, devices.find_machine(config), Plan(256, 3, tensor_split=(1.0,))
    ).host_weights


@pytest.mark.parametrize(("table_gib", "counted_gib"), [(4, 4), (5, 0)])
def test_a_table_that_llama_cpp_leaves_on_disk_takes_no_ram(tmp_path, table_gib, counted_gib):
    path = write_gemma(tmp_path / "gemma.gguf", table_width=table_gib << 12)
    assert in_a_child(host_weights, path) == pytest.approx(counted_gib * GIB, abs=32 * MIB)
