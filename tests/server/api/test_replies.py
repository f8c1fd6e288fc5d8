"""What comes back, whole and streamed."""

import json
import math
from importlib.metadata import version

import pytest

from tests.chats import both_ways, calls, chat, chunks, function, user
from tests.parrot import CONTEXT, SCRIPTS, drone, say

WEATHER = function("weather", city={"type": "string"})


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


@both_ways
def test_a_plain_reply(parrot, stream):
    reply = chat(parrot, "Hi", stream, **say("greeting"))
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "Hello, world.")
    assert (choice.finish_reason, choice.logprobs, choice.message.tool_calls) == ("stop", None, None)
    assert reply.model == "birds/parrot"
    # "user\nHi", "\n" and "assistant\n" between three special tokens; three pieces and the end of the turn.
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (21, 4, 25)


@both_ways
@pytest.mark.parametrize("name", ["max_completion_tokens", "max_tokens", "n_predict"])
def test_the_token_limit(parrot, stream, name):
    reply = chat(parrot, "Hi", stream, **drone(), **{name: 5})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("aaaaa", "length")
    assert reply.usage.completion_tokens == 5


@pytest.mark.parametrize("limit", [65535, -1, None])
def test_a_limit_beyond_the_context_is_clamped_to_the_room_left(tiny, limit):
    reply = chat(tiny, "x" * 995, max_tokens=limit, temperature=0)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (1024, "length")


def test_usage_comes_in_one_last_chunk_and_only_when_asked(parrot):
    assert all(chunk.usage is None and chunk.choices for chunk in chunks(parrot, "Usage?", **say("greeting")))
    *others, last = chunks(parrot, "Usage?", **say("greeting"), stream_options={"include_usage": True})
    assert all(chunk.usage is None and chunk.choices for chunk in others)
    assert last.choices == []
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1
    assert {chunk.id for chunk in others} == {last.id}


def test_timings_come_with_a_reply_and_with_a_streams_last_chunk(parrot):
    reply = chat(parrot, "Timings?", **say("greeting"))
    last = chunks(parrot, "Timings?", **say("greeting"))[-1]
    for timings in (reply.timings, last.timings):
        assert timings["cache_n"] + timings["prompt_n"] == reply.usage.prompt_tokens
        assert timings["predicted_n"] == 4
        assert timings["predicted_per_token_ms"] == pytest.approx(timings["predicted_ms"] / 3)
        assert timings["prompt_per_second"] == pytest.approx(1e3 * timings["prompt_n"] / timings["prompt_ms"])


def test_timings_hold_the_cache_figures_of_this_request(tiny):
    chat(tiny, "Another request", max_tokens=40, ignore_eos=True)
    before = tiny.metrics()
    figures = chat(tiny, "This one", max_tokens=40, ignore_eos=True).timings["moe_cache"]
    grown = {name: value - before.get(name, 0) for name, value in tiny.metrics().items()}
    cpu, uploaded = (grown[f'expertd_cache_misses_total{{handled="{by}"}}'] for by in ("cpu", "upload"))
    assert figures["hits"] == grown["expertd_cache_hits_total"] > 0
    assert (figures["misses"], figures["cpu_misses"]) == (cpu + uploaded, cpu)
    assert figures["decode_upload_bytes"] == grown['expertd_upload_bytes_total{phase="decode"}']
    assert figures["cpu_share"] == pytest.approx(0.5, abs=0.05)


@both_ways
def test_characters_split_across_tokens_arrive_whole(parrot, stream):
    assert chat(parrot, "Hi", stream, **say("unicode")).choices[0].message.content == "hi 🎉 日本\u2028!"


