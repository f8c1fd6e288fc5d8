"""llama.cpp's options for RoPE, metadata, offloading and several GPUs, in the real engine."""

from dataclasses import replace

import pytest

from bench.synthetic import SHAPES, write_model
from expertd.engine.protocol.config import DraftConfig, EngineConfig, Rope
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import Token
from expertd.engine.protocol.placement import Plan
from tests.engine.children import in_a_child
from tests.engine.engines import TOLERANCE, ask, assert_same, running, text

pytestmark = pytest.mark.anyio

PROMPT = text(1, 200)
CACHED = {"device": "emulated", "moe_cache_mib": 4, "moe_cache_cpu_share": 0.5, "ubatch_size": 512}
YARN = Rope("yarn", rope_freq_scale=0.25)


async def reply_with(model, **flags):
    async with running(model, **flags) as engine:
        return await ask(engine, PROMPT)


def differ(reply, other):
    first = [next(e for e in each.events if isinstance(e, Token)).top for each in (reply, other)]
    return max(abs(a[1] - b[1]) for a, b in zip(*first, strict=True)) > TOLERANCE


@pytest.fixture(scope="module")
async def expected(synthetic):
    return await reply_with(synthetic("tiny"))


@pytest.mark.parametrize(
    ("rope", "metadata"),
    [
        (Rope(rope_freq_base=500), ["freq_base=float:500"]),
        (Rope(rope_freq_scale=0.5), ["scaling.factor=float:2"]),
        (YARN, ["scaling.type=str:yarn", "scaling.factor=float:4"]),
        (
            replace(YARN, yarn_orig_ctx=64),
            ["scaling.type=str:yarn", "scaling.factor=float:4", "scaling.original_context_length=int:64"],
        ),
    ],
)
async def test_a_rope_flag_does_what_the_same_metadata_does(synthetic, expected, rope, metadata):
    reply = await reply_with(synthetic("tiny"), rope=rope, **CACHED)
    assert differ(reply, expected)
    override_kv = tuple(f"qwen3moe.rope.{each}" for each in metadata)
    assert_same(reply, await reply_with(synthetic("tiny"), override_kv=override_kv))


async def test_each_yarn_flag_changes_the_logits(synthetic):
    changes = [{}, {"yarn_beta_slow": 16}, {"yarn_beta_fast": 512}, {"yarn_ext_factor": 0}]
    changes.append({"yarn_ext_factor": 0, "yarn_attn_factor": 2})
    plain, *others = [await reply_with(synthetic("tiny"), rope=replace(YARN, **each)) for each in changes]
    assert all(differ(other, plain) for other in others)
    assert differ(*others[-2:])


@pytest.mark.parametrize(
    ("flags", "n_ctx"),
    [
        ({}, 40_960),
        ({"rope": YARN}, 163_840),
        ({"rope": replace(YARN, yarn_orig_ctx=32_768)}, 131_072),
        ({"rope": Rope("linear", rope_freq_scale=0.25)}, 40_960),
        ({"override_kv": ("qwen3moe.context_length=int:512",)}, 512),
    ],
)
async def test_context_0_is_the_trained_context_as_yarn_stretches_it(tmp_path, flags, n_ctx):
    model = write_model(tmp_path / "long.gguf", replace(SHAPES["tiny"], layers=1, context=40_960))
    async with running(model, ctx_size=0, ubatch_size=32, **flags) as engine:
        assert engine.placement.n_ctx == n_ctx


async def test_the_cache_follows_an_overridden_count_of_experts(synthetic, expected):
    override_kv = ("qwen3moe.expert_used_count=int:2",)
    async with running(synthetic("tiny"), override_kv=override_kv, **CACHED) as engine:
        reply = await ask(engine, PROMPT)
        assert engine.layout.n_used == 2
        assert engine.counters.stats().hits > 0
    assert differ(reply, expected)
    assert_same(reply, await reply_with(synthetic("tiny"), override_kv=override_kv))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("qwen3moe.rope.freq_base=int:500", "freq_base=float:VALUE"),
        ("a=int:x", "a whole number"),
        ("qwen3moe.expert_used_count=int:33", "use 1 to 32"),
        ("qwen3moe.context_length=int:-1", "use 1 to"),
        ("qwen3moe.rope.scaling.type=str:ntk", "one of none, linear, yarn"),
    ],
)
async def test_an_override_that_would_not_apply_is_refused(synthetic, override, message):
    with pytest.raises(UserError, match=message):
        await reply_with(synthetic("tiny"), override_kv=(override,))


