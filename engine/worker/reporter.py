"""What the engine tells the front end of its steps, and when."""

from collections.abc import Callable
from typing import NamedTuple

from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.messages import Failed, Finished, StepUpdate, VramUse
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.engine.system.parent import Parent
from expertd.engine.worker.batching.requests import Batch
from expertd.engine.worker.batching.scheduler import Scheduler
from expertd.engine.worker.cache.live import ExpertCache
from expertd.engine.worker.drafts.drafter import Drafter
from expertd.engine.worker.outbox import LONGEST_WAIT_SECONDS, Outbox

CHECKPOINT_BYTES = 4 * MIB  # of lookups between two checkpoints of the cache


class StepCost(NamedTuple):
    """What running a batch took, and what the cache did for it."""

    seconds: float
    stats: CacheStats
    lookups: bytes
    retimed: bool  # the policy decides otherwise from now on
    rejected: int = 0  # drafted tokens
    other_seconds: float = 0.0
    pipelined: bool = False


class Reporter:
    def __init__(
        self,
        parent: Parent,
        outbox: Outbox,
        scheduler: Scheduler,
        cache: ExpertCache,
        drafter: Drafter | None,
        *,
        routing: bool,
        overlaps: bool,
        on_ended: Callable[[int], None],
    ) -> None:
        """`on_ended` gets the id of each request whose end has been reported.

        With `overlaps`, a quick step's tokens wait for `send_due`, so that no device waits for the report.
        """
        self._parent, self._outbox, self._on_ended = parent, outbox, on_ended
        self._scheduler, self._cache, self._drafter = scheduler, cache, drafter
        self._routing = routing and cache.layout is not None
        self._overlaps = overlaps
        self._lookup_bytes = 0  # since the last checkpoint

    def scheduled(self, batch: Batch | None) -> None:
        """A request is known to have started before it can crash the engine, so it is never tried twice."""
        events = self._scheduler.take_events()
        self._outbox.add(events, [])
        if events or not batch or batch.phase == "prefill":
            self.flush()

    def delivered(self, batch: Batch, cost: StepCost) -> None:
        self._outbox.add(self._scheduler.take_events(), self._records(batch, cost) if self._routing else [])
        waits = self._overlaps and self._outbox.can_wait and cost.seconds < LONGEST_WAIT_SECONDS
        if batch.phase == "prefill" or (self._outbox.due and not waits):
            self._send()

    def send_due(self) -> None:
        if self._outbox and self._outbox.due:
            self._send()

    def moved(self, vram: VramUse, *, resized: bool) -> None:
        """Memory has moved since the last step. Replay must hear of it if the cache was `resized`."""
        self._outbox.add([], [self._checkpoint()] if resized and self._routing else [])
        self._send(vram)

    def flush(self) -> None:
        if self._outbox:
            self._send()

    def checkpoint(self) -> CacheCheckpoint | None:
        """For the routing log, if there is one."""
        return self._checkpoint() if self._routing else None

    def _send(self, vram: VramUse | None = None) -> None:
        """An empty update still shows that the engine is making progress."""
        events, routing = self._outbox.take()
        drafting = self._drafter.drafting if self._drafter else None
        load, settings = self._scheduler.load, self._cache.settings
        self._parent.send(StepUpdate(events, load, routing, settings, drafting, vram))
        for id, event in events:
            if isinstance(event, Finished | Failed):
                self._on_ended(id)

    def _records(self, batch: Batch, cost: StepCost) -> list[Step | CacheCheckpoint]:
        step = Step(
            phase=batch.phase,
            n_tokens=sum(len(chunk.tokens) + len(chunk.draft) for chunk in batch.chunks),
            n_sequences=len(batch.chunks),
            depth=sum(chunk.start for chunk in batch.chunks),
            seconds=cost.seconds,
            stats=cost.stats,
            lookups=cost.lookups,
            background=all(chunk.request.generate.background for chunk in batch.chunks),
            rejected=cost.rejected,
            other_seconds=cost.other_seconds,
            pipelined=cost.pipelined,
        )
        self._lookup_bytes += len(cost.lookups)
        due = cost.retimed or self._lookup_bytes >= CHECKPOINT_BYTES
        return [step, self._checkpoint()] if due else [step]

    def _checkpoint(self) -> CacheCheckpoint:
        self._lookup_bytes = 0
        return self._cache.checkpoint()
