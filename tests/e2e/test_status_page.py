import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from bench.harness.servers import ADMIN_KEY, serve, wait_until
from expertd.engine.protocol.config import CacheSettings
from tests.e2e.pages import MARKUP, button, chat, give_key, poll, press_set, pretend, sent, visit
from tests.tools import engines, paused
from tests.tuning.reports.made_up import made_up_job, made_up_report

EMULATED = (
    "--device",
    "emulated",
    "-t",
    1,
    "-c",
    2048,
    "-ub",
    256,
    "--moe-cache-mib",
    4,
    "--moe-cache-cpu-share",
    0,
)
SLOW_LINK = ("--emulated-link-gibs", 0.1, "--emulated-cpu-gibs", 0.5)
SHARED_MACHINE = ("--contention-limit", 1)  # other tests run beside these, and a job must still be applied


@pytest.fixture(scope="module")
def server(synthetic):
    with serve(synthetic("tiny"), *EMULATED, *SLOW_LINK, *SHARED_MACHINE, "--alias", MARKUP) as server:
        yield server


@pytest.fixture
def page(tab, server):
    """A fresh page at 4 MiB and share 0, with no key. One tab serves all, since a new one takes a process."""
    patch(server, size_mib=4, cpu_share=0, policy="classlru")
    tab.unroute_all()
    tab.goto(server.url)
    expect(tab.locator("#state")).to_have_text("Ready")
    return tab


def patch(server, **changes):
    server.admin.patch("/admin/cache", json=changes).raise_for_status()


def in_force(server):
    cache = server.admin.get("/admin/cache").json()
    return cache["size_mib"], cache["cpu_share"]


def settings_in(state):
    return CacheSettings(state["size_mib"], state["cpu_share"], state["policy"])


def finish_job(page, server):
    wait_until(lambda: server.admin.get("/admin/tune").json()[0]["finished_at"], 600)
    poll(page)
    return server.admin.get("/admin/tune").json()[0]


def opening_lines(job):
    return [job["summary"][line] for line in ("action", "gain", "confidence")]


def test_the_operator_chats_sees_the_hit_rate_move_tunes_and_applies(browser, server):
    with visit(browser, server) as page:
        hit_rate, change = page.get_by_label("Hit rate"), page.locator("#change-answer")
        expect(page.locator("#emulated")).to_be_visible()
        posts = sent(page, "POST")
        expect(change).to_have_text("Tune first")
        expect(hit_rate).to_have_text("–")  # noqa: RUF001

        chat(page, "How do tides work?", ignore_eos=True)
        expect(hit_rate).to_have_text(re.compile(r"^\d\d?%$"))
        expect(page.locator("#share-answer")).to_have_text("It is off")
        expect(page.locator("#split dd").first).to_have_text(re.compile(r"[1-9].* ms"))
        for chart in ("VRAM, MiB", "A prompt token’s time, ms"):  # noqa: RUF001
            expect(page.get_by_label(chart)).to_have_text(re.compile("[1-9]"))
        page.locator("#heat").press("ArrowDown")
        page.locator("#heat").press("ArrowRight")
        expect(page.locator("#heat-cell")).to_contain_text("Layer 0, expert 1: in ")

        page.get_by_label("At most, MiB").fill("4")
        with paused(engines(server)[0].pid):  # so that the job is still running after the second click
            button(page, "Tune now").dblclick()
            expect(page.get_by_role("dialog")).to_contain_text("admin.key")
            give_key(page, ADMIN_KEY)
            expect(page.locator("#jobs strong")).to_have_count(1)
        offered = finish_job(page, server)
        assert change.inner_text().startswith("Use"), page.locator("#change").inner_text()
        expect(page.locator("#map .best")).to_have_count(1)
        assert page.locator("#summary dt").all_inner_texts() == ["What to do", "The gain", "How sure"]
        assert page.locator("#summary dd").all_inner_texts() == opening_lines(offered)
        expect(page.locator("#token-caveat")).to_be_empty()  # the figures are still the chat's

        page.get_by_label("At most, MiB").fill("8")  # a new search would take the room
        button(page, "Apply").dblclick()
        expect(button(page, "Apply")).to_be_hidden()
        applied = finish_job(page, server)
        best = offered["recommendation"]
        assert [path for path, _ in posts[1:]] == ["/admin/tune", f"/admin/tune/{offered['id']}/apply"]
        cache = server.admin.get("/admin/cache").json()
        assert settings_in(cache) == settings_in(best)
        assert page.locator("#jobs strong").all_inner_texts() == ["Applied", "Recommended"]
        expect(change).to_contain_text(f"Applied: {best['size_mib']} MiB")
        assert page.locator("#change dd").all_inner_texts() == opening_lines(applied)
        assert applied["summary"]["measured"]
        expect(page.locator("#jobs")).not_to_contain_text(offered["summary"]["gain"])
        expect(page.locator("#map .best.now")).to_have_text(re.compile(r"^★ \+\d+%$"))
        expect(page.locator("#token-caveat")).to_contain_text(re.compile("tuning job|before a change"))
        expect(page.locator("#share-answer")).to_have_text("Not measured yet")
        assert "tuned_for" not in server.http.get("/status").text

        chat(page, "Name some birds.", ignore_eos=True)
        expect(page.locator("#token-caveat")).to_be_empty()
        expect(page.locator("#share-answer")).to_have_text(re.compile("^(Yes|Probably)$"))
        expect(page.locator("#share-reason")).to_contain_text("more speed than at share 0")
        assert server.admin.get("/admin/cache").json()["cpu_share"] > 0

        page.get_by_label("Cache, MiB").fill("16")  # room for every expert
        press_set(page)
        expect(page.locator("#heat-summary")).to_contain_text("16 MiB")
        expect(change).to_have_text("Tune again")
        expect(page.locator("#summary")).to_be_empty()
        for _ in range(2):
            chat(page, "Suggest a soup.", ignore_eos=True)
        expect(hit_rate).to_have_text(re.compile("^(9[5-9]|100)%$"))
        assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0

        page.reload()  # the probes came before the last change, so they are left out
        expect(page.locator("#token-period")).to_contain_text("since the settings changed")
        expect(page.locator("#token-caveat")).to_be_empty()


