"""Chat requests through the official SDK, with every reply and chunk held strictly to the SDK's own types."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def user(text):
    return [{"role": "user", "content": text}]


def function(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def events(response):
    """The JSON text of each event of a finished stream."""
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, done, rest = response.read().decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(frame.startswith("data: ") for frame in frames)
    return [frame.removeprefix("data: ") for frame in frames]


def _post(server, messages, stream, fields):
    create = server.client.chat.completions.with_raw_response.create
    messages = user(messages) if isinstance(messages, str) else messages
    return create(model="any", messages=messages, stream=stream, extra_body=fields).http_response


def chunks(server, messages="Hi", **fields):
    response = _post(server, messages, True, fields)
    return [ChatCompletionChunk.model_validate_json(event, strict=True) for event in events(response)]


def chat(server, messages="Hi", stream=False, **fields):
    """The whole reply. A stream is put together by the SDK's own helper."""
    if not stream:
        return ChatCompletion.model_validate_json(_post(server, messages, False, fields).text, strict=True)
    state = ChatCompletionStreamState()
    for chunk in chunks(server, messages, stream_options={"include_usage": True}, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def refusal(server, messages="Hi", stream=False, **fields):
    with pytest.raises(openai.BadRequestError) as raised:
        _post(server, messages, stream, fields)
    assert raised.value.body.keys() == {"message", "type", "param", "code"}
    assert raised.value.type == "invalid_request_error"
    return raised.value.body


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
