"""A projector's place in memory, and what is said of one that does not suit."""

from contextlib import AsyncExitStack

import pytest

from bench.models.pictures import picture
from bench.synthetic import write_projector
from expertd.engine.protocol.config import MIB, Emulation, Vision
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import Finished
from expertd.server.engine_config import engine_config
from tests.engine.engines import running
from tests.engine.vision.test_engine import seeing
from tests.server.settings.test_settings import settings

pytestmark = pytest.mark.anyio


async def test_the_cache_leaves_room_for_the_largest_image(synthetic, tmp_path):
    path = write_projector(tmp_path / "mmproj.gguf", "tiny")
    card = {"device": "emulated", "cpu_moe": True, "fit_target": 0, "moe_cache_cpu_share": 0.5}
    card |= {"emulation": Emulation(vram_mib=20), "ctx_size": 512, "ubatch_size": 64}
    async with running(synthetic("tiny"), vision=Vision(path, offload=False), **card) as engine:
        in_ram = engine.placement
    async with seeing(synthetic("tiny"), Vision(path, max_tokens=400), **card) as served:
        placement = served.engine.placement
        reply = await served.ask(await served.prompt(picture("red", (1400, 1000))))
    assert isinstance(reply.end, Finished) and reply.timings.prefilled_tokens > 400
    assert in_ram.projector_bytes == 0 and placement.projector_bytes > path.stat().st_size + 2 * MIB
    assert in_ram.cache_room_mib - placement.cache_room_mib == pytest.approx(
        placement.projector_bytes / MIB, abs=1
    )


@pytest.mark.parametrize(
    ("shape", "kind", "batch", "cause"),
    [
        ("gpt-oss-20b", "gemma3", None, "mismatch between text model.*--mmproj"),
        ("tiny", "idefics3", None, "lacks the tokens that frame its images"),
        ("tiny", "gemma3", 32, "one batch: raise -ub and -b to 64"),
    ],
)
async def test_a_projector_that_cannot_work_is_refused_at_start(
    synthetic, tmp_path, shape, kind, batch, cause
):
    vision = Vision(write_projector(tmp_path / "mmproj.gguf", shape, kind), batch_tokens=batch)
    with pytest.raises(UserError, match=cause):
        await AsyncExitStack().enter_async_context(
            running(synthetic("tiny"), vision=vision, ubatch_size=batch)
        )


def test_the_flags_reach_the_engine(synthetic, tmp_path):
    path = write_projector(tmp_path / "mmproj.gguf", "tiny")
    line = f"-mm {path} --no-mmproj-offload --image-min-tokens 4 --image-max-tokens 9 -b 64 -ub 128"
    assert engine_config(settings(line), ()).vision == Vision(path, False, 4, 9, 64)
    assert engine_config(settings(f"{line} --no-mmproj"), ()).vision is None
    for wrong, cause in [(synthetic("tiny"), "is not a projector"), (tmp_path / "none", "there is no file")]:
        with pytest.raises(UserError, match=cause):
            engine_config(settings(f"--mmproj {wrong}"), ())
