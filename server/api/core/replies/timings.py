"""llama-server's `timings` and `prompt_progress`, which every dialect can send."""

from expertd.engine.protocol.counters import CacheStats, ratio
from expertd.engine.protocol.text import Json
from expertd.server.api.core.replies.choice import Choice, Update
from expertd.server.api.core.replies.run import InferenceRun


def figures_of(run: InferenceRun, update: Update, with_timings: bool) -> Json:
    """What an event of a stream says of the work so far."""
    choice = run.choices[update.choice]
    figures = {"timings": timings_of(choice)} if with_timings else {}
    if progress := update.progress:
        figures["prompt_progress"] = {
            "total": len(choice.prompt.tokens),
            "cache": progress.cached_tokens,
            "processed": progress.processed_tokens,
            "time_ms": round(progress.seconds * 1e3),
        }
    return figures


def timings_of(choice: Choice) -> Json:
    """llama-server's object, plus the queue and the expert cache.

    It is about one choice: choices share decode steps, so a sum would count a step many times.
    """
    timings = choice.timings
    shared = {
        "draft_n": timings.drafted_tokens,
        "draft_n_accepted": timings.accepted_tokens,
        "moe_cache": _expert_cache(timings.cache),
    }
    return {
        "cache_n": timings.cached_tokens,
        **_speed("prompt", timings.prefilled_tokens, timings.prefill_seconds),
        # The first token comes out of the prefill, so the decode time does not cover it.
        **_speed("predicted", timings.generated_tokens, timings.decode_seconds, untimed=1),
        "queue_ms": timings.queue_seconds * 1e3,
        **(shared if choice.shows_shared_figures and choice.is_finished else {}),
    }


def _expert_cache(cache: CacheStats) -> Json:
    return {
        "hits": cache.hits,
        "misses": cache.misses,
        "cpu_misses": cache.cpu_misses,
        "hit_rate": cache.hit_rate or 0.0,
        "cpu_share": ratio(cache.cpu_misses, cache.misses) or 0.0,
        "cpu_ms": cache.share_ns / 1e6,
        "cpu_bytes": cache.share_bytes,
        "decode_upload_bytes": cache.decode_upload_bytes,
        "prefill_upload_bytes": cache.prefill_upload_bytes,
    }


def _speed(phase: str, tokens: int, seconds: float, untimed: int = 0) -> Json:
    timed = max(tokens - untimed, 0)
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": seconds * 1e3,
        f"{phase}_per_token_ms": ratio(seconds * 1e3, timed) or 0.0,
        f"{phase}_per_second": ratio(timed, seconds) or 0.0,
    }
