"""What a real backend does without saying so: offsets of 32 bits, and uploads that overtake its graphs."""

from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type

from bench.synthetic import SHAPES, Shape, write_model
from bench.turns.timing_mode import generated_trace
from expertd.engine.protocol.config import VALUE, Emulation
from expertd.engine.protocol.hot_set import HotSetFile
from tests.engine.engines import ask, assert_same, running, text

pytestmark = pytest.mark.anyio


def hollow(shape, folder, monkeypatch):
    """For the timing mode, where a model and a cache of any size take no memory."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setenv("EXPERTD_EMULATED_ROUTING", str(generated_trace(shape, 32)))
    monkeypatch.setenv("EXPERTD_EMULATED_RAM_MIB", "100000")
    return write_model(folder / "hollow.gguf", shape, sparse=True)


async def test_a_large_cache_of_f16_experts_stays_within_the_kernels_offsets(tmp_path, monkeypatch):
    shape = replace(SHAPES["qwen3-30b-a3b"], layers=12, vocabulary=260, expert_type=Type.F16)
    model = hollow(shape, tmp_path, monkeypatch)
    flags = {"device": "emulated", "cpu_moe": True, "moe_cache_mib": 13_000, "ubatch_size": 128}
    async with running(model, **flags, emulation=Emulation(link_gibs=1e6, vram_mib=16_000)) as engine:
        assert len((await ask(engine, text(1, 100), 4)).tokens) == 4
        assert (engine.cache.size_mib, len(engine.layout.groups), engine.restarts) == (13_000, 2, 0)


async def test_banks_keep_the_few_row_kernel_and_a_hot_set_outlives_the_cut(tmp_path):
    shape = Shape(layers=13, experts=512, embedding=64, feed_forward=32, expert_type=Type.Q8_0)
    model = write_model(tmp_path / "many.gguf", shape)  # 6,656 experts, in 41 MiB
    flags = {"device": "emulated", "cpu_moe": True, "moe_cache_mib": 8, "moe_cache_cpu_share": 0.5}
    flags |= {"hot_set": HotSetFile(tmp_path / "hot-set", "0" * 16), "ubatch_size": 32, "ctx_size": 256}
    async with running(model, **flags, emulation=Emulation(vram_mib=32)) as engine:
        assert len(engine.layout.groups) == 1  # this card cannot hold 6,143 of them
        expected = await ask(engine, text(1, 8))
        filled = engine.counters.filled_by_layer()
    async with running(model, **flags) as engine:
        assert [len(group.layers) for group in engine.layout.groups] == [6, 7]
        assert engine.counters.filled_by_layer() == filled
        assert_same(await ask(engine, text(1, 8)), expected)


@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        ("tiny", {"moe_cache_policy": VALUE}),
        ("tiny-swa", {"moe_cache_cpu_share": 0.5, "no_host": True}),
        ("tiny-looped", {"moe_cache_cpu_share": 0.5}),
    ],
)
async def test_uploads_with_a_queue_of_their_own_overwrite_nothing_in_use(
    synthetic, monkeypatch, shape, flags
):
    prompts = [text(seed, length) for seed, length in enumerate((8, 31, 100, 600))]
    async with running(synthetic(shape)) as engine:
        expected = [await ask(engine, prompt, 12) for prompt in prompts]
    monkeypatch.setenv("EXPERTD_EMULATED_UPLOAD_QUEUE", "1")
    async with running(synthetic(shape), device="emulated", moe_cache_mib=5, **flags) as engine:
        for prompt, reply in zip(prompts, expected, strict=True):
            assert_same(await ask(engine, prompt, 12), reply)
        assert min(engine.counters.stats().cpu_misses, engine.counters.stats().upload_misses) > 0
