"""A server that several people share: turns, names, and a reload of the keys and the presets."""

import json
import os
import pty
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice

import pytest

from bench.harness.servers import expertd, serve, start, wait_until
from tests.chats import user
from tests.parrot import drone, write_parrot

ODD_NAME = 'Zoë "<b>" \\ x=1'
KEYS = f"""\
ann-key tier=priority  # Ann
bob-key  # Bob
ui-key load-models  # {ODD_NAME}
nameless-key
"""
PRESETS = "[parrot]\nmodel = {model}\nload-on-startup = true\n"
SMALL = ("--device", "cpu", "-t", 1)
HI = {"model": "parrot", "prompt": "Hi", "max_tokens": 3, **drone()}
ENDLESS = {**HI, "max_tokens": 30000, "stream": True}
COMPLETIONS, QUEUE = "/v1/completions", 4


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    (folder / "keys.txt").write_text(KEYS)
    (folder / "presets.ini").write_text(PRESETS.format(model=write_parrot(folder)))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    files = ("--api-key-file", folder / "keys.txt", "--models-preset", folder / "presets.ini")
    with start(*expertd("serve", *SMALL, *files, "-np", 2, "--max-queue", QUEUE)) as server:
        yield server


def ask(server, key, **fields):
    return server.http.post(COMPLETIONS, json=HI | fields, headers=bearer(key))


def used(server, figure, name):
    """A request that is refused before its model is known has an empty model_name."""
    series = f'expertd_key_{figure}{{key="{name}",'
    return sum(value for each, value in server.metrics().items() if each.startswith(series))


def load_of(server, name):
    return [used(server, f"requests_{state}", name) for state in ("running", "waiting")]


@contextmanager
def flood(server, key, name, count, **fields):
    """The lines of each of its streams, which never end."""
    with ExitStack() as stack:
        stream = partial(server.http.stream, "POST", COMPLETIONS, json=ENDLESS | fields, headers=bearer(key))
        yield [stack.enter_context(stream()).raise_for_status().iter_lines() for _ in range(count)]
    wait_until(lambda: load_of(server, name) == [0, 0])


def hang_up(server, line="Read the models again"):
    """The log's lines from then on."""
    known = len(server.log())
    for process in server.processes():  # as `systemctl kill` does
        process.send_signal(signal.SIGHUP)
    wait_until(lambda: line in server.log()[known:])
    return server.log()[known:]


@contextmanager
def edited(server, path, text, line="Read the models again"):
    before = path.read_text()
    path.write_text(text)
    try:
        yield hang_up(server, line)
    finally:
        path.write_text(before)
        hang_up(server)


def test_a_key_is_served_beside_a_flood_that_fills_the_slots_and_the_queue(server):
    with flood(server, "bob-key", "Bob", 2 + QUEUE) as streams:
        wait_until(lambda: load_of(server, "Bob") == [2, QUEUE])
        assert ask(server, "bob-key").status_code == 429
        assert ask(server, "ann-key").json()["choices"][0]["text"] == "aaa"
        with flood(server, "ann-key", "Ann", 1):
            wait_until(lambda: (load_of(server, "Ann"), load_of(server, "Bob")) == ([1, 0], [1, QUEUE + 1]))
            slots = server.http.get("/slots?model=parrot", headers=bearer("ann-key")).json()
            assert sorted("id_task" in slot for slot in slots) == [False, True]
        wait_until(lambda: load_of(server, "Bob") == [2, QUEUE])
        assert all(next(streams[1]) is not None for _ in range(50))


def test_a_paused_reply_goes_on_from_its_state_and_nothing_is_computed_twice(synthetic):
    def logprobs(lines):
        events = (json.loads(line.removeprefix("data: ")) for line in lines if line)
        return (each for event in events for each in event["choices"][0]["logprobs"]["token_logprobs"])

    body = ENDLESS | {
        "prompt": list(range(1, 200)),
        "logprobs": 1,
        "cache_prompt": False,
        "sse_ping_interval": 0,
    }
    with serve(synthetic("tiny-swa"), *SMALL, "-np", 1, "-c", 16384, "--api-key", "a,b") as server:
        stream = partial(server.http.stream, "POST", COMPLETIONS, json=body, headers=bearer("a"))
        with stream() as first:
            paused = [next(values := logprobs(first.iter_lines()))]
            with stream():
                wait_until(lambda: server.metrics()["expertd_num_requests_waiting"])
                ask(server, "b", prompt=[1, 2]).raise_for_status()
                count = int(server.metrics()["expertd_decode_tokens_total"]) + 20
                paused += islice(values, count)
                assert server.metrics()["expertd_prefill_tokens_total"] == 199 + 2
        with stream() as alone:
            assert paused == pytest.approx(list(islice(logprobs(alone.iter_lines()), count + 1)), abs=0.02)


def test_a_keys_own_flex_requests_give_way_to_it(server):
    with flood(server, "bob-key", "Bob", 3, service_tier="flex"):
        wait_until(lambda: load_of(server, "Bob") == [2, 1])
        assert ask(server, "bob-key").is_success


