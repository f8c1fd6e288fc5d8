"""Drives the status page in Chromium."""

import json
from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from tests.tools import tool

MARKUP = "<img class=injected src=x onerror=alert(1)><b class=injected>&amp;</b>"
OFFLINE = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
)
NETWORK_NOTE = "Failed to load resource"

expect.set_options(timeout=180_000)


@contextmanager
def chromium():
    path = tool("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*OFFLINE, "--disable-gpu"])


@contextmanager
def visit(browser, server, refusals=False, **options):
    """Fails on a console error, other than the note of a failed request where `refusals` expects some.

    The page's clock stands still, so it polls only after an action, or when the test says so.
    """
    with browser.new_context(**options) as context:
        page, errors, urls = context.new_page(), [], []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: urls.append(request.url))
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        page.goto(server.url)
        yield page
        assert [error for error in errors if not (refusals and NETWORK_NOTE in error)] == []
        assert [url for url in urls if not url.startswith(f"{server.url}/")] == []


def poll(page):
    """Returns once the page shows a new status."""
    page.evaluate("import('./static/poll.js').then((poll) => poll.refresh())")


def pretend(page, status):
    page.unroute("**/status*")
    page.route("**/status*", lambda route: route.fulfill(json=status))
    poll(page)


def sent(page, method):
    """Fills with the path and the body of each such request."""
    requests = []

    def note(request):
        if request.method == method:
            requests.append((urlsplit(request.url).path, request.post_data_json))

    page.on("request", note)
    return requests


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press_set(page, key=None):
    page.locator("#set").press("Enter")
    if key:
        give_key(page, key)
    expect(page.locator("#set")).to_be_enabled()
    return page.locator("#settings-result")


def chat(page, prompt, **sampling):
    """Random weights need help to say anything in particular, so `sampling` joins the page's request."""

    def amend(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | sampling))

    page.route("**/v1/chat/completions*", amend, times=1)
    page.get_by_label("Send a prompt").fill(prompt)
    page.keyboard.press("Enter")
    expect(page.locator("#chat-result")).to_contain_text("tokens, at")
    expect(button(page, "Send")).to_be_enabled()


def give_key(page, key):
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")
