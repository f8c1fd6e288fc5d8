"""Models whose memory has an indexer, pooled keys or compressed caches."""

import ctypes
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

from bench.machines import MACHINES
from bench.synthetic import SHAPES, write_model
from bench.turns.timing_mode import generated_trace, hollow_model, simulate
from expertd.engine.placement.lending import Sizes
from expertd.engine.protocol.config import GIB, MIB, DraftConfig, Emulation, EngineConfig
from expertd.engine.protocol.messages import Generate
from expertd.engine.protocol.placement import round_up
from expertd.engine.worker.batching.pool import IDLE_STEPS
from tests.engine.children import in_a_child
from tests.engine.engines import DEFAULTS, F32_ATTENTION, GREEDY, ask, assert_same, running, text, untied
from tests.engine.worker.memory.test_moves import serving

pytestmark = pytest.mark.anyio

NAMES = ["qwen4exp", "deepseek4", "deepseek41", "glm5-next", "minimax-m3"]
CHUNK, FIRST_CELLS = 320, 512
CARD = {
    "device": "emulated",
    "cpu_moe": True,
    "no_host": True,
    "moe_cache_mib": 0,
    "emulation": Emulation(link_gibs=100, vram_mib=96),
}


class Context:
    """In this process. Beyond its first cells, a KV cache that can go to RAM does so."""

    def __init__(self, path, spills=True, **settings):
        from expertd.engine.worker.batching.runner import Runner
        from expertd.engine.worker.batching.sequences import Sequences
        from expertd.engine.worker.loading import devices, loader, trials

        config = EngineConfig((path,), **DEFAULTS | CARD | settings, ubatch_size=CHUNK, kv_step=FIRST_CELLS)
        machine = devices.find_machine(config)
        measure = partial(trials.measure, config, machine)
        placement = trials.place(config, machine, trials.describe(config), measure)
        self.spills = spills and measure(placement.plan).can_spill
        plan = replace(placement.plan, device_cells=FIRST_CELLS * self.spills)
        with mock.patch.object(loader, "propose", return_value=replace(placement, plan=plan)):
            self._loaded = loaded = loader.load(config)
        self._runner = Runner(loaded.model, loaded.context)
        self.memory, (self.workspace,) = Sequences(loaded.model, loaded.context), loaded.workspaces
        self.lengths = {}

    def close(self):
        from expertd.engine.llama.library import llama

        self._loaded.free_context()
        llama.llama_model_free(self._loaded.model)

    def run(self, tokens):
        """A batch, by sequence. Returns the log-probabilities of the likeliest tokens after each."""
        from expertd.engine.worker.batching.requests import Batch, Chunk, Request

        chunks = []
        for sequence, new in tokens.items():
            start = self.lengths.get(sequence, 0)
            whole = [0] * start + new
            self.lengths[sequence] = len(whole)
            request = Request(sequence, Generate(whole, 1, GREEDY, top_logprobs=9), whole, len(whole) + 1, 0)
            chunks.append(Chunk(request, sequence, start, new))
        results, _ = self._runner.run(Batch("prefill", chunks))
        return [[logprob for _, logprob in token.top] for (token,) in results]

    def run_at_one_position(self, sequence, tokens):
        """As an image's cells lie under M-RoPE."""
        from expertd.engine.llama.library import llama

        batch = llama.llama_batch_ext_init(self._loaded.context)
        for token in tokens:
            index = llama.llama_batch_ext_add_token(batch, sequence, token)
            llama.llama_batch_ext_set_pos(batch, index, ctypes.byref(llama.llama_pos(0)))
        assert not llama.llama_process(self._loaded.context, llama.LLAMA_PROCESS_TYPE_DECODE, batch)
        self.lengths[sequence] = 1

    def resize(self, cells):
        """Returns the KV cache's bytes on the card."""
        self.workspace.release()
        try:
            self.workspace.resize_kv(Sizes(cells, CHUNK))
        finally:
            self.workspace.reserve(Sizes(FIRST_CELLS, CHUNK))
        return self.workspace.held()[0].kv


