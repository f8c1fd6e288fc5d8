"""Each field that another server or dialect knows is honoured or refused, on every route."""

import json
import re
from pathlib import Path

import pytest
from anthropic.types.beta import message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from bench.synthetic import IM_START
from expertd.engine.system.paths import cache_dir, library_dir
from expertd.server.api.anthropic.messages_request import MessagesRequest
from expertd.server.api.core.requests.fields import GENERATION
from expertd.server.api.llama_server.completion import InfillRequest, NativeCompletionRequest
from expertd.server.api.openai.chat_request import ChatRequest
from expertd.server.api.openai.completions import CompletionRequest
from expertd.server.api.openai.responses.request import ResponsesRequest
from tests.chats import chunks, function, user
from tests.dialects import named_events
from tests.parrot import drone, say

CHAT, RESPONSES, MESSAGES = CHATS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
RAW = ("/v1/completions", "/completion")
SHAPES = (ChatRequest, ResponsesRequest, MessagesRequest, CompletionRequest, NativeCompletionRequest)
ROUTES = dict(zip(CHATS + RAW, SHAPES, strict=True))
# After a letter the parrot finds all tokens alike, so these biases are its logits.
ABC = {
    "logit_bias": {str(ord(c)): 50 - rank for rank, c in enumerate("abc")},
    "temperature": 0,
    "max_tokens": 6,
}
ADAPTIVE = {"samplers": ["adaptive_p"], "adaptive_target": 0.1, "max_tokens": 6}  # favours unlikely tokens
BRACES = {"logit_bias": {str(ord("}")): 50, str(ord("{")): 40}, "temperature": 0}
ONE = {"const": {"a": 1}}
FORMAT = {"type": "json_schema", "schema": ONE}


def nested(name, value):
    outer, _, inner = name.partition(".")
    return {outer: {inner: value} if inner else value}


def post(server, route, fields):
    prompt = (
        {"input": "Hi"}
        if route == RESPONSES
        else {"prompt": "Hi"}
        if route in RAW
        else {"messages": user("Hi")}
    )
    return server.http.post(route, json=prompt | fields)


def reply(server, route, **fields):
    """The thought and the text."""
    body = (response := post(server, route, fields)).json()
    assert response.status_code == 200, (route, body)
    if route == CHAT:
        message = body["choices"][0]["message"]
        return message.get("reasoning_content", ""), message["content"]
    if route in RAW:
        return "", body["choices"][0]["text"] if "choices" in body else body["content"]
    parts = (
        body["content"]
        if route == MESSAGES
        else [part for item in body["output"] for part in item["content"]]
    )
    thought = "".join(
        part.get("thinking") or part["text"]
        for part in parts
        if part["type"] in ("thinking", "reasoning_text")
    )
    return thought, "".join(part["text"] for part in parts if part["type"] in ("text", "output_text"))


def prompt(server, route, **fields):
    error = post(server, route, fields | {"chat_template_kwargs": {"reveal": True}}).json()["error"][
        "message"
    ]
    return json.loads(error.partition("revealed ")[2])


