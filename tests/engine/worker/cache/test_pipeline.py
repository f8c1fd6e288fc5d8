"""Large batches whose uploads run ahead, on the emulated GPU."""

import os
from dataclasses import replace

import pytest

from bench.synthetic import SHAPES, write_model
from expertd.engine.protocol.config import MIB, CacheSettings, EngineConfig
from expertd.engine.protocol.counters import Counters
from expertd.engine.protocol.messages import Started
from tests.engine.children import in_a_child
from tests.engine.engines import (
    DEFAULTS,
    TOLERANCE,
    ask,
    assert_same,
    finish,
    in_step,
    running,
    set_cache,
    submit,
    text,
    until,
)

CHUNK = 512  # the smallest that a tiny model pipelines
CARD = {"device": "emulated", "cpu_moe": True, "moe_cache_mib": 4, "moe_cache_cpu_share": 0.5}
WARM_UP = [[token] for token in text(9, 8)]  # which fills the cache


def compute(path, batches, **flags):
    """For each batch: some logits, and the bytes pipelined and staged so far."""
    from expertd.engine.llama.library import llama
    from expertd.engine.placement.lending import Sizes
    from expertd.engine.worker.cache.live import ExpertCache
    from expertd.engine.worker.loading import loader

    flags = DEFAULTS | {"ctx_size": 3072, "kv_step": 0, "ubatch_size": CHUNK} | flags
    loaded, counters, found = loader.load(EngineConfig((path,), **flags)), Counters(), []
    ExpertCache(loaded.context, loaded.placement, counters)
    loaded.workspaces[0].reserve(Sizes(3072, CHUNK, lookahead=True))  # the engine would not, for such a link
    for tokens in WARM_UP + batches:
        array = (llama.llama_token * len(tokens))(*tokens)
        assert llama.llama_decode(loaded.context, llama.llama_batch_get_one(array, len(tokens))) == 0
        found.append((llama.llama_get_logits_ith(loaded.context, -1)[:256], counters.totals()))
    llama.llama_free(loaded.context)
    return found[len(WARM_UP) :]


def totals_if_agreed(path, batches, cards, **variables):
    """For each card's flags, the totals after each batch. The link is slower than the device computes."""
    os.environ |= {
        f"EXPERTD_EMULATED_{name}": value for name, value in ({"LINK_GIBS": "0.05"} | variables).items()
    }
    expected = compute(path, batches)
    runs = [compute(path, batches, **CARD | flags) for flags in cards]
    for run in runs:
        for (logits, _), (on_cpu, _) in zip(run, expected, strict=True):
            assert logits == pytest.approx(on_cpu, abs=TOLERANCE)
    return [[totals for _, totals in run] for run in runs]


def in_child(*arguments, **variables):
    return in_a_child(totals_if_agreed, *arguments, **variables)


@pytest.mark.parametrize("shape", ["tiny", "tiny-swa", "tiny-hybrid"])
def test_pipelined_batches_agree_with_the_cpu(synthetic, shape):
    batches = [text(1, CHUNK - 1), text(2, CHUNK), text(3, CHUNK), [4]]
    pinned, pageable = in_child(synthetic(shape), batches, [{}, {"no_host": True}])
    for short, first, second, _ in (pinned, pageable):
        assert short.pipelined_bytes == 0 < first.pipelined_bytes < second.pipelined_bytes
        assert first.pipelined_bytes < 9 * MIB  # three layers, less what the cache holds
    assert pinned[-1].staged_bytes == 0 < pageable[0].staged_bytes
    assert pageable[-1].staged_bytes > pageable[-1].pipelined_bytes


def measure(path):
    from expertd.engine.placement.lending import Sizes
    from expertd.engine.worker.loading import loader

    flags = {"kv_step": 0, "ubatch_size": CHUNK, "moe_cache_mib": 0}
    loaded = loader.load(EngineConfig((path,), **DEFAULTS | CARD | flags))
    (workspace,), uses = loaded.workspaces, []
    for sizes in (Sizes(loaded.placement.n_ctx, CHUNK, lookahead) for lookahead in (False, True)):
        workspace.reserve(sizes)
        uses += [*workspace.measure(sizes, False), *workspace.held()]
    return uses, loaded.placement.cacheable_bytes / len(loaded.placement.cacheable)


def test_the_pipeline_takes_one_layer_and_the_compute_buffer_no_copy(synthetic):
    model = synthetic(replace(SHAPES["tiny"], feed_forward=1024))
    (plain, _, planned, held), layer_bytes = in_a_child(measure, model)
    assert planned.lookahead == held.lookahead == layer_bytes
    assert planned.buffers == held.buffers < plain.buffers


def test_a_prompt_that_uses_few_experts_stops_the_pipeline_until_one_uses_more(synthetic):
    batches = [[7] * CHUNK, [7] * CHUNK, text(1, CHUNK), text(2, CHUNK), text(3, CHUNK)]
    ((closing, closed, *_, opened),) = in_child(synthetic("tiny"), batches, [{}])
    assert 0 < closing.pipelined_bytes == closed.pipelined_bytes < opened.pipelined_bytes


def test_two_gpus_and_a_ring_that_is_not_pinned_stay_right(synthetic):
    cards = [{"no_host": True, "moe_cache_mib": 6}, {"no_host": True, "disable": ("pipeline",)}]
    (on,), (off,) = in_child(synthetic("tiny"), [text(1, CHUNK)], cards, DEVICES="2", PINNED_MIB="16")
    assert on.pipelined_bytes > 0 == off.pipelined_bytes == on.staged_bytes


@pytest.mark.anyio
async def test_a_pipelined_prompt_outlives_a_change_and_a_cancel(tmp_path, monkeypatch):
    """The uploads take so long that the engine lends for them, however slow it finds the device or a move."""
    monkeypatch.setenv("EXPERTD_EMULATED_LINK_GIBS", "0.03")
    shape = replace(SHAPES["tiny"], experts=8, feed_forward=256)
    model, prompt = write_model(tmp_path / "model.gguf", shape), text(1, 1600)
    sizes = {"ctx_size": 2048, "kv_step": 256, "ubatch_size": 1536, "no_host": True, "moe_cache_mib": 4}
    async with running(model, ctx_size=2048) as cpu:
        expected = await ask(cpu, prompt, 3)
    async with in_step(model, **CARD | sizes) as engine:
        await until(cancelled := submit(engine, prompt, 400), Started)
        await set_cache(engine, CacheSettings(5, 0.5))
        cancelled.cancel()
        assert (await finish(cancelled)).end.reason == "cancelled"
        assert_same(await ask(engine, prompt, 3), expected)
        assert engine.counters.totals().pipelined_bytes > 0
        await until(submit(engine, text(2, 1600)), Started)  # and a shutdown
