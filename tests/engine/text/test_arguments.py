import json
import random
import re
from functools import cache

import pytest

from expertd.engine.protocol.text import BadInput, Chat, Raw
from expertd.engine.text.grammar import lark
from expertd.engine.text.templates import Rendering
from tests.engine.dialects import USER, running, template, text_of, tokenize
from tests.engine.text.generated import ROUNDS, TEMPLATES, record, typed
from tests.engine.text.scripts import Script, calls_in, fits, function

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}

# One template for each way to write arguments.
FORMATS = [
    *("Qwen-Qwen3-0.6B", "openai-gpt-oss-120b", "Qwen3-Coder", "GLM-4.7-Flash", "deepseek-ai-DeepSeek-V3.2"),
    *("google-gemma-4-31B-it", "LFM3", "MiniMax-M3", "Kimi-K3", "thinkingmachines-Inkling"),
    *("openbmb-MiniCPM5-1B", "muse-glimmer", "inclusionai-ling-3.0-flash", "IFM-K2-Horizon"),
]


@pytest.fixture(scope="module")
def script_for(prompter_for):
    return cache(lambda name: Script(prompter_for(name)))


@pytest.fixture
def returned(prompter_for, script_for, name):
    """The arguments that a client gets when the model writes these. None if the grammar stops it."""
    prompter = prompter_for(name)

    def run(schema, arguments, choice="required", step=10_000, **more):
        tools = [function("act_all", {}), function("act", schema, **more)]
        prompt, text = prompter.prepare(Chat(USER, tools, choice)), script_for(name)(arguments)
        if not fits(prompter, prompt, text):
            return None
        ((called, read),) = calls_in(prompter, prompt, text, step)
        assert called == "act"
        return read

    return run


def needs(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def same(first, second):
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)  # or 1 would equal True


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "translate" not in name])  # it has no calls
def test_a_call_comes_back_as_it_was_written(returned, name):
    rng = random.Random(name)
    for _ in range(ROUNDS):
        schema, arguments = record(rng)
        while name.startswith("LFM2.5") and {"\\", "'"} & set(json.dumps(arguments, ensure_ascii=False)):
            schema, arguments = record(rng)  # these templates escape nothing, so their calls cannot be read
        assert same(returned(schema, arguments, step=rng.choice([3, 10_000])), arguments), schema


@pytest.mark.parametrize("name", FORMATS)
def test_every_type_comes_back_in_any_order(returned, name):
    rng = random.Random(name)
    members = {f"a{kind}": typed(rng, kind=kind) for kind in range(14)}
    schema = needs(*members, **{key: each for key, (each, _) in members.items()})
    arguments = {key: members[key][1] for key in reversed(members)}
    assert same(returned(schema, arguments, "auto", step=1), arguments)


@pytest.mark.parametrize("name", FORMATS)
def test_a_string_is_not_retyped_where_a_number_is_allowed_too(returned, name):
    values = ["3.10", "12e4", "12345678901234567890", "007", 3.1, 10, -2.5]
    values += ["7", "true"] * (name in ("Kimi-K3", "deepseek-ai-DeepSeek-V3.2"))  # these write the type
    arguments = {f"a{at}": value for at, value in enumerate(values)}
    for either in ({"type": ["string", "number"]}, {}):
        assert same(returned(needs(**dict.fromkeys(arguments, either)), arguments, step=1), arguments)


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_schema_allows_and_forbids(returned, name):
    search = needs("pattern", pattern=TEXT, path=TEXT)
    switch = needs("v", v=TEXT | {"enum": ["on", "off"]})
    wide = needs("p7", **{f"p{i}": NUMBER for i in range(300)})
    cases = [
        (search, {"path": "src", "pattern": "foo"}, {"path": "src"}),
        (switch, {"v": "off"}, {"v": "maybe"}),
        (switch | {"additionalProperties": True}, {"w": 1, "v": "on"}, {"v": "maybe"}),
        (needs("v", v=needs("w", w={"enum": ["on"]})), {"v": {"w": "on"}}, {"v": {"w": "of"}}),
        (needs("v", v={"type": "object", "properties": {}}), {"v": {"Accept": "text/html"}}, {"v": "text"}),
        (needs("v", v={"pattern": "^[a-c]+$"}), {"v": "abc"}, {"v": "abd"}),
        (needs("v", v=NUMBER | {"maximum": 9}), {"v": 9}, {"v": 10}),
        (wide, {"p299": 1, "p7": 2, "p0": 3}, {"p7": 1, "p300": 2}),
    ]
    for schema, good, bad in cases:
        assert returned(schema, good) == good
        assert returned(schema, bad) is None, bad
    assert returned({"type": "object"}, {"any": "thing"}) == {"any": "thing"}
    assert returned({"type": "object", "properties": {}}, {}) == {}
    assert returned({"type": "object", "properties": {}}, {"any": "thing"}) is None


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3-Coder"])
def test_many_required_arguments_come_in_any_order_and_each_once(returned):
    arguments = {f"a{i}": i for i in range(64)}
    schema = needs(*arguments, **dict.fromkeys(arguments, NUMBER))
    backwards = dict(reversed(arguments.items()))
    assert returned(schema, backwards) == returned(schema, backwards, strict=True) == arguments
    assert returned(schema, dict(list(arguments.items())[1:])) is None


