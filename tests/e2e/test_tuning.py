import json
import os
import re
import signal
import subprocess

import pytest

from bench.harness.servers import ADMIN_KEY, expertd, free_port, serve, wait_until

SLOW_LINK = (
    "--device",
    "emulated",
    "-t",
    1,
    "-c",
    2048,
    "--emulated-link-gibs",
    0.1,
    "--emulated-cpu-gibs",
    0.5,
    # Other tests run beside these, whose gains are large enough to show through that.
    "--contention-limit",
    1,
)
START = {"size_mib": 4, "cpu_share": 0.0, "policy": "classlru"}
QUESTIONS = (
    "How do tides work?",
    "Suggest a soup.",
    "Fix my bicycle.",
    "What is a prime?",
    "Name some birds.",
)


@pytest.fixture(scope="module")
def server(synthetic):
    flags = ("--moe-cache-mib", 4, "--moe-cache-cpu-share", 0, "--emulated-vram-mib", 2048)
    with serve(synthetic("tiny"), *SLOW_LINK, *flags) as server:
        yield server


def settings_in(state):
    """Under `value` the share is a measurement."""
    return {name: state[name] for name in START} | ({"cpu_share": None} if state["policy"] == "value" else {})


def in_force(server):
    return settings_in(server.admin.get("/admin/cache").json())


def start_job(server, **body):
    reply = server.admin.post("/admin/tune", json=body)
    assert reply.status_code == 202
    return lambda: server.admin.get(reply.headers["Location"]).json()


def tune(*arguments, env=()):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("EXPERTD_ADMIN")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(expertd("tune", *arguments), env=inherited | dict(env), **pipes)


def test_a_patch_changes_only_what_it_names(server):
    try:
        form = {"Content-Type": "application/x-www-form-urlencoded"}  # as `curl -d` sends it
        state = server.admin.patch("/admin/cache", content='{"cpu_share": 1}', headers=form).json()
        assert settings_in(state) == START | {"cpu_share": 1}
        state = server.admin.patch("/admin/cache", json={"size_mib": 0}).json()
        assert (state["size_mib"], state["cpu_share"], state["slots"]) == (0, 1, 0)
        assert server.metrics()["expertd_cache_size_bytes"] == 0
    finally:
        server.admin.patch("/admin/cache", json=START)


def test_a_size_that_does_not_fit_is_refused_with_the_largest_that_does(server):
    refusal = server.admin.patch("/admin/cache", json={"size_mib": 5000, "cpu_share": 0.5})
    assert (refusal.status_code, in_force(server)) == (400, START)
    largest = int(re.search(r"largest that does is (\d+) MiB", refusal.text)[1])
    assert largest == server.admin.get("/admin/cache").json()["largest_size_mib"]
    assert server.admin.patch("/admin/cache", json={"size_mib": largest + 1}).status_code == 400
    assert server.admin.patch("/admin/cache", json={"size_mib": largest}).json()["size_mib"] == largest
    server.admin.patch("/admin/cache", json=START)


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        *[
            ("cache", f'{{"cpu_share": {bad}}}', "cpu_share")
            for bad in ("NaN", "1e999", -0.1, 1.1, '"1"', "true")
        ],
        *[("cache", f'{{"size_mib": {bad}}}', "size_mib") for bad in (-1, 4.5, '"4"', "true", 10**30)],
        ("cache", '{"policy": "fifo"}', "classlru"),
        ("cache", '{"size_mib": 5, "share": 0.5}', "share"),
        ("cache", "[]", "JSON object"),
        ("cache", "{", "not valid JSON"),
        ("tune", '{"apply": "yes"}', "apply"),
        ("tune", '{"max_size_mib": -1}', "max_size_mib"),
        ("tune", '{"aply": true}', "aply"),
    ],
)
def test_a_wrong_value_is_named_and_changes_nothing(server, route, body, named):
    jobs = server.admin.get("/admin/tune").json()
    reply = server.admin.request("PATCH" if route == "cache" else "POST", f"/admin/{route}", content=body)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]
    assert (in_force(server), server.admin.get("/admin/tune").json()) == (START, jobs)


@pytest.mark.parametrize(("method", "path"), [("GET", ""), ("DELETE", ""), ("POST", "/apply")])
def test_an_unknown_job_is_a_404(server, method, path):
    reply = server.admin.request(method, f"/admin/tune/nothing{path}")
    assert reply.status_code == 404
    assert "GET /admin/tune" in reply.json()["error"]["message"]


@pytest.mark.parametrize("route", ["GET cache", "PATCH cache", "POST tune", "GET tune", "DELETE tune/1"])
def test_the_routes_need_the_admin_key(server, route):
    method, path = route.split()
    assert server.http.request(method, f"/admin/{path}").status_code == 401


