"""What a prompt borrows and when it goes back, on the sizes of gpt-oss-120b behind a 12 GB card."""

import math

import pytest

from expertd.engine.placement.allocation import Target, divide
from expertd.engine.placement.costs import Costs
from expertd.engine.placement.lending import Lending, Sizes
from expertd.engine.protocol.config import GIB, MIB
from expertd.engine.protocol.placement import Speeds

EXPERT = 13_219_200
LEAST, MOST = Sizes(4096, 512), Sizes(131_072, 12_288, lookahead=True)
RESTING = Sizes(20_480, 512)


def allocation(sizes, scratch=0, vram_mib=9000):
    mask = 2 * sizes.cells * sizes.chunk
    demand = 36_864 * sizes.cells + 250_000 * sizes.chunk + mask + 2 * GIB * sizes.lookahead + scratch
    return divide([vram_mib * MIB], Target(vram_mib * MIB, {0: 1}), [demand])


def lending(link_gibs=23, scratch=0, vram_mib=9000, filled=math.inf):
    def beside(sizes, after):
        return allocation(sizes, scratch * ((after or LEAST).chunk - LEAST.chunk), vram_mib)

    speeds = Speeds(link_gibs, cpu_gibs=link_gibs, device_gibs=1250, prompt_device_gibs=7500)
    costs = Costs(36 * 128 * EXPERT, 36 * 4 * EXPERT, speeds, 0.5, 1536, move_seconds=0.02, filled=filled)
    return Lending(LEAST, MOST, 4096, costs, beside)


def for_prompt(tokens, held=RESTING, largest=MOST.chunk, keeps=2 * GIB, link_gibs=23):
    return lending(link_gibs).for_prompts(held, 18_000, (tokens,), largest, keeps)


@pytest.mark.parametrize(
    ("tokens", "chunk", "lookahead"), [(300, 512, False), (1000, 1024, False), (17_400, 8704, True)]
)
def test_a_prompt_goes_in_few_even_chunks(tokens, chunk, lookahead):
    assert for_prompt(tokens) == Sizes(20_480, chunk, lookahead)


def test_nothing_is_borrowed_that_would_not_pay_for_its_moves():
    assert for_prompt(514) == RESTING
    assert for_prompt(1000, link_gibs=10_000) == RESTING


def test_a_chunk_keeps_within_the_pause_and_leaves_the_cache_its_part():
    assert for_prompt(17_400, largest=4096).chunk == 3584
    assert allocation(for_prompt(17_400, keeps=5 * GIB)).cache >= 5 * GIB
    assert for_prompt(17_400, keeps=9 * GIB) == RESTING


def test_with_no_experts_to_upload_a_long_prompt_takes_the_fewest_chunks_that_fit():
    def chunk(tokens, held=RESTING, vram_mib=9000):
        whole = Lending(LEAST, Sizes(131_072, 4096), 4096, None, lending(vram_mib=vram_mib).divide)
        return whole.for_prompts(held, 18_000, (tokens,), 4096, 0).chunk

    assert [chunk(1000), chunk(1100), chunk(17_400), chunk(17_400, vram_mib=1300)] == [512, 1280, 3584, 2048]
    assert chunk(6000, held=Sizes(20_480, 3584)) == 3584


def test_a_loan_goes_back_at_once():
    for held in (Sizes(20_480, 8704, True), Sizes(20_480, 1024)):
        assert lending().for_replies(held, 18_000, 0) == RESTING


def test_a_cache_that_has_yet_to_fill_saves_a_prompt_nothing():
    full, empty = (lending(filled=filled).costs.batch(4096, 8 * GIB, False) for filled in (math.inf, 0))
    assert full < empty == lending().costs.batch(4096, 0, False)


def test_the_kv_cache_grows_by_more_steps_beside_a_cache_that_hardly_misses_them():
    small, large = (lending(vram_mib=mib).for_replies(RESTING, 20_481, 0).cells for mib in (9000, 45_000))
    assert small == 24_576 < large
    assert lending(vram_mib=45_000).for_replies(Sizes(large, 512), 20_481, 100).cells == large


@pytest.mark.parametrize(
    ("cells", "then"), [(20_480, 20_480), (20_481, 24_576), (14_000, 20_480), (500, 4096), (131_000, 131_072)]
)
def test_the_kv_cache_moves_in_steps_and_not_back_and_forth(cells, then):
    assert lending().for_replies(RESTING, cells, 1000).cells == then


def test_a_chunk_is_smaller_where_its_scratch_memory_would_be_missed():
    hungry = lending(scratch=700_000).for_prompts(RESTING, 18_000, (17_400,), MOST.chunk, 2 * GIB)
    assert LEAST.chunk < hungry.chunk < for_prompt(17_400).chunk
