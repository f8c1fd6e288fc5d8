"""Responses and Messages through the official SDKs, with replies held strictly to their own types."""

import json
from functools import cache

import anthropic
import openai
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.chats import user

RESPONSE_EVENT, MESSAGE_EVENT = TypeAdapter(ResponseStreamEvent), TypeAdapter(RawMessageStreamEvent)


def responses_tool(chat_tool):
    return {"type": "function", **chat_tool["function"]}


def messages_tool(chat_tool):
    tool = dict(chat_tool["function"])
    return {"input_schema": tool.pop("parameters"), **tool}


@cache
def _claude(url):
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, timeout=600)


def claude(server):
    return _claude(server.url)


def named_events(response):
    """Each event of a stream as it comes, as JSON."""
    assert response.headers["content-type"].startswith("text/event-stream")
    lines = response.iter_lines()
    for name, data, blank in zip(lines, lines, lines, strict=True):
        event = json.loads(data.removeprefix("data: "))
        assert (name, blank) == (f"event: {event['type']}", "")
        yield event


def response_events(server, input="Hi", **fields):
    with server.client.responses.stream(model="any", input=input, extra_body=fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for event in events:
        RESPONSE_EVENT.validate_json(event.to_json(warnings=False), strict=True)
    return events


def respond(server, input="Hi", stream=False, **fields):
    """The whole response. Of a stream, it is what the SDK's helper ends with."""
    if stream:
        return response_events(server, input, **fields)[-1].response
    raw = server.client.responses.with_raw_response.create(model="any", input=input, extra_body=fields)
    return Response.model_validate_json(raw.http_response.text, strict=True)


def message(server, messages="Hi", stream=False, max_tokens=100, **fields):
    """The whole message. A stream is put together by the SDK's own helper."""
    messages = user(messages) if isinstance(messages, str) else messages
    request = {"model": "any", "messages": messages, "max_tokens": max_tokens, "extra_body": fields}
    if not stream:
        return Message.model_validate_json(claude(server).messages.create(**request).to_json(), strict=True)
    with claude(server).messages.stream(**request) as events:
        return events.get_final_message()


def refused_response(server, input="Hi", stream=False, **fields):
    with pytest.raises(openai.BadRequestError) as raised:
        respond(server, input, stream, **fields)
    assert raised.value.type == "invalid_request_error"
    return raised.value.body


def refused_message(server, messages="Hi", stream=False, **fields):
    with pytest.raises(anthropic.BadRequestError) as raised:
        message(server, messages, stream, **fields)
    error = ErrorResponse.model_validate(raised.value.body, strict=True).error
    assert error.type == "invalid_request_error"
    return error.message


def without(names, value):
    """A reply's JSON, less the fields that differ from one call to the next and those that are null."""
    if hasattr(value, "to_dict"):
        value = value.to_dict(warnings=False)
    if isinstance(value, dict):
        return {
            name: without(names, item)
            for name, item in value.items()
            if name not in names and item is not None
        }
    return [without(names, item) for item in value] if isinstance(value, list) else value


def comparable(reply):
    cached = {"cached_tokens", "cache_read_input_tokens", "input_tokens"}
    return without({"id", "call_id", "created_at", *cached}, reply)
