"""Images through the engine, for each kind of projector and of memory."""

import json
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from bench.models.pictures import picture, text_part
from bench.synthetic import TILE_TOKENS, write_model, write_projector
from expertd.engine.protocol.config import DraftConfig, Emulation, Vision
from expertd.engine.protocol.messages import Failed, Token
from expertd.engine.protocol.text import Chat, ImageFile
from tests.engine.dialects import text_helper
from tests.engine.engines import TOLERANCE, ask, assert_same, finish, running, submit, text, untied
from tests.tools import paused

pytestmark = pytest.mark.anyio

RED, BLUE = (picture(color, (112, 72), marked=True) for color in ("red", "blue"))
SMALL = picture("green", (24, 40), marked=True)
# The KV cache grows within a prompt, and a chunk is shorter than most images.
MOVING = {"device": "emulated", "cpu_moe": True, "moe_cache_mib": 4, "moe_cache_cpu_share": 0.5}
MOVING |= {"emulation": Emulation(link_gibs=100), "ctx_size": 2048, "kv_step": 256, "min_ubatch_size": 48}
MOVING |= {"parallel": 2, "batch_size": 64}


def drafts(*types):
    return DraftConfig(types, n_max=3, ngram_size=1, fixed=True)


CASES = {
    "tiles": ("tiny", "idefics3", drafts("ngram-simple")),
    "two-way-attention-in-a-window": ("tiny-swa", "gemma3", None),
    "several-axes-recurrent-with-a-head": ("tiny-mtp", "qwen2vl_merger", drafts("draft-mtp", "ngram-simple")),
}


class Seeing:
    def __init__(self, engine, helper):
        self.engine, self._helper = engine, helper

    async def prompt(self, *parts):
        content = [
            text_part(part) if isinstance(part, str) else {"type": "image", "image": ImageFile(part)}
            for part in parts
        ]
        return await self._helper.prepare(Chat([{"role": "user", "content": content}]))

    def submit(self, prompt, more=(), **fields):
        return submit(self.engine, [*prompt.tokens, *more], images=prompt.images, **fields)

    async def ask(self, prompt, more=(), **fields):
        return await finish(self.submit(prompt, more, **fields))


@asynccontextmanager
async def seeing(model, vision, **settings):
    await (helper := text_helper(model, vision=vision)).start()
    try:
        async with running(model, vision=vision, **settings) as engine:
            yield Seeing(engine, helper)
            assert engine.restarts == 0
    finally:
        await helper.stop()


@pytest.fixture(scope="module", params=CASES.values(), ids=CASES)
async def served(request, tmp_path_factory):
    shape, kind, drafts = request.param
    folder = tmp_path_factory.mktemp("vision")
    model = write_model(folder / "model.gguf", untied(shape), extra_tokens=TILE_TOKENS)
    path = write_projector(folder / "mmproj.gguf", shape, kind)
    async with seeing(model, Vision(path, max_tokens=256), drafts=drafts, **MOVING) as served:
        yield served


async def test_the_first_probabilities_are_those_of_llama_cpps_own_helper(served, tmp_path):
    prompt = await served.prompt("One ", RED, SMALL, " and two.")
    first = next(event for event in (await served.ask(prompt)).events if isinstance(event, Token))
    config, files = served.engine.config, [tmp_path / "red", tmp_path / "small"]
    for file, data in zip(files, (RED, SMALL), strict=True):
        file.write_bytes(data)
    words = "<|im_start|>user\nOne <__media__><__media__> and two.<|im_end|>\n<|im_start|>assistant\n"
    script = [sys.executable, "-P", Path(__file__).with_name("reference.py")]
    command = [*script, config.paths[0], config.vision.path, str(config.vision.max_tokens), words, *files]
    theirs = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))  # noqa: ASYNC221
    assert len(prompt.tokens) == theirs["tokens"]
    assert max(abs(logprob - theirs["logprobs"][token]) for token, logprob in first.top) < TOLERANCE
    assert served.engine.counters.stats().hits > 0


async def test_a_later_turn_reuses_the_image_from_the_pool_and_from_host_ram(served):
    prompt = await served.prompt("Later turns: ", RED, "What is it?")
    history = (await served.ask(prompt)).tokens
    for turn in (1, 2):
        known = len(prompt.tokens) + len(history) - 1
        history += text(turn, 5)
        # With no file to decode, only reuse can serve it.
        reply = await served.ask(replace(prompt, images=(replace(prompt.images[0], data=b""),)), history)
        assert (reply.timings.cached_tokens, reply.timings.prefilled_tokens) == (known, 6)
        with paused(served.engine.pid):  # these two take both slots
            others = [submit(served.engine, text(10 * turn + other, 20)) for other in (1, 2)]
        for other in others:
            await finish(other)
        asked, history = history, history + reply.tokens
    assert_same(reply, await served.ask(prompt, asked, reuses_prefix=False))


async def test_two_images_share_no_prefix_and_an_edit_after_one_is_exact(served):
    red, blue = [await served.prompt("Which one? " * 4, image, "Well? " * 8) for image in (RED, BLUE)]
    assert len(red.tokens) == len(blue.tokens)
    of_red, of_blue = await served.ask(red), await served.ask(blue)
    assert of_blue.timings.cached_tokens <= next(at for at, token in enumerate(blue.tokens) if token < 0)
    pairs = zip(of_red.events[1].top, of_blue.events[1].top, strict=True)
    assert max(abs(a[1] - b[1]) for a, b in pairs) > 10 * TOLERANCE
    edited = await served.prompt("Which one? " * 4, BLUE, "Say.")
    assert_same(await served.ask(edited), await served.ask(edited, reuses_prefix=False))


async def test_side_by_side_each_gets_what_it_gets_alone(served):
    prompts = [await served.prompt(f"{n} ", image, "?") for n, image in enumerate((RED, BLUE, SMALL))]
    prompts += [await served.prompt("Only text. " * 20), prompts[0]]
    with paused(served.engine.pid):
        together = [served.submit(prompt, max_tokens=12) for prompt in prompts]
    for prompt, reply in zip(prompts, [await finish(each) for each in together], strict=True):
        assert_same(reply, await served.ask(prompt, max_tokens=12, reuses_prefix=False))


async def test_a_bad_image_that_reaches_the_engine_fails_only_its_request(served):
    prompt = await served.prompt("Bad: ", RED)
    (image,) = prompt.images
    for images, cause in [
        ((replace(image, data=RED[:60]),), "could not be encoded"),
        ((replace(image, data=SMALL),), "another size"),
        ((replace(image, start=0),), "does not fit its place"),
        ((), "outside the vocabulary"),
    ]:
        end = (await served.ask(replace(prompt, images=images))).end
        assert isinstance(end, Failed) and cause in end.message
    assert len((await ask(served.engine, text(1, 9))).tokens) == 8
