"""Writes metrics.md from what a real server answers at /metrics: `make docs`."""

import re
import tempfile
from pathlib import Path

from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from bench.harness.servers import start
from bench.synthetic import write_model
from expertd.server.bench.process import expertd
from expertd.server.router.metrics import LABEL

PAGE = Path(__file__).with_name("metrics.md")
FLAGS = "--device emulated -t 1 -c 256 --moe-cache-mib 4 --autotune off --api-key docs"

# A line `TABLE: a b` becomes the metrics whose names begin so after `expertd_`. The longest match wins, so
# the line with no words gets the rest.
TEXT = """\
# Metrics

<!-- Written by `make docs` from the metrics' own help texts. -->

`GET /metrics` gives these in Prometheus's text format, and does not wait for a busy engine. On a server with keys it
[needs one](operations.md#who-can-reach-what). There are ready-made [dashboards and alerts](operations.md#deploying).

| Question | PromQL |
|---|---|
| How fast does it generate? | `rate(expertd_decode_tokens_total[5m]) / rate(expertd_decode_seconds_total[5m])` |
| How fast does it read prompts? | `rate(expertd_prefill_tokens_total[5m]) / rate(expertd_prefill_seconds_total[5m])` |
| What is the cache's hit rate? | `rate(expertd_cache_hits_total[5m]) / (rate(expertd_cache_hits_total[5m]) + sum without (handled) (rate(expertd_cache_misses_total[5m])))` |
| How much of the prompts is reused? | `rate(expertd_prefix_cache_hits_total[5m]) / rate(expertd_prefix_cache_queries_total[5m])` |

Counters keep their values when the engine restarts. The engine's counters include a tuning job's own
traffic. No label holds text that a client chose.

## Requests

Where vLLM has the same metric, these have its name after the prefix, and its buckets. A request with several choices counts once
for each, except in the errors.

TABLE:

## Keys

These exist only on a server with API keys. `key` is [the key's name](operations.md#a-team).

TABLE: key_

## Where the time goes

TABLE: decode_ prefill_ measuring_

## The expert cache

An expert that a layer needs for a batch is one hit or one miss, however many tokens use it. Timing an upload keeps it from
overlapping other work, so only a sample is timed. The label `phase` is `decode` for small batches and `prefill` for larger ones.
The metrics of the CPU's share and of timed uploads that lack this label cover only the small ones.

TABLE: cache_ cpu_ experts_pinned upload_ phase_ layer_

## Memory and disk

The gauges are 0 while the engine sleeps. The disk's metrics are 0 unless
[the model is larger than RAM](how-it-works.md#a-model-larger-than-ram), and count a refill of the cache as `prefill`.

TABLE: vram_ kv_cache_allocated prefill_chunk memory_ disk_ expert_ram

## Drafts

These exist only while drafts are on.

TABLE: spec_ draft_

## Tuning

TABLE: tuning_ routing_log

## Several models

These exist only with [several models](models.md#several-models). Every `expertd_` series then has a `model_name` label, which is
empty for a request that was refused before its model was known. An engine's series exist only while its model is loaded, and start
from zero at each load.

TABLE: model_

## Processes

The `process_` metrics are those of the process that answers HTTP. The wait for a core is the Linux scheduler's figure, so it misses
a hypervisor, and programs that compete only for the RAM's bandwidth.

TABLE: engine_ cpu_contended process_
"""  # noqa: E501
TABLE = re.compile(r"^TABLE: ?(.*)", re.MULTILINE)


def scrape(model: Path) -> list[Metric]:
    """Of a server with a folder of models and a key, since that has every metric."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tiny.gguf").symlink_to(model)
        with start(*expertd("serve", "--models-dir", folder, *FLAGS.split())) as server:
            server.http.headers["Authorization"] = "Bearer docs"
            body = {"model": "tiny", "prompt": "a", "max_tokens": 16, "ignore_eos": True}
            server.post("/v1/completions", body)
            return list(text_string_to_metric_families(server.admin.get("/metrics").raise_for_status().text))


def row(family: Metric) -> str:
    labels: dict[str, dict[str, None]] = {}
    for sample in family.samples:
        for label, value in sample.labels.items():
            if label not in (LABEL, "le"):
                labels.setdefault(label, {})[value] = None
    name = family.name + "_total" * (family.type == "counter") + f"{{{','.join(labels)}}}" * bool(labels)
    meaning = re.sub(r"--[\w-]+|expertd_\w+", r"`\g<0>`", family.documentation)
    for label, (*others, last) in labels.items():
        if others and not last.isdigit() and label != "phase":  # a fixed set that TEXT does not give
            meaning += f" `{label}` is {', '.join(f'`{value}`' for value in others)} or `{last}`."
    return f"| `{name}` | {family.type} | {meaning} |"


def page(model: Path) -> str:
    rows = {words: ["| Metric | Type | Meaning |", "|---|---|---|"] for words in TABLE.findall(TEXT)}
    tables = {beginning: words for words in rows for beginning in words.split(" ")}
    for family in sorted(scrape(model), key=lambda family: family.name):
        matches = filter(family.name.removeprefix("expertd_").startswith, tables)
        rows[tables[max(matches, key=len)]].append(row(family))
    return TABLE.sub(lambda line: "\n".join(rows[line[1]]), TEXT)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        PAGE.write_text(page(write_model(Path(scratch, "tiny.gguf"), "tiny")))
