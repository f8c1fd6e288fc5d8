"""MTP heads on the emulated GPU while memory moves, against engines in which it stays where it is."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from bench.synthetic import SHAPES, write_model, write_mtp_head
from expertd.engine.protocol.config import CacheSettings, DraftConfig
from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.hot_set import HotSetFile
from expertd.engine.protocol.routing import LOOKUP, Step
from expertd.engine.worker.batching.pool import IDLE_STEPS
from expertd.tuning.analysis.loops import find_loops
from tests.engine.engines import F32_ATTENTION, ask, assert_same, running, set_cache, text
from tests.engine.worker.memory.test_moves import MOVING, serving

pytestmark = pytest.mark.anyio

STILL = {"kv_step": 0, "ubatch_size": 64, **F32_ATTENTION}
HEAD = SHAPES["tiny"].layers  # its layer


def drafts(*paths):
    return DraftConfig(("draft-mtp",), paths, n_max=2, fixed=True)


async def conversation(engine, between=None):
    """A long prompt and its next turn."""
    first = await ask(engine, prompt := text(1, 500), 16)
    if between:
        await between()
    again = await ask(engine, prompt + first.tokens + text(3, 5), 16)
    assert again.timings.cached_tokens >= 500
    return first, again


def choices(routing):
    """By a decode step's depth, the experts that its drafts and their check chose. They follow each guess."""
    found = {}
    for step in routing:
        if isinstance(step, Step) and step.phase == "decode":
            at, found[step.depth] = 0, []
            while at < len(step.lookups):
                layer, _, n_ids, _ = LOOKUP.unpack_from(step.lookups, at)
                ids = np.frombuffer(step.lookups, "<u2", n_ids, at + LOOKUP.size)
                found[step.depth].append((layer, sorted(ids.tolist())))
                at += LOOKUP.size + ids.nbytes
    return found


@pytest.mark.parametrize(
    ("name", "vram_mib"), [("tiny-hybrid", 32), ("tiny-qwen4exp", 35), ("tiny-gemma4", 28)]
)
async def test_a_head_changes_no_reply_and_guesses_alike_while_memory_moves(
    synthetic, tmp_path, name, vram_mib
):
    shape = replace(SHAPES[name], experts=64, heads=4, kv_heads=4)
    model, head = synthetic(shape), write_mtp_head(tmp_path / "head.gguf", shape, shared=True)
    async with running(model, **STILL) as engine:
        expected = await conversation(engine)

    # With no cache, and with the head inside the model's file where it can be.
    has_experts, calm = shape.arch != "gemma4", []
    inside = (synthetic(replace(shape, mtp_heads=1)), drafts()) if has_experts else (model, drafts(head))
    uncached = {"device": "emulated", "cpu_moe": True, "moe_cache_mib": 0, "drafts": inside[1]}
    async with running(inside[0], calm.append, **uncached, **STILL) as engine:
        await conversation(engine)

    card = replace(MOVING["emulation"], vram_mib=vram_mib)
    async with serving(
        model, tmp_path, drafts=drafts(head), emulation=card, ctx_size=1024, **F32_ATTENTION
    ) as served:
        engine, sizes = served.engine, []

        async def park_it_and_shrink_the_cache():
            await ask(engine, text(2, 20), IDLE_STEPS + 20)
            sizes.append(engine.vram.kv_tokens)
            await set_cache(engine, CacheSettings(engine.cache.size_mib - 2, 0, "value"))

        replies = await conversation(engine, park_it_and_shrink_the_cache)
        served.assert_replays()
        of_head = engine.counters.layers().get(HEAD, CacheStats())
        assert engine.placement.pinned and (HEAD in engine.placement.cacheable) == has_experts
        assert (min(of_head.hits, of_head.upload_misses, of_head.cpu_misses) > 0) == has_experts
        assert of_head.prefill_upload_bytes == of_head.prefill_share_bytes == of_head.uncached_bytes == 0
        assert served.at_rest.kv_tokens <= sizes[0] < engine.vram.kv_tokens

    for reply, plain in zip(replies, expected, strict=True):
        assert_same(reply, plain)
        assert reply.timings.drafted_tokens >= len(reply.tokens)
    (largest, lending), *_ = served.steps(0)
    assert largest.n_tokens >= 256 and lending < served.at_rest.cache >> 20
    ours, theirs = choices(served.routing), choices(calm)
    assert sum(ours.get(depth) == theirs[depth] for depth in theirs) > 0.9 * len(theirs)  # but for near ties


async def test_a_head_of_another_type_has_slots_of_its_own_and_stays_in_the_hot_set(synthetic, tmp_path):
    model, shape = synthetic("tiny-hybrid"), SHAPES["tiny-hybrid"]
    head = write_mtp_head(tmp_path / "head.gguf", replace(shape, expert_type=GGMLQuantizationType.Q8_0))
    settings = {"device": "emulated", "moe_cache_mib": 3, "hot_set": HotSetFile(tmp_path / "hot-set", "abc")}
    for wanted, starts_warm in [(None, False), (drafts(head), True), (None, True)]:
        routing = []
        async with running(model, routing.append, drafts=wanted, **settings) as engine:
            assert (engine.counters.totals().slots_filled > 0) == starts_warm
            await ask(engine, text(1, 8), 8)
        layout, steps = routing[0].layout, [each for each in routing if isinstance(each, Step)]
        if wanted:
            assert [group.layers for group in layout.groups] == [tuple(range(HEAD)), layout.head_layers]
            # The head's slots hold one token's experts, and that does not limit the model's batches.
            assert steps[1].n_tokens == 3 and steps[1].stats.lookups == HEAD + 2
            assert find_loops(layout, [steps[1]] * 80).any()


async def test_a_head_that_was_only_found_never_stops_a_start(synthetic, tmp_path, caplog):
    model, shape = synthetic("tiny-hybrid"), SHAPES["tiny-hybrid"]

    def found(name, **changes):
        head = write_mtp_head(tmp_path / name, replace(shape, **changes), sparse=True)
        return replace(drafts(head), types=("draft-mtp", "ngram-simple"), optional=True)

    async with running(model, drafts=(wider := found("wider.gguf", embedding=256))) as engine:
        assert engine.placement.drafts.types == ("ngram-simple",)
        assert "left out. wider.gguf cannot draft for this model" in engine.placement.reasons[-2]
    with pytest.raises(UserError, match=r"wider\.gguf cannot draft for this model .*wrong shape"):
        async with running(model, drafts=replace(wider, optional=False)):
            pass

    # This architecture takes a head of one layer, and llama.cpp aborts on any other.
    double = write_model(tmp_path / "double.gguf", replace(shape, mtp_heads=2), sparse=True)
    async with running(model, drafts=replace(wider, paths=(double,))) as engine:
        assert len((await ask(engine, text(1, 8))).tokens) == 8
    assert "The MTP head in double.gguf is left out" in caplog.text
