from types import SimpleNamespace

import pytest

from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.tuning.jobs.autotune import MEMORY, NEW_TOKENS, due, reason_to_stay
from expertd.tuning.jobs.drift import WINDOW_TOKENS, DriftMonitor
from expertd.tuning.jobs.job import Change, Job

HOUR = 3600
A, B, C = (CacheSettings(100, share) for share in (0.2, 0.5, 0.8))
USUAL = CacheStats(hits=80, upload_misses=20, timed_bytes=1000, timed_ns=100, share_bytes=3000, share_ns=100)


@pytest.mark.parametrize(
    ("waited", "new_tokens", "drifted", "trigger"),
    [
        (HOUR, NEW_TOKENS, False, "schedule"),
        (HOUR / 2, NEW_TOKENS, False, None),
        (HOUR / 2, NEW_TOKENS, True, "drift"),
        (60, 100 * NEW_TOKENS, True, None),
        (100 * HOUR, NEW_TOKENS - 1, True, None),
    ],
)
def test_a_job_is_due_only_on_new_traffic(waited, new_tokens, drifted, trigger):
    assert due(waited, HOUR, new_tokens, drifted) == trigger


def advising(settings, gain=0.2, uncertainty=0.05):
    return SimpleNamespace(
        recommendation=SimpleNamespace(settings=settings), gain=gain, gain_uncertainty=uncertainty
    )


def changed(at, outcome, old, new, speed=10.0):
    speeds = {"old_tokens_per_second": speed, "measured_tokens_per_second": speed}
    return Job(finished_at=at, change=Change(outcome=outcome, reason="", old=old, new=new, **speeds))


def test_a_gain_within_the_uncertainty_is_left():
    assert reason_to_stay(advising(B), [], HOUR, HOUR) is None
    assert "not surely" in reason_to_stay(advising(B, gain=0.2, uncertainty=0.19), [], HOUR, HOUR)


@pytest.mark.parametrize(("outcome", "loser"), [("kept", A), ("rolled_back", B)])
def test_settings_that_lost_are_not_tried_again_for_long(outcome, loser):
    history = [changed(HOUR, outcome, A, B)]
    assert "lost" in reason_to_stay(advising(loser), history, 10 * HOUR, HOUR)
    assert reason_to_stay(advising(C), history, 10 * HOUR, HOUR) is None
    assert reason_to_stay(advising(loser), history, (2 + MEMORY) * HOUR, HOUR) is None


def test_a_trial_that_could_not_be_checked_does_not_count_as_lost():
    assert reason_to_stay(advising(B), [changed(HOUR, "rolled_back", A, B, None)], 10 * HOUR, HOUR) is None


def test_advice_that_keeps_swinging_changes_the_settings_ever_more_rarely():
    history, settings = [], A
    for hour in range(1, MEMORY):
        advice = CacheSettings(100 + hour, hour % 2)
        if not reason_to_stay(advising(advice), history, hour * HOUR, HOUR):
            history.append(changed(hour * HOUR, "kept", settings, advice))
            settings = advice
    assert [job.finished_at / HOUR for job in history] == [1, 2, 4, 8, 16]


def pulse_after(*windows, background=False):
    drift = DriftMonitor()
    drift.observe(CacheCheckpoint(None, A, b""))
    for stats in windows:
        for _ in range(WINDOW_TOKENS):
            drift.observe(Step("decode", 1, 1, 0, 0.01, stats, b"", background))
    return drift


def test_a_jobs_own_traffic_has_as_many_streams_as_clients_usually_send():
    drift = DriftMonitor()
    assert drift.usual_streams == 1
    for streams, background in [(4, False)] * 5 + [(2, False)] * 3 + [(1, True)] * 20:
        drift.observe(Step("decode", streams, streams, 0, 0.01, USUAL, b"", background))
    assert drift.usual_streams == 4


@pytest.mark.parametrize("change", [{"hits": 40}, {"timed_ns": 150}, {"share_ns": 60}])
def test_a_lasting_change_of_hit_rate_or_speed_is_drift(change):
    odd = USUAL._replace(**change)
    assert pulse_after(USUAL, odd, odd).drifted
    assert not pulse_after(USUAL, odd).drifted
    assert not pulse_after(USUAL, odd, USUAL, odd).drifted


def test_noise_a_filling_cache_and_new_settings_are_no_drift():
    near, odd = USUAL._replace(hits=70, timed_ns=110), USUAL._replace(hits=0)
    assert not pulse_after(USUAL, near, near).drifted
    assert not pulse_after(odd._replace(filling_lookups=1), USUAL, USUAL).drifted
    drift = pulse_after(USUAL, odd, odd)
    drift.observe(CacheCheckpoint(None, A, b""))
    assert drift.drifted
    drift.observe(CacheCheckpoint(None, B, b""))
    assert not drift.drifted


def test_a_jobs_own_traffic_starts_no_job():
    drift = pulse_after(USUAL, CacheStats(hits=1), CacheStats(hits=1), background=True)
    assert (drift.warm_steps, drift.real_tokens, drift.drifted) == (3 * WINDOW_TOKENS, 0, False)
