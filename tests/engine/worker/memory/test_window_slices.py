"""A long chunk attends to a sliding window in slices."""

import ctypes
import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from bench.synthetic import SHAPES, write_model
from expertd.engine.protocol.config import EngineConfig
from expertd.engine.protocol.messages import Generate
from tests.engine.children import child_process
from tests.engine.engines import DEFAULTS, GREEDY, text

CHUNKS = (640, 521, 390, 1)  # 521 is prime
SETTINGS = DEFAULTS | {"ctx_size": 2048, "ubatch_size": 640, "kv_step": 0}
FOURTH_DIMENSION = 40  # ggml_tensor.ne[3], in bytes


def play(path, disable):
    """After each chunk: its logits, and the most slices in any of its tensors."""
    from expertd.engine.llama.library import llama
    from expertd.engine.worker.batching.requests import Batch, Chunk, Request
    from expertd.engine.worker.batching.runner import Runner
    from expertd.engine.worker.loading import loader

    slices, logits = [1], []

    @llama.ggml_backend_sched_eval_callback
    def watch(tensor, *_):
        slices[-1] = max(slices[-1], ctypes.c_int64.from_address(tensor + FOURTH_DIMENSION).value)
        return False

    def watched(*args, unwatched=loader.context_params, **more):
        (wanted := unwatched(*args, **more)).cb_eval = watch
        return wanted

    with mock.patch.object(loader, "context_params", watched):
        loaded = loader.load(EngineConfig((path,), **SETTINGS, disable=disable))
    runner, tokens = Runner(loaded.model, loaded.context), text(1, sum(CHUNKS))
    for start, end in itertools.pairwise([0, *itertools.accumulate(CHUNKS)]):
        slices.append(1)
        request = Request(end, Generate(tokens[:end], 1, GREEDY), tokens[:end], end + 1, 0)
        runner.run(Batch("prefill", [Chunk(request, 0, start, tokens[start:end])]))
        logits.append(llama.llama_get_logits_ith(loaded.context, -1)[: runner.n_vocab])
    return logits, slices[1:]


@pytest.mark.parametrize("window", [32, 300])
def test_slices_give_the_logits_of_a_whole_chunk(tmp_path, window):
    path = write_model(tmp_path / "model.gguf", replace(SHAPES["tiny-swa"], window=window))
    with child_process() as child:
        (sliced, slices), (whole, ones) = child.map(play, [path] * 2, [(), ("window-slices",)])
    assert (slices, ones) == ([5, 1, 3, 1], [1] * 4)
    np.testing.assert_allclose(sliced, whole, atol=1e-3)
