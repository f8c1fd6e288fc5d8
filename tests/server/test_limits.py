import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.harness.servers import serve, wait_until
from expertd.engine.protocol.config import MIB
from expertd.server.api.core.exceptions import Overloaded
from expertd.server.api.core.requests.body_reader import (
    LARGEST_BODIES_AT_ONCE,
    SMALL_BYTES,
    BodyReader,
    ValueCounter,
)
from expertd.server.limits import Limits
from tests.chats import function, user
from tests.tools import engines, paused

CHAT = "/v1/chat/completions"
LIMITS = {
    "max-body-mib": 1,
    "max-json-depth": 10,
    "max-json-values": 200,
    "max-messages": 3,
    "max-tools": 2,
    "max-stops": 2,
    "max-stop-chars": 5,
    "max-choices": 2,
    "max-schema-chars": 300,
    "max-prompt-chars": 400,
    "max-queue": 1,
    "client-seconds": 2,
}
ENDLESS = {"prompt": "a", "stream": True, "ignore_eos": True, "logprobs": 20}


@pytest.fixture(scope="module")
def strict(synthetic):
    flags = [f"--{name}={value}" for name, value in LIMITS.items()]
    with serve(synthetic("tiny-dense"), "--device", "cpu", "-t", "1", "-np", "1", *flags) as server:
        yield server


def body(**fields):
    return {"messages": user("Hi"), "max_tokens": 1, **fields}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def head(length, path=CHAT):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def connect(server, data):
    client = socket.socket()
    client.settimeout(60)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", httpx.URL(server.url).port))
    client.sendall(data)
    return client


def in_engine(server):
    metrics = server.metrics()
    return metrics["expertd_num_requests_running"] + metrics["expertd_num_requests_waiting"]


@pytest.mark.parametrize(
    ("flag", "fields"),
    [
        ("max-json-depth", lambda most: {"metadata": nested(most - 1)}),
        ("max-json-values", lambda most: {"metadata": [0] * (most - 7)}),
        ("max-messages", lambda most: {"messages": user("Hi") * most}),
        ("max-tools", lambda most: {"tools": [function(f"f{i}") for i in range(most)]}),
        ("max-stops", lambda most: {"stop": ["x"] * most}),
        ("max-stop-chars", lambda most: {"stop": "x" * most}),
        ("max-choices", lambda most: {"n": most}),
        ("max-schema-chars", lambda most: {"json_schema": {"description": "x" * (most - 12)}}),
        ("max-prompt-chars", lambda most: {"messages": user("x" * (most - 19))}),
    ],
)
def test_a_limit_is_served_and_one_more_is_refused_with_its_flag(strict, flag, fields):
    strict.http.post(CHAT, json=body(**fields(LIMITS[flag]))).raise_for_status()
    response = strict.http.post(CHAT, json=body(**fields(LIMITS[flag] + 1)))
    assert response.status_code == 400
    assert response.json()["error"]["message"].endswith(f"the limit is {LIMITS[flag]} (--{flag}).")


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("size", "status"), [(MIB, 200), (MIB + 1, 413)])
def test_the_size_of_a_body(strict, size, status, chunked):
    content = json.dumps(body()).encode().ljust(size)
    response = strict.http.post(CHAT, content=iter([content]) if chunked else content)
    assert (response.status_code, "--max-body-mib" in response.text) == (status, status == 413)


@pytest.mark.parametrize(
    ("path", "field"),
    [("/v1/responses", "input"), ("/v1/messages", "messages"), ("/v1/messages/count_tokens", "messages")],
)
def test_the_other_dialects_have_the_same_limits(strict, path, field):
    for flag, messages in [("max-messages", user("Hi") * 4), ("max-prompt-chars", user("x" * 500))]:
        response = strict.http.post(path, json={"model": "any", "max_tokens": 1, field: messages})
        assert (response.status_code, f"--{flag}" in response.json()["error"]["message"]) == (400, True)
    assert strict.http.post(path, content=b" " * (MIB + 1)).status_code == 413


def test_an_admin_route_takes_only_a_small_body(strict):
    assert strict.admin.patch("/admin/cache", content=b"{}".ljust(MIB)).status_code == 413


def test_a_body_declared_too_large_is_refused_before_it_is_sent(strict):
    with connect(strict, head(10**12)) as client:
        assert client.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(("requests", "n"), [(2, 1), (1, 2)])
