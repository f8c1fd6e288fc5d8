"""A router in this process, with real engines on the CPU."""

import asyncio
from contextlib import asynccontextmanager, closing

import psutil
import pytest

from expertd.engine.client import process
from expertd.engine.protocol.cache.target import fields_of
from expertd.engine.protocol.text import BadInput
from expertd.server.monitoring.request_metrics import Meter
from expertd.server.router.router import ModelRouter
from expertd.server.router.routes import properties
from expertd.server.settings.schema import Settings
from tests.engine.cards import eventually
from tests.tools import paused

pytestmark = pytest.mark.anyio


async def test_models_max_and_sleep_unload_and_only_a_sleeper_loads_itself(synthetic, tmp_path, caplog):
    caplog.set_level("INFO")
    (presets := tmp_path / "presets.ini").write_text(
        f"[*]\nm = {synthetic('tiny-dense')}\n[a]\n[b]\nsleep-idle-seconds = 0.01"
    )
    settings = Settings(
        models_preset=presets,
        models_max=1,
        no_models_autoload=True,
        state_dir=tmp_path,
        device="cpu",
        threads=1,
    )

    async def use(name):
        model = await router.hold(name, True, Meter(router.metrics))
        assert model.engine.sleep.wanted.is_set()  # so it cannot fall asleep under the request
        return model.inference.model_name, model.engine.config.hot_set

    with closing(ModelRouter(settings)) as router:
        a, b = router.entries.values()
        try:
            await router.load(a)
            first = await asyncio.create_task(use("a"))
            await router.load(b)
            await eventually(lambda: b.model is None)
            assert (a.state, a.model, b.state) == ("unloaded", None, "sleeping")
            props = await properties(None, router, "b")
            assert (props["model_alias"], props["is_sleeping"], b.state) == ("b", True, "sleeping")
            with pytest.raises(BadInput, match="a is not loaded"):
                await asyncio.create_task(use("a"))
            second = await asyncio.create_task(use("b"))
            await eventually(lambda: b.model is None)
        finally:
            await router.stop()
    assert (first[0], second[0]) == ("a", "b")
    assert first[1] != second[1]
    assert f"Loading {synthetic('tiny-dense')}" in caplog.text


@asynccontextmanager
async def sharing_a_card(synthetic, folder, monkeypatch, **settings):
    monkeypatch.setattr("expertd.server.router.catalog._in_cache", lambda: iter(()))
    (presets := folder / "presets.ini").write_text(
        "[*]\ndevice = emulated\nemulated-vram-mib = 18\nfit-target = 1\nt = 1\n"
        f"[embedder]\nm = {synthetic('tiny-embedder')}\nub = 256\n"
        f"[chat]\nm = {synthetic('tiny')}\ncpu-moe = true\nc = 2048\nnp = 2\nub = 64\n"
    )
    with closing(ModelRouter(Settings(models_preset=presets, state_dir=folder, **settings))) as router:
        try:
            await router.load(chat := router.entries["chat"])
            yield router, chat
        finally:
            await router.stop()


async def test_a_live_change_outlasts_an_unload_until_the_preset_sets_the_cache(
    synthetic, tmp_path, monkeypatch
):
    async with sharing_a_card(synthetic, tmp_path, monkeypatch) as (router, chat):
        await chat.model.tuner.change({"size_mib": 3, "policy": "classlru"})
        before = chat.model.engine.cache_owner
        router.unload(chat)
        await eventually(lambda: not chat.is_open)
        await router.load(chat)  # as a request that comes while it is falling asleep
        after = chat.model.engine.cache_owner
        assert after is not before
        assert (after.target, fields_of(after.in_force)) == (before.target, fields_of(before.in_force))

        await router.unload(chat)
        with router.settings.models_preset.open("a") as file:
            file.write("moe-cache-mib = 4\n")
        await router.rescan()
        await router.load(chat)
        assert chat.model.engine.cache.size_mib == 4


@pytest.mark.parametrize("most", [1, 2], ids=["unloaded", "shrunk"])
async def test_a_frozen_idle_model_holds_up_no_load(synthetic, tmp_path, monkeypatch, caplog, most):
    monkeypatch.setattr(process, "FROZEN_SECONDS", 0.2)
    monkeypatch.setattr(process, "SAVING_SECONDS", 3600)
    settings = {"models_max": most, "hang_seconds": 3600, "slot_save_path": tmp_path}
    async with sharing_a_card(synthetic, tmp_path, monkeypatch, **settings) as (router, chat):
        with paused(pid := chat.model.engine.pid):
            await router.load(embedder := router.entries["embedder"])
        assert embedder.is_open and not psutil.pid_exists(pid)
        assert chat.is_open == (most == 2)
        await eventually(lambda: not chat.model or chat.model.engine.ready)
    assert caplog.text.count("frozen") == 1  # the others stopped by themselves
