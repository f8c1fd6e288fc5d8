"""What a client sends again on each turn, and cannot mend, never fails the turn."""

import json
from typing import get_args

import pytest
from anthropic.types.beta import BetaContentBlockParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

from bench.models.pictures import ROUTES, body, text_part, turns
from expertd.server.api.openai.responses.items import COMPACTED
from expertd.server.media.attachments import NOTES
from tests.chats import function, user
from tests.dialects import messages_tool, responses_tool

WEATHER, EDIT = function("weather", city={"type": "string"}), function("edit", old={"type": "string"})
NEXT = user("Go on.")


def send(server, dialect, history, encode=json.dumps, **fields):
    return server.http.post(ROUTES[dialect], content=encode(body(dialect, history) | fields))


def prompt(server, dialect, history, **fields):
    error = send(server, dialect, history, chat_template_kwargs={"reveal": True}, **fields).json()["error"]
    assert "revealed " in error["message"], error
    return json.loads(error["message"].partition("revealed ")[2])


def types_of(union):
    members = (get_type_hints(each) for each in get_args(union) if is_typeddict(each))
    return {
        kind
        for hints in members
        if "type" in hints
        for kind in get_args(hints["type"])
        if isinstance(kind, str)
    }


def unescaped(fields):
    return json.dumps(fields, ensure_ascii=False).encode(errors="surrogatepass")


@pytest.mark.parametrize("dialect", ROUTES)
def test_half_an_emoji_anywhere_becomes_a_replacement_character(parrot, dialect):
    def fields(half):
        tool = function("f", **{f"key{half}": {"description": half}})
        tool = {"chat": tool, "responses": responses_tool(tool), "messages": messages_tool(tool)}[dialect]
        history = turns(dialect, [text_part(f"{half}cut {half} 🎉{half}")], True) + user(half)
        return {"history": history, "tools": [tool], "system": half, "stop": [half], "cache_salt": half}

    whole = prompt(parrot, dialect, **fields("\ufffd"))
    assert "\ufffdcut \ufffd 🎉\ufffd" in whole
    for half, encode in [("\ud83c", json.dumps), ("\udf89", json.dumps), ("\ud83c", unescaped)]:
        assert prompt(parrot, dialect, **fields(half), encode=encode) == whole
        assert send(parrot, dialect, **fields(half), encode=encode).status_code == 200


@pytest.mark.parametrize("dialect", ROUTES)
def test_a_part_that_would_be_refused_is_shown_once_it_is_history(parrot, dialect):
    shown = {
        '{"type": "smell", "of": "rain"}': {"type": "smell", "of": "rain", "encrypted_data": "NOISE"},
        NOTES["unreadable document"]: {"type": "file", "file": {"file_data": "@@"}},
    }
    for text, part in shown.items():
        assert send(parrot, dialect, turns(dialect, [part])).status_code == 400
        for history in (turns(dialect, [part]) + NEXT, turns(dialect, [part], True)):
            assert text in prompt(parrot, dialect, history)


@pytest.mark.parametrize("dialect", ROUTES)
def test_a_tool_may_have_returned_any_json(parrot, dialect):
    for result in ({"text": "a", "ok": True}, [1, {"b": 2}], [{"b": 2}], 0, False):
        assert f"tool\n{json.dumps(result)}<|im_end|>" in prompt(
            parrot, dialect, turns(dialect, result, True)
        )
    for result in (None, [], [{"type": "text", "text": None}], [{"type": "text"}]):
        assert "tool\n<|im_end|>" in prompt(parrot, dialect, turns(dialect, result, True))
    assert "a\\u0000b" in json.dumps(prompt(parrot, dialect, turns(dialect, "a\0b", True)))
    assert "user\n<|im_end|>" in prompt(parrot, dialect, user(None) + NEXT)


@pytest.mark.parametrize("dialect", ROUTES)
def test_a_call_may_be_as_broken_as_a_model_writes_it(parrot, dialect):
    def history(name, arguments):
        if dialect == "responses":
            return [{"type": "function_call", "call_id": 7, "name": name, "arguments": arguments}]
        if dialect == "chat":
            return [
                {
                    "role": "assistant",
                    "tool_calls": [{"id": 7, "function": {"name": name, "arguments": arguments}}],
                }
            ]
        return [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": 7, "name": name, "input": arguments}],
            }
        ]

    nests = ['{"a": ' + "[" * depth + "]" * depth + "}" for depth in (99, 200, 1100)]
    odd = (
        '{"a": "cut',
        [1],
        5,
        None,
        {"a": float("nan")},
        '{"a": NaN}',
        '{"a": 1e999}',
        '{"a": "\\ud83c"}',
        *nests,
    )
    for name, arguments in [("", "{}"), (None, "{}"), *(("f", each) for each in odd)]:
        response = send(parrot, dialect, user("Hi") + history(name, arguments) + NEXT)
        assert response.status_code == 200, (name, str(arguments)[:20], response.text)


def test_every_type_of_item_and_block_in_the_sdks_is_taken(parrot):
    given = {"id": "i", "call_id": "c", "tool_use_id": "c", "name": "f", "tool_name": "f"}
    items = types_of(ResponseInputItemParam) - {"message", "item_reference"}
    blocks = types_of(BetaContentBlockParam) - {"tool_result"}
    assert {"web_search_call", "compaction"} <= items and {"compaction", "tool_addition"} <= blocks
    histories = {
        "responses": [given | {"type": kind} for kind in sorted(items)],
        "messages": [
            {"role": "assistant", "content": [given | {"type": kind, "text": "t"} for kind in sorted(blocks)]}
        ],
    }
    for dialect, history in histories.items():
        assert send(parrot, dialect, user("Hi") + history + NEXT).status_code == 200


