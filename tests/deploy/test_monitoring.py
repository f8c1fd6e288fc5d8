"""A real Prometheus, on our config, scrapes a real server under traffic and a tuning job."""

import json
import math
import re
import shutil
import time
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest
import yaml

from bench.harness.servers import ROOT, free_port, serve, wait_until
from deploy.grafana.generate import FOLDER
from docs import metrics_page
from expertd.engine.protocol.config import GIB
from tests.tools import background, run, tool

BOARDS = [json.loads(path.read_text()) for path in sorted(FOLDER.iterdir())]
PANELS = {panel["title"]: panel for board in BOARDS for panel in board["panels"]}
RULES = ROOT / "deploy/prometheus/alerts.yaml"

# On so slow a link, tuning has a higher share to try.
FLAGS = "--device emulated -t 1 -c 2048 --emulated-link-gibs 0.1 --emulated-cpu-gibs 0.5"
FLAGS += " --moe-cache-mib 4 --moe-cache-cpu-share 0.25 --autotune off"
FLAGS += " --api-key none"  # the one that `server.client` sends
FLAGS += " --contention-limit 1"  # other tests run beside these, and a job must still make its trial
SCRAPE_SECONDS = 0.2


class Prometheus:
    def __init__(self, http):
        self.http = http

    def scrape(self):
        """Waits for a scrape that begins after now, and returns its time."""
        now = time.time()

        def latest():
            with suppress(httpx.HTTPError):
                return self.query(f"timestamp(expertd_engine_up) > {now}", time.time())
            return None

        return wait_until(latest)[0]

    def query(self, expression, end, start=0):
        """The values, with Grafana's variables filled in so that each window runs from `start` to `end`."""
        window = f"{round((end - start) * 1000) + 2}ms"
        expression = (
            re.sub(r"\$__(rate_interval|range)|75s", window, expression)
            .replace("$instance", ".+")
            .replace("$model", ".*")
        )
        reply = self.http.post("/api/v1/query", data={"query": expression, "time": end + 0.001})
        found = sorted(reply.raise_for_status().json()["data"]["result"], key=lambda s: str(s["metric"]))
        return [float(series["value"][1]) for series in found]

    def panel(self, title, end, start):
        return [self.query(target["expr"], end, start) for target in PANELS[title]["targets"]]


def chat(server):
    for seed, question in enumerate(["How do tides work?", "Suggest a soup.", "Suggest a soup."]):
        messages = [{"role": "user", "content": question}]
        server.client.chat.completions.create(
            model="any", messages=messages, max_tokens=80, seed=seed, extra_body={"ignore_eos": True}
        )


@pytest.fixture(scope="module")
def server(synthetic):
    with serve(synthetic("tiny"), *FLAGS.split(), env={"EXPERTD_METRICS_KEY": "scraper"}) as server:
        server.http.headers["Authorization"] = "Bearer none"
        yield server


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    config = yaml.safe_load(RULES.with_name("prometheus.yaml").read_text())
    config["global"]["scrape_interval"] = f"{SCRAPE_SECONDS * 1000:.0f}ms"
    config["scrape_configs"][0]["static_configs"] = [{"targets": [server.url.removeprefix("http://")]}]
    config["scrape_configs"][0]["authorization"]["credentials_file"] = "key"
    (folder / "key").write_text("scraper")
    (folder / "prometheus.yaml").write_text(yaml.dump(config))
    shutil.copy(RULES, folder)
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with (
        background(tool("prometheus"), *flags, cwd=folder),
        httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as http,
    ):
        yield Prometheus(http)


@pytest.fixture(scope="module")
def story(server, prometheus):
    """Chats, a job that applies its advice, and changes by hand, with a scrape between each and the next."""
    start = prometheus.scrape()
    chat(server)
    chatted, state = prometheus.scrape(), server.admin.get("/admin/cache").json()
    job = server.admin.post("/admin/tune", json={"apply": True, "max_size_mib": 4}).headers["Location"]
    wait_until(lambda: server.admin.get(job).json()["finished_at"], 400)
    assert server.admin.get(job).json()["status"] == "succeeded"
    server.admin.patch("/admin/cache", json={"policy": "value"}).raise_for_status()
    prometheus.scrape()
    server.admin.patch("/admin/cache", json={"size_mib": 5, "cpu_share": 0.55}).raise_for_status()
    return SimpleNamespace(start=start, chatted=chatted, state=state, end=prometheus.scrape())


@pytest.mark.parametrize("title", PANELS)
def test_every_panel_has_data(prometheus, story, title):
    for values in prometheus.panel(title, story.end, story.start):
        assert values
        assert all(map(math.isfinite, values))


