"""Requests that wait, overlap, lose their client or lose their engine."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import psutil
import pytest
from fastapi.testclient import TestClient
from openai.types.chat import ChatCompletionChunk

from bench.harness.servers import serve, wait_until
from expertd.engine.client.state import State
from expertd.server.app import create_app
from expertd.server.keys.keyring import Keyring, Keys
from expertd.server.middleware.auth import ClosedRoutes
from expertd.server.middleware.origins import Origins
from expertd.server.router.router import ModelRouter
from expertd.server.settings.schema import Settings
from tests.chats import both_ways, chat, refusal, user
from tests.parrot import drone, say

RUNNING, WAITING = "expertd_num_requests_running", "expertd_num_requests_waiting"
PROMPT_TOKENS, GENERATED = "expertd_prompt_tokens_total", "expertd_generation_tokens_total"
QUERIES, HITS = "expertd_prefix_cache_queries_total", "expertd_prefix_cache_hits_total"
DISCONNECTS = 'expertd_request_errors_total{kind="disconnected"}'
STOPS = 'expertd_request_success_total{finished_reason="stop"}'
LENGTHS = 'expertd_request_success_total{finished_reason="length"}'

# The parrot is slow to read or to write this many tokens, and each test leaves at the first of them.
LONG = 30_000


def streaming(server, text="Hi", **fields):
    return server.client.chat.completions.create(
        model="any", messages=user(text), stream=True, extra_body=fields
    )


def load(server):
    metrics = server.metrics()
    return metrics[RUNNING], metrics[WAITING]


def growth(server, before):
    return {name: value - before.get(name, 0) for name, value in server.metrics().items()}


@pytest.fixture(autouse=True)
def idle_afterwards(parrot):
    yield
    wait_until(lambda: load(parrot) == (0, 0))


@contextmanager
def abandoned(server, text, stream=False, route="chat/completions", **fields):
    """A request whose client hangs up at the end of the block. The SDK cannot leave an unstreamed one."""
    prompt = {"messages": user(text)} if "chat" in route or "messages" in route else {"prompt": text}
    body = json.dumps({**prompt, "stream": stream, **fields})
    url = urlsplit(server.url)
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall((head + body).encode())
        yield


def start_and_leave(server, text, stream=False, route="chat/completions"):
    """Returns how many of the prompt's tokens the engine had already computed."""
    before = server.metrics()
    with abandoned(server, text, stream, route):
        wait_until(lambda: growth(server, before)[QUERIES])
    wait_until(lambda: load(server) == (0, 0))
    return growth(server, before)[HITS]


@contextmanager
def every_slot_taken(server):
    with abandoned(server, "Hi", n=2, **drone()):
        wait_until(lambda: load(server) == (2, 0))
        yield


def assert_heartbeats(stream):
    _role, *beats = islice(stream, 4)
    assert len(beats) == 3
    for beat in beats:
        (choice,) = ChatCompletionChunk.model_validate(beat.to_dict(), strict=True).choices
        assert (choice.delta.to_dict(), choice.finish_reason) == ({}, None)


def test_a_queued_stream_gets_heartbeats_and_then_its_reply(parrot):
    with ExitStack() as stack:
        with every_slot_taken(parrot):
            stream = stack.enter_context(streaming(parrot, **say("greeting"), sse_ping_interval=0.02))
            assert_heartbeats(stream)
            assert load(parrot) == (2, 1)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "Hello, world."


def test_a_long_prefill_has_heartbeats_and_holds_up_neither_health_nor_metrics(parrot):
    before = parrot.metrics()
    with streaming(parrot, "h" * LONG, sse_ping_interval=0.02) as stream:
        wait_until(lambda: load(parrot) == (1, 0))
        assert_heartbeats(stream)
        assert parrot.http.get("/health").status_code == 200
        assert (load(parrot), growth(parrot, before)[PROMPT_TOKENS]) == ((1, 0), 0)


@both_ways
def test_a_client_that_leaves_the_queue_is_never_served(parrot, stream):
    with every_slot_taken(parrot):
        before = parrot.metrics()
        with abandoned(parrot, "Queued", stream):
            wait_until(lambda: load(parrot) == (2, 1))
        wait_until(lambda: load(parrot) != (2, 1))
        assert (load(parrot), growth(parrot, before)[DISCONNECTS]) == ((2, 0), 1)


@both_ways
def test_a_client_that_leaves_in_prefill_stops_it_and_finds_it_kept_on_its_retry(parrot, stream):
    text = ("s" if stream else "w") * LONG
    first = start_and_leave(parrot, text, stream)
    assert first < start_and_leave(parrot, text, stream) < LONG / 2


