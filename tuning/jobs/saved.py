"""The saved tuning result: what it asks of the cache, and which job it came from."""

import logging
import sqlite3
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from expertd.engine.protocol.config import POLICIES
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Placement
from expertd.tuning.jobs.job import Job, SavedResult
from expertd.tuning.jobs.store import Key, Store

logger = logging.getLogger(__name__)

FILE_NAME = "tuning.sqlite"  # in a model's folder


def key_of(fingerprint: str, placement: Placement) -> Key:
    return Key(fingerprint, ", ".join(placement.devices), placement.load_mode)


def changes_of(saved: SavedResult | None) -> dict[str, Any]:
    """By field of `CacheSettings`. A later version's policy is left out."""
    changes = saved.model_dump(exclude_none=True) if saved else {}
    if changes.get("policy") not in POLICIES:
        changes.pop("policy", None)
    return changes


def name_job(saved: SavedResult | None, jobs: Iterable[Job], key: Key) -> str:
    """The last job that confirmed the result, unless it has left the history. `jobs` has the oldest first."""
    changes = changes_of(saved)
    for job in reversed(list(jobs)):
        if not (change := job.change) or (job.tuned_for and Key(**dict(job.tuned_for)) != key):
            continue
        confirmed = change.outcome == "kept" or change.new == change.old
        if confirmed and all(getattr(change.new, name) == value for name, value in changes.items()):
            day = time.strftime("%Y-%m-%d", time.localtime(job.created_at))
            return f"tuning job {job.id} of {day}, whose result was kept"
    return "an earlier tuning job, whose result was kept"


def peek_saved(folder: Path, fingerprint: str, placement: Placement) -> tuple[dict[str, Any], str]:
    """The changes that a start would take from this model's folder, and their job. It writes nothing."""
    key = key_of(fingerprint, placement)
    try:
        jobs, saved = _load_copy(folder / FILE_NAME, key)
    except (UserError, OSError, sqlite3.Error) as error:
        logger.warning("This report leaves out any tuning result in %s: %s", folder / FILE_NAME, error)
        jobs, saved = [], None
    return changes_of(saved), name_job(saved, jobs, key)


def _load_copy(path: Path, key: Key) -> tuple[list[Job], SavedResult | None]:
    """A `Store` makes its file, and sets a damaged one aside, so it gets a copy."""
    if not path.exists():
        return [], None
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as source:
            source.execute("VACUUM INTO ?", (str(copy),))
        return Store(copy).load(key)
