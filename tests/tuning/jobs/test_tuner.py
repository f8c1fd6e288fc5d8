import asyncio
import os
import signal
import sqlite3
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from expertd.engine.client.supervisor import Engine
from expertd.engine.protocol.config import MIB, CacheSettings, Emulation
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.tuning.jobs import analyst, autotune, run
from expertd.tuning.jobs.analyst import Analyst
from expertd.tuning.jobs.controller import TRIAL_SECONDS
from expertd.tuning.jobs.job import Job, SavedResult
from expertd.tuning.jobs.offer import CannotApply
from expertd.tuning.jobs.tuner import MOST_UNFINISHED, QueueFull, Tuner
from expertd.tuning.reports import summary
from expertd.tuning.reports.report import Comparison, NeedsProbes, Report
from expertd.tuning.routing_log.writer import RoutingLog
from tests.engine.cards import ON_CARD, eventually, fall_asleep
from tests.engine.dialects import text_helper
from tests.engine.engines import ask, running, set_cache, text
from tests.tuning.reports.made_up import made_up_job, made_up_report

pytestmark = pytest.mark.anyio

SLOW_LINK = {"device": "emulated", "emulation": Emulation(link_gibs=0.1, cpu_gibs=1.0), "cpu_moe": True}
GOOD, BAD = CacheSettings(4, 0.9), CacheSettings(2, 0.0)
FLAGS = {"moe_cache_mib": GOOD.size_mib, "moe_cache_cpu_share": GOOD.cpu_share}
FASTER = Comparison("better", 150, 150, baseline=100, uncertainty=0.05, tokens=128)
BUSY = 100  # stalls or scatter that only a made-up figure reaches
SAMPLED = {"temperature": 1.0, "seed": 1, "ignore_eos": True}


@pytest.fixture
def tuning(synthetic, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "core_wait", 0.0)  # whatever else runs beside the tests
    monkeypatch.setattr(summary, "BUSY_STALLS", BUSY)
    monkeypatch.setattr(summary, "BUSY_ERROR", BUSY)

    @asynccontextmanager
    async def tuning(mode="off", interval=3600, logged=True, **settings):
        model, routing = synthetic("tiny"), []
        log, helper = RoutingLog(tmp_path / "routing", "tiny", 64 * MIB), text_helper(model)
        await helper.start()
        async with running(model, log.append, **SLOW_LINK | settings) as engine:
            engine.routing_listeners.append(routing.append)
            tuner = Tuner(
                engine, helper, tmp_path, "tiny", log if logged else None, mode, interval, TRIAL_SECONDS
            )
            try:
                await tuner.start()
                yield SimpleNamespace(engine=engine, tuner=tuner, routing=routing, jobs=tuner.history.jobs)
            finally:
                await tuner.stop()
                await helper.stop()
                log.close()

    return tuning


async def submit(rig, **fields):
    await rig.tuner.submit(job := Job(**fields))
    return job


async def complete(rig, **fields):
    job = await submit(rig, **fields)
    await eventually(lambda: job.finished)
    return job


def answer_with(monkeypatch, missing):
    async def analyse(*_):
        return missing

    monkeypatch.setattr(Analyst, "analyse", analyse)


async def test_exactly_what_was_offered_is_tried_once_and_rolled_back_if_harmful(tuning, monkeypatch):
    monkeypatch.delattr(Analyst, "analyse")  # there is no new search
    offer = made_up_job(made_up_report(GOOD, BAD))
    async with tuning(**FLAGS) as rig:
        job, again = await asyncio.gather(rig.tuner.apply(offer), rig.tuner.apply(offer))
        assert (again, list(rig.jobs), job.source_job) == (job, [job.id], offer.id)
        trying = set()
        rig.engine.routing_listeners.append(lambda _: trying.add((job.trying, rig.engine.cache)))
        await eventually(lambda: job.finished)
        assert job.status == "succeeded", job.error
        assert (job.change.outcome, job.change.new, rig.engine.cache) == ("rolled_back", BAD, GOOD)
        assert "slower" in job.change.reason and "slower" in job.summary.gain
        assert (rig.tuner.outcomes, rig.tuner.history.result) == ({"rolled_back": 1}, None)
        assert {(None, GOOD), ("trial", BAD)} <= trying and job.trying is None

        # It was for this device, and may lose it while it waits for its turn.
        async with rig.tuner._turn:
            queued = await rig.tuner.apply(job)
            monkeypatch.setattr(rig.engine, "placement", replace(rig.engine.placement, devices=("Other0",)))
        await eventually(lambda: queued.finished)
        assert (queued.status, "another device" in queued.error) == ("failed", True)

        against = rig.tuner.controller.flags_against
        assert against(GOOD) == ()
        assert against(BAD) == ("--moe-cache-mib 4", "--moe-cache-cpu-share 0.9")
        assert against(replace(GOOD, policy="value")) == ("--moe-cache-cpu-share 0.9",)
        assert against(CacheSettings(0, 0.0)) == ("--moe-cache-mib 4",)


