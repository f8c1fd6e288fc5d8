"""llama-server's and vLLM's ways to steer a reply, and their flags."""

import pytest

from bench.harness.servers import serve
from bench.synthetic import IM_START
from expertd.server.sampling import sampler_order
from tests.chats import both_ways, chat, function, refusal, user
from tests.dialects import message, respond
from tests.parrot import drone, say, token

YES = 'root ::= "yes"'
START = [*user("Hi"), {"role": "assistant", "content": "So <think>"}]
HOT = {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1, "max_tokens": 24, "ignore_eos": True}
# After a letter the parrot finds all tokens alike, so these biases are its logits.
ABC = {"logit_bias": {str(ord(letter)): 50 - rank for rank, letter in enumerate("abc")}, **HOT}


def said(server, messages="Hi", stream=False, **fields):
    return chat(server, messages, stream, **fields).choices[0].message.content


@pytest.mark.parametrize(
    ("fields", "letters"),
    [
        ({}, "abc"),
        ({"xtc_probability": 1, "xtc_threshold": 0.2}, "bc"),
        ({"typical_p": 0.1}, "a"),
        ({"typical_p": 0.1, "samplers": "ty"}, "b"),
        ({"top_n_sigma": 0.05}, "a"),
        ({"mirostat": 1, "mirostat_tau": 0, "mirostat_eta": 0}, "a"),
        ({"mirostat": 2, "mirostat_tau": 0, "mirostat_eta": 0}, "a"),
        ({"min_p": 0.5}, "a"),
        ({"min_p": 0.5, "samplers": ["temperature", "min_p"]}, "ab"),
        ({"top_k": 1, "samplers": "t"}, "abc"),
        ({"temperature": 1, "dynatemp_range": 1, "dynatemp_exponent": 100}, "a"),
    ],
    ids=str,
)
def test_each_sampler_keeps_the_tokens_that_it_should(parrot, fields, letters):
    assert "".join(sorted(set(said(parrot, **ABC | fields)))) == letters


def test_adaptive_p_favours_the_token_nearest_its_target(parrot):
    assert said(parrot, **ABC | {"samplers": "ka", "top_k": 3, "adaptive_target": 0.1}).count("c") > 12


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"presence_penalty": 2, "repeat_last_n": 1}, "ababab"),
        ({"presence_penalty": 2, "repeat_last_n": 0}, "aaaaaa"),
        ({"dry_multiplier": 9, "dry_allowed_length": 3}, "aaaaba"),
        ({"dry_multiplier": 9, "dry_sequence_breakers": ["a"]}, "aaaaaa"),
        ({"dry_multiplier": 9, "dry_sequence_breakers": '["a"]', "dry_penalty_last_n": -1}, "aaaaaa"),
    ],
    ids=str,
)
def test_the_penalties_look_back_as_far_as_they_are_told(parrot, fields, expected):
    assert said(parrot, **ABC | {"temperature": 0, "max_tokens": 6} | fields) == expected


@pytest.mark.parametrize("given", ["kt", "top_k;temp", "top-k, temperature", ["TopK", "t", "top_k"]])
def test_an_order_of_samplers_has_several_spellings(given):
    assert sampler_order(given) == ("top_k", "temperature")


def test_a_grammar_binds_every_dialect(parrot):
    assert said(parrot, grammar=YES, **say("thought")) == "yes"
    assert respond(parrot, grammar=YES).output_text == "yes"
    assert message(parrot, grammar=YES).content[0].text == "yes"
    body = {"prompt": "Hi", "grammar": YES}
    assert parrot.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == "yes"


@both_ways
def test_a_stop_token_ends_the_reply_and_is_no_part_of_it(parrot, stream):
    reply = chat(parrot, stream=stream, stop_token_ids=[token(", wor")], logprobs=True, **say("greeting"))
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, reply.usage.completion_tokens) == (
        "Hello",
        "stop",
        2,
    )
    assert [entry.token for entry in choice.logprobs.content] == ["Hello"]


@both_ways
def test_a_stop_string_can_be_a_control_token(parrot, stream):
    opens = {"logit_bias": {str(IM_START): 50}, "temperature": 0, "max_tokens": 5}
    assert chat(parrot, stream=stream, **opens, stop="start").choices[0].finish_reason == "length"
    reply = chat(parrot, stream=stream, **opens, stop="<|im_start|>")
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 1)

    fields = {
        "tools": [function("weather", city={"type": "string"})],
        "stop": "<|im_end|>",
        **say("two_calls"),
    }
    assert chat(parrot, stream=stream, **fields).choices[0].finish_reason == "tool_calls"


@both_ways
def test_a_last_message_is_continued_only_when_that_is_asked(parrot, stream):
    def thinks(**fields):  # the parrot follows the prompt's last token
        return said(parrot, START, stream, temperature=0, max_tokens=2, **fields) == "Hm, hmm"

    assert thinks(continue_final_message=True, add_generation_prompt=False)
    assert thinks(continue_final_message="content")
    assert not thinks()
    assert message(parrot, START, stream, 2, temperature=0).content[0].text == "Hm, hmm"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"samplers": ["top_k", "best"]}, "samplers"),
        ({"mirostat": 3}, "mirostat"),
        ({"dry_sequence_breakers": ["x"] * 65}, "dry_sequence_breakers"),
        ({"dry_sequence_breakers": "["}, "dry_sequence_breakers"),
        ({"stop_token_ids": [999_999]}, "stop_token_ids"),
        ({"grammar": "root ::= nowhere"}, "grammar"),
        ({"grammar": "root ::= root"}, "grammar"),
        ({"grammar": YES, "tools": [function("f")]}, "grammar"),
        ({"grammar": YES, "ignore_eos": True}, "ignore_eos"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
    ],
    ids=str,
)
def test_a_bad_field_is_named(parrot, fields, param):
    assert refusal(parrot, **fields)["param"] == param


def test_the_flags_are_defaults_that_a_request_beats(parrot_model):
    flags = [
        "--prefill-assistant",
        "--no-cache-prompt",
        "--grammar",
        "root ::= [^z]*",
        "--samplers",
        "dry;temp",
    ]
    flags += ["--dry-multiplier", "9", "--dry-sequence-breaker", "b", "--max-logprob-entries", "100"]
    with serve(parrot_model, "--device", "cpu", "-t", "1", "-c", "256", *flags) as server:
        assert said(server, START, temperature=0, max_tokens=2) == "Hm, hmm"
        assert said(server, START, temperature=0, max_tokens=2, continue_final_message=False) != "Hm, hmm"
        assert said(server, **drone("z"), max_tokens=1) != "z"
        assert said(server, **drone("z"), max_tokens=1, grammar='root ::= "z"') == "z"
        greedy = ABC | {"temperature": 0, "max_tokens": 4, "ignore_eos": False}
        assert (said(server, **greedy), said(server, **greedy, dry_multiplier=0)) == ("aaab", "aaaa")
        replies = [chat(server, max_tokens=1, cache_prompt=each) for each in (None, True)]
        assert [reply.timings["cache_n"] > 0 for reply in replies] == [False, True]

        scored = {"logprobs": True, "top_logprobs": 4, "n": 2, "dry_multiplier": 0, **drone()}
        assert "--max-logprob-entries" in refusal(server, max_tokens=11, **scored)["message"]
        assert said(server, **scored) == said(server, max_tokens=10, **scored) == "a" * 10
        assert said(server, stream=True, max_tokens=11, **scored) == "a" * 11