def test_markup_in_a_models_name_and_reply_stays_text_and_fits_a_phone(browser, server):
    phone = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
    with visit(browser, server, color_scheme="dark", **phone) as page:
        only_markup = {"type": "json_schema", "json_schema": {"name": "page", "schema": {"const": MARKUP}}}
        chat(page, "Write a page.", response_format=only_markup)
        expect(page.locator("#model")).to_have_text(MARKUP)
        assert MARKUP in page.locator("#reply").text_content()
        assert page.locator(".injected").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        page.get_by_label("Send a prompt").evaluate("(box) => box.scrollIntoView({block: 'end'})")
        expect(page.locator("#reply")).not_to_be_in_viewport()
        chat(page, "Count.", ignore_eos=True, logit_bias={ord("\n"): 100}, max_tokens=40)
        expect(page.locator("#reply")).to_be_in_viewport(ratio=0.99)
        expect(page.locator("#reply .cut")).to_be_in_viewport()  # its last line
        expect(page.get_by_label("Send a prompt")).not_to_be_focused()  # which closes the keyboard


def test_a_wrong_key_is_asked_for_again_and_a_refusal_gives_its_reason(page):
    page.get_by_label("Cache, MiB").fill("999999")
    page.keyboard.press("Enter")
    give_key(page, "wrong")
    expect(page.get_by_role("dialog")).to_contain_text("refused that key")
    give_key(page, ADMIN_KEY)
    expect(page.locator("#settings-result")).to_contain_text("the largest that does is")
    page.get_by_label("Cache, MiB").fill("8")
    expect(page.locator("#settings-result")).to_be_empty()


def test_a_decimal_comma_is_read_in_a_share_and_refused_by_name_in_a_size(page, server):
    patches, posts = sent(page, "PATCH"), sent(page, "POST")

    def type_in(label, text):
        page.get_by_label(label, exact=True).clear()
        page.keyboard.type(text)  # key by key, which is how a number field loses the comma

    type_in("CPU share", "0,1")
    expect(press_set(page, ADMIN_KEY)).to_have_text("Set to 4 MiB at share 0.1.")
    for label, text in [
        *(("Cache, MiB", text) for text in ("25,5", "1,000", "1.000", "")),
        *(("CPU share", text) for text in ("1,5", "0,1,2", "-0,1")),
    ]:
        type_in(label, text)
        expect(press_set(page)).to_contain_text(f"{label}: “{text}” is not")
        page.locator("#discard").press("Enter")
    type_in("At most, MiB", "25,5")
    button(page, "Tune").click()
    expect(page.locator("#tuning-result")).to_contain_text("At most, MiB: “25,5” is not a whole number")
    assert (len(patches), posts, in_force(server)) == (1, [], (4, 0.1))