async def test_a_size_limit_holds_through_a_trial_autotune_and_the_next_start(tuning, monkeypatch):
    async def slower(*_):
        return replace(FASTER, verdict="worse", measured=50)

    async def analyse(_, question, __):
        limits.append(question.max_size_mib)
        return made_up_report(BAD, BAD)

    limits = []
    monkeypatch.setattr(Analyst, "compare", slower)
    monkeypatch.setattr(Analyst, "analyse", analyse)
    monkeypatch.setattr(run, "TRIAL_STEPS", 4)
    async with tuning(moe_cache_mib=GOOD.size_mib, moe_cache_flexible=True) as rig:
        history, report = rig.tuner.history, made_up_report(rig.engine.cache, BAD, size_limit_mib=3)
        job = await rig.tuner.apply(made_up_job(report, max_size_mib=3))
        await eventually(lambda: job.finished)
        assert (job.change.outcome, rig.engine.cache) == ("kept", BAD)
        assert "The size limit of 3 MiB is the cause" in job.summary.gain

        await complete(rig, trigger="schedule", apply=True)
        assert (limits, history.result.max_size_mib) == ([3], 3)

        # It is as large as the automatic size, which a start with more room would raise.
        monkeypatch.setattr(rig.engine, "placement", replace(rig.engine.placement, automatic_cache_mib=2))
        await complete(rig, apply=True, max_size_mib=3)
        assert history.result.size_mib == 2
        await complete(rig, apply=True)
        assert (history.result.size_mib, history.result.max_size_mib) == ("auto", None)


async def test_however_a_probe_ends_the_old_settings_come_back_unless_the_operator_chose(tuning, monkeypatch):
    answer_with(monkeypatch, NeedsProbes("Never enough.", (BAD,), 10**6))
    async with tuning(**FLAGS) as rig:

        async def probing(**fields):
            job = await submit(rig, **fields)
            await eventually(lambda: rig.engine.cache == BAD and rig.engine.load.running)
            return job

        job, behind = await probing(), await submit(rig)
        assert (job.trying, behind.trying) == ("probe", None)
        await rig.tuner.cancel(behind)
        assert (job.status, behind.status) == ("running", "cancelled")
        await rig.tuner.cancel(job)
        assert (job.status, rig.engine.cache) == ("cancelled", GOOD)
        await eventually(lambda: not any(rig.engine.load[:2]))

        job = await probing()
        os.kill(rig.engine.pid, signal.SIGKILL)
        await eventually(lambda: job.finished and not rig.tuner.controller.in_trial)
        assert (job.status, rig.engine.cache, rig.engine.restarts) == ("failed", GOOD, 1)

        job, behind = await probing(), await submit(rig, apply=True)
        with pytest.raises(UserError, match="does not fit"):
            await rig.tuner.change({"size_mib": 10**6})
        assert (job.error, rig.engine.cache) == (None, BAD)
        await rig.tuner.change({"cpu_share": 0.4})
        await eventually(lambda: job.finished and behind.finished)
        assert (job.status, behind.status) == ("cancelled", "cancelled")
        assert rig.engine.cache == replace(GOOD, cpu_share=0.4)


async def test_a_jobs_traffic_gives_way_and_the_queue_is_bounded(tuning, monkeypatch):
    answer_with(monkeypatch, NeedsProbes("Never enough.", (GOOD,), 10**6))
    async with tuning(**FLAGS) as rig:
        jobs = [await submit(rig) for _ in range(MOST_UNFINISHED)]
        with pytest.raises(QueueFull):
            await submit(rig)
        await eventually(lambda: rig.engine.load.running)
        assert [job.status for job in jobs] == ["running"] + ["queued"] * (MOST_UNFINISHED - 1)
        await ask(rig.engine, text(1, 8), 40)
        await eventually(lambda: rig.routing[-1].background)
        steps = [record for record in rig.routing if isinstance(record, Step)]
        real = [index for index, step in enumerate(steps) if not step.background]
        assert real == list(range(real[0], real[-1] + 1))
        assert {steps[index].n_sequences for index in real} == {1}
    assert {job.status for job in jobs} == {"cancelled"}


