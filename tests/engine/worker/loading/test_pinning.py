"""What is pinned, mapped and opened, in the real engine on tiny models."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import gguf
import numpy as np
import psutil
import pytest

from bench.harness.servers import serve
from expertd.engine.protocol.config import GIB, MIB, EngineConfig
from expertd.engine.protocol.placement import Plan
from tests.engine.engines import DEFAULTS, TOLERANCE, text

LAYER = 3 * MIB  # of the tiny model's experts
CACHED = ("--device", "emulated", "--moe-cache-mib", 4, "-c", 256, "-ub", 64)


def in_a_child(function, *arguments, **keywords):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *arguments, **keywords).result()


def load_and_decode(path, pin_limit, **flags):
    """The placement, the pinned layers, some logits, and the bytes in RAM of each mapping of the file."""
    from expertd.engine.llama import bridge
    from expertd.engine.llama.library import llama
    from expertd.engine.system import host
    from expertd.engine.worker.loading import loader

    host.pin_limit = lambda vulkan: pin_limit
    flags = DEFAULTS | {"device": "emulated", "moe_cache_mib": 4, "ctx_size": 256, "ubatch_size": 64} | flags
    loaded = loader.load(EngineConfig((path,), **flags))
    mapped = [part.rss for part in psutil.Process().memory_maps(grouped=False) if part.path == str(path)]
    for tokens in (text(1, 40), [7]):
        array = (llama.llama_token * len(tokens))(*tokens)
        assert llama.llama_decode(loaded.context, llama.llama_batch_get_one(array, len(tokens))) == 0
    layers = bridge.call("describe_model", loaded.model)["experts"]
    pinned = [layer["layer"] for layer in layers if layer["pinned"]]
    return loaded.placement, pinned, llama.llama_get_logits_ith(loaded.context, -1)[:256], mapped


@pytest.mark.parametrize("flags", [{}, {"override_tensor": ("exps=CPU",)}])
def test_the_layers_that_fit_are_pinned_and_the_rest_stay_mapped(synthetic, flags):
    placement, pinned, logits, mapped = in_a_child(load_and_decode, synthetic("tiny"), 8 * MIB, **flags)
    assert (pinned, placement.pinned_part, placement.pinned) == ([0, 1], 0.5, False)
    (resident,) = mapped  # llama.cpp unmaps across a hole, with whatever has moved into it
    assert 2 * LAYER <= resident < 3 * LAYER
    assert placement.cache.terms.overlap == pytest.approx(0.45)
    assert "The experts in RAM are 50% pinned." in placement.reasons
    _, all_pinned, expected, _ = in_a_child(load_and_decode, synthetic("tiny"), None, **flags)
    assert all_pinned == [0, 1, 2, 3]
    assert logits == pytest.approx(expected, abs=TOLERANCE)


def complete(server):
    body = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
    assert server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize("flags", [(), ("--load-mode", "none")])
def test_a_pinned_load_that_fails_is_tried_again_unpinned(synthetic, flags):
    env = {"EXPERTD_EMULATED_PINNED_MIB": "8", "EXPERTD_EMULATED_PINNED_FAILS": "1"}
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
    from expertd.engine.worker.loading import devices, loader

    config = EngineConfig((path,), device="emulated", ubatch_size=8)
    return loader.measure(
        config, devices.find_machine(config), Plan(256, 3, tensor_split=(1.0,))
    ).host_weights


@pytest.mark.parametrize(("table_gib", "counted_gib"), [(4, 4), (5, 0)])
def test_a_table_that_llama_cpp_leaves_on_disk_takes_no_ram(tmp_path, table_gib, counted_gib):
    path = write_gemma(tmp_path / "gemma.gguf", table_width=table_gib << 12)
    assert in_a_child(host_weights, path) == pytest.approx(counted_gib * GIB, abs=32 * MIB)
