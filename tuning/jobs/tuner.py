"""Runs tuning jobs, one at a time, and is the way in for every change to the cache."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

from expertd.engine.client.supervisor import Engine
from expertd.engine.client.text.helper import TextHelper
from expertd.engine.protocol.cache.origins import CacheOrigins
from expertd.engine.protocol.errors import EngineUnavailable, UserError
from expertd.tuning.jobs import autotune
from expertd.tuning.jobs.analyst import start_analyst
from expertd.tuning.jobs.controller import CacheController
from expertd.tuning.jobs.counts import Counts
from expertd.tuning.jobs.drift import DriftMonitor
from expertd.tuning.jobs.history import History
from expertd.tuning.jobs.job import Job, Status
from expertd.tuning.jobs.offer import check_fit, check_offer
from expertd.tuning.jobs.run import Run
from expertd.tuning.jobs.saved import key_of, name_job
from expertd.tuning.jobs.store import FILE_NAME, Key, Store
from expertd.tuning.jobs.traffic import Traffic
from expertd.tuning.reports.change import Outcome
from expertd.tuning.routing_log.writer import RoutingLog

logger = logging.getLogger(__name__)

MOST_UNFINISHED = 8
TICK_SECONDS = 1.0


class QueueFull(UserError):
    pass


class Tuner:
    """`folder` is this model's own, and no other server uses it."""

    def __init__(
        self,
        engine: Engine,
        text: TextHelper,
        folder: Path,
        fingerprint: str,
        log: RoutingLog | None,
        autotune: Literal["off", "recommend", "apply"],
        interval_seconds: float,
        trial_seconds: float,
    ) -> None:
        self.log, self.started = log, False
        self.controller = CacheController(engine, trial_seconds)
        self.history = History(Store(folder / FILE_NAME))
        self.ended: Counter[Status] = Counter()  # since the start
        self.outcomes: Counter[Outcome] = Counter()
        self.counts = Counts(engine, self.ended.total)
        self._engine, self._fingerprint = engine, fingerprint
        self._autotune, self._interval = autotune, interval_seconds
        self._drift = DriftMonitor()
        self._traffic = Traffic(engine, text, self._drift)
        self._turn = asyncio.Lock()  # fair, so jobs run in order
        self._work: dict[str, asyncio.Task[None]] = {}  # by job id: what a cancel stops
        self._endings: dict[str, asyncio.Task[None]] = {}  # by job id: done once the job's end is stored
        self._watching: asyncio.Task[None] | None = None
        self._following: asyncio.Task[None] | None = None
        self._last_job_at, self._tokens_seen = 0.0, 0
        self._announced: object = None
        engine.cache_owner.mark_provisional()

    async def start(self) -> None:
        """Call it once the engine has loaded."""
        await self.history.load(self._key())
        await self.controller.start_from(self.history.result)
        self._announce()
        self._engine.load_listeners.append(self._reloaded)
        if self.log:  # even with nothing to cache: a later load may find less VRAM
            self._engine.routing_listeners.append(self._drift.observe)
            self._engine.routing_listeners.append(lambda _: self.counts.note_change())
            if self._autotune != "off":
                self._watching = asyncio.create_task(self._watch())
        self.started, self._last_job_at = True, time.monotonic()

    async def stop(self) -> None:
        self.started = False
        for task in filter(None, (self._watching, self._following)):
            task.cancel()
        for job in self._unfinished():
            self._interrupt(job, "The server shut down.")
        await asyncio.gather(*self._endings.values())
        await self.history.close()

    def explain_cache(self) -> list[str]:
        """The size, the policy and the share that are in force, and where each came from."""
        engine, history = self._engine, self.history
        job = name_job(history.result, history.jobs.values(), self._key())
        origins = CacheOrigins(engine.config, engine.placement, engine.cache_owner.target, job)
        return origins.explain(engine.cache)

    async def change(self, changes: dict[str, Any]) -> None:
        """The operator's own change, by field of `CacheSettings`. No job that is under way undoes it."""

        def interrupt() -> None:
            for job in self._unfinished():
                if job.apply or job.status == "running":
                    self._interrupt(job, "The cache was changed by hand.")

        async with self._engine.sleep.keep_awake():
            await self.controller.override(changes, interrupt)
        self.counts.note_change()  # with the routing log off, nothing else tells of it

    async def submit(self, job: Job) -> None:
        """Queues a job. One that autotune started gives way to it."""
        self._need_cache()
        if not self.log:
            raise UserError(
                "Tuning reads the routing log, which is off: restart without --routing-log-mib 0."
            )
        if len(unfinished := self._unfinished()) >= MOST_UNFINISHED:
            raise QueueFull(f"{len(unfinished)} tuning jobs have yet to end: wait for them, or cancel one.")
        for other in unfinished:
            if other.automatic:
                self._interrupt(other, "It gave way to a requested job.")
        self._work[job.id] = asyncio.create_task(self._execute(job, self.log))
        self._endings[job.id] = asyncio.create_task(self._end(job))
        await self.history.record(job)

    async def apply(self, source: Job, max_size_mib: int | None = None) -> Job:
        """The job that tries exactly what `source` recommends: a new one, unless one is under way."""
        self._need_cache()
        check_offer(source, self._key(), self._engine.largest_cache_mib, max_size_mib)
        for other in self._unfinished():
            if other.source_job == source.id and not other.error:
                other.keep_within(max_size_mib)
                return other
        offer = {name: getattr(source, name) for name in ("recommendation", "report", "tuned_for")}
        job = Job(apply=True, source_job=source.id, max_size_mib=source.max_size_mib, **offer)
        job.keep_within(max_size_mib)
        await self.submit(job)
        return job

    async def cancel(self, job: Job) -> None:
        if ending := self._endings.get(job.id):
            self._interrupt(job, "It was cancelled on request.")
            await asyncio.shield(ending)

    def _need_cache(self) -> None:
        if not self._engine.layout:
            raise UserError(
                "No experts are on the host behind a GPU, so there is no cache to tune. "
                "To use one, restart on a GPU with --moe-cache-mib N."
            )

    def _key(self) -> Key:
        return key_of(self._fingerprint, self._engine.placement)

    def _announce(self) -> None:
        """After a load, unless the log has said the same."""
        self.counts.note_change()
        owner = self._engine.cache_owner
        if self._announced != (now := (owner.in_force, owner.target.origins)):
            self._announced = now
            for line in self.explain_cache():
                logger.info("%s", line)
        owner.mark_final()

    def _reloaded(self) -> None:
        if self.started and self._key() != self.history.key:
            self._engine.cache_owner.mark_provisional()
            self._following = asyncio.create_task(self._follow_placement())
        elif self.started:
            asyncio.get_running_loop().call_soon(self._announce)  # once the owner has heard of this load

    async def _follow_placement(self) -> None:
        """A saved result holds for one device and load mode."""
        await self.history.switch(self._key())
        await self.controller.start_from(self.history.result)
        self._announce()

    def _unfinished(self) -> list[Job]:
        return [job for job in self.history.jobs.values() if not job.finished]

    def _interrupt(self, job: Job, reason: str) -> None:
        # A second cancel would cut short the wait for the old settings.
        if (work := self._work.get(job.id)) and not work.cancelling() and work.cancel():
            job.error = reason

    async def _execute(self, job: Job, log: RoutingLog) -> None:
        async with self._turn, nullcontext() if job.automatic else self._engine.sleep.keep_awake():
            if self._following:
                await asyncio.wait([self._following])
            self._need_cache()
            if job.source_job:  # again, since a wake may have found another card or less room
                check_fit(job, self._key(), self._engine.largest_cache_mib)
            job.status = "running"
            job.advance("starting")
            await self.history.record(job)
            async with start_analyst() as analyst:
                run = Run(
                    job,
                    self.history,
                    self._engine,
                    self.controller,
                    self._traffic,
                    analyst,
                    log,
                    self._interval,
                )
                await run.execute()

    async def _end(self, job: Job) -> None:
        work = self._work[job.id]
        await asyncio.wait([work])
        status, error = _result(job, work)
        await self.history.finish(job, status, error)
        self.ended[status] += 1
        if job.change:
            self.outcomes[job.change.outcome] += 1
        logger.info("Tuning job %s (%s) %s. %s", job.id, job.trigger, status, _summary(job))
        self._last_job_at, self._tokens_seen = time.monotonic(), self._drift.real_tokens
        self._drift.rebase()
        del self._work[job.id], self._endings[job.id]

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(min(TICK_SECONDS, self._interval))
            waited = time.monotonic() - self._last_job_at
            new_tokens = self._drift.real_tokens - self._tokens_seen
            trigger = autotune.due(waited, self._interval, new_tokens, self._drift.drifted)
            engine = self._engine
            if trigger and engine.ready and engine.layout and not self._work and not engine.contended:
                await self.submit(
                    Job(trigger=trigger, apply=self._autotune == "apply" and self.controller.has_free)
                )


def _result(job: Job, work: asyncio.Task[None]) -> tuple[Status, str | None]:
    if work.cancelled():  # too late, once it has decided
        return ("succeeded", None) if job.change else ("cancelled", job.error)
    if (error := work.exception()) is None:
        return "succeeded", None
    if isinstance(error, UserError | EngineUnavailable):
        return "failed", str(error)
    logger.error("Tuning job %s hit a fault", job.id, exc_info=error)
    return "failed", "The job hit a fault of its own. The server's log has the details."


def _summary(job: Job) -> str:
    if job.error or not (summary := job.summary):
        return job.error or ""
    return " ".join([summary.action, f"The gain: {summary.gain}", summary.confidence, *summary.warnings])
