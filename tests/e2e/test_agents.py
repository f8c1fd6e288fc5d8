"""The starter model, through the Responses and Messages SDKs and an agent framework."""

import pytest
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.chats import both_ways, function, user
from tests.dialects import message, messages_tool, respond, responses_tool

QUESTION, ANSWER = "What is the weather in Lisbon right now?", "Sunny, 23 degrees"
WEATHER = function("get_weather", city={"type": "string"})
WEATHER["function"]["description"] = "Get the current weather in a city."


@both_ways
def test_a_tool_loop_in_responses(starter_server, stream):
    fields = {"tools": [responses_tool(WEATHER)], "temperature": 0, "max_output_tokens": 60}
    first = respond(starter_server, QUESTION, stream, **fields)
    (call,) = first.output
    assert call.name == "get_weather" and "Lisbon" in call.arguments

    result = {"type": "function_call_output", "call_id": call.call_id, "output": ANSWER}
    second = respond(starter_server, [*user(QUESTION), call, result], stream, **fields)
    assert "23" in second.output_text
    assert second.usage.input_tokens_details.cached_tokens >= 0.9 * first.usage.input_tokens


@both_ways
def test_a_tool_loop_in_messages(starter_server, stream):
    fields = {"tools": [messages_tool(WEATHER)], "temperature": 0, "max_tokens": 60}
    first = message(starter_server, QUESTION, stream, **fields)
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Lisbon"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": ANSWER}
    history = [*user(QUESTION), {"role": "assistant", "content": first.content}, *user([result])]
    second = message(starter_server, history, stream, **fields)
    assert "23" in second.content[0].text
    first_prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= 0.9 * first_prompt


@pytest.mark.anyio
@pytest.mark.parametrize("dialect", [OpenAIChatModel, OpenAIResponsesModel])
async def test_a_pydantic_ai_agent_uses_its_tool(starter_server, dialect):
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return ANSWER

    model = dialect("any", provider=OpenAIProvider(base_url=f"{starter_server.url}/v1", api_key="none"))
    async with Agent(
        model, tools=[get_weather], model_settings={"temperature": 0, "max_tokens": 60}
    ) as agent:
        result = await agent.run(QUESTION)
    assert asked == ["Lisbon"] and "23" in result.output