@both_ways
def test_a_client_that_leaves_in_decode_stops_all_its_choices(parrot, stream):
    letter, before = "S" if stream else "W", parrot.metrics()
    with abandoned(parrot, letter, stream, "completions", n=3, **drone(letter)):
        wait_until(lambda: growth(parrot, before)[GENERATED] > 10)
    wait_until(lambda: load(parrot) == (0, 0))
    assert growth(parrot, before)[DISCONNECTS] == 1
    assert 1 < start_and_leave(parrot, letter * LONG, route="completions") < LONG / 2


def test_a_second_request_and_a_bad_one_leave_a_stream_alone(parrot):
    with streaming(parrot, **drone("z"), max_tokens=500) as stream:
        opening = [next(stream), next(stream)]
        refusal(parrot, chat_template_kwargs={"reveal": True})
        assert chat(parrot, **say("greeting")).choices[0].message.content == "Hello, world."
        assert "".join(chunk.choices[0].delta.content or "" for chunk in [*opening, *stream]) == "z" * 500


def test_eight_clients_on_four_slots_get_their_own_answers(tiny):
    def ask(number):
        bias = {str(ord("0") + number): 100}
        reply = chat(tiny, f"Client {number}", number % 2 == 0, logit_bias=bias, max_tokens=40 + number)
        return reply.choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [str(number) * (40 + number) for number in range(8)]


def test_a_request_is_counted_and_logged_without_its_text(parrot):
    before = parrot.metrics()
    first = chat(parrot, "A secret plan", **say("greeting"))
    second = chat(parrot, "A secret plan", **drone(), max_tokens=3)
    refused = parrot.http.post("/v1/chat/completions", json={"messages": "A secret plan"})
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second)]
    expected = {
        PROMPT_TOKENS: 2 * first.usage.prompt_tokens,
        GENERATED: 7,
        STOPS: 1,
        LENGTHS: 1,
        QUERIES: 2 * first.usage.prompt_tokens,
        HITS: sum(cached),
        "expertd_time_to_first_token_seconds_count": 2,
        "expertd_inter_token_latency_seconds_count": 5,
        "expertd_e2e_request_latency_seconds_count": 2,
        'expertd_request_errors_total{kind="invalid_request"}': 1,
    }
    grown = growth(parrot, before)
    assert {name: grown[name] for name in expected} == expected

    log = parrot.log()
    assert log.count(f"request {first.id.removeprefix('chatcmpl-')}: outcome=stop ") == 1
    assert refused.status_code == 400
    assert "secret" not in log and "Traceback" not in log


def test_an_engine_failure_is_an_error_event_in_a_stream_and_a_503_otherwise(parrot_model):
    with serve(parrot_model, "--device", "cpu", "-t", "1") as server, ThreadPoolExecutor(1) as pool:
        body = {"messages": user("Hi"), **drone()}
        whole = pool.submit(server.http.post, "/v1/chat/completions", json=body)
        with streaming(server, **drone()) as stream:
            wait_until(lambda: server.metrics()["expertd_time_to_first_token_seconds_count"] == 2)
            children = psutil.Process(server.process.pid).children()
            (engine,) = [child for child in children if "expertd.engine.worker" in child.cmdline()]
            engine.kill()
            with pytest.raises(openai.APIError) as raised:
                list(stream)
        assert (raised.value.type, raised.value.code) == ("server_error", "engine_failed")
        response = whole.result()
        assert (response.status_code, response.json()["error"]["code"]) == (503, "engine_failed")
        assert server.metrics()['expertd_request_errors_total{kind="engine"}'] == 2
        assert chat(server, **say("greeting")).choices[0].message.content == "Hello, world."


@pytest.mark.parametrize("engine_is_first", [False, True])
def test_every_route_says_503_until_the_model_has_loaded(parrot_model, engine_is_first, tmp_path):
    models = ModelRouter(Settings(model=str(parrot_model), state_dir=tmp_path))
    if engine_is_first:
        models.sole.engine.placement, models.sole.engine.state = SimpleNamespace(n_ctx=256), State.READY
    app = create_app(models, Keyring(Keys("unused")), Origins(), ClosedRoutes(), None)
    with closing(models), TestClient(app, base_url="http://localhost") as http:
        responses = [http.get(path) for path in ("/v1/models", "/v1/models/parrot", "/props")]
        responses.append(http.post("/v1/chat/completions", json={"messages": user("Hi"), "stream": True}))
        responses.append(http.post("/v1/completions", json={"prompt": "Hi"}))
    for response in responses:
        assert (response.status_code, response.json()["error"]["code"]) == (503, "engine_unavailable")
        assert int(response.headers["retry-after"]) > 0
