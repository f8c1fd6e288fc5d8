"""The starter model, through the official SDK."""

import pytest
from pydantic import BaseModel

from tests.chats import both_ways, calls, chat, function, user

WEATHER = function("get_weather", city={"type": "string"})
WEATHER["function"]["description"] = "Get the current weather in a city."


@both_ways
def test_the_capital_of_portugal(starter_server, stream):
    (choice,) = chat(
        starter_server, "What is the capital of Portugal?", stream, temperature=0, max_tokens=24
    ).choices
    assert "Lisbon" in choice.message.content


@both_ways
def test_a_whole_tool_loop(starter_server, stream):
    messages = user("What is the weather in Lisbon right now?")
    fields = {"tools": [WEATHER], "temperature": 0, "max_tokens": 60}
    first = chat(starter_server, messages, stream, **fields)
    (choice,) = first.choices
    assert (choice.finish_reason, calls(choice)) == ("tool_calls", [("get_weather", {"city": "Lisbon"})])

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Sunny, 23 degrees"}
    second = chat(starter_server, [*messages, choice.message.model_dump(), result], stream, **fields)
    assert "23" in second.choices[0].message.content
    assert second.choices[0].message.tool_calls is None
    assert second.usage.prompt_tokens_details.cached_tokens >= 0.9 * first.usage.prompt_tokens


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "get_weather"}}], ids=str
)
def test_a_call_can_be_forced(starter_server, choice):
    fields = {"tools": [WEATHER], "tool_choice": choice, "parallel_tool_calls": False}
    reply = chat(starter_server, "Say hello to Porto.", **fields, temperature=0, max_tokens=60)
    assert [name for name, _ in calls(reply.choices[0])] == ["get_weather"]


def test_parse_with_a_pydantic_model(starter_server):
    class Person(BaseModel):
        name: str
        age: int

    reply = starter_server.client.chat.completions.parse(
        model="any",
        messages=user("Maria is 31 years old. Give her name and age as JSON."),
        response_format=Person,
        temperature=0,
        max_tokens=60,
    )
    assert reply.choices[0].message.parsed == Person(name="Maria", age=31)