def test_set_sends_only_what_was_changed_and_the_other_fields_follow_the_server(page, server):
    size, share, patches = page.locator("#size"), page.locator("#share"), sent(page, "PATCH")
    share.fill("0.25")
    size.fill("5")
    size.fill("4")  # as it was
    patch(server, size_mib=6)
    poll(page)
    assert (size.input_value(), share.input_value()) == ("6", "0.25")
    patch(server, size_mib=8)  # which the page has not seen yet
    expect(result := press_set(page, ADMIN_KEY)).to_have_text("Set to 8 MiB at share 0.25.")
    assert patches == [("/admin/cache", {"cpu_share": 0.25})]

    patch(server, cpu_share=0.5)
    poll(page)
    assert (size.input_value(), share.input_value(), result.inner_text()) == ("8", "0.5", "")
    expect(press_set(page)).to_contain_text("nothing was sent")
    assert len(patches) == 1


def test_a_trials_values_stay_out_of_the_fields_and_a_double_click_starts_one_job(page, server):
    patches, posts = sent(page, "PATCH"), sent(page, "POST")
    status = server.http.get("/status").json()
    status["cache"] |= {"size_mib": 2, "cpu_share": 1, "on_trial": True}
    pretend(page, status)
    expect(page.locator("#trial-note")).to_contain_text("trying 2 MiB at share 1")
    assert page.locator("#share").input_value() == "0"
    page.locator("#size").fill("5")
    press_set(page, ADMIN_KEY)
    assert patches == [("/admin/cache", {"size_mib": 5})]

    page.unroute_all()
    with paused(engines(server)[0].pid):
        button(page, "Tune and apply").dblclick()
        page.keyboard.press("Enter")
        expect(page.locator("#tuning-result")).to_contain_text("…")
        expect(button(page, "Tune")).to_be_disabled()
        button(page, "Cancel the job").click()
    expect(page.locator("#tuning-result")).to_have_text("Cancelled. It was cancelled on request.")
    assert posts == [("/admin/tune", {"apply": True, "max_size_mib": None})]
    expect(button(page, "Tune")).to_be_enabled()


def test_a_contended_cpu_is_shown_with_what_the_server_does_about_it(page, server):
    notice, status = page.locator("#contention"), server.http.get("/status").json()
    expect(notice).to_be_hidden()
    status["cpu"] = {"core_wait": 0.62, "contended": True}
    for settings, effect in (
        ({"cpu_share": 0.5}, "fixed at 0.5, so it does not adapt"),
        ({"policy": "value"}, "uploads more of the misses"),
        ({"size_mib": 0}, "With no cache"),
    ):
        pretend(page, status | {"cache": status["cache"] | settings})
        expect(notice).to_be_visible()
        expect(notice).to_contain_text(effect)
    pretend(page, status | {"share_given": False})
    expect(notice).to_contain_text("uploads more of the misses")
    expect(notice).to_contain_text("62% of its time")
    page.unroute_all()
    poll(page)
    expect(notice).to_be_hidden()


def test_the_disks_part_shows_only_where_experts_are_read_from_it(page, server):
    notice, status = page.locator("#disk"), server.http.get("/status").json()
    expect(notice).to_be_hidden()
    totals = dict.fromkeys(status["totals"], 0) | {
        "tokens": 10,
        "ns": 4e8,
        "disk_ns": 1e8,
        "disk_bytes": 2**29,
    }
    status["at_change"]["totals"] = dict.fromkeys(totals, 0)
    pretend(page, status | {"model": "another", "disk": {"experts": 100, "room": 60}, "totals": totals})
    expect(notice).to_contain_text("room for 60% of them")
    expect(notice).to_contain_text(
        re.compile(r"waits 10(\.0)? ms for 51(\.2)? MiB, which is 25% of its time")
    )
    status["at_change"]["totals"] = totals  # the wait was another setting's
    pretend(page, status | {"model": "another", "disk": {"experts": 100, "room": 60}, "totals": totals})
    expect(page.locator("#disk-wait")).to_be_empty()


