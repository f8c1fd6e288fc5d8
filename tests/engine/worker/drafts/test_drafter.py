"""Each kind of draft on each kind of memory, against an engine that drafts nothing."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from bench.synthetic import SHAPES, write_model
from expertd.engine.protocol.config import DraftConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import Token
from expertd.engine.protocol.routing import LOOKUP, Step
from expertd.engine.tools.replay import total
from tests.engine.engines import (
    F32_ATTENTION,
    Reply,
    ask,
    assert_same,
    finish,
    in_step,
    running,
    submit,
    text,
    untied,
    until,
)
from tests.engine.heads import write_head
from tests.tools import paused

pytestmark = pytest.mark.anyio

# A model that drafts for itself is right about one such sample in two.
SAMPLED = {"temperature": 1, "top_k": 3, "top_p": 1, "min_p": 0, "seed": 1, "ignore_eos": True}

CASES = {
    "ngrams": ("tiny", ("ngram-simple",), None),
    "ngram-maps": ("tiny-swa", ("ngram-map-k4v", "ngram-mod"), None),
    "model": ("tiny-swa", ("draft-simple",), "tiny-swa"),
    "hybrid-model": ("tiny-hybrid", ("draft-simple",), "tiny-hybrid"),
    "head": ("tiny-qwen4exp-mtp", ("draft-mtp",), None),
    "head-file-and-ngrams": ("tiny-mtp", ("draft-mtp", "ngram-simple"), "tiny-mtp"),
    "eagle3": ("tiny-swa", ("draft-eagle3",), "eagle3"),
    "dflash-and-cache": ("tiny-hybrid", ("draft-dflash", "ngram-cache"), "dflash"),
}


def fixed(*types, model=None):
    """The length is fixed, so that a test does the same however busy the machine is."""
    return DraftConfig(types, (model,) if model else (), n_max=3, ngram_size=1, fixed=True)


async def traffic(engine):
    """Greedy and sampled replies: alone, from known prefixes, and side by side in too small a pool."""
    replies = [await ask(engine, text(1, 60), 60)]
    sample = partial(submit, engine, sampling=SAMPLED)
    for seed in (2, 3, 4):
        prompt = text(seed, 40)
        # Long enough to earn a checkpoint, or the second branch would have to beat the first one's step.
        replies.append(first := await finish(sample(prompt, 30)))
        with paused(engine.pid):
            turns = [sample(prompt + first.tokens + text(seed + turn, 4), 12) for turn in (10, 20)]
        replies += [await finish(each) for each in turns]
        assert min(reply.timings.cached_tokens for reply in replies[-2:]) >= 69
    with paused(engine.pid):
        crowd = [sample(text(seed, 40), 100) for seed in (5, 6, 7)]
    return replies + [await finish(each) for each in crowd]


@pytest.mark.parametrize(("shape", "types", "draft"), CASES.values(), ids=CASES)
async def test_drafts_change_no_token_and_no_probability(synthetic, tmp_path, shape, types, draft):
    model = synthetic(untied(shape))
    async with running(model, ctx_size=256) as engine:
        expected = await traffic(engine)
    source = synthetic(untied(draft)) if draft in SHAPES else draft and write_head(tmp_path, draft)
    drafts = fixed(*types, model=source)
    async with running(model, ctx_size=256, drafts=drafts) as engine:
        replies = await traffic(engine)
        assert engine.restarts == 0
    for reply, plain in zip(replies, expected, strict=True):
        assert reply.tokens == plain.tokens
        assert_same(reply, plain)
    drafted = sum(reply.timings.drafted_tokens for reply in replies)
    assert 0 < sum(reply.timings.accepted_tokens for reply in replies) < drafted


async def stateful_traffic(engine):
    samplers = [
        {"mirostat": 1, "mirostat_tau": 1},
        {"mirostat": 2, "mirostat_tau": 1},
        {"xtc_probability": 0.5, "xtc_threshold": 0.01},
        {"dry_multiplier": 2, "dry_allowed_length": 1, "repeat_penalty": 1.1, "repeat_last_n": 8},
    ]
    replies = [await ask(engine, text(1, 20), 60, sampling=SAMPLED | each) for each in samplers]
    stop = next(
        token for at, token in enumerate(replies[-1].tokens) if replies[-1].tokens.index(token) == at > 9
    )
    stopped = await ask(engine, text(1, 20), 60, sampling=SAMPLED | samplers[-1], stop_tokens={stop})
    assert (stopped.tokens[-1], stopped.end.reason) == (stop, "stop")
    return [*replies, stopped]


async def test_drafts_change_no_stateful_sampler_and_no_prompts_scores(synthetic):
    model = synthetic(untied("tiny-mtp"))
    async with running(model) as engine:
        expected = await stateful_traffic(engine)
    async with running(model, drafts=fixed("draft-simple", model=model)) as engine:
        replies = await stateful_traffic(engine)
        scored = await ask(engine, text(1, 20) + expected[0].tokens, 0, scores_prompt=True)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    assert all(0 < each.timings.accepted_tokens < each.timings.drafted_tokens for each in replies[:-1])
    assert (len(scored.scores), scored.tokens, scored.timings.cached_tokens) == (79, [], 0)
    assert_same(Reply(scored.scores[19:]), expected[0])


@pytest.mark.parametrize("shape", ["tiny", "tiny-hybrid"])
async def test_a_draft_model_keeps_up_through_rollbacks_and_host_ram(synthetic, shape):
    model = synthetic(untied(shape))
    async with running(model, parallel=1, drafts=fixed("draft-simple", model=model)) as engine:
        first = await ask(engine, text(1, 100), 40, sampling=SAMPLED)
        await ask(engine, text(2, 50))  # takes the only slot
        reply = await ask(engine, text(1, 100) + first.tokens + text(3, 5), 41)
    assert first.timings.accepted_tokens < first.timings.drafted_tokens
    assert reply.timings.cached_tokens == 139
    # Only in the model's own state does it foresee every greedy token.
    assert reply.timings.accepted_tokens == reply.timings.drafted_tokens == 30


async def test_a_branch_from_a_rolled_back_recurrent_state_is_exact(synthetic):
    model = synthetic(untied("tiny-hybrid"))
    drafts = fixed("draft-simple", model=synthetic("tiny-dense"))
    async with in_step(model, ctx_size=4096, drafts=drafts) as engine:
        first = submit(engine, text(1, 40), 1000)
        events = await until(first, Token)
        while len(events) < 4:
            events += await first.receive()
        first.cancel()  # its last step ended in a rollback, as this draft model is hardly ever right
        history = text(1, 40) + Reply(events + (await finish(first)).events).tokens
        with paused(engine.pid):
            turns = [submit(engine, history + text(n, 3)) for n in (2, 3, 4)]
        replies = [await finish(each) for each in turns]
    async with running(model, ctx_size=4096) as engine:
        for n, reply in zip((2, 3, 4), replies, strict=True):
            assert_same(reply, await ask(engine, history + text(n, 3)))


async def test_samples_follow_the_models_distribution(synthetic):
    model = synthetic("tiny")
    async with running(model, ctx_size=4096, drafts=fixed("draft-simple", model=model)) as engine:
        generations = [submit(engine, text(n, 5), 200, SAMPLED | {"seed": n}) for n in range(8)]
        replies = [await finish(each) for each in generations]
    tokens = [event for reply in replies for event in reply.events if isinstance(event, Token)]
    assert sum(reply.timings.accepted_tokens for reply in replies) > len(tokens) / 4
    # A draft is the likeliest token, so any favour to drafts shows in how often each rank is drawn.
    ranks = np.bincount([[id for id, _ in token.top].index(token.token) for token in tokens])
    logprobs = np.array([[logprob for _, logprob in token.top[:3]] for token in tokens])

    def chi_square(temperature):
        weights = np.exp(logprobs / temperature)
        expected = (weights / weights.sum(axis=1, keepdims=True)).sum(axis=0)
        return ((ranks - expected) ** 2 / expected).sum()

    assert chi_square(1) < 13.8 < chi_square(0.75)  # p = 0.001 at two degrees of freedom


async def test_drafts_stay_in_batches_that_the_cache_serves(synthetic):
    steps, model = [], synthetic("tiny")
    drafts = replace(fixed("draft-simple", model=model), n_max=31)
    settings = {"device": "emulated", "moe_cache_mib": 2, "moe_cache_cpu_share": 0, "drafts": drafts}
    async with running(model, steps.append, **settings) as engine:
        generations = [submit(engine, text(seed, 40), 30, SAMPLED) for seed in (1, 2)]
        replies = [await finish(each) for each in generations]
    decodes = [step for step in steps if isinstance(step, Step) and step.phase == "decode"]
    drafted = sum(reply.timings.drafted_tokens for reply in replies)
    assert sum(step.n_tokens - step.n_sequences for step in decodes) == drafted > 0
    assert sum(step.kept for step in decodes) == 2 * 29 < sum(step.n_tokens for step in decodes)
    assert all(step.stats.lookups == SHAPES["tiny"].layers for step in decodes)


def lookups(step):
    """Each one's flags, and its experts by token."""
    words, at = np.frombuffer(step.lookups, "<u2"), 0
    while at < len(words):
        _, n_tokens, n_ids, flags = LOOKUP.unpack_from(step.lookups, 2 * at)
        at += LOOKUP.size // 2 + n_ids
        yield flags, words[at - n_ids : at].reshape(n_tokens, -1).tolist()


