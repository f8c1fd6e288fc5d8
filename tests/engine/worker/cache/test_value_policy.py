"""The policy that decides for each miss: by replay, and in the real engine."""

import asyncio
import itertools
import struct
from dataclasses import astuple, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from expertd.engine.protocol.config import GIB, MIB, VALUE, CacheSettings, ValueTerms
from expertd.engine.protocol.counters import CacheStats, Totals
from expertd.engine.protocol.placement import Speeds
from expertd.engine.protocol.routing import LOOKUP, CacheCheckpoint, Group, Layout, Step
from expertd.engine.tools.replay import replay, total
from expertd.engine.worker.cache.timers import (
    TEST_PART,
    UNTIMED_COST,
    WINDOW_LOOKUPS,
    ContentionTimer,
    Timers,
)
from tests.engine.engines import F32_ATTENTION, TOLERANCE, finish, running, set_cache, submit, text

DIVISIBLE = 16  # a lookup's flag


def start(slots, n_used=1, **terms):
    """Two layers of 16 experts, 1 MiB each. A bank also holds a spare."""
    group = Group(0, 16, (0, 1), 1, 1, 32 * MIB, 32 * MIB, 1, (MIB // 4, MIB // 4, MIB // 2))
    settings = CacheSettings(slots + 1, 0, VALUE, ValueTerms(**terms))
    return CacheCheckpoint(Layout(2, n_used, (group,)), settings, b"")


def step(*tokens, layer=0, flags=0):
    ids = [expert for token in tokens for expert in token]
    lookups = LOOKUP.pack(layer, len(tokens), len(ids), flags) + struct.pack(f"<{len(ids)}H", *ids)
    return Step("decode", len(tokens), len(tokens), 0, 0.0, CacheStats(), lookups)


def checked(token, *draft, accepted):
    """A step of one stream, in one layer, as the engine logs it."""
    flags = DIVISIBLE | len(draft) << 5 | (len(draft) - accepted) << 10 | 1 << 15
    return step(token, *draft, flags=flags)


def fates(checkpoint, experts):
    outcomes = replay(checkpoint, [step([expert]) for expert in experts]).outcomes
    return "".join(
        next(name[0] for name in ("hits", "uploads", "later", "cpu") if each[name]) for each in outcomes
    )


def test_a_miss_stays_on_the_cpu_until_it_has_earned_its_upload():
    assert fates(start(2, upload_cost=2), [0, 1, 2, 2, 2, 2, 1, 0]) == "uuccuhhc"


def test_a_slower_link_takes_more_uses():
    assert fates(start(2, upload_cost=10), [0, 1, *[2] * 9]) == "uu" + "c" * 6 + "uhh"


def test_a_link_faster_than_the_cpu_uploads_at_once():
    assert fates(start(2, upload_cost=0.5), [0, 1, 2, 3]) == "uuuu"


def test_a_miss_is_admitted_in_the_background_where_that_is_the_cheaper_way():
    assert fates(start(2, upload_cost=10, admission_cost=1), [0, 1, 2, 2, 2, 2, 1, 0]) == "uucclhhc"
    assert fates(start(2, upload_cost=2, admission_cost=1.5), [0, 1, 2, 2, 2, 2, 1, 0]) == "uuccuhhc"


@pytest.mark.parametrize(("overlap", "uploads"), [(0, 0), (1, 1)])
def test_an_upload_that_hides_behind_the_cpus_work_is_free(overlap, uploads):
    steps = [step([0, 1, 2, 3]), step([4, 5, 6, 7], layer=1), step([8, 9, 10, 11])]
    last = replay(start(8, n_used=4, upload_cost=3, overlap=overlap), steps).outcomes[-1]
    assert (last["uploads"], last["cpu"]) == (uploads, 4 - uploads)


@pytest.mark.parametrize(("device_cost", "on_cpu"), [(0, 1), (0.25, 2), (1, 4)])
def test_the_cpu_takes_the_misses_that_hide_behind_the_devices_work(device_cost, on_cpu):
    steps = [step([0, 1, 2, 3]), step([4, 5, 6, 7], layer=1), step([8, 9, 10, 11])]
    cold = start(8, n_used=4, upload_cost=0.5, overlap=1, device_cost=device_cost)
    assert replay(cold, steps).outcomes[-1]["cpu"] == on_cpu


@pytest.mark.parametrize(
    ("misses", "upload_cost", "split"),
    [(1, 1, (0, 1)), (1, 0.6, (0, 3)), (3, 1, (1, 1)), (4, 3, (1, 0)), (1, 0.01, (1, 0)), (1, 100, (0, 0))],
)
def test_the_link_takes_the_whole_misses_and_the_parts_that_balance_it(misses, upload_cost, split):
    """The first part is the last matrix, which is half of an expert here. Each other is a sixteenth."""
    warm = [step([0, 1, 2, 3]), step([4, 5, 6, 7], layer=1)] * 9
    cold = start(8, n_used=4, upload_cost=upload_cost, overlap=1, divides=True)
    chosen = [*range(4 - misses), *range(8, 8 + misses)]
    last = replay(cold, [*warm, step(chosen, flags=DIVISIBLE)]).outcomes[-1]
    assert (last["uploads"], last["device_parts"]) == split
    assert not replay(cold, [*warm, step(chosen)]).outcomes[-1]["device_parts"]


def test_only_an_accepted_draft_counts_as_a_use():
    warm = [step([0]), step([1]), step([2])] * 3
    for accepted, admitted in [(0, []), (1, [8]), (2, [8, 9])]:
        steps = [*warm, *[checked([0], [8], [9], accepted=accepted)] * 30]
        after = replay(start(3, upload_cost=2), steps).end
        assert [each for each in (8, 9) if fates(after, [each]) == "h"] == admitted


def test_rejected_drafts_that_the_link_takes_share_one_slot_and_leave_the_hot_set():
    hot = [step([expert]) for expert in range(6)] * 8
    wrong = [checked([0], [6 + each % 10], accepted=0) for each in range(60)]
    replayed = replay(start(6, upload_cost=0.01, overlap=1, divides=True), hot + wrong)
    assert replayed.outcomes["uploads"][len(hot) :].all()
    assert [fates(replayed.end, [expert]) for expert in range(6)].count("h") == 5


@pytest.mark.parametrize(("rows", "weighs", "uploads"), [(3, True, 0), (8, True, 1), (8, False, 0)])
def test_a_miss_that_many_tokens_chose_goes_to_the_link_sooner(rows, weighs, uploads):
    warm = [step([expert]) for expert in range(8)]
    cold = start(8, upload_cost=2, weighs_rows=weighs, margin=3)
    assert replay(cold, [*warm, step(*[[9]] * rows)]).outcomes[-1]["uploads"] == uploads


tokens = st.lists(st.integers(0, 15), min_size=2, max_size=2, unique=True)
steps = st.builds(
    lambda batch, layer: step(*batch, layer=layer, flags=DIVISIBLE),
    st.lists(tokens, min_size=1, max_size=3),
    st.integers(0, 1),
) | st.builds(checked, tokens, tokens, tokens, accepted=st.integers(0, 2))


@given(st.lists(steps, min_size=2, max_size=60), st.data(), st.sampled_from([VALUE, "classlru"]))
def test_a_snapshot_carries_on_exactly_where_it_was_taken(steps, data, policy):
    cold = start(
        8,
        n_used=2,
        divides=data.draw(st.booleans()),
        upload_cost=1.5,
        overlap=0.5,
        admission_cost=data.draw(st.sampled_from([0, 0.1])),
    )
    cold = replace(cold, settings=replace(cold.settings, policy=policy, cpu_share=0.6))
    cut = data.draw(st.integers(1, len(steps) - 1))
    resumed = replay(replay(cold, steps[:cut]).end, steps[cut:])
    assert resumed.outcomes.tolist() == replay(cold, steps).outcomes[cut:].tolist()


def test_the_speeds_follow_the_timers():
    seconds, stats = itertools.count(), CacheStats()
    timers = Timers(stats, Speeds(upload_gibs=10, cpu_gibs=10, device_gibs=400), seconds.__next__)
    window = CacheStats(
        lookups=WINDOW_LOOKUPS, timed_bytes=GIB, timed_ns=10**9, share_bytes=5 * GIB, share_ns=10**9
    )
    for _ in range(20):
        stats = stats.plus(window)
        assert timers.read_link(stats)
        assert timers.read_cpu(stats, pytest.fail)
    assert astuple(timers.speeds)[:4] == pytest.approx((1, 5, False, 400), rel=0.01)


def test_a_cpu_that_gets_no_misses_is_tested_for_a_small_part_of_the_time():
    now, tests, stats = [0.0], [], CacheStats()

    def slow_test():
        tests.append(now[0])
        now[0] += 0.1
        return 20

    timers = Timers(stats, Speeds(upload_gibs=10, cpu_gibs=0.2), lambda: now[0])
    while now[0] < 60:
        now[0] += 0.01
        timers.read_cpu(stats := stats.plus(CacheStats(upload_misses=1)), slow_test)
    assert timers.speeds.cpu_gibs == pytest.approx(20, rel=0.01)
    assert 0.1 * len(tests) / 60 == pytest.approx(TEST_PART, rel=0.1)


def test_an_admission_costs_what_it_delays_and_is_tried_again_later():
    """Each of them takes the CPU a second. Lookups wait one for it, and the CPU beside it loses another."""
    stats, totals = CacheStats(), Totals()
    timer = ContentionTimer(stats, totals, ValueTerms(admission_cost=0.3), None)
    for n in range(1, 21):
        stats = CacheStats(quiet_bytes=n * GIB, quiet_ns=n * 10**9)
        totals = Totals(prefetched_bytes=n * GIB, prefetch_wait_ns=n * 10**9)
        timer.read(stats, totals := totals._replace(contended_bytes=n * GIB, contended_ns=2 * n * 10**9))
    assert timer.prefetch_cost == pytest.approx(2 + UNTIMED_COST, rel=0.01)
    for _ in range(50):
        timer.read(stats, totals)
    assert UNTIMED_COST < timer.prefetch_cost < 1


@pytest.mark.parametrize(
    ("lost_seconds", "waits", "divides"), [(0.4, 0, True), (1.4, 0, False), (0, 1.4, False)]
)
def test_no_miss_is_divided_where_the_link_only_takes_the_cpus_time(lost_seconds, waits, divides):
    """The CPU takes a second for a GiB, and loses some more for each GiB that is uploaded beside it."""
    timer = ContentionTimer(CacheStats(), Totals(), ValueTerms(divides=True), None)
    for n in range(1, 5):
        beside_ns = int(n * (1 + lost_seconds) * 10**9)
        totals = Totals(overlapped_bytes=n * GIB, overlapped_ns=beside_ns, overlapping_bytes=n * GIB)
        totals = totals._replace(divided_bytes=n * GIB, divided_wait_ns=int(n * waits * 10**9))
        timer.read(stats := CacheStats(quiet_bytes=n * GIB, quiet_ns=n * 10**9), totals)
    assert timer.divides == divides
    for _ in range(200):
        timer.read(stats, totals)
    assert timer.divides  # to be timed again


@pytest.mark.anyio
async def test_live_changes_of_policy_keep_the_logits_and_replay_exactly(synthetic):
    records, same = [], {"device": "emulated", **F32_ATTENTION}  # timing decides which replies share a batch
    prompts = [text(seed, 40) for seed in range(3)]
    async with running(synthetic("tiny"), **same) as engine:
        expected = await asyncio.gather(*(finish(submit(engine, prompt, 60)) for prompt in prompts))

    async with running(
        synthetic("tiny"), records.append, moe_cache_mib=5, moe_cache_policy=VALUE, **same
    ) as engine:
        assert engine.cache.policy == VALUE
        await finish(submit(engine, text(9, 4), 600))  # long enough for the timers to be read
        counted = engine.counters.stats()
        measured = counted.cpu_misses / (counted.cpu_misses + counted.upload_misses)
        assert engine.cache.cpu_share == pytest.approx(measured, abs=0.1)

        replies = asyncio.gather(*(finish(submit(engine, prompt, 60)) for prompt in prompts))
        for settings in [CacheSettings(5, 0.5), CacheSettings(7, 0, VALUE), CacheSettings(4, 0, VALUE)] * 2:
            await set_cache(engine, settings)
        for found, reply in zip(await replies, expected, strict=True):
            assert found.tokens == reply.tokens
            assert found.events[-2].logprob == pytest.approx(reply.events[-2].logprob, abs=TOLERANCE)
        counted = engine.counters.stats()

    replayed = total(records)
    assert (replayed.hits, replayed.cpu_misses) == (counted.hits, counted.cpu_misses)
    assert replayed.uploaded_bytes == counted.decode_upload_bytes
