import random
import re
from contextlib import suppress
from dataclasses import replace

import pytest

from expertd.engine.protocol.text import BadInput, Chat
from expertd.engine.text import prompts
from expertd.engine.text.prompts import Prompter
from tests.engine.dialects import USER, template
from tests.engine.text.generated import ROUNDS, TEMPLATES, History
from tests.engine.text.scripts import function, text_of

MINISTRAL, MISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512", "Mistral-Small-3.2-24B-Instruct-2506"
LLAMA, QWEN = "meta-llama-Llama-3.1-8B-Instruct", "Qwen-Qwen3-0.6B"
REMINDER = "<system-reminder>\n9000 tokens left\n</system-reminder>"
DIALECTS = (History.as_chat, History.as_responses, History.as_messages)
# After a finished reply, these ask for another only if a user's turn comes first.
ONLY_ANSWER_USERS = ("deepseek-ai-DeepSeek-V3.2", "tencent-Hy3")

LEVELS = """
{%- set level = reasoning_effort | default('xhigh') -%}
{%- if level not in ('low', 'medium', 'xhigh') -%}{{ raise_exception('No such level') }}{%- endif -%}
({{ level }}){% for message in messages %}{{ message.role }}: {{ message.content }};{% endfor %}
"""
# Refuses a turn without text, and names a call only by its id, as Kimi K2's own does.
PICKY = """
{%- for tool in tools or [] %}{{ tool.function.name }};{% endfor -%}
{%- for message in messages -%}
  {%- if message.role != 'tool' and not (message.content or message.tool_calls) -%}
    {{- raise_exception('An empty turn') -}}
  {%- endif -%}
  <{{ message.role }}{{ message.tool_call_id or '' }}>{{ message.content -}}
  {%- for call in message.tool_calls or [] -%}
    <|tool_calls_section_begin|><|tool_call_begin|>{{ call.id }}{{ call.function.arguments | tojson }}
  {%- endfor -%}
{%- endfor -%}
"""


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*ids, content=""):
    calls = [
        {"id": each, "function": {"name": "look", "arguments": {"at": f"place{i}"}}}
        for i, each in enumerate(ids)
    ]
    return said("assistant", content, tool_calls=calls)


def result(call_id, content):
    return said("tool", content, tool_call_id=call_id)


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_history_renders_with_all_of_its_text(prompter_for, name):
    rng = random.Random(name)
    for _ in range(ROUNDS):
        for dialect in DIALECTS:
            history = History(rng)
            text = text_of(prompter_for(name), dialect(history))
            assert [each for each in history.texts if each not in text] == [], history.turns
            assert [each for each in history.tools if each not in text] == []
            assert "expertd" not in text  # the stand-ins for schemas


@pytest.mark.parametrize(
    "name", [name for name in TEMPLATES if re.search("(?i)think|reason", template(name))]
)
def test_no_repair_costs_a_thought(prompter_for, name, monkeypatch):
    def thoughts(chat):
        return set(re.findall(r"thought\d+x", text_of(prompter_for(name), chat)))

    def unrepaired(chat):
        """Where the template refuses the history, it gets the part that the user and the assistant wrote."""
        with monkeypatch.context() as patch, suppress(BadInput):
            patch.setattr(prompts, "with_results_matched", lambda turns: turns)
            patch.setattr(prompts.repairs, "repaired", lambda turns, *_: turns)
            return thoughts(chat)
        ids = {call["id"] for each in chat.messages for call in each.get("tool_calls") or ()}
        own = [m for m in chat.messages if m["role"] in ("user", "assistant") or m.get("tool_call_id") in ids]
        return thoughts(replace(chat, messages=own))

    rng = random.Random(name)
    steps = ["calls", "calls", "system", "system", "stray", *["assistant"] * (name not in ONLY_ANSWER_USERS)]
    for dialect in DIALECTS * ROUNDS:
        history = History(rng, ["user", "calls", *rng.choices(steps, k=5)])
        history.tools, history.effort = rng.choice([{}, {"tool0": {}}]), None
        chat = dialect(history)
        text = text_of(prompter_for(name), chat)
        assert [each for each in (*unrepaired(chat), *history.texts) if each not in text] == [], history.turns