@both_ways
@pytest.mark.parametrize(
    ("stop", "text"),
    [("END", "one ENd two "), (["three!", "never"], "one ENd two END three"), (["", "two", "Nd t"], "one E")],
)
def test_no_part_of_a_stop_string_leaks_and_a_near_match_is_sent_once(parrot, stream, stop, text):
    (choice,) = chat(parrot, "Hi", stream, **say("stops"), stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (text, "stop")


def test_a_stop_string_stops_the_engine_and_tokens_past_it_are_not_counted(parrot):
    reply = chat(parrot, **drone(), stop="aaa")
    assert reply.usage.completion_tokens == 3
    assert reply.timings["predicted_n"] < CONTEXT / 2


@both_ways
def test_reasoning_is_kept_apart_under_both_names(parrot, stream):
    message = chat(parrot, "Hi", stream, **say("thought")).choices[0].message
    assert (message.reasoning, message.reasoning_content) == ("Let me see.", "Let me see.")
    assert message.content == "It is four."


def test_a_reasoning_budget_ends_the_thinking(parrot):
    message = chat(parrot, **say("pondering"), reasoning_budget_tokens=2, max_tokens=12).choices[0].message
    assert message.reasoning.startswith("Hm") and "at last" not in message.reasoning
    assert message.content


@both_ways
def test_a_schema_constrains_only_what_follows_the_thinking(parrot, stream):
    fields = say("thought_then_json")
    fields["logit_bias"] |= {str(ord("4")): 40}
    reply = chat(parrot, "Hi", stream, **fields, response_format=schema_format({"const": 4}), max_tokens=50)
    assert reply.choices[0].message.reasoning_content == "No JSON here."
    assert json.loads(reply.choices[0].message.content) == 4


def test_json_object_gives_an_object(tiny):
    bias = {str(ord("{")): 90, str(ord("}")): 100}
    reply = chat(tiny, response_format={"type": "json_object"}, logit_bias=bias, max_tokens=50)
    assert json.loads(reply.choices[0].message.content) == {}


@both_ways
def test_two_tool_calls(parrot, stream):
    (choice,) = chat(parrot, "Hi", stream, **say("two_calls"), tools=[WEATHER]).choices
    assert calls(choice) == [("weather", {"city": "Lisbon"}), ("weather", {"city": "Porto"})]
    assert choice.finish_reason == "tool_calls"
    assert not choice.message.content
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_streamed_calls_have_an_index_on_every_delta_and_their_id_and_name_once(parrot):
    streamed = chunks(parrot, **say("two_calls"), tools=[WEATHER])
    deltas = [call for chunk in streamed for call in chunk.choices[0].delta.tool_calls or []]
    assert {delta.index for delta in deltas} == {0, 1}
    assert all(isinstance(delta.function.arguments, str) for delta in deltas)
    for index in (0, 1):
        first, *others = [delta for delta in deltas if delta.index == index]
        assert first.id and (first.type, first.function.name) == ("function", "weather")
        assert all(delta.id is None and delta.function.name is None for delta in others)


def test_parallel_calls_can_be_turned_off(parrot):
    fields = say("two_calls") | {"tools": [WEATHER], "parallel_tool_calls": False, "max_tokens": 50}
    assert calls(chat(parrot, **fields).choices[0]) == [("weather", {"city": "Lisbon"})]


def test_tool_choice_none_gives_no_call(parrot):
    (choice,) = chat(parrot, **say("two_calls"), tools=[WEATHER], tool_choice="none").choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


@both_ways
def test_a_limit_inside_a_tool_call_is_reported_as_length(parrot, stream):
    (choice,) = chat(parrot, "Hi", stream, **say("two_calls"), tools=[WEATHER], max_tokens=2).choices
    assert choice.finish_reason == "length"


@both_ways
def test_whitespace_in_an_argument_is_kept_exactly(parrot, stream):
    reply = chat(parrot, "Hi", stream, **say("edit"), tools=[function("edit", old={"type": "string"})])
    assert calls(reply.choices[0]) == [("edit", {"old": "\n    x = 1\n\t "})]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": r"^(?!\.)[\w./-]+\b$"},
        {"type": "string", "format": "uri", "maxLength": 100_000},
        {"type": ["integer", "null"], "minimum": 0, "maximum": 18446744073709552000},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1.7976931348623157e308},
        {"anyOf": [{"type": "string"}, {"not": {}}], "default": None},
        {"type": "array"},
        {"type": "object", "propertyNames": {"pattern": "^x"}, "additionalProperties": {}},
        {"$ref": "#/$defs/Missing"},
        {"description": "Anything at all"},
        True,
    ],
    ids=str,
)
def test_tool_schemas_as_agents_write_them_are_accepted(parrot, schema):
    bare = {"type": "function", "function": {"name": "mcp__clock.now", "description": None, "parameters": {}}}
    reply = chat(parrot, **say("two_calls"), tools=[function("odd", value=schema), bare, WEATHER])
    assert calls(reply.choices[0])[0] == ("weather", {"city": "Lisbon"})