async def test_a_hybrid_models_streams_have_drafts_of_their_own_lengths_and_replay_agrees(synthetic):
    """The short reply has no room for a draft, and the others have one wherever the draft model is sure."""
    model, records = synthetic("tiny-hybrid"), []

    async def replies(engine):
        with paused(engine.pid):
            streams = [submit(engine, text(n, 9), most, SAMPLED) for n, most in [(1, 40), (2, 2), (3, 25)]]
        return [await finish(each) for each in streams] + [await ask(engine, text(4, 2), 9, sampling=SAMPLED)]

    async with running(model, **F32_ATTENTION) as engine:
        expected = await replies(engine)
    drafts = replace(fixed("draft-simple", model=model), p_min=0.12)
    card = {"device": "emulated", "cpu_moe": True, "moe_cache_mib": 5, **F32_ATTENTION}
    async with running(model, records.append, drafts=drafts, **card) as engine:
        found = await replies(engine)
        counted, replayed = engine.counters.stats(), total(records)
    for reply, plain in zip(found, expected, strict=True):
        assert reply.tokens == plain.tokens
        assert_same(reply, plain)
    assert (replayed.hits, replayed.cpu_misses) == (counted.hits, counted.cpu_misses)
    assert replayed.uploaded_bytes == counted.decode_upload_bytes

    steps = [step for step in records if isinstance(step, Step) and step.phase == "decode"]
    padding = sum(step.n_tokens - step.n_sequences for step in steps)
    padding -= sum(reply.timings.drafted_tokens for reply in found)
    assert padding > 0 == found[1].timings.drafted_tokens
    repeated = 0
    for step in steps:
        flags, experts = zip(*lookups(step), strict=True)
        assert len(flags) == SHAPES["tiny-hybrid"].layers  # in one batch
        counts = {(each >> 5 & 31, each >> 10 & 31) for each in flags}
        assert counts == {(step.n_tokens - step.n_sequences, step.rejected)}
        # An expert is read once, however many tokens chose it, and padding chooses none of its own.
        assert step.stats.hits + step.stats.misses == sum(len(np.unique(each)) for each in experts)
        repeated += step.n_tokens - len(np.unique(experts, axis=1)[0])
    assert repeated >= padding


