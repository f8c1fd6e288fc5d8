"""Speculative decoding through the server. The parrot drafts for itself, so its scripts are foreseen."""

import argparse
import json

import pytest

from bench.harness.servers import serve, wait_until
from expertd.engine.protocol.config import DraftConfig
from expertd.engine.protocol.errors import UserError
from expertd.server.engine_config import engine_config
from expertd.server.settings.flags import add_flags
from expertd.server.settings.sources import load_settings
from tests.engine.heads import write_head
from tests.parrot import drone, say, write_parrot

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    parrot = write_parrot(tmp_path_factory.mktemp("parrot"))
    flags = ("-md", parrot, "--draft-max", 8, "--spec-fixed")
    with serve(parrot, "--device", "cpu", "-t", 1, "-c", 1024, *flags) as server:
        yield server


def chat(server, **fields):
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40} | fields
    reply = server.http.post("/v1/chat/completions", json=request).raise_for_status().json()
    return reply["choices"][0], reply["timings"]


def test_an_end_token_inside_a_draft_ends_the_reply_and_is_counted(server):
    chat(server, **say("greeting"))
    before = server.metrics()
    choice, timings = chat(server, **say("greeting"))
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Hello, world.", "stop")
    assert (timings["predicted_n"], timings["draft_n"], timings["draft_n_accepted"]) == (4, 8, 2)
    after = server.metrics()
    for name, gain in [("draft", 8), ("accepted", 2)]:
        total = f"expertd_spec_decode_num_{name}_tokens_total"
        assert after[total] - before[total] == gain
    assert after["expertd_draft_length"] == 8
    assert 0 < after["expertd_draft_acceptance_ratio"] < 1
    assert after['expertd_draft_step_seconds{streams="1",tokens="9"}'] > 0


def test_a_stop_string_inside_a_draft_cuts_the_reply(server):
    choice, _ = chat(server, **say("stops"), stop="Nd")
    assert (choice["message"]["content"], choice["finish_reason"]) == ("one E", "stop")


def test_tool_calls_are_drafted(server):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    choice, timings = chat(server, **say("two_calls"), tools=tools)
    cities = [json.loads(call["function"]["arguments"])["city"] for call in choice["message"]["tool_calls"]]
    assert (cities, timings["draft_n_accepted"]) == (["Lisbon", "Porto"], 5)


def test_a_grammar_overrules_a_draft(server):
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": "no greeting"}}}
    choice, timings = chat(server, **say("greeting"), response_format=form, max_tokens=200)
    assert json.loads(choice["message"]["content"]) == "no greeting"
    assert timings["draft_n"] > timings["draft_n_accepted"]


def drafts_for(*flags):
    add_flags(parser := argparse.ArgumentParser())
    return engine_config(load_settings(parser.parse_args(list(map(str, flags)))), ()).drafts


def test_llama_servers_flags_carry_over(synthetic):
    model = synthetic("tiny")
    default = DraftConfig(("draft-mtp", "ngram-simple"), optional=True)
    assert drafts_for() == drafts_for("--spec-type", "auto") == default
    assert drafts_for("--spec-type", "none") is None
    old = drafts_for("-md", model, "--draft-max", 16, "--draft-min", 2, "--draft-p-min", 0.5, "-ngld", 99)
    assert old == DraftConfig(("draft-simple",), (model,), n_max=16, n_min=2, p_min=0.5, n_gpu_layers=99)
    new = drafts_for("--spec-type", "Draft-MTP,ngram-mod", "--spec-ngram-mod-n-match", 20)
    assert new == DraftConfig(("draft-mtp", "ngram-mod"), ngram_size=20)


@pytest.mark.parametrize(
    ("types", "fix"),
    [
        ("draft-simple", "-md"),
        ("draft-simple,draft-mtp", "keep one"),
        ("draft-eagle3", "-md"),
        ("eagle", "ngram-simple"),
    ],
)
def test_types_that_cannot_work_name_a_fix(types, fix):
    with pytest.raises(UserError, match=fix):
        drafts_for("--spec-type", types)


@pytest.mark.parametrize("arch", ["eagle3", "dflash"])
def test_a_heads_file_tells_its_type(tmp_path, arch):
    assert drafts_for("-md", write_head(tmp_path, arch)).types == (f"draft-{arch}",)


def test_a_server_drafts_from_repeats_by_default(synthetic):
    request = {"prompt": "." + "z" * 12 + "0123456789" * 8 + "z" * 6, "max_tokens": 12, **drone("z")}
    with serve(synthetic("tiny"), "--device", "cpu", "-t", 1, "-c", 1024) as server:
        reply = server.http.post("/v1/completions", json=request).json()
        assert "Drafts come from n-grams;" in server.log()
    assert reply["choices"][0]["text"] == "z" * 12
    assert reply["timings"]["draft_n"] > 0


def test_the_counts_of_drafts_outlast_a_restart(server):
    chat(server, **say("greeting"))
    before = server.metrics()
    next(server.engines()).kill()
    wait_until(lambda: server.metrics()["expertd_engine_restarts_total"] and server.healthy())
    _, timings = chat(server, **say("greeting"))
    for name, field in [("draft", "draft_n"), ("accepted", "draft_n_accepted")]:
        total = f"expertd_spec_decode_num_{name}_tokens_total"
        assert server.metrics()[total] == before[total] + timings[field] > timings[field]
