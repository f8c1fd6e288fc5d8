"""Conversations across the end of the real engine, against the same prompts computed afresh."""

import asyncio
import os
import signal
from dataclasses import replace

import pytest

from bench.models.pictures import picture
from bench.synthetic import TILE_TOKENS, write_model, write_mtp_head, write_projector
from expertd.engine.protocol.config import DraftConfig, Emulation, Vision
from expertd.engine.protocol.text import Chat, ImageFile
from tests.engine.dialects import text_helper
from tests.engine.engines import F32_ATTENTION, ask, assert_same, running, text, untied

pytestmark = pytest.mark.anyio

# A conversation comes back into a KV cache that is too small for it, and has to grow.
GROWING = {"device": "emulated", "cpu_moe": True, "moe_cache_mib": 4, "moe_cache_cpu_share": 0.5}
GROWING |= {"emulation": Emulation(link_gibs=100), "ctx_size": 2048, "kv_step": 256, "min_ubatch_size": 64}


async def eventually(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("shape", ["tiny", "tiny-swa", "tiny-hybrid"])
async def test_conversations_come_back_after_a_stop_with_their_checkpoints(synthetic, tmp_path, shape):
    model, settings = synthetic(shape), GROWING | {"slot_save_path": tmp_path / "saved", "parallel": 1}
    async with running(model, **settings) as engine:
        turns = []
        for seed in (1, 2):  # the first ends in host RAM, and the second in the pool
            prompt = text(seed, 300)
            prompt += (await ask(engine, prompt, 4, turn_starts=(100,))).tokens + text(5, 6)
            turns.append(
                prompt + (await ask(engine, prompt, 4)).tokens + text(6, 5)
            )  # saved only at the stop
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("saved/*.conversation")] == [0o600] * 2
    prompts = [turns[0][:100] + text(7, 10), *turns]
    async with running(model, **settings | {"parallel": 2}) as engine:
        replies = [await ask(engine, prompt, 4) for prompt in prompts]
        assert [reply.timings.cached_tokens for reply in replies] == [100, 313, 313]
        assert engine.vram.kv_tokens > 256
        for prompt, reply in zip(prompts[:2], replies, strict=False):
            assert_same(reply, await ask(engine, prompt, 4, reuses_prefix=False))


async def test_an_image_and_a_draft_head_come_back_after_a_crash_and_a_sleep(tmp_path):
    model = write_model(tmp_path / "model.gguf", "tiny-mtp", extra_tokens=TILE_TOKENS)
    vision = Vision(write_projector(tmp_path / "mmproj.gguf", "tiny-mtp", "qwen2vl_merger"), max_tokens=256)
    await (helper := text_helper(model, vision=vision)).start()
    image = {"type": "image", "image": ImageFile(picture("red", (112, 72), marked=True))}
    first = await helper.prepare(Chat([{"role": "user", "content": [image]}]))
    await helper.stop()
    no_pixels = (replace(first.images[0], data=b""),)  # only reuse can serve these
    drafts = DraftConfig(("draft-mtp",), n_max=3, fixed=True)
    async with running(
        model, vision=vision, drafts=drafts, slot_save_path=tmp_path, cache_ram=0, sleep_idle_seconds=0.2
    ) as engine:
        engine.sleep.hold()
        prompt = [*first.tokens, *text(1, 30)]
        prompt += (await ask(engine, prompt, images=first.images)).tokens + text(2, 5)
        await eventually(lambda: list(tmp_path.glob("*.conversation")))
        os.kill(engine.pid, signal.SIGKILL)
        await eventually(lambda: engine.restarts)
        reply = await ask(engine, prompt, images=no_pixels)
        assert (reply.timings.prefilled_tokens, reply.timings.drafted_tokens > 0) == (6, True)

        prompt += reply.tokens + text(3, 5)
        engine.sleep.release()
        await eventually(lambda: engine.sleep.asleep and engine.pid is None)
        engine.sleep.hold()
        reply = await ask(engine, prompt, images=no_pixels)
        assert reply.timings.prefilled_tokens == 6
        assert_same(reply, await ask(engine, prompt, images=first.images, reuses_prefix=False))


@pytest.mark.parametrize("name", ["tiny-qwen4exp", "tiny-gemma4"])
async def test_a_conversation_outlasts_the_coming_of_a_head(synthetic, tmp_path, name):
    model, head = synthetic(shape := untied(name)), tmp_path / "head.gguf"
    drafts = DraftConfig(("draft-mtp",), (write_mtp_head(head, shape, shared=True),), fixed=True)
    prompt, asked = text(1, 300), []
    for wanted in (None, drafts, drafts):  # the last reads what the head saved of its part of the text
        async with running(model, drafts=wanted, slot_save_path=tmp_path, **F32_ATTENTION) as engine:
            reply = await ask(engine, prompt, turn_starts=(100,))
            if wanted:
                branched = await ask(engine, branch := prompt[:100] + text(len(asked), 10))
                assert (reply.timings.prefilled_tokens, branched.timings.cached_tokens) == (41, 100)
                assert reply.timings.drafted_tokens > 0
                asked += (prompt, reply), (branch, branched)
            prompt = prompt + reply.tokens + text(2, 40)
    async with running(model, **F32_ATTENTION) as engine:
        for prompt, reply in asked:
            assert_same(reply, await ask(engine, prompt, reuses_prefix=False))
