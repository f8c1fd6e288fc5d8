"""Whatever happens to the card and the engine, the cache ends as it is wanted, or as large as fits."""

import asyncio
import logging
import os
import random
import signal
from contextlib import suppress
from dataclasses import replace

import pytest

from bench.synthetic import Shape, write_model
from expertd.engine.client import recovery, regrowth
from expertd.engine.protocol.cache.target import Origin
from expertd.engine.protocol.config import CLASSLRU, VALUE, CacheSettings
from expertd.engine.protocol.errors import EngineUnavailable, UserError
from expertd.tuning.jobs.controller import CacheController
from expertd.tuning.jobs.job import SavedResult
from tests.engine.cards import ON_CARD, SCRATCH_MIB, eventually, fall_asleep
from tests.engine.engines import ask, assert_same, running, set_cache, text

pytestmark = pytest.mark.anyio

NO_CACHE = CacheSettings(0, 0.0)
FLAGS = {"moe_cache_mib": 4, "moe_cache_cpu_share": 0.5}


@pytest.fixture(autouse=True)
def quick_restarts(monkeypatch):
    monkeypatch.setattr(recovery, "FIRST_DELAY_SECONDS", 0.001)


async def crash(engine):
    os.kill(pid := engine.pid, signal.SIGKILL)
    await eventually(lambda: engine.ready and engine.pid != pid)


async def test_the_way_back_from_no_cache_is_open_after_the_driver_has_spent_some_margin(card):
    await card.leave_room(5)
    async with running(card.model, **ON_CARD) as engine:
        controller, automatic = CacheController(engine), engine.cache
        assert automatic.size_mib == 5
        await ask(engine, text(1, 8))
        async with controller.trial():
            await controller.try_out(NO_CACHE)
            assert engine.largest_cache_mib == 5
        assert engine.cache == automatic


async def test_another_model_ends_a_trial_only_if_it_needs_its_memory(card):
    await card.leave_room(7)
    async with running(card.model, **ON_CARD | FLAGS) as engine:
        controller, old, tried = CacheController(engine), engine.cache, CacheSettings(5, 0.9)
        async with controller.trial():
            await controller.try_out(tried)
            for limit_mib in (6, None):
                await engine.cache_owner.limit(limit_mib)
                assert (engine.cache, controller.in_trial) == (tried, True)
            await engine.cache_owner.limit(4)
            assert (engine.cache, controller.in_trial) == (old, False)


async def test_where_the_old_size_is_gone_the_largest_that_fits_comes_back(card, caplog):
    await card.leave_room(7)
    async with running(card.model, **ON_CARD) as engine:
        controller = CacheController(engine)
        async with controller.trial():
            await controller.try_out(NO_CACHE)
            await card.leave_room(-1)  # less than none, since what is promised to the buffers is still free
        assert (engine.cache.size_mib, controller.in_trial) == (0, False)
        assert "The cache has 0 MiB instead of 7" in caplog.text
        await card.leave_room(7)
        await controller.override({"cpu_share": 0.5}, lambda: None)
        assert engine.cache == CacheSettings(7, 0.5)


async def test_memory_that_another_program_frees_can_be_used(card):
    await card.leave_room(3)
    async with running(card.model, **ON_CARD) as engine:
        with pytest.raises(UserError, match="the largest that does is 3 MiB"):
            await set_cache(engine, CacheSettings(6, 0.0))
        await card.leave_room(6)
        await set_cache(engine, CacheSettings(6, 0.0))


async def test_a_trials_setting_is_never_a_fallback(card):
    async with running(card.model, **ON_CARD | FLAGS) as engine:
        controller = CacheController(engine)
        async with controller.trial():
            await controller.try_out(NO_CACHE)
            await ask(engine, text(1, 8))
        for _ in range(recovery.STRIKES):
            await crash(engine)
            assert engine.cache == CacheSettings(4, 0.5)


async def test_a_deadly_trial_is_not_blamed_on_the_operators_setting(card):
    async with running(card.model, **ON_CARD | FLAGS) as engine:
        controller = CacheController(engine)
        await controller.override({"size_mib": 3}, lambda: None)
        for _ in range(recovery.STRIKES):
            async with controller.trial():
                await controller.try_out(NO_CACHE)
                await crash(engine)
                with pytest.raises(UserError, match="cut short"):
                    await controller.keep()
            assert engine.cache == CacheSettings(3, 0.5)


