"""Schemas through a server: a strict one that cannot hold, and the largest ones."""

import json

import pytest

from bench.stalls import ambiguous, words
from tests.parrot import drone

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
RAW = {"prompt": "Hi", "max_tokens": 50}
LOOSE = {"type": "object", "properties": {"é": {"type": "array", "uniqueItems": True}}}


def requests(strict):
    tool, form = {"name": "f", "strict": strict}, {"name": "n", "schema": LOOSE, "strict": strict}
    wrapped = {"type": "json_schema", "json_schema": form}
    return [
        ("f", CHAT, {"messages": HI, "tools": [{"function": tool | {"parameters": LOOSE}}]}),
        ("f", "/v1/responses", {"input": "Hi", "tools": [tool | {"type": "function", "parameters": LOOSE}]}),
        ("f", "/v1/messages", {"messages": HI, "tools": [tool | {"input_schema": LOOSE}]}),
        ("response", CHAT, {"messages": HI, "response_format": wrapped}),
        ("response", "/v1/completions", {"prompt": "Hi", "response_format": wrapped}),
        ("response", "/v1/responses", {"input": "Hi", "text": {"format": form | {"type": "json_schema"}}}),
    ]


@pytest.mark.parametrize(("strict", "stream"), [(True, False), (True, True), (False, False)])
def test_only_a_strict_schema_is_refused_for_a_keyword(parrot, strict, stream):
    always_strict = {"messages": HI, "output_config": {"format": {"type": "json_schema", "schema": LOOSE}}}
    for owner, route, body in requests(strict) + [("response", "/v1/messages", always_strict)] * strict:
        limit = "max_output_tokens" if "input" in body else "max_tokens"
        reply = parrot.http.post(route, json=body | {limit: 1, "stream": stream})
        assert reply.status_code == (400 if strict else 200), route
        assert not strict or f"`uniqueItems` at {owner}.é " in reply.json()["error"]["message"]


def test_an_enum_of_60000_values_is_enforced(parrot):
    values = words(60_000)
    reply = parrot.http.post(
        "/v1/completions", json=RAW | {"json_schema": {"enum": values}}
    ).raise_for_status()
    assert json.loads(reply.json()["choices"][0]["text"]) in values


def test_a_schema_whose_ways_keep_doubling_is_followed(parrot):
    reply = parrot.http.post("/v1/completions", json=RAW | ambiguous(40) | drone("[") | {"max_tokens": 40})
    assert reply.raise_for_status().json()["choices"][0]["text"] == "[" * 40


def test_a_grammar_that_becomes_too_much_work_fails_its_request_alone(parrot):
    restarts = parrot.metrics()["expertd_engine_restarts_total"]
    ways = " | ".join(f"way{count}" for count in range(2000))  # each can have started at each letter
    grammar = f'root ::= "a"* ({ways})' + "".join(f'\nway{i} ::= "a"+ "{i}"' for i in range(2000))
    reply = parrot.http.post("/v1/completions", json=RAW | {"grammar": grammar} | drone())
    assert reply.is_error and "too ambiguous" in reply.text
    parrot.http.post(CHAT, json={"messages": HI, "max_tokens": 1}).raise_for_status()
    assert parrot.metrics()["expertd_engine_restarts_total"] == restarts
