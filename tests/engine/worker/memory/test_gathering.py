"""Attention that takes no list of cells, as on Vulkan or without flash attention."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from expertd.engine.protocol.config import EngineConfig
from expertd.engine.protocol.messages import Generate
from tests.engine.engines import DEFAULTS, GREEDY, text


def logits_beside_poison(path):
    """An idle conversation's values are made NaN, which spreads to whatever reads them, masked or not."""
    from expertd.engine.llama.library import llama
    from expertd.engine.worker.batching.runner import Runner
    from expertd.engine.worker.batching.scheduler import Batch, Chunk, Request
    from expertd.engine.worker.batching.sequences import Sequences
    from expertd.engine.worker.batching.space import MemoryRequest
    from expertd.engine.worker.loading.loader import load
    from expertd.engine.worker.memory.gathering import Gathering

    loaded = load(EngineConfig((path,), **DEFAULTS))
    runner, memory = Runner(loaded.model, loaded.context), Sequences(loaded.model, loaded.context)

    def run(sequence, tokens):
        memory.clear(sequence)
        request = Request(sequence, Generate(tokens, 1, GREEDY), tokens, len(tokens) + 1, 0)
        runner.run(Batch("prefill", [Chunk(request, sequence, 0, tokens)]))
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(loaded.context, -1), (runner.n_vocab,)).copy()

    alone = run(1, text(1, 20))
    memory.clear(1)
    run(0, text(2, 400))
    state = memory.save(0, partial=False)
    clean, state[-1600:] = bytes(state), b"\xff" * 1600  # one element of each token's last value
    memory.restore(0, state, partial=False)
    poisoned = run(1, text(1, 20))

    memory.clear(1)
    Gathering(loaded.workspaces).follow(MemoryRequest(20, 1024, sequences=(1,), stages=(20,)))
    run(2, text(3, 400))  # over what the move left behind
    memory.clear(2)
    moved = memory.save(0, partial=False)
    return alone, poisoned, moved[:-1600] == clean[:-1600], run(1, text(1, 20))


def test_a_running_conversation_reads_nothing_of_an_idle_one(synthetic):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        alone, poisoned, idle_is_whole, gathered = child.submit(
            logits_beside_poison, synthetic("tiny")
        ).result()
    assert np.isnan(poisoned).all()
    assert idle_is_whole
    np.testing.assert_allclose(gathered, alone, atol=1e-4)