async def test_a_head_that_is_always_wrong_rests_and_reads_the_text_all_the_same(synthetic):
    """This draft model would foresee every greedy token, but no token is greedy while it rests."""
    model = synthetic(untied("tiny-hybrid"))
    drafts = DraftConfig(("draft-simple",), (model,))
    async with running(model, parallel=1, drafts=drafts) as engine:
        first = await ask(engine, text(1, 9), 300, sampling=SAMPLED | {"top_k": 0, "temperature": 100})
        second = await ask(engine, text(1, 9) + first.tokens, 400)
    assert 0 < first.timings.drafted_tokens < 60
    assert second.timings.cached_tokens == 308
    assert second.timings.accepted_tokens == second.timings.drafted_tokens > 0


async def test_a_draft_model_or_head_takes_its_memory_from_the_cache(synthetic):
    largest, model = [], synthetic("tiny-mtp")
    for drafts in (fixed("ngram-simple"), fixed("draft-mtp"), fixed("draft-simple", model=model)):
        with pytest.raises(UserError, match="use at most") as refusal:
            async with running(model, device="emulated", moe_cache_mib=10**6, drafts=drafts):
                pass
        largest.append(int(str(refusal.value).split("at most ")[1].split(",")[0]))
    # The draft model's experts take 12 MiB. The head's 3 stay in RAM.
    assert largest[0] - 3 < largest[1] <= largest[0] and largest[1] > largest[2] <= largest[0] - 12


