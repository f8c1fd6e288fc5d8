"""What each API key has used, by the operator's name for it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from prometheus_client.core import Metric

from expertd.engine.client.generations import Generation
from expertd.engine.client.supervisor import Engine
from expertd.engine.protocol.text import Json
from expertd.server.monitoring.families import counter, gauge
from expertd.server.monitoring.request_metrics import RequestMetrics

_COUNTERS = {
    "requests": "Requests that ended, in whatever way.",
    "request_errors": "Requests that were refused or cut short.",
    "prompt_tokens": "Prompt tokens processed, cached ones included.",
    "generation_tokens": "Tokens generated.",
}
_GAUGES = {
    "requests_running": "Choices that have a slot.",
    "requests_waiting": "Choices that wait for a slot, paused ones included.",
}


def usage_by_key(
    names: Sequence[str], counted: Iterable[RequestMetrics], engines: Sequence[Engine]
) -> list[Json]:
    """Of the keys with these names, and then of any other that was counted, such as a revoked one."""
    used = {name: Counter[str]() for name in names}
    for name, figures in chain.from_iterable(each.by_key.items() for each in counted):
        used.setdefault(name, Counter()).update(figures)
    running = _by_key(each for engine in engines for each in engine.running)
    queued = _by_key(each for engine in engines for each in engine.generations.open.values())
    return [
        {"key": name, "requests_running": running[name], "requests_waiting": queued[name] - running[name]}
        | {figure: figures[figure] for figure in _COUNTERS}
        for name, figures in used.items()
        if name
    ]


def _by_key(generations: Iterable[Generation]) -> Counter[str]:
    return Counter(each.submit.generate.sender.key for each in generations)


def key_families(rows: list[Json]) -> Iterator[Metric]:
    for family, meanings in ((counter, _COUNTERS), (gauge, _GAUGES)) if rows else ():
        for figure, meaning in meanings.items():
            yield family(f"key_{figure}", meaning, {(("key", row["key"]),): row[figure] for row in rows})
