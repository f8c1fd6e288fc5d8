"""The engine is killed, frozen and robbed of its model."""

import asyncio
import logging
import os
import re
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from expertd.engine.client import process, recovery, watchdog
from expertd.engine.client.supervisor import Engine
from expertd.engine.protocol.config import CacheSettings, EngineConfig
from expertd.engine.protocol.errors import EngineUnavailable, UserError
from expertd.engine.protocol.messages import Failed, Load, Token
from expertd.engine.system.child import Child
from tests.engine.cards import eventually
from tests.engine.engines import ask, finish, in_step, running, set_cache, submit, text, until

pytestmark = pytest.mark.anyio

CACHED = {"device": "emulated", "moe_cache_mib": 4, "moe_cache_cpu_share": 0}


async def kill(engine):
    os.kill(engine.pid, signal.SIGKILL)
    await eventually(lambda: not engine.ready)


async def test_a_crash_fails_the_running_and_keeps_the_queue_the_settings_and_the_counters(synthetic):
    routing = []
    async with in_step(synthetic("tiny"), routing.append, parallel=1, **CACHED) as engine:
        await set_cache(engine, wanted := replace(engine.cache, size_mib=3, cpu_share=0.25))
        active, queued, abandoned = submit(engine, text(1, 5), 1000), *(submit(engine, [n]) for n in (2, 3))
        await until(active, Token)
        assert engine.load[:2] == (1, 2)
        await kill(engine)
        counted, logged = engine.counters.stats(), len(routing)
        assert isinstance((await finish(active)).end, Failed)
        with pytest.raises(EngineUnavailable):
            await set_cache(engine, wanted)
        abandoned.cancel()
        assert (await finish(abandoned)).end.reason == "cancelled"
        late = submit(engine, [4])

        assert [len((await finish(each)).tokens) for each in (queued, late)] == [8, 8]
        assert (engine.ready, engine.restarts, engine.load) == (True, 1, Load(0, 0, 0.0))
        assert engine.cache == routing[logged].settings == wanted
        assert engine.counters.stats().lookups > counted.lookups > 0


async def test_a_hang_is_a_crash_and_idleness_is_not(synthetic, monkeypatch, tmp_path):
    def allow(seconds):
        """The watchdog ticks at the same pace. While the engine is meant to work, it has all the time."""
        engine.config = replace(engine.config, hang_seconds=seconds)
        monkeypatch.setattr(watchdog, "WATCHDOG_TICKS", round(seconds / 0.05))

    monkeypatch.setattr(process, "SAVING_SECONDS", 3600)  # none of which a hung engine may be given
    async with in_step(synthetic("tiny"), hang_seconds=0.5, slot_save_path=tmp_path, **CACHED) as engine:
        await asyncio.sleep(1)
        allow(500)
        active, pid = submit(engine, text(1, 5), 1000), engine.pid
        await until(active, Token)
        assert engine.restarts == 0
        os.kill(pid, signal.SIGSTOP)
        allow(0.5)
        with pytest.raises(EngineUnavailable):
            await set_cache(engine, replace(before := engine.cache, size_mib=3))
        allow(500)
        assert isinstance((await finish(active)).end, Failed)
        assert (await ask(engine, [1])).end.reason == "length"
        assert (engine.restarts, engine.cache, psutil.pid_exists(pid)) == (1, before, False)


async def test_a_setting_that_keeps_killing_the_engine_is_dropped(synthetic, monkeypatch):
    monkeypatch.setattr(recovery, "FIRST_DELAY_SECONDS", 0.01)
    async with running(synthetic("tiny"), **CACHED) as engine:
        await set_cache(engine, good := replace(engine.cache, size_mib=3))
        await ask(engine, [1])
        await set_cache(engine, bad := replace(engine.cache, size_mib=5))
        for _ in range(recovery.STRIKES):
            assert engine.cache == bad
            await kill(engine)
            await eventually(lambda: engine.ready)
        assert engine.cache == good


