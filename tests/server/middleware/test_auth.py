import codecs
import logging
import re
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from fastapi.routing import iter_route_contexts
from prometheus_client import CollectorRegistry
from starlette.requests import Request

from bench.harness.servers import ADMIN_KEY, expertd, serve
from expertd.server import state
from expertd.server.app import create_app
from expertd.server.keys.keyring import Keyring, Keys
from expertd.server.middleware.auth import ClosedRoutes
from expertd.server.middleware.origins import Origins
from expertd.server.monitoring import refusals
from expertd.server.monitoring.request_metrics import Meter, RequestMetrics
from expertd.server.router.router import ModelRouter
from expertd.server.settings.schema import Settings
from tests.engine.cards import eventually

FLAGS = ("--device", "cpu", "-t", "1", "-c", "1024")
API_KEYS = ("key-from-flag", "key-from-variable-or-file", "second-key-from-file")
METRICS_KEY = "key-of-prometheus"
HI = {"prompt": "Hi", "max_tokens": 1}
FOREIGN = "https://stranger.example"

# Written out here, so that a route can only be opened on purpose.
OPEN = {"/", "/health", "/v1/health", "/health/live", "/openapi.json"}
ADMIN = ("/admin", "/models/load", "/models/unload")
FIGURES = {"/metrics", "/status"}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def route_table():
    """Of a server of several models, which has every route."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "never-loaded.gguf").touch()
        with closing(ModelRouter(Settings(models_dir=folder, state_dir=folder))) as models:
            app = create_app(models, Keyring(Keys("unused")), Origins(), ClosedRoutes(), None)
    table = {
        (method, re.sub(r"\{.*?\}", "x", route.path))
        for route in iter_route_contexts(app.routes)
        if not route.path.startswith("/static")
        for method in route.methods
    }
    return sorted(table)


@pytest.fixture(scope="module")
def keyed(synthetic, tmp_path_factory):
    file = tmp_path_factory.mktemp("keys") / "keys.txt"
    file.write_bytes(codecs.BOM_UTF8 + f"{API_KEYS[1]} \r\n# Ana's\r\n\r\n{API_KEYS[2]}\r\n".encode())
    flags = ("--api-key", API_KEYS[0], "--api-key-file", file, "--metrics-key", METRICS_KEY, "--verbose")
    with serve(synthetic("tiny"), *FLAGS, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def keyless(synthetic):
    flags = (
        "--allowed-hosts",
        "LLM.example.com:443,*.lab.example",
        "--cors-origins",
        "https://Chat.example/",
    )
    with serve(synthetic("tiny"), *FLAGS, *flags) as server:
        yield server


def test_the_route_table_is_whole():
    assert {("POST", "/v1/chat/completions"), ("DELETE", "/admin/tune/x"), ("GET", "/props")} < {
        *route_table()
    }


@pytest.mark.parametrize(("method", "path"), route_table())
def test_each_route_opens_to_its_kind_of_key_alone(keyed, method, path):
    offers = {
        "none": {},
        "empty": {"Authorization": "Bearer", "X-Api-Key": ""},
        "wrong": bearer(API_KEYS[0][:-1]),
        "not ASCII": {"Authorization": "Bearer clé".encode()},
        "admin": bearer(ADMIN_KEY),
        "metrics": bearer(METRICS_KEY),
        "api": bearer(API_KEYS[0]),
        "api, as x-api-key": {"X-Api-Key": API_KEYS[1]},
    }
    api = {"api", "api, as x-api-key"}
    expected = {"admin"} if path.startswith(ADMIN) else {"admin", "metrics"} if path in FIGURES else api
    statuses = {
        name: keyed.http.request(method, path, headers=offer).status_code for name, offer in offers.items()
    }
    assert {name for name in offers if statuses[name] != 401} == (set(offers) if path in OPEN else expected)


@pytest.mark.parametrize(
    "path", ["//admin/cache", "/static/%2e%2e/admin/cache", "/%61dmin/cache", "/admin/cache/"]
)
def test_no_spelling_of_an_admin_path_opens_to_an_api_key(keyed, path):
    assert keyed.http.get(keyed.url + path, headers=bearer(API_KEYS[0])).status_code in (401, 404)


@pytest.mark.parametrize("path", ["/health", "/v1/health"])
def test_a_stranger_cannot_try_a_models_name_on_the_health_check(keyed, path):
    statuses = [
        keyed.http.get(f"{path}?model=a", headers=key).status_code for key in ({}, bearer(METRICS_KEY))
    ]
    assert statuses == [401, 200]


def test_a_public_address_gets_a_key_that_lasts_unless_it_is_to_be_open(synthetic, tmp_path):
    def statuses(server, *paths, **options):
        return [server.http.get(path, **options).status_code for path in paths]

    public, file = (*FLAGS, "--host", "0.0.0.0", "--state-dir", tmp_path), tmp_path / "api.key"
    with serve(synthetic("tiny"), *public) as server:
        key = file.read_text().strip()
        assert file.stat().st_mode & 0o777 == 0o600
        assert str(file) in server.log() and key not in server.log()
        assert statuses(server, "/v1/models", *FIGURES) == [401] * 3
        assert statuses(server, "/v1/models", *FIGURES, headers=bearer(key)) == [200] * 3
        race = ("bench", "--url", server.url, "--state-dir", tmp_path, "--streams", 1, "--rounds", 1)
        subprocess.run(expertd(*race, "--reply-tokens", 8), check=True)
    assert state.api_key(tmp_path) == key

    closing = {"LLAMA_ARG_ENDPOINT_METRICS": "0"}
    with serve(synthetic("tiny"), *public, "--no-api-key", "--no-slots", "--no-webui", env=closing) as server:
        assert statuses(server, "/v1/models", "/health") == [200] * 2
        assert statuses(server, "/slots", "/", "/static/page.js", *FIGURES) == [404] * 5
        assert "--no-slots" in server.http.get("/slots/", follow_redirects=True).text
        assert "Anyone who can reach" in server.log()


def test_keys_that_trust_each_other_see_the_figures(synthetic):
    with serve(synthetic("tiny"), *FLAGS, "--api-key", "one,two", "--share-prefixes") as server:
        assert {server.http.get(path, headers=bearer("two")).status_code for path in FIGURES} == {200}


def test_every_key_works_and_none_is_shown_anywhere(keyed):
    replies = [keyed.http.post("/v1/completions", json=HI, headers=bearer(key)) for key in API_KEYS]
    assert [reply.status_code for reply in replies] == [200] * 3
    shown = [keyed.log(), keyed.admin.get("/metrics").text, keyed.admin.get("/v1/models").text]
    children = psutil.Process(keyed.process.pid).children()
    assert children
    shown += [str((child.cmdline(), child.environ())) for child in children]
    assert [key for key in (*API_KEYS, ADMIN_KEY, METRICS_KEY) if key in "".join(shown)] == []


def test_a_key_is_enough_behind_any_name_and_cors_stays_off(keyed):
    headers = {**bearer(API_KEYS[0]), "Host": "proxy.example.com", "Origin": FOREIGN}
    response = keyed.http.get("/v1/models", headers=headers)
    assert (response.status_code, response.headers.get("access-control-allow-origin")) == (200, None)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *[
            (host, 200)
            for host in ("localhost:8080", "[::1]:8080", "192.168.1.5", "host.docker.internal:8080")
        ],
        *[(host, 200) for host in ("expertd:8080", "cupboard.local", "llm.example.com.", "a.lab.example")],
        *[(host, 403) for host in ("stranger.example", "localhost.stranger.example", "127.0.0.1.example:80")],
    ],
)
def test_a_keyless_server_answers_only_to_names_that_no_stranger_controls(keyless, host, status):
    response = keyless.http.post(
        "/v1/completions", json=HI, headers={"Host": host, "Origin": f"http://{host}"}
    )
    assert (response.status_code, "--allowed-hosts" in response.text) == (status, status == 403)


@pytest.mark.parametrize(
    "origin", [FOREIGN, "null", "http://127.0.0.1:1", "https://chat.example.stranger.example"]
)
def test_a_foreign_page_starts_no_work(keyless, origin):
    before = keyless.metrics()["expertd_prompt_tokens_total"]
    response = keyless.http.post("/v1/completions", json=HI, headers={"Origin": origin})
    assert (response.status_code, response.headers.get("access-control-allow-origin")) == (403, None)
    assert "--cors-origins" in response.json()["error"]["message"]
    assert keyless.metrics()["expertd_prompt_tokens_total"] == before


@pytest.mark.parametrize(
    ("site", "use", "status"),
    [
        ("cross-site", "image", 403),
        ("same-site", "iframe", 403),
        ("cross-site", "document", 200),  # a link that the user followed
        ("same-origin", "empty", 200),
    ],
)
def test_a_page_that_sends_no_origin_is_foreign_too(keyless, site, use, status):
    headers = {"Sec-Fetch-Site": site, "Sec-Fetch-Dest": use}
    assert keyless.http.get("/props", headers=headers).status_code == status


def test_a_listed_page_passes_its_preflight_and_reads_the_reply(keyless):
    page = {"Origin": "https://chat.example"}
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for response in (
        keyless.http.options("/v1/completions", headers=page | asks),
        keyless.http.post("/v1/completions", json=HI, headers=page),
    ):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (
            200,
            page["Origin"],
        )


def test_a_refusal_is_logged_with_its_route_reason_and_client(keyless):
    bad = keyless.http.post("/v1/completions", json=HI | {"max_tokens": "many"})
    keyless.http.get('/no" status=200\u2028route', params={"token": "in-the-query"})
    keyless.http.get("/admin/cache", headers=bearer("a-wrong-key"))
    keyless.http.get(f"/v1/{ADMIN_KEY}")
    keyless.http.get("/props", headers={"Origin": FOREIGN})
    log = keyless.log()
    (line,) = [line for line in log.splitlines() if bad.headers["x-request-id"] in line]
    assert "outcome=invalid_request " in line
    assert 'status=400 method=POST route=/v1/completions client=127.0.0.1 reason="max_tokens: ' in line
    assert (
        r'status=404 method=GET route="/no\" status=200\u2028route" client=127.0.0.1 reason="Not Found"'
        in log
    )
    assert (
        'status=401 method=GET route=/admin/cache client=127.0.0.1 reason="This route needs the admin' in log
    )
    assert 'status=403 method=GET route=/props client=127.0.0.1 reason="Pages from' in log
    assert 'route="/v1/[key]"' in log
    assert not re.search(f"in-the-query|a-wrong-key|{ADMIN_KEY}", log)


@pytest.mark.anyio
async def test_a_flood_of_refusals_is_counted_and_hides_no_other_line(monkeypatch, caplog):
    def refuse(status, kind):
        request = Request({"type": "http", "method": "POST", "path": "/" * 5000})
        request.state.meter = Meter(metrics)
        log.write(request, status, kind, "a reason")

    caplog.set_level(logging.INFO)
    monkeypatch.setattr(refusals, "WINDOW_SECONDS", 0)
    log, metrics = refusals.RefusalLog(()), RequestMetrics(registry := CollectorRegistry())
    for _ in range(100):
        refuse(503, "unavailable")
    refuse(400, "invalid_request")
    refuse(503, "engine")  # it had been accepted
    assert len(caplog.messages) == refusals.LINES_IN_WINDOW + 2
    assert max(map(len, caplog.messages)) < 1000
    assert registry.get_sample_value("expertd_request_errors_total", {"kind": "unavailable"}) == 100
    await eventually(lambda: "80 more refusals with status 503" in caplog.text)
    refuse(503, "unavailable")
    assert "outcome=unavailable" in caplog.messages[-1]


def test_on_loopback_there_is_no_warning(keyless):
    assert "--api-key" not in keyless.log()
