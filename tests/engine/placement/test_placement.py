"""Placement as a pure function, on the sizes of real models."""

import pickle
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expertd.engine.placement.choices import (
    choose_share,
    place,
    with_link_work,
    with_pinning,
    with_share,
)
from expertd.engine.protocol.config import GIB, MIB, UNLIMITED_MIB, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Device, Machine, Speeds, mixed_gibs
from tests.engine.paper_models import PaperModel

GPT, QWEN, DENSE = PaperModel("gpt-oss-120b"), PaperModel("qwen3-30b-a3b"), PaperModel("tiny-dense")


def machine(*cards_gb, ram_gb=64, **device):
    """The driver takes a little of each card, and the system some of the RAM."""
    sizes = [int(gb * GIB) for gb in cards_gb]
    cards = (Device(f"GPU{n}", "a card", size * 24 // 25, size, **device) for n, size in enumerate(sizes))
    return Machine(tuple(cards), int((ram_gb - 3) * GIB), cores=8)


def placed(paper, where, **flags):
    return place(EngineConfig((), **flags), where, paper.model, paper.measure)


def left_on_cards(paper, where, placement, full=False):
    """At start, or with the context `full`."""
    cached = not full and placement.cache.size_mib >= paper.measure(placement.plan).cache.prompts_mib
    needs = paper.measure(
        replace(placement.plan, n_ctx=placement.n_ctx if full else placement.first_cells, cached=cached)
    )
    parts = needs.cache.parts
    return [
        card.free - used - parts.get(n, 0) * placement.cache.size_mib * MIB
        for n, (card, used) in enumerate(zip(where.devices, needs.devices, strict=True))
    ]


def with_cache(placement, size_mib):
    return replace(placement, cache=replace(placement.cache, size_mib=size_mib))


def says(placement, words):
    return any(words in reason for reason in placement.reasons)


@pytest.mark.parametrize("ram_gb", [32, 64])
@pytest.mark.parametrize("card_gb", [8, 12])
def test_qwen_gets_pinned_experts_and_the_rest_of_the_card_as_its_cache(card_gb, ram_gb):
    where = machine(card_gb, ram_gb=ram_gb)
    placement = placed(QWEN, where)
    assert placement.plan.host_layers == set(range(48))
    assert (placement.n_ctx, placement.load_mode, placement.pinned) == (40960, "none", True)
    assert (placement.cache_ram_mib, placement.repack) == (8192, False)
    assert 1024 * MIB <= left_on_cards(QWEN, where, placement)[0] < 1025 * MIB
    assert (placement.first_cells, placement.n_ubatch, placement.largest_chunk) == (4096, 512, 12288)


@pytest.mark.parametrize(("card_gb", "asked_mib"), [(5, None), (8, 2000)])
def test_the_default_context_is_as_long_as_the_card_holds(card_gb, asked_mib):
    where = machine(card_gb)
    placement = placed(QWEN, where, moe_cache_mib=asked_mib)
    assert 16384 < placement.n_ctx < 40960
    assert says(placement, "instead of 40960")
    (left,) = left_on_cards(QWEN, where, with_cache(placement, asked_mib or 0), full=True)
    assert 0 <= left - placement.margin_mib * MIB < 150 * MIB  # 1,024 more tokens take 98


def test_a_kv_cache_that_is_allocated_at_start_keeps_the_short_default():
    placement = placed(QWEN, machine(8), kv_step=0)
    assert placement.first_cells == placement.n_ctx == 16384
    assert placed(QWEN, machine(8), ubatch_size=1024).largest_chunk is None


@pytest.mark.parametrize("card_gb", [4.9, 5, 12])
def test_a_restart_keeps_the_context_that_clients_know(card_gb):
    first = placed(QWEN, machine(5))
    again = placed(QWEN, machine(card_gb), promised_ctx=first.n_ctx)
    assert again.n_ctx == first.n_ctx
    assert card_gb != 5 or again == first


@pytest.mark.parametrize("ram_gb", [32, 64])
def test_qwen_fits_a_24_gb_card_and_needs_no_cache(ram_gb):
    placement = placed(QWEN, machine(24, ram_gb=ram_gb))
    assert (placement.cache.size_mib, placement.plan.host_layers, placement.n_ctx) == (0, set(), 40960)
    assert says(placement, "no cache is needed")


def test_a_model_that_fits_gets_large_chunks_and_its_kv_cache_gives_way_only_on_a_full_card():
    full, roomy, two = (placed(QWEN, machine(*cards)) for cards in ([24], [48], [24, 24]))
    assert (full.largest_chunk, roomy.largest_chunk, two.largest_chunk) == (2048, 2048, None)
    assert (full.first_cells, roomy.first_cells, two.first_cells) == (4096, 40960, 40960)
    assert placed(QWEN, machine(24), ubatch_size=512).first_cells == 40960


@pytest.mark.parametrize("card_gb", [8, 12, 24])
def test_gpt_oss_keeps_on_the_card_just_what_ram_cannot_hold(card_gb):
    assert len(placed(GPT, machine(card_gb, ram_gb=64)).plan.host_layers) == 36
    where = machine(card_gb, ram_gb=62)
    placement = placed(GPT, where)
    assert len(placement.plan.host_layers) == 35
    assert (placement.load_mode, placement.pinned) == ("mmap", False)
    assert GPT.measure(placement.plan).host + placement.cache_ram_mib * MIB <= where.ram * 31 / 32
    assert 1024 * MIB <= left_on_cards(GPT, where, placement)[0] < 1025 * MIB
    assert says(placement, "RAM cannot hold them all")
    assert not says(placement, "read from disk")


@pytest.mark.parametrize("card_gb", [8, 12, 24])
def test_gpt_oss_overflows_32_gb_so_it_is_mapped_and_the_cache_keeps_a_quarter_of_the_room(card_gb):
    placement = placed(GPT, machine(card_gb, ram_gb=32), kv_step=0, ubatch_size=512)
    assert placement.plan.host_layers == placed(GPT, machine(card_gb, ram_gb=32)).plan.host_layers
    resident, cache = 36 - len(placement.plan.host_layers), placement.cache.size_mib * MIB
    layer = GPT.model.experts[0].size
    assert resident > 0
    assert 0 <= cache - (cache + resident * layer) / 4 < layer
    assert (placement.load_mode, placement.pinned, placement.cache_ram_mib) == ("mmap", False, 0)
    assert says(placement, "read from disk")


def pinned_bytes(paper, placement):
    needs = paper.measure(placement.plan)
    if placement.load_mode == "none":
        return needs.host
    return paper.model.experts_bytes(placement.pinned_layers) + needs.host_buffers


@pytest.mark.parametrize(
    ("paper", "ram_gb", "limit_gb", "most_gb"),
    [(GPT, 64, None, 0.8 * 61), (GPT, 64, 28, 28), (QWEN, 32, 14, 14)],
)
def test_as_many_layers_are_pinned_as_ram_and_the_driver_allow(paper, ram_gb, limit_gb, most_gb):
    placement = placed(paper, replace(machine(12, ram_gb=ram_gb), pin_limit=limit_gb and limit_gb * GIB))
    next_layer = paper.model.experts[len(placement.pinned_layers)].size
    assert 0 <= most_gb * GIB - pinned_bytes(paper, placement) < next_layer
    size = paper.model.experts_bytes
    assert placement.pinned_part == size(placement.pinned_layers) / size(placement.cacheable)
    assert (placement.load_mode, placement.pinned) == ("mmap", False)
    assert says(placement, f"{len(placement.pinned_layers)} of those layers are to be pinned")


@pytest.mark.parametrize(
    ("ram_gb", "flags"), [(32, {}), (64, {"load_mode": "mmap"}), (64, {"no_host": True})]
)
def test_no_layer_is_pinned_where_ram_is_short_or_a_flag_forbids(ram_gb, flags):
    assert placed(GPT, machine(12, ram_gb=ram_gb), **flags).pinned_layers == ()


def test_a_flag_pins_past_the_drivers_usual_limit():
    assert placed(QWEN, replace(machine(12), pin_limit=GIB), load_mode="none").pinned


@pytest.mark.parametrize(("part", "gibs"), [(0, 10), (0.5, 15), (1, 30)])
def test_the_link_speed_follows_the_pinned_part(part, gibs):
    assert mixed_gibs(part, {True: 30, False: 10}.get) == pytest.approx(gibs)


def test_gpt_oss_is_pinned_where_ram_is_ample():
    placement = placed(GPT, machine(12, ram_gb=128))
    assert (len(placement.plan.host_layers), placement.pinned) == (36, True)


@pytest.mark.parametrize(("device", "flags"), [({"can_pin": False}, {}), ({}, {"no_host": True})])
def test_experts_that_cannot_be_pinned_are_mapped(device, flags):
    placement = placed(QWEN, machine(8, **device), **flags)
    assert (placement.load_mode, placement.pinned) == ("mmap", False)


def test_two_cards_share_the_resident_layers_and_the_cache():
    where = machine(12, 24, ram_gb=48)
    placement = placed(GPT, where)
    homes = GPT.measure(replace(placement.plan, host_layers=frozenset(range(36)))).cacheable
    assert {homes[layer] for layer in homes.keys() - placement.plan.host_layers} == {0, 1}
    assert 1024 * MIB <= min(left_on_cards(GPT, where, placement)) < 1025 * MIB


def test_explicit_flags_win():
    flags = {"ctx_size": 50_000, "fit_target": 100, "load_mode": "mmap", "cache_ram": 5, "threads": 3}
    cache = {"moe_cache_mib": 2000, "moe_cache_cpu_share": 0.3}
    got = placed(QWEN, machine(24, 24), ubatch_size=4096, tensor_split=(3, 1), **flags, **cache)
    assert (got.n_ctx, got.margin_mib, got.load_mode, got.cache_ram_mib, got.threads) == tuple(flags.values())
    assert (got.cache.size_mib, got.cache.cpu_share, got.plan.tensor_split) == (2000, 0.3, (3, 1))
    assert (got.n_batch, got.n_ubatch, got.threads_batch) == (4096, 4096, 3)
    assert len(got.plan.host_layers) == 48  # although the model would fit
    assert pickle.loads(pickle.dumps(got)) == got


def test_a_partial_ncmoe_caches_its_layers_and_no_more_than_they_hold():
    placement = placed(QWEN, machine(48), n_cpu_moe=10)
    assert placement.plan.host_layers == set(range(10))
    experts = sum(QWEN.model.experts[layer].size for layer in range(10))
    assert experts < placement.cache.size_mib * MIB < experts * 1.05


def test_with_the_cache_off_the_card_is_filled_with_layers_unless_cmoe_forbids():
    where = machine(12)
    placement = placed(QWEN, where, moe_cache_mib=0)
    assert (placement.cache.size_mib, placement.repack) == (0, False)
    assert 0 <= left_on_cards(QWEN, where, placement, full=True)[0] - GIB < QWEN.model.experts[0].size
    assert len(placed(QWEN, where, moe_cache_mib=0, cpu_moe=True).plan.host_layers) == 48


def test_a_card_too_small_for_the_rest_of_the_model_takes_the_layers_that_fit():
    where = machine(1)
    placement = placed(QWEN, where)
    assert 0 < placement.plan.n_gpu_layers < 49
    one_more = replace(placement.plan, n_gpu_layers=placement.plan.n_gpu_layers + 1)
    assert placement.margin_mib == 128
    assert QWEN.measure(one_more).devices[0] > where.devices[0].free - 128 * MIB


def test_the_cpu_alone_repacks_only_what_ram_holds():
    roomy, short = placed(QWEN, machine()), placed(GPT, machine(ram_gb=32))
    assert (roomy.devices, roomy.repack, roomy.n_ctx, roomy.threads) == ((), True, 40960, 8)
    assert (short.repack, short.n_ctx) == (False, 16384)  # of RAM that is short, the KV cache gets little


def test_the_emulated_gpu_is_left_a_core():
    assert placed(DENSE, machine(4, emulated=True)).threads == 7


@pytest.mark.parametrize(("asked", "bound", "step"), [(10, "at least", -1), (9000, "at most", 1)])
def test_a_cache_of_the_wrong_size_is_refused_with_the_nearest_that_works(asked, bound, step):
    with pytest.raises(UserError) as refusal:
        placed(QWEN, machine(8), moe_cache_mib=asked)
    nearest = int(re.search(rf"{bound} (\d+)", str(refusal.value))[1])
    assert placed(QWEN, machine(8), moe_cache_mib=nearest).cache.size_mib == nearest
    with pytest.raises(UserError, match=bound):
        placed(QWEN, machine(8), moe_cache_mib=nearest + step)


@pytest.mark.parametrize(
    ("paper", "where", "flags", "fix"),
    [
        (QWEN, machine(), {"moe_cache_mib": 100}, "needs a GPU"),
        (DENSE, machine(8), {"moe_cache_mib": 100}, "dense"),
        (QWEN, machine(24), {"moe_cache_mib": 100, "n_cpu_moe": 0}, "nothing to cache"),
        (QWEN, machine(24), {"moe_cache_mib": 100, "n_gpu_layers": 0}, "nothing to cache"),
        (QWEN, machine(1), {"moe_cache_mib": 100}, "the smallest cache takes"),
        (QWEN, machine(8), {"n_gpu_layers": 99, "n_cpu_moe": 0}, "leave out -ncmoe"),
        (QWEN, machine(8), {"n_gpu_layers": 99, "ctx_size": 200_000}, "lower -c"),
        (QWEN, machine(ram_gb=8), {"ctx_size": 200_000}, "lower -c"),
        (QWEN, machine(8), {"tensor_split": (1, 1)}, "one for each device"),
        (GPT, machine(8, ram_gb=32), {"load_mode": "mlock"}, "use --load-mode mmap"),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(paper, where, flags, fix):
    with pytest.raises(UserError, match=fix):
        placed(paper, where, **flags)


@settings(max_examples=150)
@given(
    paper=st.sampled_from([GPT, QWEN]),
    cards_gb=st.lists(st.floats(0.5, 48), min_size=1, max_size=3),
    ram_gb=st.integers(8, 128),
    moe_cache_mib=st.none() | st.just(0) | st.integers(1, 8000),
    n_cpu_moe=st.none() | st.integers(0, 50),
)
def test_no_placement_overdraws_a_card_or_pins_too_much(paper, cards_gb, ram_gb, moe_cache_mib, n_cpu_moe):
    where = machine(*cards_gb, ram_gb=ram_gb)
    try:
        placement = placed(paper, where, moe_cache_mib=moe_cache_mib, n_cpu_moe=n_cpu_moe)
    except UserError:
        assert moe_cache_mib  # nothing else here can be refused
        return
    for moment, full in [(placement, False), (with_cache(placement, moe_cache_mib or 0), True)]:
        for card, left in zip(where.devices, left_on_cards(paper, where, moment, full), strict=True):
            assert left >= min(card.free, placement.margin_mib * MIB) - 1
    assert moe_cache_mib in (None, placement.cache.size_mib)
    assert not placement.pinned_layers or pinned_bytes(paper, placement) <= 0.8 * where.ram


@pytest.mark.parametrize(
    ("upload_gibs", "cpu_gibs", "pinned", "share"),
    [
        (4.1, 25.3, False, 0.85),
        (23, 52.5, True, 0.7),
        (25, 20, False, 0),
        (25, 20, True, 0.45),
        (25, 8, True, 0),
        (0.1, 50, False, 0.95),
    ],
)
def test_the_share_follows_the_speeds(upload_gibs, cpu_gibs, pinned, share):
    speeds = Speeds(upload_gibs, cpu_gibs, pinned, device_gibs=400)
    assert choose_share(speeds) == share
    assert with_share(placed(QWEN, machine(8)), speeds, "classlru").cache.cpu_share == (share or 0.05)
    chosen = with_share(placed(QWEN, machine(8)), speeds, None).cache
    assert chosen.policy == "value"  # with a slow CPU too, which may only be busy
    assert (chosen.terms.upload_cost, chosen.terms.device_cost) == (cpu_gibs / upload_gibs, cpu_gibs / 400)


@pytest.mark.parametrize("pinned", [False, 0.75])
def test_pinning_that_failed_is_reported(pinned):
    placement = with_pinning(placed(QWEN, machine(8)), pinned, ["file", "copy"])
    assert says(placement, "with no copy, and in part as a copy") == bool(pinned)
    assert placement.pinned_part == pinned
    assert not placement.pinned
    assert says(placement, "the driver refused")


@pytest.mark.parametrize(
    ("pinned", "remote", "expected"),
    [(0, False, (True, False)), (1, False, (True, True)), (0, True, (False, False))],
)
def test_a_local_device_prefetches_and_divides_pinned_experts(pinned, remote, expected):
    placement = with_pinning(placed(QWEN, machine(8)), pinned, ["file"])
    (device,) = machine(8, remote=remote).devices
    terms = with_link_work(placement, EngineConfig(()), device).cache.terms
    assert (terms.admission_cost > 0, terms.divides) == expected


@pytest.mark.parametrize(("vram_gb", "pinned", "half_life"), [(6, 1, 12), (32, 1, 24), (6, 0, 24)])
def test_a_small_cache_of_pinned_experts_forgets_sooner(vram_gb, pinned, half_life):
    placement = with_pinning(placed(GPT, where := machine(vram_gb, ram_gb=128)), pinned, ())
    assert with_link_work(placement, EngineConfig(()), where.devices[0]).cache.terms.half_life == half_life


def test_unlimited_ram_for_conversations_is_what_is_left():
    placement = placed(GPT, where := machine(24, ram_gb=128), cache_ram=UNLIMITED_MIB)
    assert 50 * GIB < placement.cache_ram_mib * MIB < where.ram - GPT.measure(placement.plan).host


def test_a_flexible_size_takes_what_there_is():
    flags = {"moe_cache_mib": 20_000, "ctx_size": 8192}
    placement = placed(GPT, machine(12), moe_cache_flexible=True, **flags)
    assert 0 < placement.cache.size_mib == placement.cache_room_mib < 12 * 1024
    with pytest.raises(UserError, match="too large"):
        placed(GPT, machine(12), **flags)


@pytest.mark.parametrize("cards_gb", [(), (12,)])
def test_the_experts_get_the_ram_that_is_left_only_where_it_is_short(cards_gb):
    assert placed(GPT, machine(*cards_gb, ram_gb=96)).disk is None
    placement = placed(GPT, where := machine(*cards_gb, ram_gb=32))
    disk, needs = placement.disk, GPT.measure(placement.plan)
    assert disk.experts == GPT.model.experts_bytes(placement.cacheable or GPT.model.experts)
    assert disk.room + needs.host_buffers + disk.keep_free == where.ram
    assert disk.per_token == disk.experts // 32
    assert placed(GPT, where, shares_memory=True).disk.room < 0.75 * disk.room
    assert placed(GPT, where, expert_ram=0).disk is None


def test_a_limit_on_the_experts_ram_keeps_them_mapped():
    placement = placed(QWEN, machine(8), expert_ram=4096)
    assert (placement.disk.room, placement.load_mode, placement.pinned_layers) == (4 * GIB, "mmap", ())
    assert not placed(QWEN, machine(), expert_ram=4096).repack
    assert placed(QWEN, machine(8), expert_ram=40_000) == placed(QWEN, machine(8))
    with pytest.raises(UserError, match="leave out one of them"):
        placed(QWEN, machine(8), expert_ram=4096, load_mode="none")
