"""The work of one job: analyse, probe what the log cannot tell, and try the answer if asked to."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Literal

from expertd.engine.client.supervisor import Engine
from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.errors import UserError
from expertd.tuning.jobs import autotune
from expertd.tuning.jobs.analyst import Analyst
from expertd.tuning.jobs.controller import CacheController
from expertd.tuning.jobs.history import History
from expertd.tuning.jobs.job import Job, Recommendation, TunedFor
from expertd.tuning.jobs.traffic import Traffic
from expertd.tuning.reports.change import Change
from expertd.tuning.reports.report import AnalysisRequest, Comparison, NeedsProbes, Report
from expertd.tuning.reports.summary import explain_contention, looks_busy, trial_looks_busy
from expertd.tuning.routing_log.writer import RoutingLog

ROUNDS = 3  # of measuring, before a job says what is still missing
TRIAL_STEPS = 128  # warm ones, under each of the old settings and the new
LEAST_WAIT_SECONDS = 60.0

_VERDICTS = {"better": "faster than", "worse": "slower than", "same": "not clearly different from"}


@dataclass
class Run:
    """Only an operator's job makes its own traffic, or changes a setting that was given explicitly."""

    job: Job
    history: History
    engine: Engine
    controller: CacheController
    traffic: Traffic
    analyst: Analyst
    log: RoutingLog
    interval_seconds: float
    _probed: bool = field(default=False, init=False)
    _fresh_from: int | None = field(default=None, init=False)  # the step before which times do not count

    @property
    def _held(self) -> frozenset[str]:
        return self.controller.held if self.job.automatic else frozenset()

    async def execute(self) -> None:
        job = self.job
        job.tuned_for = TunedFor(**self.history.key._asdict())
        if job.automatic and (saved := self.history.result) and "size_mib" not in self._held:
            job.max_size_mib = saved.max_size_mib
        if job.source_job and job.report:
            report = Report.from_json(job.report)
        else:
            report = await self._recommend()
            best = asdict(report.recommendation)
            job.recommendation = Recommendation(**best["settings"], **best, gain=report.gain)
            job.report = asdict(report)
            job.summarize()
        if job.apply:
            await self._apply(report)

    async def _recommend(self) -> Report:
        """The log keeps a busy hour's times, so tuning again in a quiet one has to measure anew."""
        report = await self._search()
        if self._probed or self.job.automatic or not looks_busy(report):
            return report
        self._fresh_from = self.traffic.steps
        await self._measure(TRIAL_STEPS, f"measuring {self.controller.settled} again")
        return await self._search()

    async def _search(self) -> Report:
        for _ in range(ROUNDS):
            if isinstance(answer := await self._analyse(), Report):
                return answer
            await self._probe(answer)
        if isinstance(answer := await self._analyse(), Report):
            return answer
        raise UserError(f"The traffic cannot tell, even after probing. {answer.reason}")

    async def _analyse(self) -> Report | NeedsProbes:
        """Advice may differ from a held setting, as far as the log can tell without trying another."""
        if self.job.apply:
            return await self._ask(self._held)
        answer = await self._ask(frozenset())
        if (
            isinstance(answer, NeedsProbes)
            and not all(map(self._may_try, answer.probes))
            and self.controller.has_free
        ):
            return await self._ask(self._held)
        return answer

    async def _ask(self, fixed: frozenset[str]) -> Report | NeedsProbes:
        room, limit = self.engine.largest_cache_mib, self.job.max_size_mib
        question = AnalysisRequest(
            self.log.folder,
            self.history.key.model,
            self.controller.settled,
            max_size_mib=room if limit is None else min(limit, room),
            fixed_size="size_mib" in fixed,
            fixed_share="cpu_share" in fixed,
            fixed_policy="policy" in fixed,
            room_mib=room,
            pinned=self.engine.placement.mostly_pinned,
            fresh_steps=None if self._fresh_from is None else self.traffic.steps - self._fresh_from,
            older_times=not self.job.apply,
            contention_limit=self.engine.config.contention_limit,
        )
        progress = self._stage("replaying the routing log")
        await asyncio.to_thread(self.log.flush)
        return await self.analyst.analyse(question, progress)

    async def _probe(self, missing: NeedsProbes) -> None:
        if not (probes := list(filter(self._may_try, missing.probes))):
            hint = " Run `expertd tune`, which may try other settings than the given ones." * bool(
                missing.probes
            )
            raise UserError(f"The traffic cannot tell. {missing.reason}{hint}")
        await self._await_clients()
        self._probed = True
        async with self._trial("probe"):
            for settings in probes:
                await self.controller.try_out(settings)
                await self._measure(missing.tokens, f"probing {settings}")

    def _may_try(self, settings: CacheSettings) -> bool:
        return all(getattr(settings, name) == getattr(self.controller.settled, name) for name in self._held)

    async def _apply(self, report: Report) -> None:
        old, new = self.controller.settled, report.recommendation.settings
        if reason := self._reason_to_stay(report):
            distrusted = new == old and looks_busy(report)
            await self._decide(
                Change(outcome="unchanged", reason=reason, old=old, new=new, distrusted=distrusted)
            )
            return
        await self._measure(TRIAL_STEPS, f"measuring {old}")
        async with self._trial("trial"):
            await self.controller.try_out(new)
            change = self._judge(old, new, await self._compare(old, new))
            limit = self.job.max_size_mib
            if change.outcome != "kept" and limit is not None and old.size_mib > limit:
                change.outcome = "kept"
                change.reason += f" The change stays, since {old.size_mib} MiB is above the size limit."
            if change.outcome == "kept":
                await self.controller.keep()
            await self._decide(change)

    @asynccontextmanager
    async def _trial(self, kind: Literal["probe", "trial"]) -> AsyncIterator[None]:
        self.job.trying = kind
        try:
            async with self.controller.trial():
                yield
        finally:
            self.job.trying = None

    async def _decide(self, change: Change) -> None:
        if change.confirms:
            change.overridden_by = self.controller.flags_against(change.new)
        self.job.change = change
        self.job.summarize()
        if change.confirms:
            await self._confirm(change.new)

    async def _confirm(self, settings: CacheSettings) -> None:
        """Saves what was tuned, for the next start."""
        if not self.job.automatic:
            self.controller.release()
        result = self.controller.confirm(
            settings, self._held, fills=self.job.chose_all_the_room, limit_mib=self.job.max_size_mib
        )
        await self.history.confirm(result)

    def _reason_to_stay(self, report: Report) -> str | None:
        if report.contended:
            return explain_contention(report.speeds.core_wait)
        if report.recommendation.settings == self.controller.settled:
            return (
                "These settings are already in force."
                if self.job.source_job
                else "No other settings are clearly faster."
            )
        if not self.job.automatic:
            return None
        if not self._may_try(report.recommendation.settings):
            return "It would override a setting that was given explicitly."
        return autotune.reason_to_stay(report, self.history.jobs.values(), time.time(), self.interval_seconds)

    async def _compare(self, old: CacheSettings, new: CacheSettings) -> Comparison | NeedsProbes:
        """A close result gets more steps, which narrow its uncertainty."""
        limit = self.engine.config.contention_limit
        for _ in range(ROUNDS):
            await self._measure(TRIAL_STEPS, f"measuring {new}")
            self._stage("comparing")
            await asyncio.to_thread(self.log.flush)
            answer = await self.analyst.compare(self.log.folder, self.history.key.model, old, new, limit)
            if isinstance(answer, Comparison) and answer.verdict != "same":
                break
        return answer

    def _judge(self, old: CacheSettings, new: CacheSettings, answer: Comparison | NeedsProbes) -> Change:
        if isinstance(answer, NeedsProbes):
            reason = f"The change could not be checked. {answer.reason}"
            return Change(outcome="rolled_back", reason=reason, old=old, new=new)
        change = Change(
            outcome="rolled_back",
            reason=f"Over {answer.tokens} tokens, the new settings were {_VERDICTS[answer.verdict]} the old.",
            old=old,
            new=new,
            old_tokens_per_second=answer.baseline,
            predicted_tokens_per_second=answer.predicted,
            measured_tokens_per_second=answer.measured,
            tokens=answer.tokens,
            uncertainty=answer.uncertainty,
            step_error=answer.step_error,
            stalled=answer.stalled,
            core_wait=answer.core_wait,
        )
        if trial_looks_busy(change, self.engine.config.contention_limit):
            change.reason += " But the machine was too busy to trust that."
        elif answer.verdict == "better":
            change.outcome = "kept"
        return change

    async def _await_clients(self) -> None:
        """So that a trial's time does not run out while nothing can be measured."""
        if self.job.automatic:
            await self._measure(1, "waiting for traffic")

    async def _measure(self, steps: int, stage: str) -> None:
        progress = self._stage(stage)
        if self.job.automatic:
            await self.traffic.wait(steps, progress, max(self.interval_seconds, LEAST_WAIT_SECONDS))
        else:  # a trial's own deadline comes first
            await self.traffic.make(steps, progress, self.controller.trial_seconds + LEAST_WAIT_SECONDS)
        if self.log.failed:
            raise UserError(
                f"The routing log cannot be written, so nothing can be measured: free some space in "
                f"{self.log.folder}, or check its owner."
            )

    def _stage(self, stage: str) -> Callable[[float], None]:
        self.job.advance(stage)
        return partial(self.job.advance, stage)
