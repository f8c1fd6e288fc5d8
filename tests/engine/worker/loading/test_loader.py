"""Loading in the real engine process, on tiny models."""

import re
import socket

import pytest

from bench.synthetic import write_model
from expertd.engine.protocol.config import MIB, CacheSettings, Emulation, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Plan
from tests.engine.children import child_process
from tests.engine.engines import ask, assert_same, finish, running, set_cache, submit, text
from tests.engine.paper_models import PaperModel

pytestmark = pytest.mark.anyio

PROMPT = text(1, 40)


@pytest.fixture(scope="module")
async def expected(synthetic):
    async with running(synthetic("tiny")) as engine:
        assert (engine.placement.devices, engine.placement.repack, engine.layout) == ((), True, None)
        return await ask(engine, PROMPT)


def cached_layers(engine):
    return [list(group.layers) for group in engine.layout.groups]


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        ({"n_cpu_moe": 3}, [0, 1, 2]),
        ({"override_tensor": (r"blk\.1\.ffn_.*_exps=CPU,blk\.3\.ffn_.*_exps=CPU",)}, [1, 3]),
        ({"n_gpu_layers": 3, "cpu_moe": True}, [2, 3]),
        ({"override_tensor": (r"blk\.0\.ffn_.*_exps=Emulated0",), "cpu_moe": True}, [1, 2, 3]),
    ],
)
async def test_the_cache_serves_the_layers_that_the_flags_leave_in_ram(synthetic, expected, flags, layers):
    async with running(synthetic("tiny"), device="emulated", moe_cache_cpu_share=0.5, **flags) as engine:
        assert cached_layers(engine) == [layers]
        assert engine.counters.totals().slots == 32 * len(layers)
        assert_same(await ask(engine, PROMPT), expected)
        assert engine.counters.stats().hits > 0


async def test_two_devices_follow_the_tensor_split(synthetic, expected, monkeypatch):
    monkeypatch.setenv("EXPERTD_EMULATED_DEVICES", "2")
    flags = {"tensor_split": (1, 3), "moe_cache_mib": 6}
    async with running(synthetic("tiny"), device="Emulated1,emulated0", **flags) as engine:
        assert [device.split()[0] for device in engine.placement.devices] == ["Emulated1", "Emulated0"]
        assert cached_layers(engine) == [[0, 1], [2, 3]]
        assert_same(await ask(engine, PROMPT), expected)


@pytest.mark.parametrize(
    ("flags", "pinned"),
    [({}, True), ({"load_mode": "mmap"}, False), ({"load_mode": "none", "no_host": True}, False)],
)
async def test_the_share_comes_from_the_speed_of_the_experts_real_memory(
    synthetic, monkeypatch, flags, pinned
):
    # Pacing only slows things down, and these are so slow that no load on the machine can cross them.
    monkeypatch.setenv("EXPERTD_EMULATED_PAGEABLE_GIBS", "0.1")
    emulation = Emulation(link_gibs=100, cpu_gibs=0.3)
    async with running(
        synthetic("tiny"), device="emulated", emulation=emulation, moe_cache_mib=4, **flags
    ) as engine:
        assert engine.placement.pinned == pinned
        assert (engine.cache.cpu_share > 0.5) != pinned


@pytest.mark.parametrize(
    ("shape", "flash_attn", "vram_mib"),
    [("tiny", "off", 32), ("tiny-swa", "on", 16), ("tiny-hybrid", "on", 16)],
)
async def test_a_full_card_with_no_margin_serves_a_full_context_and_a_full_batch(
    synthetic, shape, flash_attn, vram_mib
):
    flags = {"emulation": Emulation(vram_mib=vram_mib), "fit_target": 0, "ctx_size": 2048, "parallel": 8}
    flags |= {"flash_attn": flash_attn, "moe_cache_cpu_share": 0.5}
    async with running(synthetic(shape), device="emulated", **flags) as engine:
        assert 0 < engine.cache.size_mib < 12
        replies = [await ask(engine, text(0, 2040), 4)]
        streams = [submit(engine, text(seed, 30 * seed), 20) for seed in range(1, 9)]
        replies += [await finish(stream) for stream in streams]
        assert [len(reply.tokens) for reply in replies] == [4] + [20] * 8
        assert engine.restarts == 0