async def test_a_job_that_still_cannot_tell_says_what_is_missing(tuning, monkeypatch):
    answer_with(monkeypatch, NeedsProbes("No upload was timed.", (BAD,), 2))
    async with tuning(**FLAGS) as rig:
        job = await complete(rig)
        assert (job.status, job.recommendation, rig.engine.cache) == ("failed", None, GOOD)
        assert "No upload was timed." in job.error


@pytest.mark.parametrize(("stalled", "core_wait"), [(2 * BUSY, 0.0), (0.0, 0.8)], ids=["bursts", "steady"])
async def test_a_requested_job_measures_anew_if_the_log_is_from_a_busy_machine(
    tuning, monkeypatch, stalled, core_wait
):
    quiet, asked = made_up_report(GOOD, GOOD), []
    busy = replace(quiet, speeds=replace(quiet.speeds, stalled=stalled, core_wait=core_wait))

    async def analyse(_, question, progress):
        asked.append(question.fresh_steps)
        return quiet if question.fresh_steps else busy

    monkeypatch.setattr(Analyst, "analyse", analyse)
    monkeypatch.setattr(run, "TRIAL_STEPS", 4)
    async with tuning(**FLAGS) as rig:
        assert (await complete(rig)).summary.warnings == []
        assert asked[0] is None and asked[1] >= 4


async def test_a_job_on_a_contended_cpu_changes_and_saves_nothing_and_a_quiet_one_does(tuning, monkeypatch):
    monkeypatch.setattr(Engine, "core_wait", 0.8)
    async with tuning(moe_cache_mib=BAD.size_mib, moe_cache_cpu_share=BAD.cpu_share) as rig:
        job = await complete(rig, apply=True, max_size_mib=4)
        assert job.status == "succeeded", job.error
        assert job.recommendation.settings != BAD
        assert (job.change.outcome, rig.engine.cache, rig.tuner.history.result) == ("unchanged", BAD, None)
        assert "up to 80% of its time. Tune again when the machine is quiet" in job.summary.confidence
        with pytest.raises(CannotApply, match="other programs were using the CPU"):
            await rig.tuner.apply(job)

        monkeypatch.setattr(Engine, "core_wait", 0.0)
        job = await complete(rig, apply=True, max_size_mib=4)
        assert job.status == "succeeded", job.error
        assert (job.report["speeds"]["core_wait"], job.change.outcome) == (0, "kept")
        assert rig.tuner.history.result.size_mib == rig.engine.cache.size_mib


@pytest.mark.parametrize("trigger", ["request", "schedule"])
async def test_the_setting_in_force_is_confirmed_only_by_a_quiet_machine(tuning, monkeypatch, trigger):
    report = made_up_report(GOOD, GOOD)
    cases = [({"core_wait": 0.8}, False), ({"fit_error": 2 * BUSY}, False), ({"core_wait": 0.1}, True)]
    monkeypatch.setattr(run, "TRIAL_STEPS", 4)
    async with tuning(**FLAGS) as rig:
        for noise, saved in cases:
            answer_with(monkeypatch, replace(report, speeds=replace(report.speeds, **noise)))
            job = await complete(rig, apply=True, trigger=trigger)
            assert (job.change.outcome, rig.tuner.history.result is not None) == ("unchanged", saved)
            assert ("Nothing is saved" in job.summary.action) == ("fit_error" in noise)


async def try_offer(rig, monkeypatch, report, comparison):
    async def compare(*_):
        return comparison

    monkeypatch.setattr(Analyst, "compare", compare)
    monkeypatch.setattr(run, "TRIAL_STEPS", 2)
    job = await rig.tuner.apply(made_up_job(report))
    await eventually(lambda: job.finished)
    assert job.status == "succeeded", job.error
    return job


async def test_only_a_clear_gain_on_a_quiet_machine_is_kept(tuning, monkeypatch):
    report = made_up_report(GOOD, BAD)
    async with tuning(**FLAGS) as rig:
        for doubtful in (
            replace(FASTER, verdict="same", measured=91, uncertainty=0.15),
            replace(FASTER, verdict="same", measured=109, uncertainty=0.15),
            replace(FASTER, stalled=2 * BUSY),
            replace(FASTER, step_error=2 * BUSY),
        ):
            job = await try_offer(rig, monkeypatch, report, doubtful)
            assert job.summary.confidence.startswith("Not sure")
            assert (job.change.outcome, rig.engine.cache) == ("rolled_back", GOOD)
            assert rig.tuner.history.result is None
        assert (await try_offer(rig, monkeypatch, report, FASTER)).change.outcome == "kept"
        assert rig.tuner.history.result == SavedResult(size_mib=2, cpu_share=0, policy="classlru")