async def test_drafts_that_cannot_work_are_refused_at_start(synthetic, tmp_path):
    other = write_model(tmp_path / "other.gguf", replace(SHAPES["tiny-dense"], vocabulary=600), sparse=True)
    head = write_head(tmp_path, "dflash")
    for settings, cause in [
        ({"drafts": fixed("draft-eagle3", model=head)}, "use --spec-type draft-dflash"),
        ({"drafts": fixed("draft-dspark", model=head)}, "does not match the draft model"),
        (
            {"drafts": fixed("draft-eagle3", model=write_head(tmp_path, "eagle3", (1, 2, 9)))},
            "trained for it",
        ),
        ({"drafts": fixed("draft-mtp")}, "has no MTP head"),
        ({"drafts": fixed("draft-simple", model=other)}, "other.gguf cannot draft for this model"),
        ({"drafts": fixed("ngram-simple"), "ubatch_size": 2}, "raise -b, -ub"),
    ]:
        with pytest.raises(UserError, match=cause):
            async with running(synthetic("tiny"), **settings):
                pass


async def test_the_default_takes_the_models_head_and_gives_way_where_it_cannot_work(synthetic):
    default = replace(fixed("draft-mtp", "ngram-simple"), optional=True)
    async with running(synthetic("tiny-mtp"), drafts=default) as engine:
        assert (await ask(engine, text(1, 8))).timings.drafted_tokens > 0
    async with running(synthetic("tiny-mtp"), drafts=default, ubatch_size=2) as engine:
        assert (await ask(engine, text(1, 8))).timings.drafted_tokens == 0
        assert "no drafts" in engine.placement.reasons[-1]


@pytest.mark.parametrize("kind", ["ngram-mod", "ngram-cache"])
async def test_ngrams_are_learnt_only_from_the_owners_own_texts(synthetic, kind):
    drafts = replace(fixed(kind), ngram_size=4)
    async with running(synthetic("tiny"), drafts=drafts, parallel=1) as engine:

        async def drafted(owner):
            generation = submit(
                engine, text(1, 20), 80, SAMPLED | {"top_k": 200}, owner=owner, reuses_prefix=False
            )
            timings = (await finish(generation)).timings
            return timings.drafted_tokens, timings.accepted_tokens

        first, _, _, again, other = [await drafted(owner) for owner in "aaaab"]
        assert other == first != again
