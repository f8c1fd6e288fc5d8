"""What reaches the chat template."""

import json

import pytest

from bench.harness.servers import serve
from tests.chats import chat, function, refusal, user
from tests.parrot import say

CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Faro"}'}}
WEATHER = function("weather", city={"type": "string"})


def prompt(server, messages, chat_template_kwargs=None, **fields):
    kwargs = {"reveal": True} | (chat_template_kwargs or {})
    message = refusal(server, messages, chat_template_kwargs=kwargs, **fields)["message"]
    return json.loads(message.partition("revealed ")[2])


def tool_turns(**assistant):
    return [
        *user("Weather?"),
        {"role": "assistant", "tool_calls": [CALL], **assistant},
        {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"},
    ]


def test_text_parts_on_any_role_give_the_prompt_of_the_plain_string(parrot):
    plain = [{"role": "system", "content": "Be brief."}, *tool_turns(content="Looking.")]
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in plain]
    rendered = prompt(parrot, parts, tools=[WEATHER])
    assert rendered == prompt(parrot, plain, tools=[WEATHER])
    assert all(message["content"] in rendered for message in plain)


def test_several_text_parts_are_all_kept(parrot):
    parts = [{"type": "text", "text": "first"}, {"type": "text", "text": "second"}]
    assert prompt(parrot, user(parts)) == prompt(parrot, "first\nsecond")


def test_a_part_of_an_unknown_type_is_refused_by_name(parrot):
    parts = [{"type": "text", "text": "See"}, {"type": "smell"}]
    error = refusal(parrot, user(parts))
    assert error["param"] == "messages[0].content[1]"
    assert "smell parts are not supported" in error["message"]


@pytest.mark.parametrize("roles", [["developer"], ["system", "system"], ["system", "developer"]])
def test_leading_instructions_become_one_system_prompt(parrot, roles):
    rules = [{"role": role, "content": f"Rule {number}."} for number, role in enumerate(roles)]
    system, _ = prompt(parrot, rules + user("Hi")).split("<|im_end|>", 1)
    assert system.startswith("<|im_start|>system\n")
    assert all(rule["content"] in system for rule in rules)


def test_a_tool_turn_has_one_prompt_whether_its_content_is_null_empty_or_absent(parrot):
    forms = [{"content": None}, {"content": ""}, {"content": []}, {}]
    (rendered,) = {prompt(parrot, tool_turns(**form), tools=[WEATHER]) for form in forms}
    assert '"arguments": {"city": "Faro"}' in rendered


def test_past_arguments_may_be_an_object(parrot):
    call = CALL | {"function": {"name": "weather", "arguments": {"city": "Faro"}}}
    assert prompt(parrot, tool_turns(tool_calls=[call])) == prompt(parrot, tool_turns())


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_past_reasoning_reaches_the_template_under_either_name(parrot, name):
    assert "<think>It may rain.</think>" in prompt(parrot, tool_turns(**{name: "It may rain."}))


def test_allowed_tools_narrows_what_the_model_sees(parrot):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "weather"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    rendered = prompt(parrot, "Hi", tools=[WEATHER, function("launch")], tool_choice=choice)
    assert rendered == prompt(parrot, "Hi", tools=[WEATHER])


def test_a_request_beats_the_servers_flags(parrot_model):
    flags = [
        "--device",
        "cpu",
        "-c",
        "512",
        "--n-predict",
        "2",
        "--temp",
        "0.25",
        "--reasoning-format",
        "none",
    ]
    flags += ["--reasoning-effort", "low", "--chat-template-kwargs", '{"mood": "calm"}']
    with serve(parrot_model, *flags) as server:
        assert prompt(server, "Hi").endswith("effort=low mood=calm")
        assert prompt(server, "Hi", {"mood": "sad"}, reasoning_effort="high").endswith("effort=high mood=sad")
        assert prompt(server, "Hi", {"reasoning_effort": "medium"}).endswith("effort=medium mood=calm")

        assert chat(server, **say("thought")).choices[0].message.content == "<think>Let me"
        reply = chat(server, **say("thought"), max_tokens=9, reasoning_format="deepseek")
        assert reply.choices[0].message.content == "It is four."

        params = server.http.get("/props").json()["default_generation_settings"]["params"]
        assert (params["temperature"], params["n_predict"]) == (0.25, 2)
