"""POST /v1/messages."""

import json
from itertools import groupby
from typing import get_args, get_type_hints

import pytest
from anthropic.types import ThinkingConfigParam

from tests.chats import both_ways, function, user
from tests.dialects import (
    MESSAGE_EVENT,
    claude,
    comparable,
    message,
    messages_tool,
    named_events,
    refused_message,
)
from tests.parrot import drone, say

WEATHER = messages_tool(function("weather", city={"type": "string"}))
EDIT = messages_tool(function("edit", old={"type": "string"}))
SMELL = {"type": "smell"}
USE = {"type": "tool_use", "id": "call_1", "name": "weather", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "call_1", "content": "No such city"}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def prompt(server, messages, **fields):
    error = refused_message(server, messages, chat_template_kwargs={"reveal": True}, **fields)
    return json.loads(error.partition("revealed ")[2])


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@pytest.mark.parametrize(
    ("script", "limit", "reason", "content"),
    [
        ("unicode", 9, "end_turn", ["hi 🎉 日本\u2028!"]),
        ("thought", 9, "end_turn", ["Let me see.", "It is four."]),
        ("two_calls", 9, "tool_use", [{"city": "Lisbon"}, {"city": "Porto"}]),
        ("two_calls", 2, "max_tokens", [{}]),
        ("edit", 9, "tool_use", [{"old": "\n    x = 1\n\t "}]),
        ("thought_text_call", 9, "tool_use", ["Rain?", "Looking.", {"city": "Faro"}]),
    ],
)
def test_the_stream_helper_rebuilds_the_unstreamed_message(parrot, script, limit, reason, content):
    fields = {"tools": [WEATHER, EDIT], "max_tokens": limit, **say(script)}
    whole, streamed = message(parrot, **fields), message(parrot, stream=True, **fields)
    field = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    assert [getattr(block, field[block.type]) for block in whole.content] == content
    assert whole.stop_reason == reason
    assert comparable(streamed) == comparable(whole)
    assert prompt_tokens(streamed.usage) == prompt_tokens(whole.usage)
    assert streamed.usage.cache_read_input_tokens > streamed.usage.input_tokens


def test_each_block_starts_fills_and_stops_before_the_next(parrot):
    body = {"messages": user("Hi"), "stream": True, "tools": [WEATHER], **say("thought_text_call")}
    response = parrot.http.post("/v1/messages?beta=true", json=body)
    events = [MESSAGE_EVENT.validate_python(event, strict=True) for event in named_events(response)]
    steps = [(e.index, getattr(e, "delta", e).type.removeprefix("content_block_")) for e in events[1:-2]]
    assert [step for step, _ in groupby(steps)] == [
        *[(0, kind) for kind in ("start", "thinking_delta", "signature_delta", "stop")],
        *[(1, kind) for kind in ("start", "text_delta", "stop")],
        *[(2, kind) for kind in ("start", "input_json_delta", "stop")],
    ]
    assert [event.type for event in (events[0], *events[-2:])] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    assert events[0].message.id == f"msg_{response.headers['request-id']}"


@both_ways
def test_a_stop_sequence_is_reported_and_does_not_leak(parrot, stream):
    reply = message(parrot, stream=stream, stop_sequences=["END"], **say("stops"))
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END")
    assert reply.content[0].text == "one ENd two "


def test_parallel_calls_can_be_turned_off(parrot):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(message(parrot, tools=[WEATHER], tool_choice=choice, **say("two_calls")).content) == 1


def test_a_choice_narrows_what_the_model_sees(parrot):
    tools = [WEATHER, EDIT]
    named = prompt(parrot, "Hi", tools=tools, tool_choice={"type": "tool", "name": "edit"})
    assert named == prompt(parrot, "Hi", tools=[EDIT])
    assert prompt(parrot, "Hi", tools=tools, tool_choice={"type": "none"}) == prompt(parrot, "Hi")


def test_a_budget_ends_the_thinking(parrot):
    def thought(**thinking):
        return message(parrot, max_tokens=12, thinking=thinking, **say("pondering")).content[0].thinking

    assert thought(type="adaptive") == "Hm, hmm, hmmm, at last."
    assert thought(type="enabled", budget_tokens=2) == "Hm, hmm"


def test_the_effort_reaches_the_template_unless_thinking_is_off(parrot):
    assert "effort=low" in prompt(parrot, "Hi", output_config={"effort": "low"})
    assert "effort=low" not in prompt(
        parrot, "Hi", output_config={"effort": "low"}, thinking={"type": "disabled"}
    )


def test_a_format_constrains_only_what_follows_the_thinking(parrot):
    config = {"format": {"type": "json_schema", "schema": {"const": {"a": 1}}}}
    thinking, answer = message(parrot, output_config=config, **say("thought_then_json")).content
    assert (thinking.thinking, json.loads(answer.text)) == ("No JSON here.", {"a": 1})


