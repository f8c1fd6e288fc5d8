"""A router in this process, with real engines on the CPU."""

import asyncio
from contextlib import closing

import pytest

from expertd.engine.protocol.text import BadInput
from expertd.server.router.router import ModelRouter
from expertd.server.settings.schema import Settings
from tests.engine.cards import eventually

pytestmark = pytest.mark.anyio


async def test_models_max_and_sleep_unload_and_only_a_sleeper_loads_itself(synthetic, tmp_path):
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
        model = await router.hold(name, autoload=True)
        return model.inference.model_name, model.engine.config.hot_set

    with closing(ModelRouter(settings)) as router:
        a, b = router.entries.values()
        try:
            await router.load(a)
            first = await asyncio.create_task(use("a"))
            await router.load(b)
            await eventually(lambda: b.model is None)
            assert (a.status, a.model, b.status) == ("unloaded", None, "sleeping")
            with pytest.raises(BadInput, match="a is not loaded"):
                await asyncio.create_task(use("a"))
            second = await asyncio.create_task(use("b"))
        finally:
            await router.stop()
    assert (first[0], second[0]) == ("a", "b")
    assert first[1] != second[1]