async def test_a_flags_size_shrinks_for_a_wake_and_comes_back(card, caplog):
    async with running(card.model, **ON_CARD | FLAGS | {"moe_cache_mib": 6}) as engine:
        for room in (3, 7):
            await fall_asleep(engine)
            await card.leave_room(room)
            assert (await ask(engine, text(1, 8))).timings.cache.lookups
            assert engine.cache == CacheSettings(min(room, 6), 0.5)
        assert engine.cache_owner.target.origins["size_mib"] == Origin.FLAG
    assert "The cache has 3 MiB instead of 6" in caplog.text


async def test_a_cache_that_woke_smaller_grows_back_while_it_serves(card, monkeypatch):
    monkeypatch.setattr(regrowth, "REGROW_SECONDS", 0.01)
    await card.leave_room(7)
    async with running(card.model, **ON_CARD, moe_cache_cpu_share=0) as engine:
        await fall_asleep(engine)
        await card.leave_room(3)
        await ask(engine, text(1, 8))
        assert engine.cache.size_mib == 3
        await card.leave_room(8 + SCRATCH_MIB)
        async with asyncio.timeout(120):
            while engine.cache.size_mib < 7:
                await ask(engine, text(1, 8))


async def test_a_model_that_no_longer_fits_wakes_with_a_cache_and_says_so(card, caplog):
    async with running(card.model, **ON_CARD | {"cpu_moe": False}) as engine:
        assert (engine.layout, engine.cache.size_mib) == (None, 0)
        await fall_asleep(engine)
        await card.leave_room(4)
        with caplog.at_level(logging.INFO):
            assert (await ask(engine, text(1, 8))).timings.cache.lookups
        assert engine.cache.size_mib == 4
    assert "as the model does not fit" in caplog.text


@pytest.mark.parametrize(("flexible", "size_mib"), [(False, 4), (True, 6)])
async def test_a_saved_size_yields_to_a_flag_unless_that_is_flexible(card, flexible, size_mib):
    async with running(card.model, **ON_CARD, moe_cache_mib=4, moe_cache_flexible=flexible) as engine:
        await CacheController(engine).start_from(SavedResult(size_mib=6, cpu_share=0.2, policy=CLASSLRU))
        assert engine.cache == CacheSettings(size_mib, 0.2)


async def test_a_trial_that_nothing_ends_has_a_deadline(card):
    async with running(card.model, **ON_CARD | FLAGS) as engine:
        controller = CacheController(engine, trial_seconds=0.2)
        with pytest.raises(UserError, match=r"on trial for 0\.2 seconds"):
            async with controller.trial():
                await controller.try_out(NO_CACHE)
                await asyncio.Event().wait()
        assert (engine.cache, controller.in_trial) == (CacheSettings(4, 0.5), False)


@pytest.mark.parametrize(("shape", "size_mib", "groups"), [("tiny", 7, 4), ("tiny-swa", 7, 4)])
async def test_banks_are_cut_to_fit_the_largest_buffer(synthetic, monkeypatch, shape, size_mib, groups):
    flags = {"device": "emulated", "moe_cache_mib": size_mib, "ctx_size": 256, "ubatch_size": 32}
    async with running(synthetic(shape), **flags) as engine:
        expected = await ask(engine, text(1, 40))
    monkeypatch.setenv("EXPERTD_EMULATED_MAX_BUFFER_MIB", "1")
    async with running(synthetic(shape), **flags) as engine:
        assert (len(engine.layout.groups), engine.cache.size_mib) == (groups, size_mib)
        assert_same(reply := await ask(engine, text(1, 40)), expected)
        assert reply.timings.cache.hits
        layout = engine.layout
        await set_cache(engine, CacheSettings(4, 0.5))
        assert_same(await ask(engine, text(1, 40)), expected)
        assert engine.layout == layout