def test_chat_at_share_0_on_a_slow_link_leads_to_a_high_share(server, tmp_path):
    for seed, question in enumerate(QUESTIONS):
        messages = [{"role": "user", "content": question}]
        server.client.chat.completions.create(
            model="any", messages=messages, max_tokens=100, seed=seed, extra_body={"ignore_eos": True}
        )
    (tmp_path / "admin.key").write_text(f"\ufeff{ADMIN_KEY}\r\n")
    command = tune(
        "--url", f"{server.url}/v1/", "--max-size-mib", 4, "--json", env={"EXPERTD_STATE_DIR": tmp_path}
    )
    out, progress = command.communicate()
    assert command.returncode == 0, progress
    job = json.loads(out)
    assert (job["status"], job["change"], in_force(server)) == ("succeeded", None, START)
    assert job["recommendation"]["size_mib"] in range(1, 5)
    assert job["recommendation"]["cpu_share"] >= 0.7
    assert "probing" in progress
    metrics = server.metrics()
    assert metrics['expertd_tuning_jobs_total{status="succeeded"}'] == 1
    assert metrics["expertd_tuning_recommendation_waiting"] == 1
    assert metrics["expertd_routing_log_size_bytes"] > 0

    port = server.url.rpartition(":")[2]
    (config := tmp_path / "expertd.toml").write_text(
        f'host = "0.0.0.0"\nport = {port}\nadmin-key = "{ADMIN_KEY}"\nmodel = "not/here.gguf"\n'
    )
    out, said = tune("--config", config, "--job", "last", "--markdown").communicate()
    opening = [line.partition(":** ")[2] for line in out.splitlines()[:3]]
    assert opening == [job["summary"][line] for line in ("action", "gain", "confidence")], said
    assert "--moe-cache-cpu-share" in out
    assert "\n|" in out
    assert f"`--job {job['id']} --apply`" in out

    try:
        route = f"/admin/tune/{job['id']}/apply"
        refusal = server.admin.post(route, json={"max_size_mib": 0})
        assert (refusal.status_code, "above the size limit of 0 MiB" in refusal.text) == (409, True)
        out, progress = tune(
            "--config", config, "--job", job["id"].upper(), "--apply", "--json"
        ).communicate()
        tried = json.loads(out)
        assert (tried["source_job"], tried["summary"]["measured"]) == (job["id"], True), progress
        assert tried["change"]["outcome"] == "kept"
        assert "--moe-cache-cpu-share 0 again" in tried["summary"]["warnings"][-1]
        assert settings_in(tried["change"]["new"]) == settings_in(job["recommendation"])
        assert len(server.admin.get("/admin/tune").json()) == 2
    finally:
        server.admin.patch("/admin/cache", json=START)


def test_ctrl_c_cancels_the_job_and_undoes_its_trial(server):
    command = tune("--url", server.url, "--apply", "--max-size-mib", 4, env={"EXPERTD_ADMIN_KEY": ADMIN_KEY})
    wait_until(lambda: in_force(server) != START)
    command.send_signal(signal.SIGINT)
    _, said = command.communicate()
    assert (command.returncode, "Traceback" in said) == (130, False)
    assert (server.admin.get("/admin/tune").json()[0]["status"], in_force(server)) == ("cancelled", START)


def test_the_commands_faults_are_one_line_each(server, tmp_path):
    key = ("--admin-key", ADMIN_KEY)
    commands = {
        "refused the admin key": tune("--url", server.url, "--admin-key", "wrong"),
        "there is no admin key": tune("--url", server.url, "--state-dir", tmp_path),
        "no server answers": tune("--port", free_port(), *key),
        "--port cannot be 'eighty'": tune("--port", "eighty", *key),
        "max_size_mib": tune("--url", server.url, "--max-size-mib", -1, *key),
    }
    for cause, command in commands.items():
        (line,) = command.communicate()[1].splitlines()
        assert (command.returncode, cause in line) == (1, True), line


def test_a_tuned_setting_and_the_history_outlive_a_kill_and_flags_still_hold(synthetic, tmp_path):
    command = (synthetic("tiny"), *SLOW_LINK, "-cmoe", "--state-dir", tmp_path)
    with serve(*command) as server:
        untuned = in_force(server)
        server.admin.patch("/admin/cache", json=START)
        show = start_job(server, apply=True, max_size_mib=4)  # on an idle server with an empty log
        wait_until(lambda: show()["finished_at"])
        applied, tuned = show(), in_force(server)
        assert applied["status"] == "succeeded", applied["error"]
        change, metrics = applied["change"], server.metrics()
        assert change["outcome"] == "kept"
        assert (settings_in(change["old"]), settings_in(change["new"])) == (START, tuned)
        assert tuned not in (START, untuned)
        assert metrics["expertd_tuning_changes_applied_total"] == 1
        assert metrics["expertd_tuning_recommendation_waiting"] == 0
        for kind in ("old", "predicted", "measured"):
            assert (
                metrics[f'expertd_tuning_tokens_per_second{{kind="{kind}"}}']
                == change[f"{kind}_tokens_per_second"]
            )

        server.admin.patch("/admin/cache", json=START)
        running, queued = start_job(server, apply=True, max_size_mib=4), start_job(server)
        wait_until(lambda: in_force(server) != START)
        assert (running()["status"], queued()["status"]) == ("running", "queued")
        server.process.kill()

    with serve(*command) as server:
        assert in_force(server) == tuned
        jobs = server.admin.get("/admin/tune").json()
        assert [job["status"] for job in jobs] == ["failed", "failed", "succeeded"]
        assert "server stopped" in jobs[1]["error"]
        assert server.admin.get(f"/admin/tune/{applied['id']}").json() == applied

    with serve(*command, "--moe-cache-cpu-share", 0.15) as server:
        assert in_force(server) == tuned | {"cpu_share": 0.15, "policy": "classlru"}