def check_moves(path):
    """Against each conversation by itself, in a context of one sequence."""
    stem, other, ends = [text(1, 70), text(2, 9)], [text(3, 300), text(4, 230)], [[[7], [8]], [[9], [10]]]
    alone, expected = Context(path, parallel=1), []
    for end in ends:
        expected.append([alone.run({0: tokens})[0] for tokens in (*stem, *end, text(5, 40))][2:])
        saved = alone.memory.save(0, partial=False)
        alone.memory.clear(0)
        alone.lengths.clear()
    alone.memory.restore(0, saved, partial=False)
    alone.lengths[0] = 121
    after_saved = alone.run({0: [11]})
    alone.close()

    moved = Context(path, parallel=3)
    small, large = moved.workspace.held()[0].kv, moved.resize(1536)
    assert large <= small if moved.spills else large > small
    for tokens in other:  # so that the stem's cells lie beyond the first ones
        moved.run({0: tokens})
    moved.run({1: stem[0]})
    checkpoint = moved.memory.save(1, partial=True)
    moved.run({1: stem[1]})
    moved.memory.share(1, 2)
    if moved.memory.needs_checkpoints:
        assert moved.memory.restore(2, checkpoint, partial=True)
    assert moved.memory.cut(2, 70)
    moved.lengths[2] = 70
    moved.resize(1024)
    moved.run({2: stem[1]})
    found = [moved.run({1: ends[0][0], 2: ends[1][0]})]
    moved.memory.clear(0)
    assert moved.resize(FIRST_CELLS) == small
    found.append(moved.run({1: ends[0][1], 2: ends[1][1]}))
    moved.resize(1024)
    if moved.workspace.cells_needed((), 1) > 100:  # they share one stream
        moved.workspace.narrow_attention()
        moved.workspace.gather((2,), 300)
    found.append(moved.run({1: text(5, 40), 2: text(5, 40)}))
    np.testing.assert_allclose(np.swapaxes(found, 0, 1), expected, atol=0.01, err_msg=path.name)

    assert moved.memory.restore(0, saved, partial=False)
    moved.lengths[0] = 121
    np.testing.assert_allclose(moved.run({0: [11]}), after_saved, atol=0.01, err_msg=path.name)
    moved.close()


def check_an_image_and_a_refusal(path):
    """The image lies across the end of the smaller cache. Then K and V can grow, but not the indexer."""
    from expertd.engine.llama.bridge import NativeError

    context = Context(path, spills=False, parallel=3)
    context.run_at_one_position(1, image := text(1, 99))
    expected = context.run({1: [7]})
    context.memory.clear(1)
    context.resize(1024)
    for _ in range(2):
        context.run({0: text(2, 231)})
    context.run_at_one_position(1, image)
    context.memory.clear(0)
    small = context.resize(FIRST_CELLS)
    cells = (
        context.workspace.free_bytes()[0] // 1024
    )  # a cell is 512 bytes of K and V, and as many of indexer
    with pytest.raises(NativeError):
        context.resize(round_up(cells * 5 // 4))
    assert context.workspace.held()[0].kv == small
    np.testing.assert_allclose(context.run({1: [7]}), expected, atol=0.01)


def check_all(paths):
    for path in paths:
        check_moves(path)
    check_an_image_and_a_refusal(paths[0])


def test_conversations_keep_their_state_as_cells_and_layers_move(tmp_path):
    shapes = [untied(f"tiny-{name}") for name in NAMES]
    shapes += [replace(untied("tiny"), arch=arch) for arch in ("glm-dsa", "dots3note")]
    in_a_child(check_all, [write_model(tmp_path / f"{shape.arch}.gguf", shape) for shape in shapes])


@pytest.mark.parametrize("name", ["qwen4exp", "deepseek4"])
async def test_a_prompt_borrows_and_an_idle_conversation_is_parked(synthetic, tmp_path, name):
    model = synthetic(replace(SHAPES[f"tiny-{name}"], experts=128))
    card = Emulation(link_gibs=0.5, cpu_gibs=0.5, vram_mib=32)
    async with serving(model, tmp_path, emulation=card, parallel=2, **F32_ATTENTION) as served:
        engine = served.engine
        first = await ask(engine, prompt := text(2, 300), 2)
        assert any(step.n_tokens > 128 and held < engine.cache.size_mib for step, held in served.steps(0))
        assert (served.at_rest.kv_tokens, engine.vram.chunk_tokens) == (256, 64)

        await ask(engine, text(3, 8), IDLE_STEPS + 2, top_logprobs=None)
        back = await ask(engine, prompt := prompt + first.tokens + text(4, 9))
        assert back.timings.cached_tokens == 301
        assert_same(back, await ask(engine, prompt, reuses_prefix=False))
        served.assert_replays()


@pytest.mark.parametrize("name", ["qwen3.8-flash-next", "qwen3.6-35b-a3b"])
async def test_a_12_gb_card_offers_the_trained_context_and_holds_what_is_in_use(monkeypatch, name):
    shape, machine = SHAPES[name], MACHINES["12gb-pinned"]
    drafts = DraftConfig(("draft-mtp", "ngram-simple"), optional=True)
    with simulate(machine, generated_trace(shape, 8)) as (env, clock):
        for variable, value in env.items():
            monkeypatch.setenv(variable, value)
        async with running(hollow_model(shape), device="emulated", ctx_size=None, drafts=drafts) as engine:
            at_rest = engine.vram
            assert (engine.placement.n_ctx, at_rest.kv_tokens) == (shape.context, 4096)
            assert engine.placement.drafts.uses_head and not engine.placement.disk
            reply = await ask(engine, text(1, 5000), 2, top_logprobs=None)
            assert reply.end.reason == "length" and engine.vram.kv_tokens < shape.context / 8
            assert engine.vram.kv > at_rest.kv
            assert clock.most_vram_bytes <= machine["vram_mib"] * MIB - GIB
