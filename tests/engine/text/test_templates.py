import json
import random

import pytest

from expertd.engine.protocol.text import Chat
from tests.engine.dialects import (
    DIALECTS,
    END,
    USER,
    allows,
    read,
    running,
    template,
    text_of,
    tool,
    write_vocabulary,
)

pytestmark = pytest.mark.anyio

# One name is a prefix of the other, and one tool has no arguments.
TOOLS = [tool("edit", old={"type": "string"}, line={"type": "integer"}), tool("edit_all")]
EDIT = ("edit", {"old": "  x\n", "line": 7})
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
AFTER_A_CALL = [
    *USER,
    {
        "role": "assistant",
        "tool_calls": [{"id": "c", "function": {"name": "edit", "arguments": '{"old": "EARLIER"}'}}],
    },
    {"role": "tool", "tool_call_id": "c", "content": "RESULT"},
]
WORDS = [
    "word",
    "é",
    "日本語",
    "🎉",
    " ",
    "  ",
    "\n",
    "\t",
    '"',
    "\\",
    "{",
    "}",
    "<",
    "</th",
    "<tool",
    "]",
    "'",
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "model.gguf")


def prose(rng):
    return "".join(rng.choices(WORDS, k=rng.randrange(8)))


def opening(prompt):
    """DeepSeek V3.1 alone has no generation prompt after a tool's result, so it opens its own thoughts."""
    return "" if prompt.sampling["generation_prompt"] else "<think>"


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("name", DIALECTS)
async def test_a_reply_reads_the_same_however_it_is_cut(path, name):
    write, thinks, most_calls = DIALECTS[name]
    rng = random.Random(name)
    async with running(path, template(name)) as helper:
        for _ in range(8):
            prompt = await helper.prepare(Chat(rng.choice([USER, AFTER_A_CALL]), TOOLS))
            calls = [
                ("edit", {"old": prose(rng), "line": rng.randrange(999)})
                if rng.random() < 0.8
                else ("edit_all", {})
                for _ in range(rng.randint(0, most_calls))
            ]
            thought = f"So{prose(rng)}." if thinks else ""
            content = "" if calls and rng.random() < 0.5 else f"Well{prose(rng)}!"
            text = opening(prompt) + write(thought, content, calls) + END

            whole = await read(helper, prompt, text, lambda: 10_000)
            assert (whole[0].strip(), whole[1], loaded(whole[2])) == (thought, content, calls), text
            assert await read(helper, prompt, text) == whole, text
            assert await read(helper, prompt, text, lambda: rng.randint(1, 12)) == whole, text


@pytest.mark.parametrize("name", DIALECTS)
async def test_the_model_sees_its_tools_its_calls_and_their_results(path, name):
    async with running(path, template(name)) as helper:
        text = await text_of(helper, await helper.prepare(Chat(AFTER_A_CALL, TOOLS)))
        assert 0 <= text.find("edit_all") < text.find("EARLIER") < text.find("RESULT")
        assert "edit_all" not in await text_of(
            helper, await helper.prepare(Chat(AFTER_A_CALL, TOOLS, "none"))
        )


