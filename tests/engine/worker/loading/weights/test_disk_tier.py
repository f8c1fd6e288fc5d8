"""A model of which RAM holds only some experts."""

import math
from dataclasses import replace

import psutil
import pytest

from bench.synthetic import SHAPES, write_model
from expertd.engine.protocol.config import GIB, MIB, CacheSettings
from expertd.engine.protocol.placement import DiskTier
from expertd.engine.worker.loading.weights import disk_tier
from tests.engine.engines import ask, assert_same, running, set_cache, text

pytestmark = pytest.mark.anyio

DEEP = replace(SHAPES["tiny"], layers=8)
EXPERT = 96 * 1024
TOKEN, LAYER = EXPERT * DEEP.experts_used * DEEP.layers, EXPERT * DEEP.experts  # 3 MiB each
CARD = {"device": "emulated", "cpu_moe": True, "load_mode": "mmap", "ubatch_size": 512}
UNCACHED = CARD | {"moe_cache_mib": 0}
CACHED = CARD | {"moe_cache_mib": 5, "moe_cache_cpu_share": 0}


async def converse(model, **settings):
    async with running(model, **settings) as engine:
        replies = [await ask(engine, text(seed, length)) for seed, length in enumerate((3, 600, 70, 20))]
        return replies, engine.counters


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("tiny", {}),
        ("tiny-swa", {"threads": 2}),
        ("tiny-looped", {}),
        ("tiny", CACHED),
        ("tiny-swa", CACHED | {"moe_cache_cpu_share": 0.5, "moe_cache_mib": 2}),
        ("tiny", UNCACHED),
        ("tiny", UNCACHED | {"n_gpu_layers": 3, "no_op_offload": True}),
    ],
)
async def test_every_path_reads_from_disk_and_computes_the_same(synthetic, shape, settings):
    expected, plain = await converse(synthetic(shape), **settings)
    replies, counters = await converse(synthetic(shape), **settings, expert_ram=4)
    for reply, wanted in zip(replies, expected, strict=True):
        assert_same(reply, wanted)
    totals = counters.totals()
    assert min(totals.disk_decode_bytes, totals.disk_prefill_bytes) > LAYER
    assert 3 * MIB < totals.ram_held_bytes <= totals.ram_room_bytes == 4 * MIB
    assert (counters.stats().hits, counters.stats().misses) == (plain.stats().hits, plain.stats().misses)
    is_pipelined = settings == UNCACHED
    assert not is_pipelined or totals.pipelined_bytes == plain.totals().pipelined_bytes > 0
    assert plain.totals().disk_decode_bytes == plain.totals().ram_room_bytes == 0


@pytest.mark.parametrize("ram_mib", [1, 7])
async def test_split_files_with_matrices_of_odd_sizes(tmp_path, ram_mib):
    model = write_model(tmp_path / "odd.gguf", replace(SHAPES["tiny"], feed_forward=75), split=3)
    paths = {"paths": tuple(sorted(tmp_path.glob("*.gguf")))}
    async with running(model, **paths) as plain, running(model, **paths, expert_ram=ram_mib) as engine:
        for prompt in (text(1, 100), text(2, 5)):
            assert_same(await ask(engine, prompt), await ask(plain, prompt))
        assert engine.counters.totals().disk_prefill_bytes > ram_mib * MIB


async def read_for_one_token(engine):
    before = engine.counters.totals().disk_decode_bytes
    await ask(engine, [7], 1)
    return engine.counters.totals().disk_decode_bytes - before


async def test_a_token_reads_just_its_experts_and_a_long_prompt_leaves_them_in_ram(synthetic):
    async with running(synthetic(DEEP), expert_ram=10, ubatch_size=256) as engine:
        assert await read_for_one_token(engine) == TOKEN
        await ask(engine, text(1, 768), 1)
        assert engine.counters.totals().disk_prefill_bytes > 3 * 10 * MIB
        assert await read_for_one_token(engine) == 0


async def test_a_later_chunk_finds_some_of_an_earlier_ones_experts(synthetic):
    async with running(synthetic(DEEP), expert_ram=18, ubatch_size=256) as engine:
        await ask(engine, text(1, 256), 1)
        first = engine.counters.totals().disk_prefill_bytes
        await ask(engine, text(2, 256), 1)
        assert engine.counters.totals().disk_prefill_bytes - first < 0.6 * first


@pytest.mark.parametrize(("uses", "leaves"), [(1, False), (5, True)])
async def test_an_expert_that_has_settled_on_the_card_leaves_ram_first(synthetic, uses, leaves):
    async with running(synthetic(DEEP), **CACHED | {"moe_cache_mib": 7}, expert_ram=13) as engine:
        await ask(engine, [8], 1)  # takes the first slots, which a prompt borrows and then fills from RAM
        reads = [await read_for_one_token(engine) for _ in range(uses)]
        assert sum(reads) == reads[0] > TOKEN / 2
        await ask(engine, text(1, 500), 1)
        await set_cache(engine, CacheSettings(0, 0))
        assert await read_for_one_token(engine) == pytest.approx(reads[0] * leaves, abs=TOKEN / 4)


async def test_the_experts_in_ram_take_what_the_counter_says(synthetic):
    async with running(synthetic(DEEP), expert_ram=5) as engine:
        await ask(engine, text(1, 200), 20)
        maps = psutil.Process(engine.pid).memory_maps()
        held = sum(each.size for each in maps if each.path.startswith("/dev/zero"))
        assert held == engine.counters.totals().ram_held_bytes == 5 * MIB


def test_the_room_gives_way_to_other_programs_and_comes_back(monkeypatch):
    state = {"free": 9 * GIB, "held": 0}

    def call(name, context, room=None, **_):
        if name == "disk_set_room":
            state.update(free=state["free"] + state["held"] - room, held=room)
        return {"disk_open": [], "disk_held": state["held"]}.get(name)

    monkeypatch.setattr(disk_tier.bridge, "call", call)
    monkeypatch.setattr(disk_tier.host, "available_ram", lambda: state["free"])
    ram = disk_tier.ExpertRam(None, (), DiskTier(20 * GIB, GIB, room=6 * GIB, keep_free=GIB))
    ram.close()
    for taken, held in ((0, 6), (3, 5), (0, 5), (-3, 6)):
        state["free"] -= taken * GIB
        ram.adjust()
        assert state["held"] == held * GIB


def test_no_more_is_held_than_the_process_can_map():
    assert disk_tier.mappable([[MIB, 30_000]], 65_530) == math.inf
    assert disk_tier.mappable([[2 * MIB, 20_000], [MIB, 20_000]], 64_096) == (20_000 + 2 * 10_000) * MIB
