"""previous_response_id and item_reference."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from bench.harness.servers import serve, wait_until
from expertd.engine.protocol.errors import EngineUnavailable
from expertd.engine.protocol.text import BadInput
from expertd.server.api.openai.responses.request import ResponsesRequest
from expertd.server.api.openai.responses.session import StoreSession
from expertd.server.api.openai.responses.store import ResponseStore
from expertd.server.limits import Limits
from tests.chats import both_ways, user
from tests.dialects import named_events, refused_response, respond
from tests.parrot import drone, say
from tests.server.api.test_responses import WEATHER, prompt


@both_ways
def test_each_way_to_name_the_past_gives_the_same_prompt(parrot, stream):
    first = respond(
        parrot, "Rain?", stream, instructions="Once.", tools=[WEATHER], **say("thought_text_call")
    )
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Sun"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    chained = respond(parrot, [result], stream, previous_response_id=first.id, **say("greeting"))
    referring = respond(parrot, [*user("Rain?"), *references, result], stream, **say("greeting"))
    assert (first.store, chained.previous_response_id) == (True, first.id)

    items = [item.to_dict() for item in (*first.output, *chained.output)]
    whole = prompt(parrot, [*user("Rain?"), *items[:3], result, items[3], *user("Bye")])
    assert all(words in whole for words in ("<think>Rain?", "Looking.", "Faro", "Sun", "Hello, world."))
    assert prompt(parrot, "Bye", previous_response_id=chained.id) == whole
    assert prompt(parrot, "Bye", previous_response_id=referring.id) == whole


def test_what_was_not_stored_is_not_found(parrot):
    unstored, stored = (respond(parrot, store=store, **say("greeting")) for store in (False, True))
    assert unstored.store is False
    for id in (unstored.id, stored.output[0].id):
        error = refused_response(parrot, previous_response_id=id)
        assert (error["param"], error["code"]) == ("previous_response_id", "previous_response_not_found")
    for id in (unstored.output[0].id, stored.id):
        error = refused_response(parrot, [{"id": id}])
        assert error["param"] == "input" and "store set to false" in error["message"]


def test_a_reply_that_its_client_stopped_can_be_referred_to(parrot):
    body = {"input": "Hi", "stream": True, **drone()}
    with parrot.http.stream("POST", "/v1/responses", json=body) as response:
        id = next(event["item_id"] for event in named_events(response) if "delta" in event)
    later = {"input": [*user("Hi"), {"id": id}, *user("Stop")], "max_output_tokens": 1}
    wait_until(lambda: parrot.http.post("/v1/responses", json=later).status_code == 200)


def test_a_key_finds_and_deletes_only_its_own_and_a_restart_loses_none(parrot_model, tmp_path):
    def post(key, **fields):
        body = {"input": "Hi", **say("greeting"), **fields}
        return server.http.post("/v1/responses", json=body, headers={"X-Api-Key": key})

    def delete(key):
        return server.http.delete(f"/v1/responses/{first['id']}", headers={"X-Api-Key": key})

    flags = ("--device", "cpu", "-t", "1", "-c", "256", "--state-dir", tmp_path)
    with serve(parrot_model, *flags, "--api-key", "key-one,key-two") as server:
        post("key-one", input="Unsaid", store=False).raise_for_status()
        first = post("key-one", input="Private").json()
    stored = (file := tmp_path / "responses.sqlite").read_bytes()
    assert file.stat().st_mode & 0o777 == 0o600 and b"Private" in stored
    digest = hashlib.sha256(b"key-one")
    assert not any(
        each in stored
        for each in (b"Unsaid", b"key-one", digest.digest()[:8], digest.hexdigest()[:8].encode())
    )

    with serve(parrot_model, *flags, "--api-key", "key-two,key-one") as server:
        pasts = ({"previous_response_id": first["id"]}, {"input": [{"id": first["output"][0]["id"]}]})
        for past in pasts:
            assert [post(key, **past).status_code for key in ("key-one", "key-two")] == [200, 400]
        assert delete("key-two").status_code == 404
        assert delete("key-one").json() == {"id": first["id"], "object": "response", "deleted": True}
        assert [post("key-one", **past).status_code for past in pasts] == [400, 400]
        assert b"Private" not in file.read_bytes()


@pytest.fixture
def opened(tmp_path):
    with ExitStack() as stack:

        def opened(budget=1 << 20, seconds=3600):
            return stack.enter_context(closing(ResponseStore(tmp_path / "state/file", budget, seconds)))

        yield opened


def test_the_largest_owner_loses_what_it_used_least_recently(opened, tmp_path):
    store, data = opened(480_000), bytes(100_000)
    store.put("small", "a", {"a": data})
    for id in "bcdefg":
        store.put("large", id, {id: data})
        store.renew("large", ["b"])
    store.put("large", "too large", {"too large": bytes(480_000)})
    assert store.get("small", "a")
    assert [id for id in (*"abcdefg", "too large") if store.get("large", id)] == ["b", "f", "g"]
    assert (tmp_path / "state/file").stat().st_size <= 480_000


def test_a_conversation_is_deleted_once_none_of_it_has_been_used_for_long(opened, tmp_path, monkeypatch):
    def turn(id, previous, at):
        clock.time = lambda: at
        session = StoreSession(store, "", Limits())
        ResponsesRequest(input=f"Text of {id}", previous_response_id=previous).with_past(session)
        session.keep(id, [])
        assert store.get("", id)

    monkeypatch.setattr("expertd.server.api.openai.responses.database.time", clock := SimpleNamespace())
    store = opened(seconds=100)
    for id, previous, at in [("resp_0", None, 0), ("resp_1", None, 0), ("resp_2", "resp_1", 90)]:
        turn(id, previous, at)
    clock.time = lambda: 150
    store.trim()
    assert [id for id in ("resp_0", "resp_1", "resp_2") if store.get("", id)] == ["resp_1", "resp_2"]
    assert b"Text of resp_0" not in (tmp_path / "state/file").read_bytes()


def test_a_file_that_cannot_be_used_is_left_alone_and_ram_takes_its_place(opened, tmp_path, caplog):
    (tmp_path / "state").mkdir()
    with closing(sqlite3.connect(file := tmp_path / "state/file")) as db:
        db.execute("PRAGMA user_version = 2")
    newer, store = file.read_bytes(), opened()
    for id in "ab":
        store.put("", id, {id: b"kept"})
    assert (store.get("", "a"), store.delete("", "a"), store.get("", "a")) == (b"kept", True, None)
    assert file.read_bytes() == newer and caplog.text.count("needs a newer expertd") == 1
    with pytest.raises(EngineUnavailable):
        store.delete("", "perhaps in the file")


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_file_that_is_deleted_or_damaged_starts_anew(opened, tmp_path, is_damaged):
    (store := opened()).put("", "a", {"a": b"old"})
    assert store.get("", "a")
    shutil.rmtree(folder := tmp_path / "state")
    if is_damaged:
        folder.mkdir()
        (folder / "file").write_text("no database" * 100)
    assert store.get("", "a") is None
    store.put("", "b", {"b": b"new"})
    assert store.get("", "b") == opened().get("", "b") == b"new"
    assert len(list(folder.glob("file.damaged-*"))) == is_damaged


def test_a_server_with_no_store_keeps_nothing_and_says_so():
    session = StoreSession(None, "", Limits())
    session.expect(None, user("Hi"))
    session.keep("resp_1", [])
    assert not session.stores
    with pytest.raises(BadInput, match="--response-store-mib"):
        session.recall("resp_1")


def test_references_cannot_make_a_request_larger_than_a_body_may_be(opened):
    (store := opened()).put("", "resp_1", {"msg_1": json.dumps("x" * 600_000).encode()})
    session = StoreSession(store, "", Limits(max_body_mib=1))
    session.item("msg_1")
    with pytest.raises(BadInput, match="--max-body-mib"):
        session.item("msg_1")