@pytest.mark.parametrize("name", DIALECTS)
async def test_what_each_grammar_allows(path, name):
    write, thinks, most_calls = DIALECTS[name]
    thought = "Not {JSON} yet." if thinks else ""
    answer = '```json\n{"n": 1}\n```' if name.endswith("V3.2") else '{"n": 1}'
    replies = {
        "prose": write(thought, "Hello", []),
        "answer": write(thought, answer, []),
        "wrong answer": write(thought, answer.replace("1", "true"), []),
        "padded answer": write(thought, answer.replace(" ", "\n" + "\t" * 20), []),
        "edit": write(thought, "", [EDIT]),
        "other call": write(thought, "", [("edit_all", {})]),
        "unknown call": write(thought, "", [("remove", {})]),
        "prose, then edit": write(thought, "Hello", [EDIT]),
    }
    parallel = set()
    if most_calls > 1:
        replies["two edits"], parallel = write(thought, "", [EDIT, EDIT]), {"two edits"}
    cases = [
        (Chat(USER, json_schema=SCHEMA), {"answer"}),
        (Chat(USER, json_schema=SCHEMA, reasoning_format="none"), {"answer"}),
        (Chat(USER, TOOLS, "required"), {"edit", "other call", *parallel}),
        (Chat(AFTER_A_CALL, TOOLS, "required", parallel_tool_calls=False), {"edit", "other call"}),
        (Chat(USER, TOOLS, tool_name="edit"), {"edit"}),
        (Chat(USER, TOOLS, json_schema=SCHEMA), {"answer", "edit", "other call", *parallel}),
    ]
    async with running(path, template(name)) as helper:
        for chat, expected in cases:
            prompt = await helper.prepare(chat)
            texts = {kind: opening(prompt) + text for kind, text in replies.items()}
            assert {kind for kind in texts if await allows(path, helper, prompt, texts[kind])} == expected

        reasoning, content, calls = await read(helper, prompt, replies["answer"])
        assert (reasoning.strip(), content, calls) == (thought, '{"n": 1}', [])
        reasoning, content, calls = await read(helper, prompt, replies["edit"])
        assert (reasoning.strip(), content, loaded(calls)) == (thought, "", [EDIT])


@pytest.mark.parametrize("name", DIALECTS)
async def test_a_call_cut_short_keeps_what_was_written(path, name):
    text = DIALECTS[name][0]("Hm.", "", [("edit", {"old": "first CUT", "line": 1})])
    async with running(path, template(name)) as helper:
        prompt = await helper.prepare(Chat(USER, TOOLS))
        _, content, [(called, arguments)] = await read(helper, prompt, text[: text.index(" CUT")])
    assert (content, called, arguments.replace(" ", "")) == ("", "edit", '{"old":"first')


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("openai-gpt-oss-120b", "No channel at all.", ("", "No channel at all.", [])),
        ("GLM-4.7-Flash", "Hm.</think>See <tool_call> tags.", ("Hm.", "See <tool_call> tags.", [])),
        ("google-gemma-2-2b-it", "Use <tool_call>[oops]", ("", "Use <tool_call>[oops]", [])),
    ],
)
async def test_a_reply_that_breaks_its_format_becomes_content(path, name, text, expected):
    async with running(path, template(name)) as helper:
        assert await read(helper, await helper.prepare(Chat(USER, TOOLS)), text) == expected


async def test_the_models_own_call_token_counts_where_the_template_has_no_calls(path):
    text = '<|tool_call|>[{"name": "edit_all", "arguments": {}}]'
    async with running(path, template("ibm-granite-granite-3.3-2B-Instruct")) as helper:
        auto, required = [await helper.prepare(Chat(USER, TOOLS, choice)) for choice in ("auto", "required")]
        assert await read(helper, auto, text) == ("", "", [("edit_all", "{}")])
        for marker in ("<tool_call>", "<|tool_call|>"):
            call = text.replace("<|tool_call|>", marker)
            assert await allows(path, helper, auto, call)
            assert not await allows(path, helper, auto, call.replace("edit_all", "unknown"))
        assert await allows(path, helper, required, text)


async def test_reasoning_settings_reach_the_template(path):
    async with running(path, template("openai-gpt-oss-120b")) as helper:
        assert "Reasoning: high" in await text_of(
            helper, await helper.prepare(Chat(USER, reasoning_effort="high"))
        )
    async with running(path, template("Qwen-Qwen3-0.6B")) as helper:
        assert (await text_of(helper, await helper.prepare(Chat(USER)))).endswith("assistant\n")
        for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
            assert (await text_of(helper, await helper.prepare(Chat(USER, **off)))).endswith("</think>\n\n")
        prompt = await helper.prepare(Chat(USER, reasoning_format="none"))
        assert await read(helper, prompt, "<think>Hm.</think>Yes") == ("", "<think>Hm.</think>Yes", [])
