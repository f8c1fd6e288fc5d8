"""A model with random weights writes whatever a grammar lets it, so its replies show what that is."""

import asyncio
import json
import random
import re
from collections import Counter
from dataclasses import replace

import jsonschema_rs
import pytest

from bench.synthetic import IM_END, SHAPES, write_model
from expertd.engine.client.supervisor import Engine
from expertd.engine.protocol.config import EngineConfig
from expertd.engine.protocol.messages import Failed, Finished, Generate, Token
from expertd.engine.protocol.text import BadInput, Chat, Options
from expertd.engine.text.prompts import Prompter
from expertd.engine.text.reader import Reader
from tests.engine.dialects import USER, template
from tests.engine.text.generated import ROUNDS
from tests.engine.text.grammar.drawn import document
from tests.engine.text.scripts import function

pytestmark = pytest.mark.anyio

# A template for each notation, with what ends its free texts. The first writes answers too.
ENDS = {
    "Qwen-Qwen3-0.6B": ["</think>"],
    "Qwen3-Coder": ["\n</parameter>\n"],
    "deepseek-ai-DeepSeek-V3.2": ["</think>", "</｜DSML｜parameter>"],  # noqa: RUF001
    "google-gemma-4-31B-it": ["<channel|>", '<|"|>'],
    "LFM2.5-8B-A1B": ["</think>"],
    "MiniMax-M3": ["</mm:think>", "]<]minimax[>["],
}
TEMPTATIONS = ["null", "true", "None", "[1]", "{}", "12", "-0", "1e9", "2024-", "-02-29", "-02-30", "\\u0061"]
TOKENS = (*TEMPTATIONS, *sorted({end for ends in ENDS.values() for end in ends}))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = replace(SHAPES["tiny-dense"], layers=1)
    return write_model(tmp_path_factory.mktemp("strict") / "model.gguf", shape, extra_tokens=TOKENS)


@pytest.fixture(scope="module")
async def engine(model):
    engine = Engine(EngineConfig((model,), device="cpu", threads=1, ctx_size=4096, batch_reports=True))
    await engine.start()
    yield engine
    await engine.stop()


async def outcome(engine, prompter, chat, schema):
    try:
        prompt = prompter.prepare(chat)
    except BadInput as error:
        named = re.findall(r"`([\w$]+)`", error.message)
        assert any(f'"{each}"' in json.dumps(schema) for each in named) or " fits it" in error.message, (
            f"{error} {schema}"
        )
        return "refused"
    generation, events = engine.submit(Generate([1], 400, prompt.sampling)), []
    while not events or not isinstance(events[-1], Finished | Failed):
        events += await generation.receive()
    assert isinstance(events[-1], Finished), f"{events[-1]} {schema}"
    if events[-1].reason == "length":
        return "cut short"
    tokens = [event.token for event in events if isinstance(event, Token)]
    message = Reader(prompter, prompt.render_request, ()).read(tokens, final=True).message
    text = message.calls[0]["arguments"] if chat.tools and message.calls else message.content
    validator = jsonschema_rs.Draft202012Validator(schema, validate_formats=True)
    written = b"".join(prompter.vocabulary.pieces(tokens))
    assert text.strip().startswith("{") and validator.is_valid(json.loads(text)), f"{schema} {text} {written}"
    return "valid"


@pytest.mark.parametrize(("name", "as_answer"), [(next(iter(ENDS)), True), *((name, False) for name in ENDS)])
async def test_a_strict_schema_holds_or_is_refused_by_its_keyword(engine, model, name, as_answer):
    prompter, rng, outcomes = Prompter(model, template(name)), random.Random(f"{name} {as_answer}"), Counter()
    likely = (
        dict.fromkeys(TEMPTATIONS, 2) | dict.fromkeys("]}),", 2) | dict.fromkeys(['"', "'", *ENDS[name]], 4)
    )
    bias = {prompter.vocabulary.tokenize(text)[0]: bias for text, bias in likely.items()} | {IM_END: 20}

    def drawn():
        schema = document(rng)
        options = Options({"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}, rng.randrange(999), bias)
        asked = Chat(USER, [function("f", schema, strict=True)], tool_name="f", options=options)
        if as_answer:
            asked = Chat(USER, json_schema=schema, strict_schema=True, options=options)
        return outcome(engine, prompter, asked, schema)

    for _ in range(5 * ROUNDS):
        outcomes.update(await asyncio.gather(*(drawn() for _ in range(4))))
    print(outcomes)
    assert outcomes["valid"] >= outcomes.total() / 4
