"""The real cache and the real CPU share, on the starter model and the emulated GPU."""

from types import SimpleNamespace

import pytest

from bench.agreement import counts
from bench.harness.oracle import replay_upstream
from bench.harness.servers import serve

SIZE_MIB = 128
SHARES = (0, 0.5, 1)
# In nats. The emulated GPU has the CPU's kernels, so only the order of a few additions can differ.
TOLERANCE = 0.01

FLAGS = ("--device", "emulated", "-t", 1, "-c", 1024, "-np", 1, "--autotune", "off", "--load-mode", "mmap")
LONG = (
    "Bees keep the middle of their hive near thirty-five degrees all year. In summer they fan their wings "
    "at the door and spread water on the comb, and in winter they"
)


def generate(server, prompt, tokens):
    request = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0, "logprobs": 5}
    return server.http.post("/v1/completions", json=request).json()["choices"][0]["logprobs"]


def exercise(model, *flags, env=None):
    with serve(model, *FLAGS, *flags, env=env) as server:
        generate(server, "Fill", 8)
        full = server.metrics()
        scores = generate(server, LONG, 24)
        return SimpleNamespace(full=full, end=server.metrics(), scores=scores)


@pytest.fixture(scope="module")
def uncached(starter):
    return exercise(starter, "-cmoe", "--moe-cache-mib", 0)


@pytest.fixture(scope="module")
def runs(starter, tmp_path_factory):
    runs = {}
    for share in SHARES:
        trace = tmp_path_factory.mktemp("trace") / "trace.mct"
        flags = ("--moe-cache-mib", SIZE_MIB, "--moe-cache-cpu-share", share)
        runs[share] = exercise(starter, *flags, env={"LLAMA_MOE_CACHE_TRACE": str(trace)})
        runs[share].trace = trace
    return runs


@pytest.mark.parametrize("share", SHARES)
def test_logits_match_an_uncached_run(runs, uncached, share):
    assert runs[share].scores["tokens"] == uncached.scores["tokens"]
    for found, expected in zip(
        runs[share].scores["top_logprobs"], uncached.scores["top_logprobs"], strict=True
    ):
        assert found == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("share", SHARES)
def test_the_cpu_takes_its_share_of_the_misses_once_the_cache_is_full(runs, share):
    full, end = runs[share].full, runs[share].end
    assert full["expertd_cache_slots_filled"] == full["expertd_cache_slots"] > 0
    on_cpu = counts(end).cpu_misses - counts(full).cpu_misses
    uploaded = counts(end).upload_misses - counts(full).upload_misses
    assert on_cpu / (on_cpu + uploaded) == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("share", SHARES)
def test_counters_equal_upstreams_replay_of_the_trace(runs, share):
    assert counts(runs[share].end) == replay_upstream(runs[share].trace, SIZE_MIB, share)


def test_the_cpu_share_costs_nothing_at_share_zero_and_reads_more_as_it_grows(runs):
    none, half, everything = (runs[share].end for share in SHARES)
    assert none["expertd_cpu_share_seconds_total"] == 0 < half["expertd_cpu_share_seconds_total"]
    read = [metrics["expertd_cpu_share_bytes_total"] for metrics in (none, half, everything)]
    assert 0 == read[0] < read[1] < read[2]


def test_a_run_without_a_cache_counts_its_cpu_work_apart(uncached):
    assert counts(uncached.end) == (0, 0, 0, 0)
    assert uncached.end["expertd_cpu_share_seconds_total"] == 0
    assert uncached.end["expertd_cpu_uncached_seconds_total"] > 0


def test_a_large_batch_uploads_only_the_experts_that_the_cache_lacks(runs, uncached):
    prefill = 'expertd_upload_bytes_total{phase="prefill"}'
    assert runs[0].full[prefill] == 0
    assert 0 < runs[0].end[prefill] < uncached.end[prefill]


@pytest.mark.parametrize(
    "name",
    [
        "cache_hits_total",
        "cache_misses_total",
        "cache_slots_filled",
        "cpu_share_bytes_total",
        "cpu_share_seconds_total",
        "upload_bytes_total",
        "upload_timed_bytes_total",
        "upload_timed_seconds_total",
    ],
)
def test_the_layers_add_up_to_the_whole(runs, name):
    def total(metric):
        return sum(value for key, value in runs[0.5].end.items() if key.partition("{")[0] == metric)

    assert total(f"expertd_layer_{name}") == pytest.approx(total(f"expertd_{name}"))
    assert total(f"expertd_{name}") > 0