def test_what_was_measured_on_a_contended_cpu_is_not_offered(page, server):
    report = made_up_report(CacheSettings(4, 0.0))
    for core_wait, step in ((0.1, "Apply"), (0.8, "Tune now")):
        job = made_up_job(replace(report, speeds=replace(report.speeds, core_wait=core_wait)), finished_at=1)
        shown = job.model_dump(mode="json")
        pretend(page, server.http.get("/status").json() | {"jobs": [shown], "tuned": shown})
        expect(page.locator("#next-step")).to_have_text(step)
    expect(page.locator("#summary")).to_contain_text("Other programs were using the CPU")


def test_a_share_that_cannot_be_set_says_why(page, server):
    why = page.get_by_text("The value policy finds its own CPU share")
    patch(server, policy="value")
    page.reload()
    expect(page.get_by_label("Policy")).to_have_value("value")
    expect(page.locator(".edited")).to_have_count(0)
    expect(page.locator("#share")).to_be_disabled()
    expect(why).to_be_visible()
    page.get_by_label("Policy").select_option("classlru")
    expect(page.locator("#share")).to_be_enabled()
    expect(why).to_be_hidden()


def test_a_cache_that_was_turned_off_shows_no_experts_in_it(page, server):
    wait_until(lambda: server.http.get("/status").json()["experts"])
    patch(server, size_mib=0)
    poll(page)
    expect(page.locator("#heat-summary")).to_have_text("There is no cache.")
    expect(page.locator("#heat")).to_be_hidden()


def test_a_probes_figures_are_labelled_and_give_way_when_the_job_ends(page, server):
    status = server.http.get("/status").json()
    job = {"id": "a", "status": "running", "trigger": "request", "created_at": 0, "stage": "probing"}
    headline, caveat = page.locator("#token-time"), page.locator("#token-caveat")

    def decode(ms):
        status["totals"]["tokens"] += 10
        status["totals"]["ns"] += 10 * ms * 10**6
        pretend(page, status)

    def probe():
        status["jobs"] = [job | {"trying": "probe"}]
        status["cache"] |= {"cpu_share": 1, "on_trial": True}
        decode(90)
        decode(90)
        expect(headline).to_have_text("90.0 ms")
        expect(caveat).to_contain_text("probe of 4 MiB at share 1.")
        status["jobs"] = [job | {"status": "succeeded", "finished_at": 1}]
        status["cache"] |= {"cpu_share": 0, "on_trial": False}
        pretend(page, status)

    probe()
    for label in (caveat, page.locator("#charts-caveat")):
        expect(label).to_contain_text("probe of 4 MiB at share 1. In force now: 4 MiB at share 0.")
    decode(20)
    probe()
    status["jobs"][0]["id"] = "b"  # a whole job between two polls
    decode(90)
    expect(headline).to_have_text("20.0 ms")
    expect(caveat).to_be_empty()


def decode(server, tokens):
    server.post("/v1/completions", {"prompt": "Tides", "max_tokens": tokens, "ignore_eos": True})


@pytest.mark.parametrize("change", ["here", "elsewhere", "before the reload"])
def test_figures_from_before_a_change_say_so_on_a_page_that_did_not_see_them_made(page, server, change):
    caveat, share = page.locator("#token-caveat"), page.locator("#share-answer")
    patch(server, cpu_share=0.9)
    decode(server, 8)
    if change == "before the reload":
        patch(server, cpu_share=0)
    page.reload()
    expect(page.locator("#state")).to_have_text("Ready")
    if change == "here":
        page.locator("#share").fill("0")
        press_set(page, ADMIN_KEY)
    elif change == "elsewhere":
        patch(server, cpu_share=0)
        poll(page)
    expect(share).to_have_text("Not measured yet")
    expect(caveat).to_contain_text(
        re.compile("(before a change|other settings). In force now: 4 MiB at share 0.$")
    )
    expect(page.get_by_label("A prompt token’s time, ms")).to_have_text("–")  # noqa: RUF001

    decode(server, 8)
    page.reload()
    expect(caveat).to_be_empty()
    expect(share).to_have_text(re.compile("It is off|Not yet"))
    expect(page.locator("#split dd").nth(2)).to_have_text("0 ms")  # on the CPU


