"""A context keeps the graphs of its recent batch sizes, in one set of buffers."""

import os

import numpy as np
import pytest

from expertd.engine.protocol.config import EngineConfig
from expertd.engine.protocol.messages import Generate
from tests.engine.children import in_a_child
from tests.engine.engines import DEFAULTS, GREEDY, text

SETTINGS = DEFAULTS | {"device": "emulated", "moe_cache_mib": 4, "moe_cache_cpu_share": 0.5}
MOVE = None
# Each batch's tokens for each sequence, and whether it finds its graph.
BATCHES = [
    *[((1,), False), ((4,), False), ((1,), True), ((1, 1), False), ((4,), True), ((1, 1), True)],
    *[((3, 2), False), ((2,), False), ((1,), True)],
    *[((size,), False) for size in (3, 5, 6, 7, 8)],
    *[((size,), True) for size in range(1, 9)],  # every length of a draft
    *[((40,), False), ((4,), False), ((1,), False), ((4,), True)],  # a prompt forgets them
    *[(MOVE, None), ((1,), False), ((4,), False), ((1,), True)],
]


def play(path, settings, variables):
    """The logits of each batch, and whether it ran an earlier graph."""
    os.environ.update(variables)
    from expertd.engine.llama.library import llama
    from expertd.engine.worker.batching.requests import Batch, Chunk, Request
    from expertd.engine.worker.batching.runner import Runner
    from expertd.engine.worker.loading.loader import load

    loaded = load(EngineConfig((path,), **SETTINGS | settings))
    runner, lengths, logits, reuses = Runner(loaded.model, loaded.context), [0, 0], [], [0]
    for sizes, _ in BATCHES:
        if sizes is MOVE:
            loaded.workspaces[0].release()
            continue
        chunks = []
        for sequence, size in enumerate(sizes):
            start, lengths[sequence] = lengths[sequence], lengths[sequence] + size
            tokens = text(sequence, lengths[sequence])
            request = Request(sequence, Generate(tokens, 1, GREEDY), tokens, len(tokens) + 1, 0)
            chunks.append(Chunk(request, sequence, start, tokens[start:]))
        runner.run(Batch("decode", chunks))
        logits += llama.llama_get_logits(loaded.context)[: len(sizes) * runner.n_vocab]
        reuses.append(llama.llama_perf_context(loaded.context).n_reused)
    return logits, (np.diff(reuses) > 0).tolist()


def in_child(*args):
    return in_a_child(play, *args)


@pytest.mark.parametrize("shape", ["tiny", "tiny-swa"])
def test_a_recent_size_runs_its_old_graph_and_gives_the_logits_of_a_new_one(synthetic, shape):
    kept, found = in_child(synthetic(shape), {"flash_attn": "on"}, {})
    fresh, none = in_child(synthetic(shape), {"flash_attn": "on"}, {"LLAMA_GRAPH_REUSE_DISABLE": "1"})
    assert found == [finds for sizes, finds in BATCHES if sizes is not MOVE]
    assert not any(none)
    assert kept == fresh

    without_lists_of_cells, _ = in_child(synthetic(shape), {"flash_attn": "off"}, {})
    np.testing.assert_allclose(kept, without_lists_of_cells, atol=0.02)  # flash attention rounds
