import json
import re

import pytest

from bench.synthetic import IM_END
from expertd.engine.client.supervisor import Engine
from expertd.engine.protocol.config import EngineConfig
from expertd.engine.protocol.messages import Failed, Finished, Generate, Token
from expertd.engine.protocol.text import Chat, Grammar, Options, Raw
from expertd.server.sampling import Sampling
from tests.engine.dialects import USER, joined, running, template, tool
from tests.engine.engines import ask

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def engine(synthetic):
    config = EngineConfig((synthetic("tiny"),), device="cpu", threads=1, ctx_size=2048, batch_reports=True)
    engine = Engine(config)
    await engine.start()
    yield engine
    await engine.stop()


@pytest.fixture(scope="module")
async def helper(synthetic):
    """The template opens the model's thoughts for it."""
    async with running(synthetic("tiny"), template("Qwen3.5-4B")) as helper:
        yield helper


async def generate(engine, prompt, count, choice=0):
    generation, events = engine.submit(Generate(prompt.tokens, count, prompt.sampling_for(choice))), []
    while not events or not isinstance(events[-1], Finished | Failed):
        events += await generation.receive()
    assert isinstance(events[-1], Finished), events[-1]
    return [event.token for event in events if isinstance(event, Token)]


async def complete(engine, helper, choice=0, **given):
    options = Options({name: given.pop(name) for name in Sampling.model_fields if name in given}, **given)
    return await generate(engine, await helper.prepare(Raw("Hi", options=options)), 16, choice)


async def reply(engine, helper, chat):
    prompt = await helper.prepare(chat)
    parser = helper.parser(prompt)
    parsed = await parser.feed(await generate(engine, prompt, 300))
    return joined(parsed.deltas + await parser.finish())


async def test_a_seed_repeats_each_choice(engine, helper):
    runs = [(0, 7), (0, 7), (1, 7), (0, 2**40), (0, None), (0, -1)]
    first, again, *others = [
        tuple(await complete(engine, helper, n, seed=seed, temperature=2)) for n, seed in runs
    ]
    assert first == again
    assert len({first, *others}) == 5


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}])
async def test_each_cut_can_leave_only_the_likeliest_token(engine, helper, narrow):
    assert await complete(engine, helper, temperature=2, **narrow) == await complete(
        engine, helper, temperature=0
    )


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repeat_penalty"])
async def test_a_penalty_breaks_a_bias(engine, helper, penalty):
    biased = {"temperature": 0, "logit_bias": {ord("z"): 30}}
    assert await complete(engine, helper, **biased) == [ord("z")] * 16
    assert (await complete(engine, helper, **biased, **{penalty: 100})).count(ord("z")) < 16


async def test_ignore_eos(engine, helper):
    assert await complete(engine, helper, logit_bias={IM_END: 100}) == [IM_END]
    assert len(await complete(engine, helper, logit_bias={IM_END: 100}, ignore_eos=True)) == 16


async def test_a_schema_binds_what_follows_the_budgeted_thoughts(engine, helper):
    properties = {"code": {"type": "string", "pattern": r"^\d{3}$"}, "ok": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": ["code", "ok"]}
    options = Options({"temperature": 0}, logit_bias={ord("z"): 50, ord("}"): -100})
    thought, content, _ = await reply(
        engine, helper, Chat(USER, json_schema=schema, reasoning_budget=9, options=options)
    )
    answer = json.loads(content)
    assert re.fullmatch("z{8,9}", thought)
    assert re.fullmatch(r"\d{3}", answer["code"]) and isinstance(answer["ok"], bool)


async def test_a_named_tool_is_called_by_a_model_that_would_rather_talk(engine, helper):
    tools = [tool("other"), tool("switch", on={"type": "boolean"})]
    chat = Chat(USER, tools, tool_name="switch", reasoning_effort="none", options=Options(seed=1))
    _, content, [(name, arguments)] = await reply(engine, helper, chat)
    assert (content, name, list(json.loads(arguments))) == ("", "switch", ["on"])


async def test_a_grammar_with_no_way_on_fails_its_request_alone(engine, helper):
    generation, events = (
        engine.submit(Generate([1], 4, {"grammar": Grammar('start: "a" B\nB: /b/ & /c/'), "temperature": 0})),
        [],
    )
    while not events or not isinstance(events[-1], Finished | Failed):
        events += await generation.receive()
    assert "allows no token" in events[-1].message
    assert (len(await complete(engine, helper, temperature=0)), engine.restarts) == (16, 0)


@pytest.mark.parametrize(
    "sampling",
    [
        {"top_k": 5},
        {"top_k": 3, "repeat_penalty": 3, "presence_penalty": 5},
        {"top_k": 3, "frequency_penalty": -2},
        {"top_k": 2, "logit_bias": [(200, 8.0), *((token, -100.0) for token in range(32, 100))]},
        {"top_k": 3, "presence_penalty": 9, "repeat_last_n": -1},
        {"top_k": 3, "frequency_penalty": -1, "repeat_last_n": 4},
        {"top_k": 2, "dry_multiplier": 9, "dry_allowed_length": 1, "dry_penalty_last_n": 2**31 - 1},
        {"top_k": 9, "typical_p": 0.5, "xtc_probability": 0.5, "xtc_threshold": 0.05},
        {"top_k": 9, "top_n_sigma": 1.5},
        {"top_k": 9, "typical_p": 0.3, "samplers": ["typ_p", "top_k", "temperature"]},
        {"top_k": 3, "presence_penalty": 9, "samplers": ["top_k", "penalties", "temperature"]},
        {"top_k": 3, "samplers": ["temperature"]},
        {"top_k": 3, "mirostat": 2},
    ],
)
async def test_a_shortlist_samples_as_the_whole_vocabulary_does(engine, sampling):
    async def tokens(idle_biases):
        biases = [*sampling.get("logit_bias", []), *[(0, 0.0)] * idle_biases]
        wanted = sampling | {"temperature": 5, "top_p": 1, "min_p": 0, "seed": 1, "logit_bias": biases}
        return (await ask(engine, [65], 100, sampling=wanted | {"ignore_eos": True})).tokens

    assert await tokens(0) == await tokens(300)  # with more biases than tokens there is no shortlist
