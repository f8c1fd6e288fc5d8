"""What a model does not get, by the engine's own checks on a trial context. For child processes alone."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum

from expertd.engine.llama import bridge
from expertd.engine.llama.library import quiet
from expertd.engine.protocol.config import DraftConfig, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import GRAIN, Machine, Plan
from expertd.engine.worker.batching.sequences import Sequences
from expertd.engine.worker.loading import trials


class Feature(Enum):
    """Each with its name, and what happens without it."""

    CACHE = "the expert cache", "it has no experts that the GPU can compute from a cache"
    WHOLE_CACHE = "a cache for all of its experts", "a layer has a second set, which stays where it is placed"
    CPU_SHARE = "the CPU share", "every miss is uploaded, in a reply and in a prompt"
    GROWTH = "a growing context", "the KV cache takes all of its memory at start"
    LENDING = "lending", "a long prompt cannot borrow the cache's memory for larger chunks"
    REUSE_ANYWHERE = "reuse from any token", "a prompt that departs from a known one resumes at a checkpoint"
    DRAFTS = "drafts", "llama.cpp cannot take a rejected token back out of its state"

    def __init__(self, label: str, consequence: str) -> None:
        self.label, self.consequence = label, consequence


def explain(config: EngineConfig, machine: Machine) -> Iterator[str]:
    lacks = missing(config, machine)
    yield from (f"{each.label[0].upper()}{each.label[1:]}: {each.consequence}." for each in lacks)
    if not lacks:
        yield "Nothing is missing."
    if not machine.devices:
        yield "The cache and the CPU share were not checked, as no GPU is in use."


@quiet(logging.WARNING)  # placing it has said the same
def missing(config: EngineConfig, machine: Machine) -> list[Feature]:
    """With every layer on the GPUs and all experts in RAM, however the model would be placed."""
    parallel = min(config.parallel, EngineConfig.parallel)  # many streams make a batch that is no lookup
    config = replace(config, drafts=None, override_tensor=(), moe_cache_cpu_share=None, parallel=parallel)
    described, on_gpu = trials.describe(config), bool(machine.devices)
    n_gpu_layers = described.n_layer + 1 if on_gpu else 0
    plan = Plan(GRAIN, n_gpu_layers, frozenset(described.experts), (1,) * len(machine.devices), cached=on_gpu)
    with trials.trial_context(config, machine, plan) as (model, context):
        step, movable = bridge.call("describe_step", context), bridge.call("is_movable", context)
        has = {
            Feature.GROWTH: movable,
            Feature.REUSE_ANYWHERE: not Sequences(model, context).needs_checkpoints,
        }
    if on_gpu:
        has[Feature.CACHE] = step["lookups"] > 0
    if has.get(Feature.CACHE):
        has[Feature.WHOLE_CACHE] = not step["uncached_products"]
        has[Feature.CPU_SHARE] = step["cpu_parts"] == step["lookups"]
        has[Feature.LENDING] = movable
    try:
        trials.measure(replace(config, drafts=DraftConfig(("ngram-simple",))), machine, plan)
    except UserError:
        has[Feature.DRAFTS] = False
    return [feature for feature in Feature if not has.get(feature, True)]
