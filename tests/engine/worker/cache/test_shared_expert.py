"""A shared expert runs before the wait for the CPU's rows, by the scheduler's own list of its splits."""

import logging
import re

import pytest

from tests.engine.engines import ask, running, text

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("disable", [(), ("early-shared-expert",)])
async def test_it_comes_before_the_merge_unless_switched_off(synthetic, monkeypatch, caplog, capfd, disable):
    monkeypatch.setenv("GGML_SCHED_DEBUG", "2")
    caplog.set_level(logging.DEBUG)
    async with running(
        synthetic("tiny-hybrid"), device="emulated", moe_cache_mib=4, disable=disable
    ) as engine:
        await ask(engine, text(1, 2), 2)
    last_layer = re.findall(r"(?<=\):    )ffn_shexp_gated-3|moe_cache.merge-3", capfd.readouterr().err)
    assert len(set(last_layer)) == 2
    shared_is_last = last_layer[-1].startswith("ffn_shexp")
    assert shared_is_last == bool(disable)
