"""What stands around an endpoint: its schema, and the envelope of an error that comes before it."""

import pytest

from bench.harness.servers import serve

OPENAI, ANTHROPIC = {"error"}, {"type", "error", "request_id"}
KEY = {"X-Api-Key": "key"}


@pytest.fixture(scope="module")
def keyed(parrot_model):
    with serve(parrot_model, "--device", "cpu", "-t", "1", "-c", "256", "--api-key", "key") as server:
        yield server


@pytest.mark.parametrize(
    ("path", "status", "envelope"),
    [
        ("/v1/messages", 405, ANTHROPIC),
        ("/v1/messages/count_tokens", 405, ANTHROPIC),
        ("/v1/messages/batches/1", 404, ANTHROPIC),
        ("/v1/chat/completions", 405, OPENAI),
        ("/v1/responses", 405, OPENAI),
        ("/v1/moderations", 404, OPENAI),
    ],
)
def test_an_error_before_the_route_has_its_dialects_envelope(keyed, path, status, envelope):
    responses = [keyed.http.get(path, headers=headers) for headers in ({}, KEY)]
    assert [(each.status_code, set(each.json())) for each in responses] == [
        (401, envelope),
        (status, envelope),
    ]


def test_openapi_has_the_schema_of_each_body(keyed):
    document = keyed.http.get("/openapi.json").json()
    for path, field in {
        "/v1/chat/completions": "messages",
        "/v1/completions": "prompt",
        "/v1/responses": "input",
        "/v1/messages": "messages",
        "/v1/messages/count_tokens": "messages",
    }.items():
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert field in document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"]
