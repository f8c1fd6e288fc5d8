"""Whether an earlier job's recommendation can be tried now. Pure."""

from expertd.engine.protocol.errors import UserError
from expertd.tuning.jobs.job import Job
from expertd.tuning.jobs.store import Key

_NAMES = {"model": "model file", "device": "device", "load_mode": "load mode"}


class CannotApply(UserError):
    pass


def check_offer(job: Job, key: Key, room_mib: int, max_size_mib: int | None) -> None:
    if not job.finished:
        raise CannotApply(f"Job {job.id} has not ended: wait for its recommendation.")
    if not (job.recommendation and job.summary):
        cause = f" {job.error}" if job.error else ""
        raise CannotApply(f"Job {job.id} has no recommendation, so run a new tuning job.{cause}")
    if job.contended:
        raise CannotApply(
            f"Job {job.id} measured while other programs were using the CPU: run a new tuning job when the "
            "machine is quiet."
        )
    if max_size_mib is not None and job.recommendation.size_mib > max_size_mib:
        raise CannotApply(
            f"The recommended {job.recommendation.size_mib} MiB is above the size limit of {max_size_mib} "
            "MiB: run a new tuning job with that limit."
        )
    check_fit(job, key, room_mib)


def check_fit(job: Job, key: Key, room_mib: int) -> None:
    """A job that does not say what it was for passes, as the trial checks it anyway."""
    for name, then in job.tuned_for or ():
        if then != (now := getattr(key, name)):
            raise CannotApply(
                f"The recommendation is for another {_NAMES[name]} ({then}) than the server has now "
                f"({now}): run a new tuning job."
            )
    if job.recommendation and job.recommendation.size_mib > room_mib:
        raise CannotApply(
            f"The recommended {job.recommendation.size_mib} MiB no longer fits, as the largest cache that "
            f"does is {room_mib} MiB: free some GPU memory, or run a new tuning job."
        )