@pytest.mark.parametrize("start", [{}, {"moe_cache_mib": 2, "moe_cache_flexible": True}], ids=["auto", "2"])
async def test_a_size_that_took_all_the_room_grows_with_the_card(tuning, card, monkeypatch, start):
    await card.leave_room(5)
    async with tuning(**ON_CARD | start) as rig:
        await ask(rig.engine, text(1, 8))  # the card takes its scratch memory
        await rig.tuner.change({"size_mib": 2})
        best = CacheSettings(rig.engine.largest_cache_mib, 0.9)
        await try_offer(rig, monkeypatch, made_up_report(rig.engine.cache, best), FASTER)
        assert rig.engine.cache == best
        assert rig.engine.cache_owner.target.origins["size_mib"] == ("saved" if start else "automatic")
    await card.leave_room(9)
    async with tuning(**ON_CARD | start) as rig:
        assert rig.engine.cache == CacheSettings(9, 0.9)


async def test_confirming_the_defaults_fixes_no_number(tuning, monkeypatch):
    async with tuning() as rig:
        await try_offer(rig, monkeypatch, made_up_report(rig.engine.cache, rig.engine.cache), FASTER)
        assert rig.tuner.history.result == SavedResult(size_mib="auto", policy="value")


async def test_a_trial_is_undone_if_other_programs_take_the_cpu(tuning, monkeypatch):
    monkeypatch.setattr(Engine, "core_wait", property(lambda engine: 0.8 * (engine.cache == GOOD)))
    monkeypatch.setattr(run, "TRIAL_STEPS", 48)
    async with tuning(moe_cache_mib=BAD.size_mib, moe_cache_cpu_share=BAD.cpu_share) as rig:
        job = await rig.tuner.apply(made_up_job(made_up_report(BAD, GOOD)))
        await eventually(lambda: job.finished)
        assert (job.change.outcome, rig.engine.cache, rig.tuner.history.result) == ("rolled_back", BAD, None)
        assert "Other programs were using the CPU" in job.summary.confidence


async def test_autotune_waits_for_a_quiet_machine(tuning, monkeypatch):
    answer_with(monkeypatch, made_up_report(GOOD, GOOD))
    due = []
    monkeypatch.setattr(autotune, "due", lambda *_: due.append(1) or "drift")
    monkeypatch.setattr(Engine, "core_wait", 0.8)
    async with tuning("recommend", 0.01, **FLAGS) as rig:
        await eventually(lambda: len(due) > 2)
        assert not rig.jobs
        monkeypatch.setattr(Engine, "core_wait", 0.0)
        await eventually(lambda: rig.jobs)


async def test_a_job_wakes_a_sleeping_engine(tuning, monkeypatch):
    answer_with(monkeypatch, NeedsProbes("Never enough.", (BAD,), 10**6))
    async with tuning(**FLAGS, sleep_idle_seconds=0.1) as rig:
        await eventually(lambda: rig.engine.pid is None)
        job = await submit(rig)
        await eventually(lambda: job.progress or job.finished)
        assert (job.status, rig.engine.cache) == ("running", BAD)


def the_analyst():
    return next(child for child in psutil.Process().children() if analyst.PROCESS in child.cmdline())


async def test_a_stopped_analyst_leaves_no_setting_on_trial(tuning, monkeypatch):
    async def analyse(*arguments):
        if isinstance(answer := await honest(*arguments), Report):
            assert the_analyst().nice() == psutil.Process(rig.engine.pid).nice()  # or busy cores starve it
            the_analyst().suspend()
            rig.tuner.controller.trial_seconds = 1
            return replace(
                answer, recommendation=replace(answer.recommendation, settings=CacheSettings(5, 0.9))
            )
        return answer

    honest = Analyst.analyse
    monkeypatch.setattr(Analyst, "analyse", analyse)
    async with tuning(**FLAGS) as rig:
        job = await complete(rig, apply=True, max_size_mib=4)
        assert (job.status, rig.engine.cache, rig.tuner.controller.in_trial) == ("failed", GOOD, False)
        assert "on trial for 1 seconds" in job.error


async def test_a_stopped_analyst_does_not_hold_up_the_queue(tuning, monkeypatch):
    async def analyse(*arguments):
        the_analyst().suspend()
        return await honest(*arguments)

    honest = Analyst.analyse
    monkeypatch.setattr(Analyst, "analyse", analyse)
    monkeypatch.setattr(analyst, "SILENT_SECONDS", 0.1)
    async with tuning(**FLAGS) as rig:
        assert "gave no answer" in (await complete(rig)).error


