"""What the dialects share: the prompt, its cache, keys, limits, metrics, heartbeats and failures."""

import json
from contextlib import ExitStack
from itertools import islice

import anthropic
import psutil
import pytest

from bench.harness.servers import serve, wait_until
from tests.chats import both_ways, chat, function, refusal, user
from tests.dialects import (
    RESPONSE_EVENT,
    message,
    messages_tool,
    named_events,
    refused_message,
    refused_response,
    respond,
    responses_tool,
)
from tests.parrot import drone, say

WEATHER = function("weather", city={"type": "string"})
HI = {"messages": user("Hi")}
ROUTES = {"/v1/responses": {"input": "Hi"}, "/v1/messages": HI}


def test_one_conversation_has_one_prompt_in_all_three(parrot):
    cities = {"call_1": "Faro", "call_2": "Évora"}
    calls = {
        key: {"name": "weather", "arguments": json.dumps({"city": city})} for key, city in cities.items()
    }
    earlier = [*user("Hi"), {"role": "assistant", "content": "Hello."}, *user("Weather?")]
    system = "x-anthropic-billing-header: cc_version=2.1.90.1af; cc_entrypoint=cli; cch=3a9f1;\n\nBe brief."
    chats = [
        {"role": "system", "content": system},
        *earlier,
        {
            "role": "assistant",
            "reasoning_content": "Two cities.",
            "content": "Looking.",
            "tool_calls": [{"id": key, "function": call} for key, call in calls.items()],
        },
        *[{"role": "tool", "tool_call_id": key, "content": f"Sun in {city}"} for key, city in cities.items()],
        *user("Thanks."),
    ]
    items = [
        *earlier,
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Two cities."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        *[{"type": "function_call", "call_id": key, **call} for key, call in calls.items()],
        *[{"type": "function_call_output", "call_id": k, "output": f"Sun in {c}"} for k, c in cities.items()],
        *user([{"type": "input_text", "text": "Thanks."}]),
    ]
    reply = [
        {"type": "thinking", "thinking": "Two cities.", "signature": ""},
        {"type": "text", "text": "Looking."},
        *[{"type": "tool_use", "id": k, "name": "weather", "input": {"city": c}} for k, c in cities.items()],
    ]
    results = [{"type": "tool_result", "tool_use_id": k, "content": f"Sun in {c}"} for k, c in cities.items()]
    blocks = [*earlier, {"role": "assistant", "content": reply}, *user([*results, {"text": "Thanks."}])]

    show = {"chat_template_kwargs": {"reveal": True}}
    errors = [
        refusal(parrot, chats, tools=[WEATHER], **show)["message"],
        refused_response(parrot, items, instructions=system, tools=[responses_tool(WEATHER)], **show)[
            "message"
        ],
        refused_message(parrot, blocks, system=system, tools=[messages_tool(WEATHER)], **show),
    ]
    (rendered,) = {json.loads(error.partition("revealed ")[2]) for error in errors}
    assert all(words in rendered for words in ("Be brief.", "<think>Two cities.", "Sun in Évora", "Thanks."))
    assert "<|im_start|>system\nBe brief." in rendered


@both_ways
def test_a_call_in_a_thought_counts_only_if_the_thought_is_never_closed(parrot, stream):
    def called(script):
        fields = say(script) | {"stream": stream}
        (choice,) = chat(parrot, tools=[WEATHER], max_tokens=20, **fields).choices
        items = respond(parrot, tools=[responses_tool(WEATHER)], max_output_tokens=20, **fields).output
        blocks = message(parrot, tools=[messages_tool(WEATHER)], **fields).content
        return choice.finish_reason, [
            *(json.loads(call.function.arguments) for call in choice.message.tool_calls or ()),
            *(json.loads(item.arguments) for item in items if item.type == "function_call"),
            *(block.input for block in blocks if block.type == "tool_use"),
        ]

    assert called("call_in_thought") == ("tool_calls", [{"city": "007"}] * 3)
    assert called("call_quoted") == ("stop", [])


def test_claude_codes_next_turn_is_cached_under_a_new_billing_line(parrot):
    def turn(digest, messages):
        line = f"x-anthropic-billing-header: cc_version=2.1.3.{digest}; cc_entrypoint=cli; cch={digest}00;"
        return message(parrot, messages, system=[{"text": line}, {"text": "Rules. " * 50}], **say("greeting"))

    first = turn("a1b", user("Hi"))
    later = [
        {"role": "assistant", "content": "Hello, world."},
        *user("More"),
        {"role": "system", "content": "Plan."},
    ]
    reused = turn("c2d", [*user("Hi"), *later]).usage.cache_read_input_tokens
    assert reused >= first.usage.input_tokens + first.usage.cache_read_input_tokens