@pytest.mark.parametrize(
    "system",
    [
        [
            text("x-anthropic-billing-header: cc_version=2.1.3.e51; cc_entrypoint=cli; cch=a51f0;"),
            text("Code."),
        ],
        "x-anthropic-billing-header: cc_version=2.1.3.07c; cc_entrypoint=sdk-cli; cch=77b02;Code.",
        "x-anthropic-billing-header: cc_version=2.1.3.07c; cc_entrypoint=cli\nCode.",
    ],
    ids=["block", "joined", "line"],
)
def test_claude_codes_billing_line_is_not_in_the_prompt(parrot, system):
    assert prompt(parrot, "Hi", system=system) == prompt(parrot, "Hi", system="Code.")


def test_a_late_system_message_and_text_after_a_failed_result_keep_their_places(parrot):
    messages = [
        *user("Hi"),
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "?"}, USE]},
        *user([RESULT | {"is_error": True}, text("Try"), text("again.")]),
        {"role": "system", "content": [text("Plan mode.")]},
    ]
    turns = prompt(parrot, messages, system="Code.").split("<|im_end|>\n<|im_start|>")
    assert turns[0].endswith("system\nCode.")
    assert turns[-4:-1] == ["tool\nError: No such city", "user\nTry\nagain.", "system\nPlan mode."]


def test_a_deferred_tool_is_shown_once_a_search_has_found_it(parrot):
    tools = [WEATHER, EDIT | {"defer_loading": True}]
    assert prompt(parrot, "Hi", tools=tools) == prompt(parrot, "Hi", tools=[WEATHER])
    found = RESULT | {"content": [{"type": "tool_reference", "tool_name": "edit"}]}
    rendered = prompt(
        parrot, [*user("Hi"), {"role": "assistant", "content": [USE]}, *user([found])], tools=tools
    )
    assert "tools\nweather\nedit\n" in rendered and "tool\nThe tool edit can now be called." in rendered


def test_tokens_are_counted_as_a_message_counts_them_and_past_the_context(tiny):
    def count(words):
        return (
            claude(tiny).messages.count_tokens(model="any", system="Code.", messages=user(words)).input_tokens
        )

    assert count("x") == prompt_tokens(message(tiny, "x", system="Code.", max_tokens=1).usage)
    assert count("x" * 2001) == count("x") + 2000


@both_ways
def test_no_tokens_only_fill_the_cache(parrot, stream):
    warmed = message(parrot, f"Warm {stream}", stream, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert message(parrot, f"Warm {stream}", max_tokens=1).usage.input_tokens == 1


def test_every_type_of_thinking_in_the_sdk_is_taken(parrot):
    kinds = [get_args(get_type_hints(each)["type"])[0] for each in get_args(ThinkingConfigParam)]
    asked = {"output_config": {"effort": "low"}}
    thinks = {kind: "effort=low" in prompt(parrot, "Hi", thinking={"type": kind}, **asked) for kind in kinds}
    assert thinks == {"enabled": True, "adaptive": True, "disabled": False, "between_tools": False}


def test_the_work_of_anthropics_own_tools_is_shown_as_text(parrot):
    found = {"type": "web_search_result", "title": "Faro", "encrypted_content": "NOISE"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "sun"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
    ]
    rendered = prompt(parrot, [*user("Hi"), {"role": "assistant", "content": blocks}, *user("So?")])
    assert '"query": "sun"' in rendered and '"title": "Faro"' in rendered and "NOISE" not in rendered


def test_null_empty_unknown_and_harmless_fields_count_as_absent(parrot):
    absent = {
        "system": [],
        "tools": None,
        "thinking": {},
        "stop_sequences": [""],
        "metadata": {"user_id": "u"},
    }
    keep = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    assert (
        message(parrot, **absent, context_management=keep, **drone(), max_tokens=3).content[0].text == "aaa"
    )


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0].role: "),
        ({"messages": user([text("See"), SMELL])}, "messages[0].content[1]: smell parts are not supported"),
        ({"messages": user([{"type": "tool_result"}])}, "messages[0].content[0].tool_use_id: "),
        ({"messages": user([USE])}, "messages[0]: a tool_use block belongs"),
        ({"max_tokens": -1}, "max_tokens: "),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type: web_search"),
        ({"tools": [EDIT], "tool_choice": {"type": "tool"}}, "tool_choice: "),
        ({"tool_choice": {"type": "any"}}, "`tool_choice` requires a call"),
        ({"output_config": {"format": {"type": "json_schema", "schema": False}}}, "output_config.format: "),
        ({"stop_sequences": ["x"] * 65}, "This request has 65 items in stop_sequences"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management is not"),
        ({"mcp_servers": [{"name": "maps"}]}, "mcp_servers is not supported"),
    ],
    ids=str,
)
def test_a_bad_field_is_named(parrot, fields, start):
    assert refused_message(parrot, **fields).startswith(start)


@both_ways
def test_a_long_prompt_is_refused_and_a_large_limit_is_clamped(tiny, stream):
    assert refused_message(tiny, "x" * 1005, stream) == "prompt is too long: 1024 tokens > 1023 maximum"
    reply = message(tiny, "x" * 1000, stream, max_tokens=65535, **drone())
    assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", 5)
