"""Whatever a client got wrong is a 4xx in OpenAI's envelope that names the field."""

import json

import pytest
from openai.types.chat import completion_create_params as chat_create_params

from expertd.server.api.core.requests.fields import GENERATION
from expertd.server.api.openai.chat_request import ChatRequest
from tests.chats import both_ways, chat, function, refusal, user
from tests.parrot import say

CHAT = "/v1/chat/completions"
CHAT_FIELDS = chat_create_params.CompletionCreateParamsStreaming.__annotations__.keys()
HI = '"messages": [{"role": "user", "content": "Hi"}]'


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize("empty", [None, "", [], {}], ids=repr)
def test_an_empty_optional_field_is_absent(parrot, empty):
    known = (name.partition(".")[0] for row in GENERATION.rows for name in row.names.split())
    optional = {*CHAT_FIELDS, *ChatRequest.model_fields, *known} - {"messages"}
    body = dict.fromkeys(optional, empty) | say("greeting") | {"unheard_of": {"a": 1}}
    body["messages"] = [{"role": "user", "content": "Hi", "name": empty, "cache_control": {"type": "x"}}]
    assert parrot.http.post(CHAT, json=body).json()["choices"][0]["message"]["content"] == "Hello, world."


@both_ways
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": -5}, "max_tokens"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"top_k": 2**40}, "top_k"),
        ({"n": 0}, "n"),
        ({"n": 10**6}, "n"),
        ({"stop": ["a", 1]}, "stop[1]"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"word": 1}}, "logit_bias.word"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"reasoning_effort": "immense"}, "reasoning_effort"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "schema": {"type": "banana"}}}, "response_format"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools[0].type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"tools": [function("a")], "tool_choice": named("b")}, "tool_choice"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0]"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": user(5)}, "messages[0].content"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0].text"),
        ({"messages": [{"role": "assistant", "function_call": "f"}]}, "messages[0].function_call"),
        ({"chat_template_kwargs": {"reveal": True}}, "messages"),
    ],
    ids=str,
)
def test_a_bad_field_is_named(parrot, stream, fields, param):
    assert refusal(parrot, stream=stream, **fields)["param"] == param


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ("", None),
        ("{", None),
        ("[]", None),
        ('"Hi"', None),
        (b"\xff\xfe{", None),
        pytest.param("[" * 100_000, None, id="deep"),
        pytest.param(f'{{{HI}, "seed": {"9" * 5000}}}', None, id="long number"),
        pytest.param(f'{{{HI}, "json_schema": {"[" * 500}{"]" * 500}}}', "json_schema", id="deep field"),
        (f'{{{HI}, "temperature": NaN}}', "temperature"),
        (f'{{{HI}, "json_schema": {{"maximum": 1e999}}}}', "json_schema.maximum"),
    ],
)
def test_json_that_cannot_be_used(parrot, body, param):
    response = parrot.http.post(CHAT, content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("kind", [None, "application/x-www-form-urlencoded", "text/plain"])
def test_json_is_read_whatever_its_content_type_and_behind_a_bom(parrot, kind):
    body = json.dumps({"messages": user("Hi"), **say("greeting")}).encode("utf-8-sig")
    response = parrot.http.post(CHAT, content=body, headers={"Content-Type": kind} if kind else {})
    assert response.json()["choices"][0]["message"]["content"] == "Hello, world."


@both_ways
def test_a_prompt_that_fills_the_context_is_refused_and_one_token_less_is_served(tiny, stream):
    error = refusal(tiny, "x" * 1005, stream)
    assert error["message"].startswith("This model's maximum context length is 1024 tokens")
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")
    assert chat(tiny, "x" * 1004, stream, temperature=0).usage.total_tokens == 1024


@pytest.mark.parametrize(("path", "status"), [("/v1/moderations", 404), (CHAT, 405)])
def test_a_wrong_path_or_method_gets_the_envelope(parrot, path, status):
    response = parrot.http.get(path)
    assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")
