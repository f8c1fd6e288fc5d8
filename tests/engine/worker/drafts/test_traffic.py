"""Random traffic through the slots of a hybrid model, which share their rows for rolling drafts back."""

import asyncio
import random

import pytest

from expertd.engine.protocol.config import DraftConfig
from expertd.engine.protocol.messages import Token
from tests.engine.engines import (
    F32_ATTENTION,
    GREEDY,
    ask,
    assert_same,
    running,
    submit,
    text,
    untied,
    until,
)

pytestmark = pytest.mark.anyio

CLIENTS, TURNS = 5, 4
FEW_TOKENS = GREEDY | {"logit_bias": [[5, 100], [6, 100]]}  # so that n-grams are often right


async def client(engine, rng, known, asked):
    """It goes on from any conversation, branches off one, or repeats itself so that n-grams draft too."""
    for _ in range(TURNS):
        earlier = rng.choice(known)
        start = earlier if rng.random() < 0.6 and len(earlier) < 200 else earlier[: rng.randrange(150)]
        prompt = start + text(rng.randrange(256), rng.choice((1, 2, 3, 4, 12, 50))) * rng.choice((1, 1, 2))
        if rng.random() < 0.2:
            await until(generation := submit(engine, prompt, 100), Token)
            generation.cancel()
            continue
        sampling = rng.choice((GREEDY, FEW_TOKENS))
        reply = await ask(engine, prompt, rng.randrange(2, 30), sampling=sampling)
        known.append(prompt + reply.tokens)
        asked.append((prompt, sampling, reply))


@pytest.mark.parametrize("shape", ["tiny-mtp", "tiny-qwen4exp-mtp"])
async def test_drafts_change_no_reply_in_any_traffic(synthetic, shape):
    model, known, asked = synthetic(untied(shape)), [text(0, 60)], []
    drafts = DraftConfig(("draft-mtp", "ngram-simple"), fixed=True, ngram_size=2)
    card = {"device": "emulated", "cpu_moe": True, "kv_step": 256, "min_ubatch_size": 64}
    async with running(model, drafts=drafts, parallel=4, ctx_size=512, **card, **F32_ATTENTION) as engine:
        await asyncio.gather(*(client(engine, random.Random(seed), known, asked) for seed in range(CLIENTS)))
    drafted = sum(reply.timings.drafted_tokens for *_, reply in asked)
    accepted = sum(reply.timings.accepted_tokens for *_, reply in asked)
    assert drafted > accepted > 0
    async with running(model, **F32_ATTENTION) as engine:
        for prompt, sampling, reply in asked:
            assert_same(
                reply, await ask(engine, prompt, len(reply.tokens), sampling=sampling, reuses_prefix=False)
            )