@pytest.mark.parametrize(
    ("name", "aside", "expected"),
    [
        ("Qwen3.5-4B", said("system", "Hurry"), "r\n\n<system_message>\nHurry\n</system_message>\n</tool_r"),
        (QWEN, said("system", "Hurry"), "<|im_start|>system\nHurry"),
        (QWEN, said("user", REMINDER), f"r\n\n{REMINDER}\n</tool_response>"),
        ("openai-gpt-oss-120b", said("system", "Hurry"), "<|start|>user<|message|>Hurry"),
        ("openai-gpt-oss-120b", said("user", REMINDER), f"<|start|>user<|message|>{REMINDER}"),
        ("google-gemma-4-31B-it", result("gone", "late"), 'response:unknown{value:<|"|>late'),
    ],
)
def test_a_running_task_keeps_its_thoughts_and_its_prefix(prompter_for, name, aside, expected):
    task = [*USER, calling("c") | {"reasoning_content": "PLAN"}, result("c", "r")]
    text = text_of(prompter_for(name), Chat([*task, aside]))
    assert expected in text and "PLAN" in text
    longer = text_of(prompter_for(name), Chat([*task, aside, calling("d"), result("d", "r")]))
    assert longer.startswith(text.partition(expected)[0] + expected)


def test_the_users_own_words_beside_a_reminder_start_a_new_task(prompter_for):
    words = f"{REMINDER} Stop. {REMINDER}"
    text = text_of(prompter_for(QWEN), Chat([*USER, calling("c"), result("c", "r"), said("user", words)]))
    assert f"<|im_start|>user\n{words}" in text


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_result_goes_to_no_call_but_its_own(prompter_for, name):
    """A template pairs them by id or by place, so each call needs a result before any stray."""
    late = [result("other", "STRAY"), said("system", "Hurry"), result("b", "second")]
    again = [calling("a", "b"), result("b", "fourth"), result("a", "third")]
    text = text_of(prompter_for(name), Chat([*USER, calling("a", "b"), *late, *again]))
    expected = ["(no result)", "second", "STRAY", "Hurry", "third", "fourth"]
    assert re.findall("|".join(map(re.escape, expected)), text.partition("Hello")[2]) == expected


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([calling("a"), result("b", "r")], ["(no result)", "r"]),
        ([calling("a", "b"), result("a", "r"), result("a", "again")], ["r", "(no result)", "again"]),
        ([calling("a", "b"), result(None, "2"), result("a", "1")], ["1", "2"]),
        ([calling("", ""), result("x", "1"), result("y", "2")], ["1", "2"]),
        ([calling("a"), result(None, "r") | {"name": "other"}], ["(no result)", "r"]),
        ([calling("a"), calling("b"), result("b", "2"), result("a", "1")], ["1", "2"]),
        ([calling("a", "b"), result("b", "2"), said("user", "Wait"), result("a", "1")], ["1", "2"]),
    ],
)
def test_the_order_pairs_results_only_where_the_ids_do_not(prompter_for, turns, expected):
    text = text_of(prompter_for(QWEN), Chat([*USER, *turns]))
    assert re.findall("<tool_response>\n(.*)\n", text) == expected


def test_a_template_without_calls_keeps_the_thought_of_a_call(prompter_for):
    messages = [*USER, calling("c") | {"reasoning_content": "PLAN"}, result("c", "r")]
    assert "PLAN" in text_of(prompter_for("Qwen3-ASR"), Chat(messages))


def test_the_prompt_can_end_with_its_last_message(prompter_for):
    assert text_of(prompter_for(QWEN), Chat(USER, add_generation_prompt=False)).endswith("Hello<|im_end|>\n")