@pytest.mark.parametrize(
    ("key", "fields", "tier"),
    [
        ("ann-key", {"service_tier": "priority"}, "priority"),
        ("ann-key", {"priority": -5}, "priority"),
        ("ann-key", {"service_tier": "auto"}, "default"),
        ("bob-key", {"service_tier": "priority"}, "default"),
        ("bob-key", {"service_tier": "on_demand"}, "default"),
        ("bob-key", {"priority": 3}, "flex"),
        ("bob-key", {}, None),
    ],
)
def test_a_reply_says_which_tier_it_got(server, key, fields, tier):
    body = {"model": "parrot", "max_tokens": 1} | fields
    for route, prompt in (("chat/completions", {"messages": user("Hi")}), ("responses", {"input": "Hi"})):
        reply = server.http.post(f"/v1/{route}", json=body | prompt, headers=bearer(key)).raise_for_status()
        assert reply.json().get("service_tier") == tier


@pytest.mark.parametrize(("key", "name"), [("ui-key", ODD_NAME), ("nameless-key", "key-4")])
def test_a_keys_name_is_in_the_log_the_metrics_and_the_status(server, key, name):
    figures = ("requests", "request_errors", "prompt_tokens", "generation_tokens")
    before = [used(server, f"{figure}_total", name) for figure in figures]
    served, refused = ask(server, key), ask(server, key, priority="high")
    expected = [2, 1, served.json()["usage"]["prompt_tokens"], 3]
    after = [used(server, f"{figure}_total", name) for figure in figures]
    assert [now - then for now, then in zip(after, before, strict=True)] == expected
    (row,) = [each for each in server.admin.get("/status").json()["keys"] if each["key"] == name]
    assert [row[figure] for figure in figures] == after
    for reply in (served, refused):
        (line,) = [line for line in server.log().splitlines() if reply.headers["x-request-id"] in line]
        assert f" key={json.dumps(name, ensure_ascii=False) if ' ' in name else name}" in line
    assert key not in server.log() + server.admin.get("/metrics").text + server.admin.get("/status").text


def test_only_a_key_that_is_allowed_to_loads_and_unloads_models(server):
    for route in ("/models/unload?wait=1", "/models/load?wait=1"):
        refused = server.http.post(route, json={"model": "parrot"}, headers=bearer("ann-key"))
        assert (refused.status_code, "load-models" in refused.text) == (401, True)
        assert server.http.post(route, json={"model": "parrot"}, headers=bearer("ui-key")).is_success
    assert server.http.get("/admin/cache?model=parrot", headers=bearer("ui-key")).status_code == 401


def test_a_revoked_key_finishes_its_replies_and_loses_its_queue(server, folder):
    with flood(server, "bob-key", "Bob", 4) as streams:
        wait_until(lambda: load_of(server, "Bob") == [2, 2])
        with edited(server, folder / "keys.txt", KEYS.replace("bob-key  # Bob", "cy-key # Cy")) as log:
            assert "Revoked: Bob." in log
            assert [ask(server, key).status_code for key in ("bob-key", "cy-key", "ann-key")] == [
                401,
                200,
                200,
            ]
            assert all("revoked" in "".join(lines) for lines in streams[2:])
            wait_until(lambda: load_of(server, "Bob") == [2, 0])
            tokens = used(server, "generation_tokens_total", "Bob")
            wait_until(lambda: used(server, "generation_tokens_total", "Bob") > tokens)
            server.http.get("/v1/bob-key/cy-key", headers=bearer("cy-key"))
            assert 'route="/v1/[key]/[key]"' in server.log()


@pytest.mark.parametrize("text", ["", "new-key tier=gold", "admin-key-for-tests"])
def test_a_bad_key_file_keeps_the_old_keys_and_says_so(server, folder, text):
    with edited(server, folder / "keys.txt", text) as log:
        assert "ERROR" in log and "The keys stay as they were: " in log
        assert [ask(server, key).status_code for key in ("bob-key", "new-key", "x")] == [200, 401, 401]


def test_the_presets_are_read_again_and_a_bad_file_changes_nothing(server, folder):
    def names():
        return [each["id"] for each in server.http.get("/models", headers=bearer("ann-key")).json()["data"]]

    text = (path := folder / "presets.ini").read_text()
    with edited(server, path, f"{text}temp = 0\n[second]\nmodel = {folder}/parrot.gguf") as log:
        assert names() == ["parrot", "second"]
        assert "parrot keeps its old settings until it is unloaded" in log
    with edited(server, path, "[broken", "The list of models stays as it was"):
        assert names() == ["parrot"]


def test_keys_in_the_settings_file_are_read_again_and_other_changes_are_named(folder, tmp_path):
    (config := tmp_path / "expertd.toml").write_text('api_key = "old-key"')
    with serve(folder / "parrot.gguf", *SMALL, "--config", config) as server:
        config.write_text('api_key = "new-key"\nmax_queue = 3')
        hang_up(server, "Only a restart changes --max-queue.")
        assert [ask(server, key).status_code for key in ("old-key", "new-key")] == [401, 200]
        config.write_text("")
        hang_up(server, "would be left without a key")
        assert [ask(server, key).status_code for key in ("x", "new-key")] == [401, 200]


def test_a_server_whose_terminal_closes_stops(folder, tmp_path):
    terminal, its_end = pty.openpty()
    command = expertd("serve", folder / "parrot.gguf", *SMALL, "--port", 0, "--state-dir", tmp_path)
    with subprocess.Popen(["setsid", "--ctty", *command], stdin=its_end, stderr=its_end) as process:
        try:
            os.close(its_end)
            with os.fdopen(terminal, errors="replace") as screen:
                assert any("Serving" in line for line in screen)
                process.send_signal(signal.SIGHUP)
                assert any("Read the keys again" in line for line in screen)
            assert process.wait(60) == 0
        finally:
            process.kill()
