"""The share follows a CPU that other programs slow down, by the simulated clock of a machine with an H100."""

from contextlib import asynccontextmanager

import pytest

from bench.machines import MACHINES
from bench.models.shapes import SHAPES
from bench.turns.timing_mode import generated_trace, hollow_model, simulate
from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.routing import Step
from expertd.engine.tools.replay import total
from tests.engine.engines import ask, running, text

pytestmark = pytest.mark.anyio

SHAPE = SHAPES["gpt-oss-120b"]


@asynccontextmanager
async def busy_at_start(monkeypatch, tmp_path, **settings):
    """Gives a function that sets the CPU's slowdown, and returns the share from a second after that."""
    (busy := tmp_path / "busy").write_text("100")
    records = []

    async def share_after(slowdown):
        busy.write_text(str(slowdown))
        first = len(records)
        await ask(engine, text(slowdown, 2), 120, top_logprobs=0)
        seconds, stats = 0, CacheStats()
        for step in (each for each in records[first:] if isinstance(each, Step)):
            stats = stats.plus(step.stats) if seconds >= 1 else stats
            seconds += step.seconds + step.other_seconds
        return stats.cpu_misses / stats.misses

    with simulate({**MACHINES["h100-12gb"], "busy_file": busy}, generated_trace(SHAPE, 256)) as (env, _):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        settings |= {"device": "emulated", "moe_cache_mib": 4000}
        async with running(hollow_model(SHAPE), records.append, **settings) as engine:
            assert engine.placement.speeds.cpu_gibs < 1
            yield share_after
            counted = engine.counters.stats()
    assert total(records).cpu_misses == counted.cpu_misses


@pytest.mark.parametrize("policy", [None, "classlru"])
async def test_misses_leave_a_busy_cpu_and_come_back(monkeypatch, tmp_path, policy):
    async with busy_at_start(monkeypatch, tmp_path, moe_cache_policy=policy) as share_after:
        for _ in range(2):
            assert await share_after(100) < 0.06
            assert await share_after(1) > 0.3