def test_a_change_that_was_undone_between_two_polls_is_not_in_the_figures(page, server):
    patch(server, cpu_share=0.9)
    decode(server, 8)
    patch(server, cpu_share=0)
    decode(server, 4)
    poll(page)
    expect(page.locator("#token-period")).to_have_text(re.compile("over the last [34]$"))
    expect(page.locator("#split dd").nth(2)).to_have_text("0 ms")  # on the CPU

    patch(server, cpu_share=0.5)
    pretend(page, server.http.get("/status").json() | {"jobs": [], "tuned": None})
    expect(page.locator("#change-reason")).to_have_text(re.compile(r"room for \d+ MiB\. A job finds"))


def test_apply_keeps_to_a_limit_that_was_typed_after_the_job(page, server):
    patch(server, size_mib=2)  # which no other test is at, so none of them is offered this job
    job = server.tune(max_size_mib=4)
    size, result = job["recommendation"]["size_mib"], page.locator("#next-step-result")
    poll(page)
    page.get_by_label("At most, MiB").fill("1,5")
    button(page, "Apply").click()
    expect(result).to_contain_text("is not a whole number")
    page.get_by_label("At most, MiB").fill(str(size - 1))
    button(page, "Apply").click()
    give_key(page, ADMIN_KEY)
    expect(result).to_contain_text(f"above the size limit of {size - 1} MiB")
    assert (server.admin.get("/admin/tune").json()[0]["id"], in_force(server)) == (job["id"], (2, 0))


def test_the_focus_stays_near_a_control_that_goes_away(page, server):
    answer = page.locator("#change-answer")
    page.locator("#size").fill("5")
    page.locator("#discard").press("Enter")
    expect(page.locator("#set")).to_be_focused()

    page.locator("#share").focus()
    patch(server, policy="value")
    poll(page)
    expect(page.locator("#policy")).to_be_focused()

    with paused(engines(server)[0].pid):
        button(page, "Tune now").press("Enter")
        give_key(page, ADMIN_KEY)
        expect(answer).to_be_focused()  # and not Cancel, which a second Enter would press
        page.keyboard.press("Tab")
        expect(button(page, "Cancel the job")).to_be_focused()
        page.keyboard.press("Enter")
    expect(button(page, "Tune now")).to_be_enabled()
    expect(answer).to_be_focused()

    page.locator("#size").focus()
    pretend(page, {"model": MARKUP, "state": "loading", "keys": []})
    expect(page.locator("#state")).to_be_focused()


def test_set_says_that_it_is_temporary(page):
    note = re.compile("until the server stops")
    expect(button(page, "Set")).to_have_accessible_description(note)
    expect(page.get_by_text(note)).to_be_visible()


def test_an_apply_that_is_refused_fails_or_is_undone_says_so_where_the_button_was(page, server):
    status, card = server.http.get("/status").json(), page.locator("#change")
    old, new = status["settled"], status["settled"] | {"cpu_share": 0.5}
    summary = {"action": MARKUP, "gain": "None.", "confidence": "Sure.", "warnings": ["It was busy."]}
    job = {"id": "gone", "status": "succeeded", "trigger": "request", "created_at": 0, "finished_at": 1}
    job |= {"recommendation": new, "summary": summary}
    job |= {"report": {"current": {"settings": old}, "table": [], "advice": []}}
    pretend(page, status | {"jobs": [job], "tuned": job})
    expect(card).to_contain_text(re.compile(f"{re.escape(MARKUP)}.*It was busy", re.DOTALL))
    button(page, "Apply").click()
    give_key(page, ADMIN_KEY)
    refusal = server.admin.post("/admin/tune/gone/apply").json()["error"]["message"]
    expect(card).to_contain_text(refusal)
    expect(button(page, "Apply")).to_be_enabled()

    trial = job | {"id": "trial", "source_job": "gone"}
    pretend(page, status | {"jobs": [trial | {"status": "failed", "error": "No room."}], "tuned": job})
    expect(card).to_contain_text(re.compile("Apply failed.*No room", re.DOTALL))
    expect(card).not_to_contain_text(refusal)
    trial["change"] = {"outcome": "rolled_back", "old": old, "new": new}
    pretend(page, status | {"jobs": [trial], "tuned": trial})
    expect(card).to_contain_text("Rolled back to 4 MiB at share 0")