def test_the_headline_panels_agree_with_the_admin_route(prometheus, story):
    def shown(title):
        return prometheus.panel(title, story.chatted, story.start)

    state, seconds = story.state, story.chatted - story.start
    uploads = state["misses"] - state["cpu_misses"]
    cpu_gib = state["cpu_misses"] * state["uploaded_bytes"] / uploads / GIB  # all its experts are one size

    def near(*values):
        return pytest.approx(values, rel=0.01)

    assert shown("Hit rate") == [near(state["hit_rate"])]
    assert shown("Misses by who handled them") == [near(state["cpu_misses"] / seconds, uploads / seconds)]
    assert shown("CPU-share time") == [near(cpu_gib / state["cpu_gibs"] / seconds)]
    speeds = [near(state["upload_gibs"] * GIB), near(state["cpu_gibs"] * GIB)]
    assert shown("Upload bandwidth and CPU read speed") == speeds


def test_the_parts_of_a_tokens_time_make_up_a_decode_step(prometheus, story):
    (uploads,), (cpu,), (rest,) = prometheus.panel("A token's time", story.chatted, story.start)
    (seconds,), (tokens,), (gaps,) = (
        prometheus.query(f"expertd_{name}", story.chatted)
        for name in ("decode_seconds_total", "decode_tokens_total", "inter_token_latency_seconds_count")
    )
    assert min(uploads, cpu) > 0
    assert uploads + cpu + rest == pytest.approx(seconds / tokens, rel=0.01)
    assert tokens == gaps
    assert seconds < story.chatted - story.start


def test_a_prompts_time_and_the_vram_are_accounted_for(server, prometheus, story):
    start, before = prometheus.scrape(), server.metrics()
    for length in (88, 512):  # one is split with the CPU, and one is all uploaded
        body = {"prompt": [33 + (length + 7 * at) % 90 for at in range(length)], "max_tokens": 1}
        server.http.post("/v1/completions", json=body).raise_for_status()
    end, after = prometheus.scrape(), server.metrics()
    grown = {name.removeprefix("expertd_"): value - before.get(name, 0) for name, value in after.items()}
    assert (grown["prefill_tokens_total"], grown["decode_tokens_total"]) == (600, 0)
    for name in ("cpu_share_seconds", "cpu_share_bytes", "upload_timed_seconds", "upload_timed_bytes"):
        assert grown[f'phase_{name}_total{{phase="prefill"}}'] > 0
        assert after[f'expertd_phase_{name}_total{{phase="decode"}}'] == pytest.approx(
            after[f"expertd_{name}_total"]
        )
    (waiting,), (cpu,), (moving,), (rest,) = prometheus.panel("A prompt token's time", end, start)
    assert min(waiting, cpu, rest) > 0
    seconds = grown["prefill_seconds_total"] + grown["memory_move_seconds_total"]
    assert waiting + cpu + moving + rest == pytest.approx(seconds / 600, rel=0.01)
    (weights,), (kv,), (buffers,), (cache,) = prometheus.panel("VRAM", end, start)
    assert min(weights, kv, buffers) > 0
    # With a share, classlru has upstream's number of slots, which leaves a few experts' room unused.
    assert 0.9 < cache / after["expertd_cache_size_bytes"] <= 1


def test_changes_are_annotated_and_nothing_else_is(prometheus, story):
    events = {event["name"]: event["expr"] for board in BOARDS for event in board["annotations"]["list"]}

    def marked(end):
        return {name for name, query in events.items() if prometheus.query(query, end, story.start)}

    assert marked(story.chatted) == set()
    assert marked(story.end) == {"Size changes", "Share changes", "Policy changes"}


def test_the_rules_load_and_read_metrics_that_exist(prometheus, story):
    (group,) = prometheus.http.get("/api/v1/rules").json()["data"]["groups"]
    names = {name for rule in group["rules"] for name in re.findall(r"(?<!:)expertd_\w+", rule["query"])}
    assert names
    only_with_several_models = ["expertd_model_load_failed"]
    assert [name for name in names if not prometheus.query(name, story.end)] == only_with_several_models
    assert prometheus.query('up{job="expertd"}', story.end) == [1]


def test_promtool_accepts_the_metrics(server, story):
    run("promtool", "check", "metrics", input=server.http.get("/metrics").text)


def test_the_metrics_page_is_what_a_server_generates(synthetic):
    assert metrics_page.PAGE.read_text() == metrics_page.page(synthetic("tiny")), "run `make docs`"
