"""Writes the dashboards as JSON: python -m deploy.grafana.generate"""

import json
from pathlib import Path

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.grafana.panels import board, chart, event, in_range, number, quantiles, rate, series, stacked

FOLDER = Path(__file__).parent / "dashboards"

UPLOAD_SPEED = f"{rate('upload_timed_bytes_total')} / {rate('upload_timed_seconds_total')}"
CPU_SPEED = (
    f"({rate('cpu_share_bytes_total')} + {rate('cpu_uncached_bytes_total')})"
    f" / ({rate('cpu_share_seconds_total')} + {rate('cpu_uncached_seconds_total')})"
)
USES = ("weights", "kv", "buffers", "cache")  # of VRAM, from the bottom of the stack


def hit_rate(prefix: str = "", by: str = "") -> str:
    hits, misses = (rate(f"{prefix}cache_{kind}_total", by=by) for kind in ("hits", "misses"))
    return f"{hits} / ({hits} + {misses})"


def token_time() -> dict[str, str]:
    whole, cpu, tokens = (rate(f"decode_{name}_total") for name in ("seconds", "cpu_seconds", "tokens"))
    # Only a sample of uploads is timed. Before the first, there is no speed to divide by.
    speed = f"({series('upload_bandwidth_bytes_per_second')} > 0)"
    sent = f"rate({series('decode_upload_bytes_total')}[$__rate_interval])"
    uploads = f"(sum({sent} / {speed}) or vector(0))"
    rest = f"clamp_min({whole} - {cpu} - {uploads}, 0)"
    return {
        "uploads (estimate)": f"({whole} - {cpu} - {rest}) / {tokens}",
        "CPU share": f"{cpu} / {tokens}",
        "the rest": f"{rest} / {tokens}",
    }


def prompt_time() -> dict[str, str]:
    names = ("seconds", "cpu_seconds", "upload_wait_seconds", "tokens")
    whole, cpu, waiting, tokens = (rate(f"prefill_{name}_total") for name in names)
    return {
        "awaiting uploads": f"{waiting} / {tokens}",
        "CPU share": f"{cpu} / {tokens}",
        "moving memory": f"{rate('memory_move_seconds_total')} / {tokens}",
        "the rest": f"clamp_min({whole} - {cpu} - {waiting}, 0) / {tokens}",
    }


def by_phase(name: str) -> str:
    return rate(f"phase_{name}_total", by="phase")


def changed(name: str) -> str:
    """Grafana looks for events once a minute, and the window must also hold the scrape before."""
    return f"changes({series(name)}[75s]) > 0"


