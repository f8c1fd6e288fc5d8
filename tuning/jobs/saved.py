"""The saved tuning result: what it asks of the cache, and which job it came from."""

import logging
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from expertd.engine.protocol.cache.target import FIELDS
from expertd.engine.protocol.config import POLICIES
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Placement
from expertd.tuning.jobs.job import AUTO, Job, SavedResult
from expertd.tuning.jobs.store import FILE_NAME, Key, Store

logger = logging.getLogger(__name__)


def key_of(fingerprint: str, placement: Placement) -> Key:
    return Key(fingerprint, ", ".join(placement.devices), placement.load_mode)


def changes_of(saved: SavedResult | None, placement: Placement) -> dict[str, Any]:
    """By field of `CacheSettings`. An automatic size is named only to replace a flag's starting size."""
    changes = _fixed_values(saved)
    if saved and saved.size_mib == AUTO and placement.automatic_cache_mib is not None:
        changes["size_mib"] = placement.automatic_cache_mib
    return changes


def _fixed_values(saved: SavedResult | None) -> dict[str, Any]:
    """A later version's policy is left out."""
    values = saved.model_dump(include=set(FIELDS), exclude_none=True) if saved else {}
    if values.get("policy") not in POLICIES:
        values.pop("policy", None)
    return {name: value for name, value in values.items() if value != AUTO}


def name_job(saved: SavedResult | None, jobs: Iterable[Job], key: Key) -> str:
    """The last job that confirmed the result, unless it has left the history. `jobs` has the oldest first."""
    values = _fixed_values(saved)
    for job in reversed(list(jobs)):
        change = job.confirmed(key)
        if change and all(getattr(change.new, name) == value for name, value in values.items()):
            day = time.strftime("%Y-%m-%d", time.localtime(job.created_at))
            return f"tuning job {job.id} of {day}, whose result was kept"
    return "an earlier tuning job, whose result was kept"


def peek_saved(folder: Path, fingerprint: str, placement: Placement) -> tuple[dict[str, Any], str]:
    """The changes that a start would take from this model's folder, and their job. It writes nothing."""
    key = key_of(fingerprint, placement)
    try:
        jobs, saved = Store(folder / FILE_NAME).peek(key)
    except UserError as error:
        logger.warning("This report leaves out any saved tuning result. %s", error)
        jobs, saved = [], None
    return changes_of(saved, placement), name_job(saved, jobs, key)
