"""The status page of a server with several models."""

from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from bench.harness.servers import ADMIN_KEY, expertd, serve, start, wait_until
from tests.e2e.pages import MARKUP, button, chat, give_key, poll, press_set, visit
from tests.tools import engines, paused

PRESETS = """
version = 1

[*]
device = emulated
t = 1
c = 1024
ub = 64
moe-cache-mib = 4
moe-cache-cpu-share = 0

[first]
model = {model}
load-on-startup = true

[second]
model = {model}

[broken]
model = {folder}/secret-name.gguf
"""


@pytest.fixture(scope="module")
def server(synthetic, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    (folder / "secret-name.gguf").write_bytes(synthetic("tiny").read_bytes()[:100_000])
    (presets := folder / "presets.ini").write_text(PRESETS.format(model=synthetic("tiny"), folder=folder))
    env = {"HF_HUB_CACHE": str(folder / "hub"), "XDG_CACHE_HOME": str(folder)}
    with start(*expertd("serve", "--models-preset", presets), env=env) as server:
        server.admin.post("/models/load?wait=true", json={"model": "first"}).raise_for_status()
        yield server


@pytest.fixture
def page(tab, server):
    tab.unroute_all()
    tab.goto(server.url)
    expect(tab.locator("#model")).to_have_text("first")
    return tab


def link(page, name):
    return page.get_by_role("link", name=name)


def choose(page, name):
    link(page, name).press("Enter")
    expect(link(page, name)).to_have_attribute("aria-current", "page")


def test_another_model_keeps_the_key_and_shows_none_of_the_last_ones_figures(page, server):
    page.locator("#size").fill("5")
    press_set(page, ADMIN_KEY)
    chat(page, "Hi.", max_tokens=1)
    choose(page, "second")
    expect(page.locator("#state")).to_have_text("Unloaded")
    expect(page.locator("#token-time")).to_be_hidden()
    expect(page.locator("#chat-result")).to_be_empty()
    expect(button(page, "Send")).to_be_visible()
    page.go_back()
    page.locator("#size").fill("6")
    press_set(page)
    assert server.admin.get("/admin/cache?model=first").json()["size_mib"] == 6


def test_a_reply_ends_when_another_model_is_chosen(page, server):
    def is_busy():
        return any(server.http.get("/status?model=first").json()["load"].values())

    with paused(engines(server)[0].pid):
        button(page, "Send").click()
        wait_until(is_busy)
        choose(page, "second")
        expect(button(page, "Send")).to_be_enabled()
        expect(button(page, "Stop")).to_be_hidden()
    wait_until(lambda: not is_busy())
    poll(page)
    expect(page.locator("#reply, #chat-result")).to_have_text(["", ""])


@pytest.mark.parametrize("control", ["Set", "Tune", "Tune now"])
def test_a_late_answer_does_not_land_under_another_model(page, server, control):
    first, held = server.http.get("/status?model=first").json(), []
    page.route("**/status?model=second", lambda route: route.fulfill(json=first | {"model": "second"}))
    page.route("**/admin/**", lambda route: held.append(route))
    page.locator("#size").fill("7")
    with page.expect_request("**/admin/*?model=first"):
        button(page, control).click()
        give_key(page, ADMIN_KEY)
    choose(page, "second")
    expect(button(page, control)).to_be_enabled()
    with page.expect_event("requestfinished", lambda request: "/admin/" in request.url):
        held[0].fulfill(status=400, json={"error": {"message": "Too late."}})
    poll(page)
    expect(page.locator("main .result")).to_have_text([""] * 4)


def test_the_last_models_controls_go_before_the_next_one_answers(page):
    page.route("**/status?model=second", lambda route: route.abort())
    link(page, "second").click()
    expect(page.locator("#state")).to_have_text("Unreachable")
    expect(page.locator("#model")).to_have_text("second")
    expect(button(page, "Set")).to_be_hidden()


def test_a_models_link_keeps_the_focus_and_a_failed_load_tells_the_operator_why(page, server):
    choose(page, "broken")
    expect(link(page, "broken")).to_be_focused()
    refusal = server.admin.post("/models/load?wait=true", json={"model": "broken"}).json()["error"]["message"]
    poll(page)
    expect(link(page, "broken failed")).to_be_focused()
    expect(page.get_by_role("alert")).to_contain_text("The model did not load")

    assert "secret-name" not in server.http.get("/status?model=broken").text
    button(page, "Show why").click()
    give_key(page, ADMIN_KEY)
    expect(page.locator("#cause")).to_contain_text("secret-name")
    assert refusal.endswith(page.locator("#cause").text_content())
    choose(page, "first")
    expect(page.locator("#cause")).to_be_empty()
    expect(button(page, "Show why")).to_be_hidden()


def test_an_unknown_name_is_called_that_and_the_models_are_offered(page, server):
    page.goto(f"{server.url}/?{urlencode({'model': MARKUP})}")
    expect(page.locator("#state")).to_have_text("No such model")
    expect(page.get_by_role("alert")).to_contain_text(f"There is no model '{MARKUP[:20]}")
    assert page.locator(".injected").count() == 0
    expect(button(page, "Send")).to_be_hidden()
    choose(page, "first")
    expect(page.locator("#state")).to_have_text("Ready")


def test_each_keys_use_is_shown_under_its_name_as_text(browser, synthetic, tmp_path, page):
    expect(page.locator("#keys-card")).to_be_hidden()  # that server has no keys
    (keys := tmp_path / "keys.txt").write_text(f"one # {MARKUP}\ntwo # Bob")
    flags = ("--device", "cpu", "-t", 1, "-c", 256, "--api-key-file", keys)
    with serve(synthetic("tiny"), *flags) as server, visit(browser, server, refusals=True) as team:
        body = {"prompt": [1, 2], "max_tokens": 3, "ignore_eos": True}
        for fields in ({}, {}, {"n": 0}):
            server.http.post("/v1/completions", json=body | fields, headers={"x-api-key": "two"})
        give_key(team, ADMIN_KEY)
        expect(team.locator("#keys").get_by_role("rowheader")).to_have_text([MARKUP, "Bob"])
        expect(team.locator("#keys tr:last-child td")).to_have_text(["0", "0", "3", "1", "4", "6"])