def expert_cache() -> Dashboard:
    split = chart(
        "A token's time",
        "s",
        "Decode time for each token, over all streams. Uploads large: raise the CPU share or the cache size. "
        "CPU share large: lower the share, or check --threads. The rest large: misses are not what is slow. "
        "Uploads are bytes over sampled bandwidth. Where they overlap the CPU's work, the rest reads low.",
        token_time(),
        span=24,
    )
    prompt = chart(
        "A prompt token's time",
        "s",
        "Prefill time for each computed token. Awaiting uploads large: pin the experts, or allow larger "
        "chunks with -b. Moving memory large: raise --min-ubatch-size or --kv-step. The rest is the device's "
        "own work, and uploads that outlast the CPU's share of a mid-size batch.",
        prompt_time(),
    )
    vram = chart(
        "VRAM",
        "bytes",
        "The cache gets what the others leave. Spikes of buffers are long prompts. If the KV cache "
        "squeezes it, use -ctk q8_0 -ctv q8_0, or a shorter --ctx-size.",
        {use: f"sum({series('vram_bytes', f'use={json.dumps(use)}')})" for use in USES},
    )
    misses = chart(
        "Misses by who handled them",
        "cps",
        "Experts a second that were not in the cache. All are uploaded while it fills. After that the CPU "
        "should take about its share: if it takes none, look for a warning in the start-up log.",
        {"{{handled}}": rate("cache_misses_total", by="handled")},
    )
    panels = [
        stacked(split),
        stacked(prompt),
        stacked(vram),
        chart(
            "Hit rate",
            "percentunit",
            "Experts found in the cache, of those looked up. If it falls and stays down, the traffic has "
            "changed or the cache is too small: run `expertd tune`, or free VRAM with a shorter --ctx-size.",
            {"hit rate": hit_rate()},
        ).max(1),
        stacked(misses),
        chart(
            "CPU-share time",
            "percentunit",
            "The part of each second that the CPU spent on misses. If it rises and tokens get no faster, "
            "the GPU is waiting for the CPU: lower the share, or stop other work on those cores.",
            {"CPU share": rate("cpu_share_seconds_total")},
        ),
        chart(
            "Upload bandwidth and CPU read speed",
            "binBps",
            "The faster of the two should take more of the misses: `expertd tune` finds how many. If uploads "
            "slow down, check the PCIe link's width, that the experts are pinned, and for page faults.",
            {"upload": UPLOAD_SPEED, "CPU": CPU_SPEED},
        ),
        chart(
            "Waiting for a core",
            "percentunit",
            "The part of its time in which the engine could have run and had no core. Above "
            "--contention-limit, other programs are using the CPU. The value policy then uploads more of "
            "the misses, and a fixed share does not adapt. Stop those programs, or give them other cores.",
            {"{{instance}} {{model_name}}": series("engine_core_wait_ratio")},
            span=24,
        ).max(1),
        chart(
            "CPU-share time by phase",
            "percentunit",
            "Prefill is a prompt's mid-size batches. If it stays at 0 under such prompts, look for "
            "--disable, or a cache with fewer slots than a layer has experts.",
            {"{{phase}}": by_phase("cpu_share_seconds")},
            span=8,
        ),
        chart(
            "CPU-share bytes by phase",
            "binBps",
            "Experts that the CPU read, and so kept off the link, idle time included. If decode's is near "
            "the RAM's speed, only a larger cache helps.",
            {"{{phase}}": by_phase("cpu_share_bytes")},
            span=8,
        ),
        chart(
            "Upload bandwidth by phase",
            "binBps",
            "Of recent timed uploads; 0 before the first. If both are far below the link's speed, check "
            "its width and that the experts are pinned.",
            {"{{phase}} {{instance}} {{model_name}}": series("phase_upload_bandwidth_bytes_per_second")},
            span=8,
        ),
        chart(
            "Hit rate by layer",
            "percentunit",
            "Layers that spread their tokens widely hit less. If all are low, enlarge the cache. If only a "
            "few are, keep their experts on the GPU with -ot.",
            {"{{layer}}": hit_rate("layer_", by="layer")},
        ).max(1),
        chart(
            "Fill",
            "percentunit",
            "Slots that hold an expert. If it stays low under traffic, the cache is larger than the traffic "
            "needs: give the memory to context. If it keeps dropping, look for restarts.",
            {"{{instance}} {{model_name}}": f"{series('cache_slots_filled')} / {series('cache_slots')}"},
        ).max(1),
        chart(
            "Cache size",
            "bytes",
            "The size in force; VRAM shows how much of it is held. Short steps are a tuning job's trials. "
            "If it is small, `expertd doctor MODEL` shows what holds the VRAM.",
            {"{{instance}} {{model_name}}": series("cache_size_bytes")},
            span=8,
        ),
        chart(
            "CPU share",
            "percentunit",
            "The part of the misses that is given to the CPU. If speed fell at a change, set the old value "
            "with PATCH /admin/cache.",
            {"{{instance}} {{model_name}}": series("cpu_share_ratio")},
            span=8,
        ).max(1),
        chart(
            "Predicted and measured speed",
            "suffix: tok/s",
            "The last change that tuning tried: the old settings, and the new as predicted and as measured. "
            "Empty until a job has tried one. If the two are far apart, tune again on a quiet machine.",
            {"{{kind}} {{instance}} {{model_name}}": series("tuning_tokens_per_second")},
            span=8,
        ),
    ]
    # The value policy moves its share all the time.
    policies = f"count_over_time({series('cache_policy_info')}[75s])"
    self_moving = series("cache_policy_info", 'policy="value"')
    events = [
        event("Size changes", "blue", changed("cache_size_bytes")),
        event(
            "Share changes",
            "orange",
            f"{changed('cpu_share_ratio')} unless on (instance, model_name) {self_moving}",
        ),
        event("Policy changes", "purple", f"count by (instance, model_name) ({policies}) > 1"),
    ]
    return board("Expert cache", panels, events)