@pytest.mark.parametrize(
    ("names", "value", "others", "text"),
    [
        (
            "max_completion_tokens max_tokens max_output_tokens n_predict num_predict max_new_tokens "
            "options.num_predict sampling_params.max_new_tokens extra_body.max_tokens",
            2,
            drone(),
            "aa",
        ),
        ("stop stop_sequences options.stop", ["END"], say("stops"), "one ENd two "),
        ("stop stop_sequences", "END", say("stops"), "one ENd two "),
        ("include_stop_str_in_output no_stop_trim", True, say("stops") | {"stop": "END"}, "one ENd two END"),
        ("allowed_token_ids", [ord("c"), ord("d")], ABC, "cccccc"),
        ("allowed_token_ids", [ord("c")], ADAPTIVE, "cccccc"),
        ("bad_words", ["a"], ABC, "bbbbbb"),
        ("bad_words", ["aaa", "ab"], ABC, "aacaac"),
        ("options.top_k", 1, ABC | {"temperature": 2, "min_p": 0, "seed": 1}, "aaaaaa"),
        ("grammar guided_grammar structured_outputs.grammar ebnf", 'root ::= "yes"', {}, "yes"),
        ("guided_choice structured_outputs.choice", ['b"\\\né', "c"], ABC | {"max_tokens": 9}, 'b"\\\né'),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_a_field_has_its_effect_on_every_route_under_every_name(parrot, names, value, others, text):
    for route in ROUTES:
        for name in names.split():
            assert reply(parrot, route, **others, **nested(name, value))[1] == text, (route, name)


def test_a_schema_binds_every_route_under_every_name(parrot):
    given = dict.fromkeys(("response_format", "text.format", "output_config.format", "output_format"), FORMAT)
    given |= dict.fromkeys(("json_schema", "structured_outputs.json", "format"), ONE) | {
        "guided_json": json.dumps(ONE)
    }
    for route in ROUTES:
        for name, value in given.items():
            text = reply(parrot, route, max_tokens=99, **BRACES, **nested(name, value))[1]
            assert json.loads(text) == {"a": 1}, (route, name)
    for kind in ("text", "json_object"):  # neither is a reason to drop the schema
        text = reply(parrot, CHAT, response_format={"type": kind}, json_schema=ONE, **BRACES)[1]
        assert json.loads(text) == {"a": 1}
    assert json.loads(reply(parrot, CHAT, format="json", **BRACES)[1]) == {}
    assert post(parrot, CHAT, {"response_format": FORMAT, "format": {"const": 2}}).status_code == 400


@pytest.mark.parametrize("route", CHATS)
def test_thinking_is_steered_under_every_name(parrot, route):
    for name in ("reasoning_effort", "reasoning.effort", "output_config.effort", "think"):
        assert "effort=low" in prompt(parrot, route, **nested(name, "low")), name
    off = {"enable_thinking": False, "think": False, "reasoning.enabled": False, "thinking.type": "disabled"}
    for name, value in off.items():
        assert "thinking=False" in prompt(parrot, route, **nested(name, value)), name
        assert "thinking=True" in prompt(parrot, route, **nested(name, "enabled" if value else True)), name
    (budgets,) = (row.names.split() for row in GENERATION.rows if "thinking_budget_tokens" in row.names)
    for name in budgets:
        assert reply(parrot, route, max_tokens=12, **say("pondering"), **nested(name, 2))[0] == "Hm, hmm", (
            name
        )
    for hidden in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        assert reply(parrot, route, **say("thought"), **hidden) == ("", "It is four.")
    assert reply(parrot, route, **say("thought"), reasoning={"exclude": False}) == (
        "Let me see.",
        "It is four.",
    )
    assert reply(parrot, route, **say("thought"), reasoning_format="none")[1].startswith("<think>Let me")


@pytest.mark.parametrize("route", CHATS)
def test_a_system_prompt_and_one_call_at_a_time_are_asked_for_in_any_dialect(parrot, route):
    for name in ("system", "instructions"):
        assert prompt(parrot, route, **{name: "Be brief."}).startswith("<|im_start|>system\nBe brief.")
    tool = function("weather", city={"type": "string"})
    tools = [tool if route == CHAT else tool["function"]]  # Anthropic's would have an input_schema
    text = post(parrot, route, {"tools": tools, "parallel_tool_calls": False, **say("two_calls")}).text
    assert "Lisbon" in text and "Porto" not in text


def test_the_dialects_own_name_wins_and_an_error_has_the_name_that_was_sent(parrot):
    limits = {"max_tokens": 1, "max_output_tokens": 2, "options": {"num_predict": 3}}
    assert [reply(parrot, route, **limits, **drone())[1] for route in CHATS] == ["a", "aa", "a"]
    assert reply(parrot, RESPONSES, max_tokens=-1, **say("greeting"))[1] == "Hello, world."
    for fields, param in [
        ({"stop_sequences": ["a", 1]}, "stop_sequences[1]"),
        ({"reasoning": {"effort": "immense"}}, "reasoning.effort"),
        ({"options": {"top_p": 2}}, "options.top_p"),
        ({"options": {"top_a": 0.5}}, "options.top_a"),
        ({"guided_json": "{"}, "guided_json"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids"),
    ]:
        assert post(parrot, CHAT, fields).json()["error"]["param"] == param


def test_bans_leave_the_logprobs_alone_and_min_keep_widens_a_cut(parrot):
    def logprob(**fields):
        body = post(parrot, CHAT, ABC | {"n_probs": 1} | fields).json()
        return [entry["logprob"] for entry in body["choices"][0]["logprobs"]["content"]]

    assert logprob(bad_words=["a"], allowed_token_ids=[97, 98]) == logprob()
    hot = ABC | {"temperature": 2, "min_p": 0.9, "top_p": 1, "seed": 1, "max_tokens": 24}
    assert [set(reply(parrot, CHAT, **hot, min_keep=count)[1]) for count in (0, 2)] == [{"a"}, {"a", "b"}]


@pytest.mark.parametrize("route", RAW)
def test_control_tokens_can_be_shown_but_not_the_one_that_ends_the_reply(parrot, route):
    opens = {"logit_bias": {str(IM_START): 50}, "temperature": 0, "max_tokens": 1}
    texts = [reply(parrot, route, **opens, skip_special_tokens=skips)[1] for skips in (True, False)]
    assert texts == ["", "<|im_start|>"]
    assert reply(parrot, route, **say("greeting"), skip_special_tokens=False)[1] == "Hello, world."


@pytest.mark.parametrize("route", ROUTES)
def test_what_a_route_cannot_do_is_refused_by_name_unless_it_asks_for_nothing(parrot, route):
    idle = {}
    for row in GENERATION.rows:
        if row.advice and not ROUTES[route].model_fields.keys() & set(row.names.split()):
            for name in row.names.split():
                error = post(parrot, route, nested(name, "something")).json()["error"]
                assert error["message"] == f"{name} is not supported here. {row.advice}"
                idle |= {name: row.idle[0]} if "." not in name else {}
    assert len(idle) > 50
    assert reply(parrot, route, **idle, **say("greeting"))[1] == "Hello, world."


def test_a_front_end_that_sends_every_servers_defaults_is_served(parrot):
    defaults = {"max_new_tokens": 9, "num_predict": 9, "n_predict": 9, "num_ctx": 2048, "min_tokens": 0}
    defaults |= {
        "top_a": 0,
        "tfs_z": 1,
        "include_reasoning": False,
        "skip_special_tokens": True,
        "logprobs": 1,
    }
    for route in RAW:
        assert reply(parrot, route, **defaults, n_probs=1, **say("greeting"))[1] == "Hello, world."


def test_a_stream_can_report_its_progress_timings_and_usage_as_it_goes(parrot):
    fields = {"return_progress": True, "timings_per_token": True, "cache_prompt": False, **say("greeting")}
    options = {"include_usage": True, "continuous_usage_stats": True}
    texts = [
        c
        for c in chunks(parrot, **fields, stream_options=options)
        if c.choices and c.choices[0].delta.content
    ]
    assert texts and all(c.timings["predicted_n"] >= 1 and c.timings["prompt_n"] == 21 for c in texts)
    assert all(c.usage.prompt_tokens == 21 and c.usage.completion_tokens for c in texts)
    assert chunks(parrot, usage={"include": True}, **say("greeting"))[-1].usage.completion_tokens == 4
    for route in (RESPONSES, MESSAGES):
        events = list(named_events(post(parrot, route, fields | {"stream": True})))
        assert [e["prompt_progress"]["processed"] for e in events if "prompt_progress" in e][-1] == 21
        assert events[-1]["timings"]["predicted_n"] == 4


def known_elsewhere():
    """The fields of both SDKs and of llama-server."""
    backend = json.loads((library_dir() / "build.json").read_text())["backend"]
    source = (cache_dir() / "build" / backend / "llama.cpp/tools/server/server-schema.cpp").read_text()
    completion = source.partition('"samplers"')[0]  # those of speech follow
    names = set(re.findall(r'(?m)^    add\(\(new field_\w+\("(\w+)"', completion))
    assert len(names) > 50
    for params in (
        chat_create_params.CompletionCreateParamsStreaming,
        completion_create_params.CompletionCreateParamsStreaming,
        response_create_params.ResponseCreateParamsStreaming,
        message_create_params.MessageCreateParamsStreaming,
    ):
        names |= params.__annotations__.keys()
    return names


def test_the_docs_say_what_happens_to_every_field_and_no_route_drops_one_that_matters():
    page = (Path(__file__).parents[3] / "docs" / "api.md").read_text()
    documented = {}
    for names, status in re.findall(r"(?m)^\| (`.*?) \| (honoured|ignored|refused) \|", page):
        for name in re.findall(r"`([\w.]+)`", names):
            documented.setdefault(name, set()).add(status)
    rows = {name: row for row in GENERATION.rows for name in row.names.split()}
    declared = [shape.model_fields.keys() for shape in (*SHAPES, InfillRequest)]
    for name in known_elsewhere().union(rows, *declared):
        spellings = set(rows[name].names.split()) if name in rows else {name}
        has_it = [bool(fields & spellings) or name in fields for fields in declared]
        status = "honoured" if any(has_it) else "refused" if name in rows else "ignored"
        assert status in documented.get(name, ()), (name, status)
        if any(has_it) and not all(has_it) and not (name in rows and rows[name].advice):
            assert name in CANNOT_CHANGE_THE_OTHERS_REPLIES, name


CANNOT_CHANGE_THE_OTHERS_REPLIES = {
    *("parallel_tool_calls", "tool_choice.disable_parallel_tool_use", "add_generation_prompt"),
    *("include_reasoning", "reasoning.exclude", "store", "include"),
    *("stream_options", "stream_options.include_usage", "usage.include", "include_usage"),
    *("text", "output_config"),  # the table has their members
}