@pytest.mark.parametrize("name", FORMATS)
def test_a_strict_schema_holds_in_every_format(returned, name):
    schema = needs(
        file=TEXT | {"pattern": r"\.py", "format": "uri"},
        rates={"type": "array", "items": {"type": "number", "maximum": 1}, "maxItems": 2},
        name=TEXT | {"maxLength": 9},
        step=NUMBER | {"multipleOf": 7},
    )
    good = {"step": 714, "name": "two\nlines", "rates": [0.5, 1], "file": "file:///a.py"}
    assert returned(schema, good, "auto", strict=True) == good
    for bad in (
        {"file": "a.py"},
        {"rates": [1.5]},
        {"rates": [0] * 3},
        {"name": "0123456789"},
        {"step": 713},
    ):
        assert returned(schema, bad, "auto", strict=True) is None, bad


def test_what_a_strict_schema_would_lose_is_named(prompter_for):
    prompter, either = prompter_for("Qwen3-Coder"), [needs("v", v=TEXT), needs("v", v=NUMBER)]
    cases = {
        "`uniqueItems` at f.v ": needs(v={"type": "array", "uniqueItems": True}),
        "`pattern` at f.v[] ": needs(v={"items": {"pattern": "(^a)b"}}),
        "`format` at f.v ": needs(v={"format": "regex"}),
        "`oneOf` at f.v ": needs(v={"oneOf": [NUMBER, {"minimum": 2}]}),
        "`minLength` at f.v ": needs(v={"minLength": "2"}),
        "`$ref` at f.v ": needs(v={"$ref": "other.json"}),
        "`dependentRequired` at f ": needs(v=TEXT) | {"dependentRequired": {"v": ["w"]}},
        "`anyOf` at f ": {"anyOf": either},  # in tags, 7 and "7" look the same
        "no value fits": needs("v", v=NUMBER | {"minimum": 1, "maximum": 6, "multipleOf": 7}),
    }
    for words, schema in cases.items():
        prompter.prepare(Chat(USER, [function("f", schema)]))
        with pytest.raises(BadInput, match=re.escape(words)):
            prompter.prepare(Chat(USER, [function("f", schema, strict=True)]))

    tagged = {"oneOf": [needs("kind", kind={"const": kind}, v={"$ref": "#"}) for kind in "ab"]}
    lists = {"oneOf": [needs("v", v={"anyOf": [{"$ref": "#"}, {"type": "null"}]}), needs("v", v=NUMBER)]}
    prompter.prepare(Raw("Hi", lists, strict_schema=True))
    wide = needs(**{f"p{i}": {"pattern": f"^{i}[a-z]{{1,99}}$"} for i in range(400)})
    for schema, good, bad in [
        (tagged, '{"kind": "b"}', '{"v": 1}'),
        (wide, '{"p399": "399a", "p2": "2a"}', '{"p399": "a"}'),
    ]:
        prompt = prompter.prepare(Raw("Hi", schema, strict_schema=True))
        assert fits(prompter, prompt, good) and not fits(prompter, prompt, bad)