def test_a_hung_server_is_not_ready_and_is_again_once_it_answers(page, server):
    state, banner = page.locator("#state"), page.locator("#banner")
    with paused(server.process.pid):
        page.clock.run_for(1000 + 5000)  # the next poll, and its time limit
        expect(state).to_have_text("Unreachable")
        expect(state).to_have_class("failed")
        expect(banner).to_contain_text("did not answer within 5 seconds")
        expect(page.get_by_text("The figures below are old")).to_be_visible()
    page.clock.run_for(1000)
    expect(state).to_have_text("Ready")
    assert banner.inner_text().strip() == ""


def test_a_server_whose_requests_fail_is_not_ready_and_says_why(page, server):
    pretend(page, server.http.get("/status").json() | {"state": "failed", "reason": "The helper is down."})
    expect(page.locator("#state")).to_have_class("failed")
    expect(page.get_by_role("alert")).to_have_text("The helper is down.")


def test_a_load_shows_its_progress_until_it_is_over(page, server):
    progress = {"text": "Reading the model: 25% of 59.00 GiB, at 2.00 GiB/s", "fraction": 0.25}
    pretend(page, {"model": "tiny", "state": "loading", "progress": progress, "keys": []})
    expect(page.get_by_role("progressbar", name=progress["text"])).to_have_attribute("value", "0.25")
    pretend(page, server.http.get("/status").json())
    expect(page.locator("#loading")).to_be_hidden()


def test_a_hung_engine_is_not_ready_and_a_double_click_does_not_stop_the_reply(page, server):
    posts, result = sent(page, "POST"), page.locator("#chat-result")
    with paused(engines(server)[0].pid):
        button(page, "Send").dblclick()
        wait_until(lambda: server.http.get("/status").json()["load"]["waiting"])
        poll(page)
        page.clock.fast_forward(31_000)
        expect(page.locator("#state")).to_have_text("No progress")
        expect(result).to_have_text("Waiting for the model…")
        button(page, "Stop").click()
        expect(result).to_have_text("Stopped.")
        expect(button(page, "Send")).to_be_focused()
    wait_until(lambda: not any(server.http.get("/status").json()["load"].values()))
    poll(page)
    expect(page.locator("#state")).to_have_text("Ready")
    assert len(posts) == 1


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (lambda route: route.abort(), "The server could not be reached."),
        (lambda route: route.fulfill(status=502, body="<h1>"), "The server answered with status 502."),
    ],
    ids=["down", "proxy"],
)
def test_a_failure_is_told_in_the_pages_words_until_the_server_is_back(page, answer, said):
    page.locator("#size").fill("5")
    page.route(re.compile("/(status|admin|v1)"), answer)
    expect(press_set(page, ADMIN_KEY)).to_have_text(said)
    for name in ("Send", "Tune"):
        button(page, name).click()
        expect(button(page, name)).to_be_enabled()
    messages = page.locator("#trouble, #settings-result, #chat-result, #tuning-result")
    expect(messages).to_contain_text([said] * 4)
    page.unroute_all()
    poll(page)
    expect(messages).to_have_text([""] * 4)
    assert page.locator("#size").input_value() == "5"


def test_a_long_prompt_shows_the_servers_progress_and_a_reply_at_its_limit_is_marked(page):
    page.evaluate("""() => {
        window.seen = [];
        const [text, bar] = ["chat-result", "prefill"].map((id) => document.getElementById(id));
        const note = () => bar.hidden || seen.push([text.textContent, bar.value, bar.max]);
        new MutationObserver(note).observe(text, { childList: true });
    }""")
    chat(page, "Tides rise. " * 60, ignore_eos=True, cache_prompt=False)
    seen = page.evaluate("seen")
    assert len({done for _, done, _ in seen}) >= 3
    assert all(text == f"Reading the prompt: {done} of {total} tokens…" for text, done, total in seen)
    expect(page.locator("#prefill")).to_be_hidden()
    expect(page.locator("#reply .cut")).to_contain_text("this page asks for at most 256 tokens")

    chat(page, "Say yes.", grammar='root ::= "yes"')
    expect(page.locator("#reply")).to_have_text("yes")


