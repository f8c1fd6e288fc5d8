"""Biases and scales of experts have a copy on each side of the link."""

import itertools
import logging
import re
from logging.handlers import BufferingHandler

import pytest

from bench.models.shapes import SHAPES, tensors
from expertd.engine.protocol.config import MIB, EngineConfig
from expertd.engine.protocol.placement import Plan
from tests.engine.children import child_process
from tests.engine.engines import ask, assert_same, running, text

PLAN = Plan(1024, 5, frozenset(range(4)), (1.0,))
ON_DEVICE = (r"exps\.(bias|scale)=Emulated0",)


def outline(path, **flags):
    """The splits of each way to run a layer, and the bytes that placement counts on the device."""
    from expertd.engine.worker.loading import devices, opening, params, trials

    log, splits = logging.getLogger("llama.cpp"), []
    log.setLevel(logging.DEBUG)
    log.addHandler(lines := BufferingHandler(10**6))
    config = EngineConfig((path,), device="emulated", **flags)
    machine = devices.find_machine(config)
    model = opening.load_model(config, _kept := params.model_params(config, machine, PLAN, "mmap"))
    for tokens, (mib, share) in itertools.product([1, 16, 512], [(0, 0), (8, 0), (8, 0.5)]):
        wanted = params.context_params(config, PLAN)
        wanted.n_ubatch, wanted.n_seq_max = tokens, 1
        wanted.moe_cache_size, wanted.moe_cache_cpu_share = mib * MIB, share
        opening.llama.llama_free(opening.new_context(config, model, wanted))
        splits.append(int(re.findall(r"splits = (\d+)", " ".join(r.getMessage() for r in lines.buffer))[-1]))
    opening.llama.llama_model_free(model)
    return splits, trials.measure(config, machine, PLAN).devices[0]


@pytest.fixture(scope="module")
def outlined(synthetic):
    with child_process() as child:
        yield lambda shape, **flags: child.submit(outline, synthetic(shape), **flags).result()


@pytest.mark.parametrize("shape", ["tiny-swa", "tiny-scaled"])
@pytest.mark.parametrize("rules", [(), ON_DEVICE])
def test_they_add_no_split(outlined, shape, rules):
    assert outlined(shape, override_tensor=rules)[0] == outlined("tiny")[0]


def test_placement_counts_the_copies_and_a_switch_turns_them_off(outlined):
    # With no offload, the device's buffers are the same both ways.
    flags = {"no_op_offload": True, "ubatch_size": 4}
    splits, needed = outlined("tiny-swa", **flags)
    more_splits, less_needed = outlined("tiny-swa", **flags, disable=("bias-copies",))
    assert sum(more_splits) > sum(splits)
    assert needed - less_needed == sum(t.nbytes for t in tensors(SHAPES["tiny-swa"]) if "exps.bias" in t.name)


@pytest.mark.anyio
@pytest.mark.parametrize(("shape", "rules"), [("tiny-swa", ()), ("tiny-scaled", ON_DEVICE)])
async def test_both_copies_give_the_cpus_logits(synthetic, shape, rules):
    prompts = [text(1, 12), text(2, 100)]
    async with running(synthetic(shape)) as engine:
        expected = [await ask(engine, prompt, 16) for prompt in prompts]
    cached = {"device": "emulated", "moe_cache_mib": 6, "moe_cache_cpu_share": 0.5, "override_tensor": rules}
    async with running(synthetic(shape), **cached) as engine:
        for prompt, reply in zip(prompts, expected, strict=True):
            assert_same(await ask(engine, prompt, 16), reply)
        assert engine.counters.stats().cpu_misses > 0