def test_a_thought_is_free_but_cannot_end_the_reply_with_a_call_that_breaks_a_strict_tool(prompter_for):
    prompter = prompter_for("GLM-4.7-Flash")
    call = "<tool_call>f<arg_key>v</arg_key><arg_value>{}</arg_value></tool_call>".format
    for strict in (False, True):
        prompt = prompter.prepare(
            Chat(USER, [function("f", needs(v=NUMBER | {"maximum": 9}), strict=strict)])
        )
        assert fits(prompter, prompt, f"Not {call(10)} but so.</think>{call(9)}")
        assert not fits(prompter, prompt, f"So.</think>{call(10)}")
        assert fits(prompter, prompt, f"So. {call(9)}")
        assert fits(prompter, prompt, f"So. {call(10)}") != strict


@pytest.mark.parametrize("name", ["Qwen3-Coder", "GLM-4.7-Flash"])
def test_pythons_words_are_booleans_and_nulls_unless_they_are_strings(prompter_for, script_for, name):
    maybe = {"type": ["string", "null"]}
    schema = needs(a={"type": "boolean"}, b=maybe, c=TEXT, d=maybe | {"enum": ["None", None]})
    prompter, text = (
        prompter_for(name),
        script_for(name)({"a": "True", "b": "None", "c": "True", "d": "None"}),
    )
    prompt = prompter.prepare(Chat(USER, [function("act", schema)], "required"))
    assert fits(prompter, prompt, text)
    assert calls_in(prompter, prompt, text, 1) == [("act", {"a": True, "b": None, "c": "True", "d": "None"})]


@pytest.mark.anyio
async def test_a_call_keeps_the_id_that_mistral_wrote_and_is_accepted_back(byte_vocabulary):
    tools, text = [function("look", needs("a", a=TEXT))], '[TOOL_CALLS]look[CALL_ID]abcDEF123[ARGS]{"a": "x"}'
    async with running(byte_vocabulary, template("Mistral-Small-3.2-24B-Instruct-2506")) as helper:
        parser, deltas = helper.parser(await helper.prepare(Chat(USER, tools))), []
        for token in await tokenize(helper, text):
            deltas += (await parser.feed([token])).deltas
        arguments = "".join(delta.arguments for delta in deltas + await parser.finish())
        call = {"id": deltas[0].id, "function": {"name": deltas[0].name, "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "Done"}
        again = await helper.prepare(
            Chat([*USER, {"role": "assistant", "tool_calls": [call]}, result], tools)
        )
        assert text in await text_of(helper, again)


def test_a_schema_beyond_the_size_of_a_grammar_holds_in_outline_unless_it_is_strict(
    prompter_for, monkeypatch
):
    monkeypatch.setattr(lark, "_MOST_RULES", 100)
    prompter, schema = prompter_for("Qwen3-Coder"), needs(v=needs(**{f"p{i}": NUMBER for i in range(200)}))
    prompt = prompter.prepare(Raw("Hi", schema))
    assert fits(prompter, prompt, '{"v": {"p0": ""}}') and not fits(prompter, prompt, '{"v": 1}')
    with pytest.raises(BadInput, match="too many rules"):
        prompter.prepare(Raw("Hi", schema, strict_schema=True))


def test_a_long_array_is_parsed_in_linear_work(prompter_for, script_for, monkeypatch):
    prompter, parse, parsed = prompter_for("Qwen-Qwen3-0.6B"), Rendering.parse, []
    prompt = prompter.prepare(Chat(USER, [function("act", needs(v={"type": "array"}))]))
    text = script_for("Qwen-Qwen3-0.6B")({"v": [7] * 2000})
    monkeypatch.setattr(
        Rendering, "parse", lambda self, *rest: parsed.append(len(rest[0])) or parse(self, *rest)
    )
    assert calls_in(prompter, prompt, text, 1) == [("act", {"v": [7] * 2000})]
    assert sum(parsed) < 40 * len(text)