def test_a_reply_that_breaks_off_or_is_stopped_is_marked(page):
    # A stream that says one word, and then waits for the test.
    page.evaluate("""() => {
        const real = fetch;
        window.fetch = async (path, options) => {
            if (!path.includes("chat")) return real(path, options);
            const start = (stream) => {
                window.stream = stream;
                options.signal.onabort = () => stream.error(options.signal.reason);
                const line = (data) => `data: ${JSON.stringify(data)}\\n`;
                window.say = (data) => stream.enqueue(new TextEncoder().encode(line(data)));
                say({ choices: [{ delta: { content: "Tides" } }] });
            };
            return new Response(new ReadableStream({ start }));
        };
    }""")
    for ending, why, said in [
        ("stream.error(new TypeError('network error'))", "the reply failed", "The connection to the server"),
        ("stream.close()", "the reply failed", "The connection to the server was lost"),
        ("say({error: {message: 'The engine stopped.'}})", "the reply failed", "The engine stopped."),
        ("document.getElementById('stop').click()", "you stopped it", "Stopped."),
    ]:
        button(page, "Send").click()
        expect(page.locator("#reply")).to_have_text("Tides")
        page.evaluate(ending)
        expect(page.locator("#reply")).to_have_text(f"TidesCut off here: {why}.")
        expect(page.locator("#chat-result")).to_contain_text(said)


def test_the_heat_map_agrees_with_the_engines_own_counts(server):
    patch(server, size_mib=4)
    server.http.post("/v1/completions", json={"prompt": "Tides", "max_tokens": 20}).raise_for_status()

    def cached(status):
        return [len(layer["cached"]) for layer in status["experts"]]

    metrics = server.metrics()
    filled = [metrics[f'expertd_layer_cache_slots_filled{{layer="{layer}"}}'] for layer in range(4)]
    wait_until(lambda: cached(server.http.get("/status").json()) == filled)
    for layer in server.http.get("/status").json()["experts"]:
        assert len(layer["use"]) == 32
        assert sum(layer["use"]) == pytest.approx(4000, rel=0.1)  # four experts a token, in thousandths


def test_only_the_pages_files_are_served_and_each_under_the_policy(server):
    for path in ("/", "/static/index.html", "/static/page.js"):
        assert "default-src 'none'" in server.http.get(path).headers["Content-Security-Policy"]
    for path in ("/static/nothing.js", "/static/..%2Fstatus.py", "/static/%2E%2E"):
        assert server.http.get(path).status_code == 404


def test_a_server_with_no_gpu_shows_its_speed_and_nothing_to_tune(browser, synthetic):
    with serve(synthetic("tiny"), "--device", "cpu", "-t", 1) as server, visit(browser, server) as page:
        chat(page, "Hello.", ignore_eos=True)
        expect(page.locator("#token-time")).to_have_text(re.compile(r"\d ms"))
        expect(page.locator("#change-reason")).to_contain_text("no cache to tune")
        expect(button(page, "Set")).to_be_disabled()
        expect(page.get_by_text("The controls are off because")).to_be_visible()
        expect(page.locator("#emulated")).to_be_hidden()


def test_a_guarded_server_asks_once_for_each_key_and_sleeps_while_watched(browser, synthetic):
    flags = ("--api-key", "client-key", "--sleep-idle-seconds", 2)
    with serve(synthetic("tiny"), *EMULATED, *flags) as server, visit(browser, server, refusals=True) as page:
        expect(page.locator("#key")).to_be_focused()
        page.keyboard.press("Escape")
        expect(page.locator("#state")).to_have_text("Key needed")
        button(page, "Enter a key").click()
        give_key(page, "client-key")
        expect(page.locator("#state")).to_have_text(re.compile("Ready|Sleeping"))
        expect(page.locator("#state")).to_be_focused()
        wait_until(lambda: "sleeps until" in server.log())
        for _ in range(2):
            poll(page)
        expect(page.locator("#state")).to_have_text("Sleeping")
        assert "Waking" not in server.log()

        button(page, "Send").click()
        expect(page.locator("#chat-result")).to_contain_text("tokens, at")

        page.locator("#size").fill("5")
        button(page, "Set").click()
        expect(page.locator("#key-name")).to_have_text("Admin key")
        expect(page.locator("#key-refused")).to_be_empty()
        page.keyboard.press("Escape")
        expect(button(page, "Set")).to_be_enabled()
        expect(page.locator("#state")).to_have_text(re.compile("Ready|Sleeping"))

        page.reload()
        give_key(page, ADMIN_KEY)  # for the figures, and so for the controls too
        expect(page.locator("#size")).to_have_value("4")
        page.locator("#size").fill("5")
        expect(press_set(page)).to_contain_text("Set to 5 MiB")