async def test_tuning_follows_a_model_whose_experts_move_in_its_sleep(tuning, card, monkeypatch):
    answer_with(monkeypatch, NeedsProbes("Measured, and no wiser.", (BAD,), 2))
    flags = ON_CARD | {"cpu_moe": False}
    await card.leave_room(5)
    async with tuning(**flags) as rig:
        await rig.tuner.history.confirm(SavedResult(size_mib=3, cpu_share=0.35, policy="classlru"))
    await card.leave_room(100)
    async with tuning(**flags) as rig:
        assert rig.engine.layout is None
        await fall_asleep(rig.engine)
        await card.leave_room(5)
        await ask(rig.engine, text(1, 8))
        assert "Measured, and no wiser." in (await complete(rig)).error
        assert rig.engine.cache == CacheSettings(3, 0.35)

        await fall_asleep(rig.engine)
        await card.leave_room(100)
        assert "no cache to tune" in (await complete(rig)).error


async def let_autotune_look(monkeypatch):
    """Returns once autotune has asked whether a job is due, and has acted on the answer."""
    with monkeypatch.context() as patch:
        patch.setattr(autotune, "due", due := Mock(wraps=autotune.due))
        # By the second look a whole interval has passed, and by the third its job would be there.
        await eventually(lambda: due.call_count > 2)


async def test_autotune_applies_on_real_traffic_alone_and_leaves_a_flag_as_it_is(tuning, monkeypatch):
    monkeypatch.setattr(autotune, "NEW_TOKENS", 200)
    async with tuning("apply", 0.05, moe_cache_mib=3) as rig:
        await set_cache(rig.engine, CacheSettings(3, 0.1))
        await let_autotune_look(monkeypatch)
        assert not rig.jobs
        async with asyncio.timeout(240):
            seed = 0
            while not rig.tuner.outcomes["kept"]:
                await ask(
                    rig.engine, text(seed := (seed + 1) % 256, 8), 32, sampling=SAMPLED | {"seed": seed}
                )
        tuned = list(rig.jobs.values())[-1].change.new
        assert tuned == rig.engine.cache != CacheSettings(3, 0.1)
        share = None if tuned.policy == "value" else tuned.cpu_share
        assert rig.tuner.history.result == SavedResult(cpu_share=share, policy=tuned.policy)

        count = len(rig.jobs)
        await let_autotune_look(monkeypatch)
        assert (len(rig.jobs), {job.trigger for job in rig.jobs.values()}) == (count, {"schedule"})
        assert {
            record.settings.size_mib for record in rig.routing if isinstance(record, CacheCheckpoint)
        } == {3}
        assert not any(record.background for record in rig.routing if isinstance(record, Step))


async def test_autotune_does_not_probe_past_a_flag_or_a_patch(tuning, monkeypatch):
    answer_with(
        monkeypatch, NeedsProbes("Nothing ran on the CPU.", (CacheSettings(4, 0.5), CacheSettings(3, 0)), 8)
    )
    async with tuning(moe_cache_cpu_share=0.0) as rig:
        await rig.tuner.change({"size_mib": 4})
        job = await complete(rig, trigger="drift")
        assert job.status == "failed"
        assert "Nothing ran on the CPU. Run `expertd tune`" in job.error
        assert [record.settings for record in rig.routing] == [CacheSettings(4, 0.0)]


async def test_a_saved_size_that_no_longer_fits_shrinks_and_a_newer_store_stops_nothing(tuning, tmp_path):
    async with tuning() as rig:
        untuned = rig.engine.cache
        await rig.tuner.history.confirm(SavedResult(size_mib=10**6, cpu_share=0.35, policy="of the future"))
    async with tuning() as rig:
        assert rig.engine.cache == CacheSettings(rig.engine.largest_cache_mib, 0.35, untuned.policy)
    with closing(sqlite3.connect(tmp_path / "tuning.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    async with tuning(logged=False) as rig:
        assert rig.engine.cache.size_mib == untuned.size_mib
        assert "version 99" in rig.tuner.history.failure
        with pytest.raises(UserError, match="routing log, which is off"):
            await submit(rig)


async def test_there_is_nothing_to_tune_on_the_cpu(tuning):
    async with tuning("apply", device="cpu", cpu_moe=False) as rig:
        with pytest.raises(UserError, match="no cache to tune"):
            await submit(rig)
        with pytest.raises(UserError, match="nothing to cache"):
            await rig.tuner.change({"size_mib": 4})