async def test_the_smallest_cache_that_is_offered_gives_every_layer_its_slots(starter):
    flags = {"device": "emulated", "moe_cache_cpu_share": 0.5, "load_mode": "mmap"}
    with pytest.raises(UserError, match="too small") as refusal:
        async with running(starter, moe_cache_mib=1, **flags):
            pass
    smallest = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    async with running(starter, moe_cache_mib=smallest, **flags) as engine:
        assert len(engine.layout.groups) == 2  # Q4_K_M stores some layers with more bits
        assert engine.counters.totals().slots >= 2 * engine.layout.n_used
        await ask(engine, text(1, 1), 2)
        assert engine.counters.stats().lookups == 2 * engine.layout.n_layer


async def test_experts_in_ram_can_be_cached_later(synthetic, expected):
    async with running(synthetic("tiny"), device="emulated", cpu_moe=True, moe_cache_mib=0) as engine:
        assert (cached_layers(engine), engine.counters.totals().slots) == ([[0, 1, 2, 3]], 0)
        await set_cache(engine, CacheSettings(4, 0.0))
        assert_same(await ask(engine, PROMPT), expected)
        assert engine.counters.stats().hits > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"device": "CUDA7"}, "no device 'cuda7'.*auto, cpu, emulated"),
        ({"emulation": Emulation(link_gibs=1e9)}, "EXPERTD_EMULATED_LINK_GIBS"),
        ({"override_tensor": ("exps",)}, "REGEX=BUFFER_TYPE"),
        ({"override_tensor": ("(exps=CPU",)}, "REGEX=BUFFER_TYPE"),
        ({"override_tensor": ("exps=CUDA0",)}, "one of CPU, Emulated0"),
        ({"cache_type_v": "q8_0", "flash_attn": "off"}, "requires flash_attn.*change -ctk, -ctv or -fa"),
        ({"parallel": 300}, "lower -np"),
    ],
)
async def test_a_setting_that_llama_cpp_cannot_use_is_refused(synthetic, flags, message):
    with pytest.raises(UserError, match=message):
        async with running(synthetic("tiny"), **{"device": "emulated"} | flags):
            pass


async def test_an_rpc_server_that_does_not_answer_is_refused(synthetic):
    with socket.socket() as bound:  # and never listening
        bound.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{bound.getsockname()[1]}"
        with pytest.raises(UserError, match=re.escape(f"No RPC server answers at {endpoint}")):
            async with running(synthetic("tiny"), device="auto", rpc=(endpoint,)):
                pass


def measure_outline(path, plan):
    from expertd.engine.worker.loading import devices, trials

    config = EngineConfig((path,), device="emulated")
    machine = devices.find_machine(config)
    return trials.describe(config), trials.measure(config, machine, plan)


@pytest.mark.parametrize("name", ["gpt-oss-120b", "qwen3-30b-a3b"])
def test_the_paper_models_match_what_llama_cpp_measures(tmp_path, name):
    paper = PaperModel(name)
    plan = Plan(32768, paper.shape.layers + 1, frozenset(range(30)), (1.0,))
    with child_process() as child:
        path = write_model(tmp_path / "sparse.gguf", name, sparse=True)
        model, real = child.submit(measure_outline, path, plan).result()
    ours = paper.measure(plan)
    assert [each.size for each in model.experts.values()] == [e.size for e in paper.model.experts.values()]
    assert (real.cacheable, real.context, real.host_weights) == (
        ours.cacheable,
        ours.context,
        ours.host_weights,
    )
    assert real.devices == pytest.approx(ours.devices, abs=150 * MIB)


async def test_an_automatic_share_weighs_the_devices_own_speed(synthetic):
    machine = Emulation(link_gibs=0.1, cpu_gibs=0.05)
    flags = {"device": "emulated", "emulation": machine, "moe_cache_mib": 16}
    async with running(synthetic("tiny"), **flags) as engine:
        assert engine.cache.policy == "value"
        assert 0 < engine.cache.terms.device_cost < 1  # only the CPU is held back