@pytest.mark.parametrize("name", [MINISTRAL, MISTRAL, LLAMA, "google-gemma-2-2b-it", "Qwen3-Coder"])
def test_a_repaired_history_keeps_its_prefix_as_it_grows(prompter_for, name):
    rng = random.Random(name)
    for _ in range(4 * ROUNDS):
        history = History(rng)
        history.tools = {}  # Mistral's templates move them to the last user turn
        history.turns += [
            {"role": "assistant", "text": "", "calls": {"c": {}}},
            {"role": "user", "text": "LAST"},
        ]
        before = text_of(prompter_for(name), history.as_chat()).partition("LAST")[0]
        for kind in rng.choices(["system", "user", "assistant", "calls", "stray"], k=3):
            history.extend(kind)
        assert text_of(prompter_for(name), history.as_chat()).startswith(before), history.turns


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        (MINISTRAL, [said("user", "a"), said("user", "b")], "[INST]a\n\nb[/INST]"),
        (MINISTRAL, [said("assistant", "Welcome"), *USER], "[INST]...[/INST]Welcome"),
        (MINISTRAL, [*USER, calling("c"), result("c", "r"), said("user", "b")], "r[/TOOL_RESULTS]..."),
        (MISTRAL, [*USER, calling("abcDEF123"), result("abcDEF123", "r")], "[TOOL_RESULTS]abcDEF123"),
        (MISTRAL, [*USER, result("gone", "r")], "Hello\n\n<tool_response>\nr\n</tool_response>"),
        ("NVIDIA-Nemotron-Nano-v2", [*USER, calling("c")], "place0"),
        (QWEN, [said("user", "a"), said("user", "b")], "a<|im_end|>\n<|im_start|>user\nb"),
        (QWEN, [said("assistant", "Welcome"), *USER], "<|im_start|>assistant\nWelcome"),
    ],
)
def test_a_history_changes_only_where_its_template_needs_it(prompter_for, name, messages, expected):
    text = text_of(prompter_for(name), Chat(messages))
    assert expected in text
    assert ("..." in text) == ("..." in expected)


@pytest.mark.parametrize("name", [LLAMA, "openai-gpt-oss-120b"])
def test_each_result_follows_its_call_where_a_turn_has_room_for_one(prompter_for, name):
    messages = [*USER, calling("a", "b", "c", content="Looking"), result("c", "third"), result("a", "first")]
    text = text_of(prompter_for(name), Chat(messages))
    places = [
        text.index(each) for each in ("Looking", "place0", "first", "place1", "no result", "place2", "third")
    ]
    assert places == sorted(places)


def test_results_are_matched_to_calls_without_ids_or_with_one_id(prompter_for):
    for ids in (("", ""), ("same", "same")):
        messages = [*USER, calling(*ids), result(ids[0], "first"), result(ids[1], "second")]
        text = text_of(prompter_for(MISTRAL), Chat(messages))
        first, second = (part[:9] for part in text.split("[CALL_ID]")[1:])
        assert first != second
        assert f"{first}[TOOL_CONTENT]first" in text and f"{second}[TOOL_CONTENT]second" in text


def test_a_template_that_shows_no_calls_keeps_its_system_prompt(byte_vocabulary):
    text = text_of(Prompter(byte_vocabulary, LEVELS), Chat([said("system", "Be brief"), *USER]))
    assert text.startswith("(xhigh)system: Be brief;user: Hello")


def test_an_empty_turn_gets_text_and_an_id_gets_its_tools_name(byte_vocabulary):
    messages = [said("user", ""), said("assistant", ""), *USER, calling("toolu_1"), result("toolu_1", "r")]
    text = text_of(Prompter(byte_vocabulary, PICKY), Chat(messages))
    assert text.startswith("<user>...<assistant>...<user>Hello")
    assert text.count("functions.look:0") == 2


def test_an_effort_that_the_template_lacks_becomes_the_nearest(byte_vocabulary):
    prompter = Prompter(byte_vocabulary, LEVELS)
    for asked, given in {"minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}.items():
        for how in ({"reasoning_effort": asked}, {"chat_template_kwargs": {"reasoning_effort": asked}}):
            assert text_of(prompter, Chat(USER, **how)).startswith(f"({given})")


def test_a_schema_that_the_template_cannot_print_goes_into_a_description(byte_vocabulary):
    source = """
    {%- for tool in tools or [] %}{% for name, each in tool.function.parameters.properties.items() -%}
      {%- if not each.type %}{{ raise_exception('No type') }}{% endif -%}
      {{- name + ':' + each.type.upper() + ' ' + (each.description or '') }};
    {%- endfor %}{% endfor %}{% for message in messages %}{{ message.content }}{% endfor %}"""
    tools = [
        function("plain", {"properties": {"a": {"type": "string"}}}),
        function("odd", {"properties": {"b": {"enum": [1, 2], "description": "Which."}}}),
    ]
    text = text_of(Prompter(byte_vocabulary, source), Chat(USER, tools))
    assert text.startswith('a:STRING ;b:OBJECT Which. Schema: {"enum": [1, 2]};')