def test_the_model_sees_what_openais_own_tools_did(parrot):
    items = [
        {"type": "compaction", "encrypted_content": "NOISE"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"query": "sun"}},
        {"type": "image_generation_call", "result": "NOISE", "revised_prompt": "A cat"},
        {"type": "local_shell_call", "call_id": "c", "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "call_id": "c", "output": "a.txt"},
        {"type": "computer_call", "call_id": "d", "action": {"type": "screenshot"}},
        {"type": "computer_call_output", "call_id": "d", "output": {"type": "computer_screenshot"}},
    ]
    rendered = prompt(parrot, "responses", items)
    call = '{"name": "local_shell", "arguments": {"action": {"command": ["ls"]}}}'
    for text in (
        COMPACTED,
        '{"type": "web_search_call", "action": {"query": "sun"}}',
        "A cat",
        call,
        "a.txt",
    ):
        assert text in rendered
    assert "NOISE" not in rendered and f"tool\n{NOTES['image']}" in rendered
    error = send(parrot, "responses", [*NEXT, {"type": "compaction_trigger"}]).json()["error"]
    assert error["param"] == "input[1]" and "cannot compact" in error["message"]


def test_an_update_in_the_conversation_changes_the_tools_and_the_effort(parrot):
    def offered(*items):
        rendered = prompt(parrot, "responses", [*items, *NEXT], tools=[responses_tool(WEATHER)])
        return rendered.partition("tools\n")[2].partition("<|im_end|>")[0].split()

    def update(**tools):
        return {"type": "configuration_update", "tools": tools}

    weather, edit = {"type": "function", "name": "weather"}, responses_tool(EDIT)
    found = {"type": "tool_search_output", "tools": [edit, responses_tool(WEATHER) | {"description": "New."}]}
    assert offered(found) == ["weather", "edit"]
    assert offered(update(add=[{"definition": edit}], remove=[weather])) == ["edit"]
    assert offered(update(replace=[])) == []
    assert offered(update(replace=[]), update(add=[{"reference": weather}])) == ["weather"]
    low = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    assert "effort=low" in prompt(parrot, "responses", [low, *NEXT], reasoning={"effort": "high"})


def test_anthropics_summaries_and_directives_are_followed(parrot):
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": messages_tool(EDIT)}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]
    history = [
        *user([{"type": "compaction", "content": "So far.", "encrypted_content": "NOISE"}]),
        {"role": "system", "content": "Gone.", "clear_at": "next_user_message"},
        *NEXT,
        {
            "role": "system",
            "content": changes,
            "clear_at": "next_user_message",
            "output_config": {"effort": "low"},
        },
    ]
    rendered = prompt(parrot, "messages", history, tools=[messages_tool(WEATHER)])
    assert rendered.startswith("<|im_start|>tools\nedit\n<|im_end|>\n<|im_start|>user\nSo far.<|im_end|>")
    assert (
        "weather can no longer be called" in rendered and "effort=low" in rendered and "Gone" not in rendered
    )


def test_a_chats_deferred_tool_is_shown_once_a_reference_names_it(parrot):
    history = turns("chat", [{"type": "tool_reference", "name": "edit"}], True)
    for deferred in (
        EDIT | {"defer_loading": True},
        {"function": EDIT["function"] | {"defer_loading": True}},
    ):
        assert prompt(parrot, "chat", NEXT, tools=[WEATHER, deferred]) == prompt(
            parrot, "chat", NEXT, tools=[WEATHER]
        )
        rendered = prompt(parrot, "chat", history, tools=[WEATHER, deferred])
        assert "tools\nweather\nedit\n" in rendered and "tool\nThe tool edit can now be called." in rendered


def test_a_chats_reply_has_one_prompt_in_every_servers_spelling(parrot):
    def rendered(result=None, **reply):
        result = result or {"role": "tool", "tool_call_id": "c"}
        return prompt(
            parrot, "chat", [*user("Hi"), {"role": "assistant", **reply}, result | {"content": "Done"}]
        )

    patch = {"name": "patch", "arguments": '{"input": "x"}'}
    calls = [{"id": "c", "function": patch}]
    expected = rendered(reasoning_content="Hm.", content="So.", tool_calls=calls)
    assert "<think>Hm.</think>So.<tool_call>" in expected
    for thought in (
        {"thinking": "Hm.", "content": "So."},
        {
            "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}, {"data": "NOISE"}],
            "content": ["So."],
        },
        {"content": [{"type": "thinking", "thinking": "Hm."}, text_part("So.")]},
        {"content": [{"type": "reasoning", "text": "Hm."}, text_part("So.")], "reasoning": "Hm."},
    ):
        assert rendered(**thought, tool_calls=calls) == expected
    assert rendered(reasoning="Hm.", content="So.", tool_calls=[None, *calls]) == expected
    custom = [{"id": "c", "type": "custom", "custom": {"name": "patch", "input": "x"}}]
    assert rendered(reasoning="Hm.", content="So.", tool_calls=custom) == expected
    assert (
        rendered({"role": "function", "name": "patch"}, reasoning="Hm.", content="So.", function_call=patch)
        == expected
    )
    others = [
        {"role": "user", "content": "See", "images": ["AAAA"]},
        {"role": "assistant", "audio": {"id": "a"}},
    ]
    assert all(NOTES[kind] in prompt(parrot, "chat", others + NEXT) for kind in ("image", "audio"))
