"""Metrics of tuning jobs and the routing log, read at each scrape."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from expertd.server.monitoring.families import by, counter, gauge
from expertd.tuning.jobs.job import Job, Status
from expertd.tuning.jobs.tuner import Tuner

_UNFINISHED = ("queued", "running")


class TuningCollector(Collector):
    def __init__(self, tuner: Tuner) -> None:
        self._tuner = tuner

    def collect(self) -> Iterator[Metric]:
        tuner = self._tuner
        jobs = list(tuner.history.jobs.values())[::-1]
        yield from self._jobs(jobs)
        yield counter("tuning_changes_applied", "Changes that a job tried and kept.", tuner.outcomes["kept"])
        yield counter(
            "tuning_rollbacks", "Changes that a job tried and undid.", tuner.outcomes["rolled_back"]
        )
        yield gauge(
            "tuning_recommendation_waiting",
            "1 if the last recommendation is not in force and has not been tried.",
            self._is_waiting(next((job for job in jobs if job.recommendation), None)),
        )
        yield _speeds(jobs)
        yield gauge(
            "tuning_store_failed", "1 while the history cannot be saved.", bool(tuner.history.failure)
        )
        if log := tuner.log:
            yield gauge("routing_log_size_bytes", "The routing log's size on disk.", log.bytes_on_disk)
            yield counter(
                "routing_log_dropped_records", "Records lost to a slow or failing disk.", log.dropped
            )
            yield gauge("routing_log_failed", "1 if the routing log's last write failed.", log.failed)

    def _jobs(self, jobs: list[Job]) -> Iterator[Metric]:
        active = {status: sum(job.status == status for job in jobs) for status in _UNFINISHED}
        ended = {status: self._tuner.ended[status] for status in get_args(Status) if status not in active}
        yield gauge("tuning_jobs_active", "Jobs that have not ended.", by("status", **active))
        yield counter("tuning_jobs", "Jobs that have ended.", by("status", **ended))

    def _is_waiting(self, job: Job | None) -> bool:
        if not (job and job.recommendation and self._tuner.started) or job.contended:
            return False
        tried = job.change is not None and job.change.outcome != "unchanged"
        return not tried and job.recommendation.settings != self._tuner.controller.settled


def _speeds(jobs: list[Job]) -> Metric:
    changes = (job.change for job in jobs if job.change and job.change.measured_tokens_per_second is not None)
    change = next(changes, None)
    return gauge(
        "tuning_tokens_per_second",
        "Speeds of the last change that was tried. The label kind is old, predicted or measured.",
        by("kind", **change.speeds()) if change else {},
    )