def serving() -> Dashboard:
    panels = [
        number(
            "Engines up",
            "short",
            "Replicas that can serve. If one is missing, its log says why it does not load.",
            f"sum({series('engine_up')})",
        ),
        number(
            "Restarts",
            "short",
            "Engine restarts in the time shown. For any at all, read the log: out of VRAM calls for a larger "
            "--fit-target, and a kill by the system for more RAM.",
            in_range("engine_restarts_total"),
        ),
        number(
            "Requests served",
            "short",
            "Replies that ran to their end in the time shown. If there are too few, see Errors.",
            in_range("request_success_total"),
        ),
        number(
            "Recommendations waiting",
            "short",
            "Replicas where tuning has advice that is not in force. Try it with `expertd tune --apply`.",
            f"sum({series('tuning_recommendation_waiting')})",
        ),
        chart(
            "Generated tokens",
            "suffix: tok/s",
            "Over all requests, idle time included. If it is low under load, see a token's time on the "
            "Expert cache dashboard.",
            {"generated": rate("generation_tokens_total")},
        ),
        chart(
            "Prompt tokens",
            "suffix: tok/s",
            "Reused tokens included. If it is low, see a prompt token's time on the Expert cache dashboard.",
            {"prompt": rate("prompt_tokens_total")},
        ),
        chart(
            "Time to first token",
            "s",
            "Waiting and prefill. If it is high, look at the queue, at prefix reuse, then at a prompt "
            "token's time.",
            quantiles("time_to_first_token_seconds"),
        ),
        chart(
            "Inter-token latency",
            "s",
            "If p50 is high, tune the cache. If only the tail is, prefill is in the way: set "
            "--max-pause-seconds.",
            quantiles("inter_token_latency_seconds"),
        ),
        chart(
            "Queue",
            "short",
            "If requests keep waiting and the KV pool has room, raise --parallel. Otherwise add a replica.",
            {state: f"sum({series(f'num_requests_{state}')})" for state in ("running", "waiting")},
        ),
        chart(
            "KV pool in use",
            "percentunit",
            "Held by running requests. Near full, they wait for each other: raise --ctx-size, or use "
            "-ctk q8_0 -ctv q8_0 to fit more.",
            {"{{instance}} {{model_name}}": series("kv_cache_usage_perc")},
        ).max(1),
        chart(
            "Prefix reuse",
            "percentunit",
            "Prompt tokens that were not computed again. If it is low for chats, raise --cache-ram, keep the "
            "start of the prompt unchanged, and check the load balancer's affinity.",
            {"reused": f"{rate('prefix_cache_hits_total')} / {rate('prefix_cache_queries_total')}"},
        ).max(1),
        chart(
            "Errors",
            "reqps",
            "overloaded: add capacity. context_length: raise --ctx-size. engine, internal and unavailable: "
            "read the log. invalid_request and disconnected: check the client.",
            {"{{kind}}": rate("request_errors_total", by="kind")},
        ),
        chart(
            "Tokens by key",
            "suffix: tok/s",
            "Who uses the server, by the names in the key file. To put a batch job behind the others, give "
            "its key tier=flex.",
            {
                "{{key}}: generated": rate("key_generation_tokens_total", by="key"),
                "{{key}}: prompt": rate("key_prompt_tokens_total", by="key"),
            },
        ),
        chart(
            "Requests by key",
            "short",
            "Keys take turns, so a long queue mostly delays its own key. To end it, remove the key from the "
            "file and send SIGHUP.",
            {
                f"{{{{key}}}}: {state}": f"sum by (key) ({series(f'key_requests_{state}')})"
                for state in ("running", "waiting")
            },
        ),
    ]
    return board("Serving", panels, [event("Restarts", "red", changed("engine_restarts_total"))])


def files() -> dict[str, str]:
    boards = {"expert-cache.json": expert_cache(), "serving.json": serving()}
    return {
        name: json.dumps(built.build(), cls=JSONEncoder, indent=2, sort_keys=True) + "\n"
        for name, built in boards.items()
    }


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text)
