"""What `expertd bench` sends, and what it makes of servers that lack something."""

import json

import pytest

from expertd.engine.protocol.errors import UserError
from expertd.server.bench.notes import loops
from expertd.server.bench.prompts import source_code

TURNS = ("--turns", "turns.json", "--rounds", 2)


def ended(reason, tokens=None):
    return [{"choices": [{"finish_reason": reason}], "usage": tokens and {"completion_tokens": tokens}}]


def test_each_turn_extends_the_last_and_each_round_begins_anew(other_server, bench):
    server = other_server(word=lambda at: "\u2028")  # no end of a line in an event stream
    bench("--url", server.url, *TURNS)
    first, second, again, _ = (request["prompt"] for request in server.requests[-4:])
    assert second.startswith(first + "\u2028" * 24) and len(second) - len(first) == 100
    assert first[:10] != again[:10] and first[20:] != again[20:]
    assert {request["model"] for request in server.requests} == {"theirs"}


def test_token_ids_count_on_and_a_cut_reply_is_scaled(other_server, bench):
    server = other_server()
    assert "cut to 8 tokens" in bench("--url", server.url, *TURNS, "--token-ids", "--reply-tokens", 8)
    first, second, again, _ = (request["prompt"] for request in server.requests[-4:])
    assert first[4:] == list(range(1028, 1224)) == again[4:] and first[:4] != again[:4]
    assert second == [*first, *range(1224, 1224 + 8 + 76)]
    assert {request["max_tokens"] for request in server.requests} == {8}


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (ended("stop", 5), "after 5 of 32 tokens. It does not obey ignore_eos.*--reply-tokens"),
        (ended("stop"), "before its 32 tokens. It does not obey ignore_eos"),
        (ended("length", 5), "after 5 of 32 tokens. Its context or its limit on replies is too small"),
        ([], "Its stream broke off"),
        ([{"error": {"message": "out of memory"}}], "with the error 'out of memory'"),
    ],
)
def test_a_reply_that_ends_early_stops_the_race(other_server, bench, ending, message):
    with pytest.raises(UserError, match=f"ended a reply early.*{message}"):
        bench("--url", other_server(ending=ending).url, *TURNS)


@pytest.mark.parametrize(
    ("fault", "note"),
    [
        ({}, ""),
        ({"word": lambda at: " again and"}, "4 of its 4 replies loop"),
        ({"ending": ended("length")}, "does not count tokens"),
        (
            {
                "ending": [
                    *ended("length"),
                    {"usage": {"prompt_tokens": 200, "prompt_tokens_details": {"cached_tokens": 0}}},
                ]
            },
            "read 2 of 2 later prompts again",
        ),
    ],
)
def test_a_reason_to_doubt_the_times_gets_a_note(other_server, bench, fault, note):
    (run,) = json.loads(bench("--url", other_server(**fault).url, *TURNS, "--json"))["runs"]
    assert [note in each for each in run["notes"]] == [True] * bool(note)


def test_ordinary_code_is_no_loop():
    assert not any(loops(source_code(seed, 500)) for seed in range(20))


def test_one_of_several_models_must_be_chosen(other_server, bench):
    server = other_server(models=["one", "two"])
    with pytest.raises(UserError, match="choose one of 'one', 'two' with --model-name"):
        bench("--url", server.url, *TURNS)
    bench("--url", server.url, *TURNS, "--model-name", "two")
    assert {request["model"] for request in server.requests} == {"two"}