@both_ways
def test_seeded_choices_differ_from_each_other_and_can_be_repeated(parrot, stream):
    def texts(seed):
        letters = {str(letter): 50 for letter in b"abcdefgh"}
        reply = chat(parrot, "Hi", stream, n=3, seed=seed, logit_bias=letters, temperature=1, max_tokens=16)
        assert [choice.index for choice in reply.choices] == [0, 1, 2]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (21, 48)
        return [choice.message.content for choice in reply.choices]

    first = texts(2**40)
    assert len(set(first)) == 3
    assert texts(2**40) == first
    assert texts(7) != first


@both_ways
def test_logprobs_cover_the_text_token_by_token(parrot, stream):
    (choice,) = chat(parrot, "Hi", stream, **say("unicode"), logprobs=True).choices
    assert [bytes(entry.bytes) for entry in choice.logprobs.content] == SCRIPTS["unicode"]
    # The bias that starts the script is not in them.
    assert [round(math.exp(entry.logprob), 1) for entry in choice.logprobs.content] == [0, 1, 1, 1]
    assert all(entry.top_logprobs == [] for entry in choice.logprobs.content)


def test_top_logprobs_are_ranked_and_greedy_takes_the_first(tiny):
    (choice,) = chat(tiny, logprobs=True, top_logprobs=20, temperature=0, max_tokens=4).choices
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    for entry in choice.logprobs.content:
        ranked = [rival.logprob for rival in entry.top_logprobs]
        assert len(ranked) == 20 and ranked == sorted(ranked, reverse=True)
        assert 0 < sum(map(math.exp, ranked)) <= 1.001
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, pytest.approx(ranked[0]))


@pytest.mark.parametrize(
    "narrow", [{"top_k": 1}, {"top_p": 0.01}, {"min_p": 0.99}, {"temperature": 0}], ids=str
)
def test_each_filter_can_leave_only_the_likeliest_token(parrot, narrow):
    fields = {"logit_bias": {"97": 50.5, "98": 50}, "temperature": 1, "seed": 1, "max_tokens": 30}
    assert set(chat(parrot, **fields).choices[0].message.content) == {"a", "b"}
    assert set(chat(parrot, **fields | narrow).choices[0].message.content) == {"a"}


@pytest.mark.parametrize(
    "penalty",
    [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repeat_penalty": 1.5}, {"repetition_penalty": 1.5}],
    ids=str,
)
def test_each_penalty_stops_a_repeat(parrot, penalty):
    fields = {"logit_bias": {str(ord("X")): 51, str(ord("Y")): 50}, "temperature": 0, "max_tokens": 2}
    assert chat(parrot, **fields, **penalty).choices[0].message.content == "XY"


def test_ignore_eos_runs_to_the_limit(parrot):
    (choice,) = chat(parrot, **say("greeting"), ignore_eos=True, max_tokens=6).choices
    assert (choice.message.content, choice.finish_reason) == ("Hello, world." * 2, "length")


def test_a_title_request_between_two_turns_leaves_the_conversation_cached(tiny):
    opening = user("Tell me about the sea. " * 8)
    first = chat(tiny, opening, max_tokens=4, temperature=0)
    chat(tiny, [{"role": "system", "content": "Write a title."}, *user("The sea")], max_tokens=4)
    second = chat(tiny, [*opening, first.choices[0].message.to_dict(), *user("More")], max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@both_ways
def test_usage_counts_the_thought_and_a_reply_names_the_servers_version(parrot, stream):
    thought, plain = (chat(parrot, stream=stream, **say(script)) for script in ("thought", "greeting"))
    assert [each.usage.completion_tokens_details.reasoning_tokens for each in (thought, plain)] == [3, 0]
    assert plain.system_fingerprint == f"expertd-{version('expertd')}"
