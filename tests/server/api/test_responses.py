"""POST /v1/responses."""

import json
from itertools import groupby

import pytest

from tests.chats import both_ways, function, user
from tests.dialects import comparable, refused_response, respond, response_events, responses_tool
from tests.parrot import drone, say

WEATHER = responses_tool(function("weather", city={"type": "string"}))
ROUTE = responses_tool(function("route", to={"type": "string"}))
MAPS = {"type": "namespace", "name": "mcp__maps", "description": "Maps.", "tools": [ROUTE]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
PATCH = {"type": "custom", "name": "patch", "format": GRAMMAR}
HOSTED = {"type": "web_search", "external_web_access": False}
SMELL = {"type": "smell"}


def prompt(server, input, **fields):
    error = refused_response(server, input, chat_template_kwargs={"reveal": True}, **fields)
    return json.loads(error["message"].partition("revealed ")[2])


@pytest.mark.parametrize("script", ["greeting", "unicode", "thought", "two_calls", "patch", "namespaced"])
def test_the_stream_helper_rebuilds_the_unstreamed_response(parrot, script):
    fields = {"tools": [WEATHER, PATCH, MAPS], **say(script)}
    events, whole = response_events(parrot, **fields), respond(parrot, **fields)
    assert whole.status == "completed" and whole.output
    assert comparable(events[-1].response) == comparable(whole)

    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert comparable(done) == comparable(whole.output)
    for index, item in enumerate(whole.output):
        text = item.content[0].text if hasattr(item, "content") else getattr(item, "input", None)
        deltas = [event.delta for event in events if hasattr(event, "delta") and event.output_index == index]
        assert "".join(deltas) == (text or item.arguments)


def test_each_item_is_added_filled_and_done_before_the_next(parrot):
    events = response_events(parrot, tools=[WEATHER], **say("thought_text_call"))
    assert [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]


@both_ways
def test_reasoning_is_an_item_and_is_counted(parrot, stream):
    response = respond(parrot, stream=stream, **say("thought"))
    assert (response.output[0].content[0].text, response.output_text) == ("Let me see.", "It is four.")
    assert (response.usage.output_tokens, response.usage.output_tokens_details.reasoning_tokens) == (6, 3)
    assert respond(parrot, stream=stream, **say("greeting")).usage.output_tokens_details.reasoning_tokens == 0


def test_two_calls_have_their_own_ids(parrot):
    first, second = respond(parrot, tools=[WEATHER], **say("two_calls")).output
    assert [json.loads(call.arguments)["city"] for call in (first, second)] == ["Lisbon", "Porto"]
    assert len({first.id, second.id, first.call_id, second.call_id}) == 4


@both_ways
def test_the_limit_inside_a_call_leaves_it_incomplete(parrot, stream):
    response = respond(parrot, stream=stream, tools=[WEATHER], max_output_tokens=2, **say("two_calls"))
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert ([item.status for item in response.output], response.usage.output_tokens) == (["incomplete"], 2)


def test_a_custom_tool_gets_its_text_exactly_and_its_output_comes_back(parrot):
    (call,) = respond(parrot, tools=[PATCH], **say("patch")).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", ' a\n"b" 🎉\n')
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Applied"}
    rendered = prompt(parrot, [*user("Hi"), call.to_dict(), result], tools=[PATCH])
    assert json.dumps({"input": call.input}, ensure_ascii=False) in rendered and "tool\nApplied" in rendered


def test_hosted_tools_are_skipped_and_namespaces_are_flattened_and_mapped_back(parrot):
    response = respond(parrot, tools=[HOSTED, MAPS], **say("namespaced"))
    (call,) = response.output
    assert (call.namespace, call.name, call.arguments) == ("mcp__maps", "route", '{"to": "Faro"}')
    assert [tool.type for tool in response.tools] == ["namespace"]

    history = [*user("Hi"), call.to_dict()]
    rendered = prompt(parrot, history, tools=[HOSTED, MAPS])
    assert "tools\nmcp__maps__route\n<|im_end|>" in rendered and '{"name": "mcp__maps__route"' in rendered
    added = {"type": "additional_tools", "role": "developer", "tools": [MAPS]}
    assert prompt(parrot, [added, *history]) == rendered


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]},
    ],
    ids=str,
)
def test_a_choice_narrows_what_the_model_sees(parrot, choice):
    fields = {"tools": [WEATHER, ROUTE], "tool_choice": choice}
    assert prompt(parrot, "Hi", **fields) == prompt(parrot, "Hi", tools=[WEATHER])
    assert respond(parrot, **fields, max_output_tokens=1).tool_choice.type == choice["type"]


def test_a_format_constrains_only_what_follows_the_thinking(parrot):
    text = {"format": {"type": "json_schema", "name": "answer", "schema": {"const": {"a": 1}}}}
    response = respond(parrot, text=text, max_output_tokens=60, **say("thought_then_json"))
    assert (response.output[0].content[0].text, json.loads(response.output_text)) == (
        "No JSON here.",
        {"a": 1},
    )


def test_instructions_a_summary_and_the_effort_reach_the_template(parrot):
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "content": None}
    items = [{"role": "developer", "content": "Two."}, *user("Hi"), thought, *user("Well?")]
    rendered = prompt(parrot, items, instructions="One.", reasoning={"effort": "low", "summary": "auto"})
    assert rendered.startswith("<|im_start|>system\nOne.\n\nTwo.<|im_end|>")
    assert "<think>Hm.</think>" in rendered and "effort=low" in rendered


def test_null_empty_unknown_and_harmless_fields_count_as_absent(parrot):
    absent = {"instructions": "", "tools": [], "reasoning": None, "previous_response_id": None}
    harmless = {
        "truncation": "disabled",
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "client_metadata": {"a": 1},
    }
    assert respond(parrot, **absent, **harmless, **drone(), max_output_tokens=3).output_text == "aaa"


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": []}, "input", "`input` is empty"),
        ({"input": 5}, "input", "string"),
        ({"input": [{"role": "user"}]}, "input[0].content", "required"),
        ({"input": [{"role": "wizard", "content": "Hi"}]}, "input[0].role", "user"),
        ({"input": user([SMELL])}, "input[0].content[0]", "smell parts"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "required"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id", "required"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
        ({"tools": [MAPS, WEATHER | {"name": "mcp__maps__route"}]}, "tools", "both named"),
        ({"tools": [HOSTED], "tool_choice": "required"}, "tool_choice", "no `tools`"),
        ({"tools": [HOSTED], "tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "needs a schema"),
        ({"text": {"format": {"type": "json_schema", "schema": False}}}, "text.format", "false"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"truncation": "auto"}, "truncation", "never truncated"),
        ({"background": True}, "background", "not supported"),
    ],
    ids=str,
)
def test_a_bad_field_is_named(parrot, fields, param, words):
    error = refused_response(parrot, **fields)
    assert error["param"] == param and words in error["message"]


@both_ways
def test_a_long_prompt_is_refused_and_a_large_limit_is_clamped(tiny, stream):
    error = refused_response(tiny, "x" * 1005, stream)
    assert error["message"].startswith("This model's maximum context length is 1024 tokens")
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert respond(tiny, "x" * 1000, stream, max_output_tokens=65535, **drone()).usage.total_tokens == 1024
