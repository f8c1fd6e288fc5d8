"""What requests cost: metrics with vLLM's names, meanings and buckets, and one log line for each."""

import collections
import json
import logging
import re
import secrets
import time
from collections.abc import Mapping
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from expertd.server.keys.caller import Caller

logger = logging.getLogger(__name__)

ErrorKind = Literal[
    "invalid_request", "context_length", "overloaded", "unavailable", "engine", "disconnected", "internal"
]

_PLAIN = re.compile(r"[\w.,:/-]*", re.ASCII)

# fmt: off
_FIRST_TOKEN_BUCKETS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160,
    640, 2560,
)
_INTER_TOKEN_BUCKETS = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)
_REQUEST_BUCKETS = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)
# fmt: on


def log_fields(fields: Mapping[str, object]) -> str:
    """As `name=value`. All but a plain word is quoted, so that a client's text cannot pass for a field."""
    texts = {name: "-" if value is None else str(value) for name, value in fields.items()}
    return " ".join(
        f"{name}={text if _PLAIN.fullmatch(text) else json.dumps(text, ensure_ascii=False)}"
        for name, text in texts.items()
    )


class RequestMetrics:
    """As in vLLM, each choice counts as a request. Errors count once for the whole request."""

    def __init__(self, registry: CollectorRegistry) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="expertd", registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, meaning, namespace="expertd", registry=registry, buckets=buckets)

        self.by_key = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens processed, cached ones included.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.prefix_queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self.prefix_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.successes = counter("request_success", "Requests that ran to their end.", "finished_reason")
        self.errors = counter("request_errors", "Requests that were refused or cut short.", "kind")
        self.first_token = histogram(
            "time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            _FIRST_TOKEN_BUCKETS,
        )
        self.inter_token = histogram(
            "inter_token_latency_seconds", "From one token to the next.", _INTER_TOKEN_BUCKETS
        )
        self.latency = histogram(
            "e2e_request_latency_seconds", "From a request's arrival to its end.", _REQUEST_BUCKETS
        )
        # rate() misses the first event of a series that did not start at zero.
        for reason in ("stop", "length"):
            self.successes.labels(reason)
        for kind in get_args(ErrorKind):
            self.errors.labels(kind)


class Meter:
    """Follows one request from its arrival to its log line."""

    def __init__(self, metrics: RequestMetrics, caller: Caller | None = None) -> None:
        self.id, self.caller = secrets.token_hex(12), caller or Caller()
        self._metrics = metrics
        self._arrived = time.monotonic()
        self._first_token: float | None = None
        self._last_token: dict[int, float] = {}  # by choice
        self._prompt = self._cached = self._generated = 0
        self._reasons: set[str] = set()

    @property
    def _used(self) -> collections.Counter[str]:
        return self._metrics.by_key[self.caller.key.name]

    def count_in(self, metrics: RequestMetrics) -> None:
        """Once it is known which model the request is for."""
        self._metrics = metrics

    def started(self, prompt_tokens: int, cached_tokens: int) -> None:
        self._prompt += prompt_tokens
        self._cached += cached_tokens
        self._metrics.prefix_queries.inc(prompt_tokens)
        self._metrics.prefix_hits.inc(cached_tokens)

    def prefilled(self, choice: int, prompt_tokens: int) -> None:
        """The choice's first token is here."""
        now = self._last_token[choice] = time.monotonic()
        self._first_token = self._first_token or now
        self.computed(prompt_tokens)
        self._count_generated(1)
        self._metrics.first_token.observe(now - self._arrived)

    def computed(self, prompt_tokens: int) -> None:
        """In place of `prefilled`, for a choice that asked for no token."""
        self._metrics.prompt_tokens.inc(prompt_tokens)
        self._used["prompt_tokens"] += prompt_tokens

    def decoded(self, choice: int, tokens: int) -> None:
        """Tokens that arrive together share the time since the last ones."""
        now = time.monotonic()
        for _ in range(tokens):
            self._metrics.inter_token.observe((now - self._last_token[choice]) / tokens)
        self._last_token[choice] = now
        self._count_generated(tokens)

    def _count_generated(self, tokens: int) -> None:
        self._generated += tokens
        self._metrics.generation_tokens.inc(tokens)
        self._used["generation_tokens"] += tokens

    def finished(self, reason: str) -> None:
        self._reasons.add(reason)
        self._metrics.successes.labels("length" if reason == "length" else "stop").inc()
        self._metrics.latency.observe(time.monotonic() - self._arrived)

    def embedded(self, prompt_tokens: int) -> None:
        """Closes a request that has its vectors."""
        self._prompt = prompt_tokens
        self.computed(prompt_tokens)
        self.finished("stop")
        self.close()

    def counted(self, prompt_tokens: int) -> None:
        """Closes a request that asked only for the size of its prompt."""
        self._prompt = prompt_tokens
        self._reasons.add("counted")
        self.close()

    def close(
        self, error: ErrorKind | None = None, details: Mapping[str, object] = {}, *, quietly: bool = False
    ) -> None:
        """`details` go at the end of its log line. `quietly` only counts it."""
        self._used.update(requests=1, request_errors=int(bool(error)))
        if error:
            self._metrics.errors.labels(error).inc()
        if quietly:
            return
        fields = {
            "outcome": error or ",".join(sorted(self._reasons)),
            "prompt": self._prompt,
            "cached": self._cached,
            "generated": self._generated,
            "first_token_s": self._first_token and round(self._first_token - self._arrived, 3),
            "total_s": round(time.monotonic() - self._arrived, 3),
            **self.caller.fields,
            **details,
        }
        logger.log(
            logging.WARNING if error in ("engine", "internal") else logging.INFO,
            "request %s: %s",
            self.id,
            log_fields(fields),
            extra={"fields": {"request_id": self.id, **fields}},
        )