async def test_requests_stop_waiting_for_an_engine_that_cannot_come_back(synthetic, tmp_path, monkeypatch):
    monkeypatch.setattr(recovery, "FIRST_DELAY_SECONDS", 0.01)
    model = tmp_path / "model.gguf"
    shutil.copy(synthetic("tiny"), model)
    async with running(model) as engine:
        away = model.rename(tmp_path / "away")
        await kill(engine)
        assert "cannot be restarted" in (await ask(engine, [1])).end.message
        away.rename(model)
        await eventually(lambda: engine.ready)
        assert (await ask(engine, [1])).end.reason == "length"


async def test_a_request_that_kills_the_engine_before_it_starts_is_not_tried_for_ever(synthetic, monkeypatch):
    monkeypatch.setattr(recovery, "FIRST_DELAY_SECONDS", 0.01)
    async with running(synthetic("tiny")) as engine:
        assert isinstance((await ask(engine, [1, None])).end, Failed)
        assert (await ask(engine, [1])).end.reason == "length"


async def test_a_wake_that_fails_is_retried_like_a_crash(synthetic, tmp_path, monkeypatch):
    monkeypatch.setattr(recovery, "FIRST_DELAY_SECONDS", 0.01)
    model = tmp_path / "model.gguf"
    shutil.copy(synthetic("tiny"), model)
    async with running(model, sleep_idle_seconds=0.1) as engine:
        await eventually(lambda: engine.pid is None)
        away = model.rename(tmp_path / "away")
        waiting = submit(engine, [1])
        await eventually(lambda: not engine.sleep.asleep)
        assert not engine.ready
        away.rename(model)
        assert (await finish(waiting)).end.reason == "length"


async def test_a_fault_of_our_own_in_a_restart_does_not_end_the_restarts(synthetic, monkeypatch):
    async def unreadable(child):
        monkeypatch.undo()
        raise AttributeError("as from a message that another version pickled")

    async with running(synthetic("tiny")) as engine:
        await kill(engine)
        monkeypatch.setattr(Child, "receive", unreadable)
        assert (await ask(engine, [1])).end.reason == "length"
        assert engine.restarts == 2


async def test_a_crash_during_the_first_load_is_one_line(synthetic):
    engine = Engine(EngineConfig(paths=(synthetic("tiny"),), device="cpu"))
    starting = asyncio.create_task(engine.start())
    await eventually(lambda: engine.pid)
    os.kill(engine.pid, signal.SIGKILL)
    with pytest.raises(UserError, match=r"^The engine crashed while loading the model \(Killed\): .*RAM.*$"):
        await starting
    assert (engine.ready, engine.pid) == (False, None)


async def test_a_bad_setting_stops_the_start(synthetic):
    engine = Engine(EngineConfig(paths=(synthetic("tiny"),), device="cpu", moe_cache_mib=4))
    with pytest.raises(UserError, match="--moe-cache-mib"):
        await engine.start()
    assert engine.pid is None


async def test_start_says_why_and_stop_ends_every_request_and_the_process(synthetic, caplog):
    def broken_log(record):
        raise OSError("disk full")

    caplog.set_level(logging.INFO)
    async with in_step(synthetic("tiny"), broken_log, parallel=1, **CACHED) as engine:
        assert set(engine.placement.reasons) <= set(caplog.messages)
        generations, pid = [submit(engine, [n], 1000) for n in (1, 2)], engine.pid
        await until(generations[0], Token)
    for generation in (*generations, submit(engine, [3])):
        assert isinstance((await finish(generation)).end, Failed)
    with pytest.raises(EngineUnavailable):
        await set_cache(engine, CacheSettings(0, 0.0))
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize("own", [None, "glibc.malloc.hugetlb=0"], ids=["unset", "set"])
async def test_the_engine_asks_for_huge_pages_and_the_operator_has_the_last_word(synthetic, monkeypatch, own):
    monkeypatch.setenv("GLIBC_TUNABLES", own or "")
    async with running(synthetic("tiny")) as engine:
        # Raw, because glibc splits the variable where it lies.
        environment = await asyncio.to_thread(Path(f"/proc/{engine.pid}/environ").read_bytes)
    assert re.findall(rb"glibc\.malloc\.hugetlb=(\d)", environment) == ([b"1", b"0"] if own else [b"1"])