async def test_an_override_for_another_architecture_is_named(synthetic, expected, capfd):
    assert_same(await reply_with(synthetic("tiny"), override_kv=("llama.expert_used_count=int:2",)), expected)
    assert capfd.readouterr().err.count("whose key is qwen3moe.expert_used_count") == 1


async def test_an_mtp_head_runs_under_the_models_options(synthetic):
    flags = CACHED | {
        "rope": YARN,
        "no_kv_offload": True,
        "override_kv": ("qwen35moe.expert_used_count=int:2",),
    }
    drafts = DraftConfig(("draft-mtp",), n_max=3, fixed=True)
    drafted = await reply_with(synthetic("tiny-mtp"), drafts=drafts, **flags)
    assert drafted.timings.drafted_tokens > 0
    assert_same(drafted, await reply_with(synthetic("tiny-mtp"), **flags))


async def test_a_comma_in_a_tensor_pattern_is_part_of_it(synthetic):
    rules = (r"blk\.[0,1]{1,2}\.ffn_.*_exps=CPU,blk\.3\.ffn_.{2,4}_exps=CPU",)
    async with running(synthetic("tiny"), override_tensor=rules, **CACHED) as engine:
        assert engine.placement.cacheable == (0, 1, 3)


def measure(path, flags):
    from expertd.engine.worker.loading import devices, trials

    configs = [EngineConfig((path,), device="emulated", **each) for each in ({}, flags)]
    plan = Plan(4096, 5, frozenset(range(4)), (1.0,))
    return [trials.measure(config, devices.find_machine(config), plan) for config in configs]


def needs_without_and_with(path, **flags):
    return in_a_child(measure, path, flags)


def test_no_kv_offload_moves_the_kv_cache_to_ram(synthetic):
    usual, moved = needs_without_and_with(synthetic("tiny"), no_kv_offload=True)
    assert moved.context == 0 < usual.context <= moved.host_buffers


def test_no_op_offload_takes_no_room_on_the_device_for_a_prompts_experts(synthetic):
    usual, on_cpu = needs_without_and_with(synthetic("tiny"), no_op_offload=True)
    assert on_cpu.devices < usual.devices


@pytest.mark.parametrize("flag", ["no_kv_offload", "no_op_offload"])
async def test_the_cache_works_without_offloading(synthetic, expected, flag):
    async with running(synthetic("tiny"), **CACHED, **{flag: True}) as engine:
        assert_same(await ask(engine, PROMPT), expected)
        assert engine.counters.stats().hits > 0


async def test_swa_full_keeps_every_prefix_of_a_prompt(synthetic):
    prompt, replies = text(1, 900), []
    for swa_full in (False, True):
        flags = CACHED | {"ubatch_size": 64, "parallel": 1, "cache_ram": 0, "swa_full": swa_full}
        async with running(synthetic("tiny-swa"), **flags) as engine:
            await ask(engine, prompt)
            replies.append(await ask(engine, prompt[:300] + text(2, 10)))
    assert [reply.timings.cached_tokens for reply in replies] == [0, 300]
    assert_same(*replies)


@pytest.mark.parametrize(
    "flags", [{"rope": Rope(rope_freq_base=5)}, {"override_kv": ("qwen3moe.rope.freq_base=float:5",)}]
)
async def test_a_draft_model_keeps_its_own_rope_and_metadata(synthetic, flags):
    """With the model's settings it would be the model, and never wrong."""
    drafts = DraftConfig(("draft-simple",), (synthetic("tiny"),), n_max=3, fixed=True)
    timings = []
    for each in ({}, flags):
        async with running(synthetic("tiny"), drafts=drafts, **each) as engine:
            timings.append((await ask(engine, PROMPT, 60)).timings)
    assert [each.accepted_tokens == each.drafted_tokens > 0 for each in timings] == [True, False]