@pytest.mark.parametrize("shape", ["tiny-swa", "tiny-hybrid"])
def test_an_appended_turn_prefills_only_its_new_part(synthetic, shape):
    with serve(synthetic(shape), "--device", "cpu", "-t", "1", "-c", "1024") as server:
        messages, before = [], 0
        for number in range(3):
            messages += user(f"Turn {number}, which is longer than the window. " * 3)
            reply = chat(server, messages, max_tokens=40, **drone())
            assert reply.timings["prompt_n"] <= reply.usage.prompt_tokens - before
            assert reply.usage.prompt_tokens_details.cached_tokens >= before
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            before = reply.usage.total_tokens - 1  # the last token was never fed back


def test_both_are_metered(parrot):
    before = parrot.metrics()
    respond(parrot, **say("greeting"))
    message(parrot, **say("greeting"))
    refused_message(parrot, [])
    after = parrot.metrics()
    names = ("expertd_generation_tokens_total", 'expertd_request_errors_total{kind="invalid_request"}')
    assert [after[name] - before[name] for name in names] == [8, 1]


@pytest.fixture(scope="module")
def guarded(parrot_model):
    limits = ("-np", "1", "--max-queue", "1", "--max-body-mib", "1", "--allowed-hosts", "example.test")
    with serve(parrot_model, "--device", "cpu", "-t", "1", "--api-key", "secret", *limits) as server:
        server.http.headers["x-api-key"] = "secret"
        yield server


def open_stream(server, route, **fields):
    return server.http.stream("POST", route, json={**ROUTES[route], "stream": True, **drone(), **fields})


def wait_for_load(server, running, waiting):
    names = ("expertd_num_requests_running", "expertd_num_requests_waiting")
    wait_until(lambda: [*map(server.metrics().get, names)] == [running, waiting])


def kind_of(response):
    assert response.json()["type"] == "error" and response.json()["error"].keys() == {"type", "message"}
    return response.status_code, response.json()["error"]["type"]


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/messages/count_tokens"])
def test_every_refusal_comes_in_anthropics_envelope(guarded, route):
    post = guarded.http.post
    assert kind_of(post(route, content="{")) == (400, "invalid_request_error")
    assert kind_of(post(route, json=HI, headers={"x-api-key": "wrong"})) == (401, "authentication_error")
    assert kind_of(post(route, json=HI, headers={"host": "other.test"})) == (403, "permission_error")
    assert kind_of(post(f"{route}/more", json=HI)) == (404, "not_found_error")
    assert kind_of(post(route, content=b" " * (2**20 + 1))) == (413, "request_too_large")


@pytest.mark.parametrize("name", ["api_key", "auth_token"])
def test_the_sdk_can_send_the_key_either_way(guarded, name):
    with anthropic.Anthropic(base_url=guarded.url, **{name: "secret"}) as client:
        assert client.messages.count_tokens(model="any", messages=user("Hi")).input_tokens > 0


@pytest.mark.parametrize(
    ("route", "beat"), [("/v1/responses", "response.in_progress"), ("/v1/messages", "ping")]
)
def test_a_queued_stream_has_heartbeats_fills_the_queue_and_ends_with_its_client(guarded, route, beat):
    with open_stream(guarded, route):
        wait_for_load(guarded, 1, 0)
        with open_stream(guarded, route, sse_ping_interval=0.02) as queued:
            events = named_events(queued)
            assert [event["type"] for event in islice(events, 1, 5)] == [beat] * 4
            assert kind_of(guarded.http.post("/v1/messages", json=HI)) == (429, "rate_limit_error")
            assert (
                guarded.http.post("/v1/responses", json={"input": "Hi"}).json()["error"]["code"]
                == "server_overloaded"
            )
    wait_for_load(guarded, 0, 0)


def test_an_engine_failure_is_each_streams_last_event(parrot_model):
    with serve(parrot_model, "--device", "cpu", "-t", "1", "-np", "2") as server, ExitStack() as stack:
        streams = [stack.enter_context(open_stream(server, route)) for route in ROUTES]
        wait_until(lambda: server.metrics()["expertd_time_to_first_token_seconds_count"] == 2)
        children = psutil.Process(server.process.pid).children()
        (engine,) = [child for child in children if "expertd.engine.worker" in child.cmdline()]
        engine.kill()
        failed, error = (list(named_events(stream))[-1] for stream in streams)
    response = RESPONSE_EVENT.validate_json(json.dumps(failed), strict=True).response
    assert (failed["type"], response.status, response.error.code) == (
        "response.failed",
        "failed",
        "server_error",
    )
    assert (error["type"], error["error"]["type"]) == ("error", "overloaded_error")