def test_a_full_queue_gives_429_until_a_place_is_free(strict, requests, n):
    body_of_n, refusals = ENDLESS | {"n": n}, 'expertd_request_errors_total{kind="overloaded"}'
    before = strict.metrics()[refusals]
    with paused(engines(strict)[0].pid), ExitStack() as stack:
        for _ in range(requests):
            stack.enter_context(
                strict.http.stream("POST", "/v1/completions", json=body_of_n)
            ).raise_for_status()
        refused = strict.http.post(CHAT, json=body())
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "server_overloaded")
        assert int(refused.headers["retry-after"]) > 0
        assert strict.healthy()
    wait_until(lambda: not in_engine(strict))
    assert strict.http.post(CHAT, json=body()).status_code == 200
    assert strict.metrics()[refusals] == before + 1


def test_large_bodies_share_a_budget_that_small_ones_do_not_need():
    bodies = BodyReader(Limits(max_body_mib=1))
    with ExitStack() as stack:
        for _ in range(LARGEST_BODIES_AT_ONCE):
            stack.enter_context(bodies.room())(MIB)
        with bodies.room() as hold:
            hold(SMALL_BYTES)
            with pytest.raises(Overloaded):
                hold(1)
    with bodies.room() as hold:
        hold(MIB)


LONG = "x" * 400
GROWING = {  # small requests, each of which holds between a half and the whole of 2 MiB
    "a query for each document": ("tiny-reranker", "/v1/rerank", {"query": LONG, "documents": ["a"] * 200}),
    "a vector for each input": ("tiny-embedder", "/v1/embeddings", {"input": ["a"] * 1200}),
    "a prompt for each choice": ("tiny-dense", "/v1/completions", {"prompt": LONG, "n": 60, "max_tokens": 1}),
}


@pytest.mark.parametrize(("shape", "path", "fields"), GROWING.values(), ids=GROWING)
def test_what_requests_hold_is_bounded_alone_and_in_sum(synthetic, shape, path, fields):
    def scaled(factor):
        lists = {
            name: each[:1] * int(len(each) * factor) for name, each in fields.items() if type(each) is list
        }
        return fields | (lists or {"n": max(1, int(fields["n"] * factor))})

    flags = ["--device", "cpu", "-t", 1, "--max-queue-mib", 2, "--max-inputs", 5000]
    with (
        serve(synthetic(shape), *flags, *["--reranking"] * ("query" in fields)) as server,
        ThreadPoolExecutor() as pool,
    ):
        for content in (scaled(2), fields | {"user": "x" * 2 * MIB}):
            refused = server.http.post(path, json=content)
            assert (refused.status_code, "2 MiB (--max-queue-mib)" in refused.text) == (400, True)
        with paused(engines(server)[0].pid):
            first = pool.submit(server.http.post, path, json=fields)
            waiting = wait_until(lambda: in_engine(server))
            refused = server.http.post(path, json=fields)
            assert (refused.status_code, "2 MiB (--max-queue-mib)" in refused.text) == (429, True)
            small = pool.submit(server.http.post, path, json=scaled(0.01))
            wait_until(lambda: in_engine(server) > waiting)
        assert first.result().is_success and small.result().is_success
        wait_until(lambda: server.http.post(path, json=fields).is_success)


def test_a_client_that_stops_reading_loses_its_slot(strict):
    content, ended = json.dumps(ENDLESS).encode(), 'expertd_request_errors_total{kind="disconnected"}'
    before = strict.metrics()[ended]
    with connect(strict, head(len(content), "/v1/completions") + content):
        wait_until(lambda: strict.metrics()[ended] == before + 1, 60)
        assert strict.http.post(CHAT, json=body()).status_code == 200


def test_a_client_that_stops_sending_is_dropped(strict):
    for client in [connect(strict, data) for data in (b"", head(10)[:20], head(10) + b"{")]:
        with client, suppress(ConnectionResetError):
            assert client.recv(1) == b""
    assert "Traceback" not in strict.log()


_TEXT = st.text('a",[{\\é')
_JSON = st.recursive(st.none() | _TEXT, lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner))


def values(item):
    """An empty list or object counts twice."""
    if not isinstance(item, list | dict):
        return 1
    return 1 + max(1, sum(map(values, item.values() if isinstance(item, dict) else item)))


@given(_JSON, st.integers(1, 9))
def test_values_are_counted_wherever_the_chunks_are_cut(item, size):
    data, counter = json.dumps(item, ensure_ascii=False).encode(), ValueCounter()
    for start in range(0, len(data), size):
        counter.add(data[start : start + size])
    assert counter.values == values(item)
