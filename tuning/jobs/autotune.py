"""When a job starts by itself, and when it may change the settings. Pure: the caller brings the time."""

from collections.abc import Iterable

from expertd.tuning.jobs.job import Job, Trigger
from expertd.tuning.reports.report import Report

NEW_TOKENS = 500  # of real traffic since the last job, without which the answer would be the same
DRIFT_WAIT = 1 / 6  # of the interval: the least time between two jobs
LEAST_GAIN = 0.03  # beyond the prediction's uncertainty
MEMORY = 24  # intervals for which a change counts against the next


def due(waited: float, interval: float, new_tokens: int, drifted: bool) -> Trigger | None:
    """`waited` is the time since the last job, or since the start."""
    if new_tokens < NEW_TOKENS:
        return None
    if waited >= interval:
        return "schedule"
    return "drift" if drifted and waited >= interval * DRIFT_WAIT else None


def reason_to_stay(report: Report, history: Iterable[Job], now: float, interval: float) -> str | None:
    """Why autotune should not try the recommendation. Each recent change doubles the rest after the last."""
    if report.gain - report.gain_uncertainty < LEAST_GAIN:
        return f"The gain is not surely above {LEAST_GAIN:.0%}."
    recent = [
        (now - job.finished_at, job.change)
        for job in history
        if job.finished_at and now - job.finished_at < MEMORY * interval
        if job.change and job.change.outcome != "unchanged"
    ]
    for _, change in recent:
        loser = change.old if change.outcome == "kept" else change.new
        if change.gain is not None and report.recommendation.settings == loser:  # not an unchecked trial
            return "These settings lost a recent comparison."
    if recent and min(age for age, _ in recent) < interval * 2 ** (len(recent) - 1):
        return "The last change is too recent."
    return None