async def test_a_cache_whose_banks_cannot_be_cut_further_is_capped(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("EXPERTD_EMULATED_MAX_BUFFER_MIB", "1")
    model = write_model(tmp_path / "wide.gguf", Shape(experts=64))
    async with running(model, device="emulated", cpu_moe=True, ctx_size=256, ubatch_size=32) as engine:
        assert engine.cache.size_mib == engine.largest_cache_mib == 12
        assert (await ask(engine, text(1, 8))).timings.cache.hits
    assert "instead of 26: the device's largest buffer allows no more" in caplog.text


class Walk:
    """Takes random turns, and keeps its own account of what is wanted."""

    def __init__(self, seed, engine, card, wanted):
        self.random, self.engine, self.card, self.wanted = random.Random(seed), engine, card, wanted
        self.controller, self.room, self.deaths = CacheController(engine), card.room, 0
        self.job, self.verdict = None, None

    def settings(self):
        size, policy = self.random.choice([0, 2, 3, 5, 7]), self.random.choice([CLASSLRU, VALUE])
        return CacheSettings(size, self.random.choice([0.0, 0.5]), policy)

    async def patch(self):
        change = self.random.choice([{"size_mib": self.settings().size_mib}, {"cpu_share": 0.25}])
        with suppress(UserError):
            async with self.engine.sleep.keep_awake():
                await self.controller.override(change, lambda: self.job and self.job.cancel())
            self.wanted |= change | ({"policy": CLASSLRU} if "cpu_share" in change else {})

    async def begin_trial(self):
        async def job(settings, begun):
            with suppress(UserError, EngineUnavailable):
                async with self.controller.trial():
                    try:
                        await self.controller.try_out(settings)
                    finally:
                        begun.set()
                    if await self.verdict:
                        resized = settings.size_mib != self.controller.settled.size_mib
                        await self.controller.keep()
                        self.wanted |= {"cpu_share": settings.cpu_share, "policy": settings.policy}
                        self.wanted |= {"size_mib": settings.size_mib} if resized else {}

        await self.end_trial()
        self.verdict = asyncio.get_running_loop().create_future()
        self.job = asyncio.create_task(job(self.settings(), begun := asyncio.Event()))
        await begun.wait()

    async def end_trial(self):
        if self.job and not self.job.done():
            if (keep := self.random.choice([True, False, None])) is None or self.verdict.done():
                self.job.cancel()
            else:
                self.verdict.set_result(keep)
            await asyncio.wait([self.job])
        assert not self.job or self.job.cancelled() or not self.job.exception()
        assert not self.controller.in_trial

    async def crash(self):
        """Too seldom for the setting to be blamed, which has a test of its own."""
        if self.engine.ready and self.deaths < recovery.STRIKES - 1:
            self.deaths += 1
            await crash(self.engine)
            self.check_load()

    async def sleep(self):
        await fall_asleep(self.engine)

    async def request(self):
        asleep = self.engine.sleep.asleep
        assert (await ask(self.engine, text(1, 4), 2)).end.reason == "length"
        if asleep:
            self.check_load()

    async def change_vram(self):
        """No program can take what the engine holds, and the engine leaves itself its scratch."""
        held = 0 if self.engine.sleep.asleep else self.engine.cache.size_mib
        self.room = self.random.choice([room for room in (0, 3, 4, 7) if room >= held - 1])
        await self.card.leave_room(self.room)

    def expected(self):
        return replace(self.engine.placement.cache, **{"size_mib": 7} | self.wanted)

    def check_load(self):
        wanted = self.expected()
        assert self.engine.cache == replace(wanted, size_mib=min(wanted.size_mib, self.room))
        assert not self.controller.in_trial

    def check(self):
        wanted, engine = self.expected(), self.engine
        if engine.ready and not self.controller.in_trial:
            assert engine.cache == replace(wanted, size_mib=engine.cache.size_mib)
            assert engine.cache.size_mib <= wanted.size_mib


@pytest.mark.parametrize("seed", range(4))
async def test_any_order_of_events_ends_on_the_wanted_setting_or_the_largest_that_fits(card, seed):
    await card.leave_room(7)
    flags, wanted = ({}, {}) if seed % 2 else (FLAGS, {"size_mib": 4, "cpu_share": 0.5, "policy": CLASSLRU})
    async with running(card.model, **ON_CARD | flags) as engine:
        walk = Walk(seed, engine, card, wanted)
        cheap = [walk.patch, walk.begin_trial, walk.end_trial, walk.request, walk.change_vram]
        for turn in walk.random.choices([*cheap * 4, walk.crash, walk.sleep], k=60):
            await turn()
            walk.check()
        await walk.end_trial()
        await walk.request()
        async with walk.controller.trial():  # a last probe, for the way back
            await walk.controller.try_out(NO_CACHE)
        size_mib = walk.wanted.get("size_mib", engine.placement.cache.size_mib)
        fits = engine.largest_cache_mib if engine.largest_cache_mib > 1 else 0
        assert engine.cache == replace(walk.expected(), size_mib=min(size_mib, fits))
        assert engine.largest_cache_mib >= walk.room - SCRATCH_MIB
        await walk.sleep()
        await walk.request()
