"""Attention that takes no list of cells, as on Vulkan, or that converts every cell first."""

import numpy as np
import pytest

from expertd.engine.protocol.config import EngineConfig
from expertd.engine.protocol.messages import Generate
from tests.engine.children import in_a_child
from tests.engine.engines import DEFAULTS, GREEDY, text


def load_model(path, **settings):
    """Returns its workspaces, its sequences, and a function that reads a prompt and returns the logits."""
    from expertd.engine.llama.library import llama
    from expertd.engine.worker.batching.requests import Batch, Chunk, Request
    from expertd.engine.worker.batching.runner import Runner
    from expertd.engine.worker.batching.sequences import Sequences
    from expertd.engine.worker.loading.loader import load

    loaded = load(EngineConfig((path,), **DEFAULTS | settings))
    runner, memory = Runner(loaded.model, loaded.context), Sequences(loaded.model, loaded.context)

    def run(sequence, tokens):
        memory.clear(sequence)
        request = Request(sequence, Generate(tokens, 1, GREEDY), tokens, len(tokens) + 1, 0)
        runner.run(Batch("prefill", [Chunk(request, sequence, 0, tokens)]))
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(loaded.context, -1), (runner.n_vocab,)).copy()

    return loaded.workspaces, memory, run


def gather_for_a_prompt(workspaces, sequence, n_tokens):
    from expertd.engine.worker.batching.space import MemoryRequest
    from expertd.engine.worker.memory.gathering import Gathering

    Gathering(workspaces).follow(MemoryRequest(n_tokens, 1024, sequences=(sequence,), stages=(n_tokens,)))


def logits_beside_poison(path):
    """An idle conversation's values are made NaN, which spreads to whatever reads them, masked or not."""
    workspaces, memory, run = load_model(path, flash_attn="off")
    alone = run(1, text(1, 20))
    memory.clear(1)
    run(0, text(2, 400))
    state = memory.save(0, partial=False)
    clean, state[-800:] = bytes(state), b"\xff" * 800  # one element of each token's last value
    memory.restore(0, state, partial=False)
    poisoned = run(1, text(1, 20))

    memory.clear(1)
    gather_for_a_prompt(workspaces, 1, 20)
    run(2, text(3, 400))  # over what the move left behind
    memory.clear(2)
    moved = memory.save(0, partial=False)
    return alone, poisoned, moved[:-800] == clean[:-800], run(1, text(1, 20))


def test_a_running_conversation_reads_nothing_of_an_idle_one(synthetic):
    alone, poisoned, idle_is_whole, gathered = in_a_child(logits_beside_poison, synthetic("tiny"))
    assert np.isnan(poisoned).all()
    assert idle_is_whole
    np.testing.assert_allclose(gathered, alone, atol=1e-4)


def attended_behind_an_idle_conversation(path, settings):
    workspaces, memory, run = load_model(path, **settings)
    alone = run(1, text(1, 20))
    memory.clear(1)
    run(0, text(2, 400))
    gather_for_a_prompt(workspaces, 1, 20)
    beside = run(1, text(1, 20))
    return workspaces[0].extent((1,), 0)[1], alone, beside


@pytest.mark.parametrize(
    ("device", "kv_type", "expected"),
    [("emulated", "q8_0", 20), ("emulated", "f16", 420), ("cpu", "q8_0", 420)],
)
def test_with_lists_of_cells_only_a_cache_that_a_gpu_converts_is_gathered(
    synthetic, device, kv_type, expected
):
    settings = {"device": device, "cache_type_k": kv_type, "cache_type_v": kv_type}
    attended, alone, beside = in_a_child(attended_behind_an_idle_conversation, synthetic("tiny"), settings)
    assert attended == expected
    np.testing.assert_allclose(beside, alone, atol=1e-4)
