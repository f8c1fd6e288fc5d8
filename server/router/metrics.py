"""One page of metrics for all models, in which each model's series carry its name if there are several."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from expertd.engine.client.state import State
from expertd.server.monitoring.families import counter, gauge
from expertd.server.monitoring.key_metrics import key_families, usage_by_key
from expertd.server.router.entry import Entry
from expertd.server.router.router import ModelRouter

LABEL = "model_name"  # vLLM's. Its values are the operator's names, never a client's text.


@dataclass
class RouterCollector(Collector):
    router: ModelRouter
    entries: Sequence[Entry]
    key_names: Sequence[str]

    def collect(self) -> Iterator[Metric]:
        yield from self.router.registry.collect()
        if self.router.sole:
            yield from self.router.sole.registry.collect()
            yield from self.entries[0].registry.collect()
            yield from _by_key(self.entries[0], self.key_names)
            return
        merged: dict[str, Metric] = {}
        for name, family in self._families():
            whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            whole.samples += [each._replace(labels={LABEL: name, **each.labels}) for each in family.samples]
        yield from merged.values()

    def _families(self) -> Iterator[tuple[str, Metric]]:
        for family in self.router.unrouted.collect():
            if family.name == "expertd_request_errors":
                yield "", family
        yield from (("", family) for family in key_families(usage_by_key((), [self.router.metrics], ())))
        for entry in self.entries:
            yield from ((entry.name, family) for family in _of(entry, self.key_names))


def _by_key(entry: Entry, names: Sequence[str]) -> Iterator[Metric]:
    return key_families(usage_by_key(names, [entry.metrics], [entry.model.engine] if entry.model else ()))


def _of(entry: Entry, key_names: Sequence[str]) -> Iterator[Metric]:
    yield gauge("model_loaded", "1 while the model is loaded.", entry.state is State.READY)
    yield gauge(
        "model_load_failed",
        "1 if its last load failed, it cannot serve, or its preset is wrong.",
        entry.has_failed,
    )
    yield gauge("model_requests_waiting", "Requests that wait for the model to load.", len(entry.waiting))
    yield counter("model_loads", "Times that the model was loaded.", entry.loads)
    if entry.used_at:  # a folder may hold a hundred models that nobody asks for
        yield from entry.registry.collect()
    if entry.used_at or entry.model:
        yield from _by_key(entry, key_names)
    if entry.model:
        yield from entry.model.registry.collect()
