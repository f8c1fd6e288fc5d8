"""The jobs and the saved result: held in memory, and written to the store off the event loop."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from expertd.engine.protocol.errors import UserError
from expertd.tuning.jobs.job import Job, SavedResult, Status
from expertd.tuning.jobs.store import KEPT_JOBS, Key, Store

logger = logging.getLogger(__name__)


class History:
    """A store that fails stops nothing. What it did not take is offered again with the next write."""

    key: Key  # known once it has loaded

    def __init__(self, store: Store) -> None:
        self.jobs: dict[str, Job] = {}  # oldest first
        self.result: SavedResult | None = None
        self.failure: str | None = None
        self._store = store
        self._has_file = False  # with anything in it
        self._writer = ThreadPoolExecutor(1, "expertd-store")  # one thread keeps the writes in order
        self._unsaved: dict[str | Key, Callable[[], None]] = {}  # only that thread changes it

    async def load(self, key: Key) -> None:
        jobs = await self.switch(key)
        self.jobs = {job.id: job for job in jobs}
        for job in jobs:
            if not job.finished:
                await self.finish(job, "failed", "The server stopped while this job was under way.")

    async def switch(self, key: Key) -> list[Job]:
        """Takes that key's saved result. Returns the stored jobs, which every key shares."""
        self.key, self.result = key, None
        try:
            jobs, self.result = await asyncio.wrap_future(self._writer.submit(self._store.load, key))
        except UserError as error:
            self._note(str(error))
            return []
        self._has_file = bool(jobs or self.result)
        return jobs

    async def record(self, job: Job) -> None:
        self.jobs[job.id] = job
        await self._save(job, {})

    async def finish(self, job: Job, status: Status, error: str | None) -> None:
        """The end is stored before it shows, so that no kill takes back what a client has seen."""
        ending: dict[str, Any] = {
            "status": status,
            "error": error,
            "finished_at": time.time(),
            "trying": None,
        }
        await self._save(job, ending | ({"stage": "done", "progress": 1.0} if status == "succeeded" else {}))
        for old in [each for each in self.jobs.values() if each.finished][:-KEPT_JOBS]:
            del self.jobs[old.id]

    async def confirm(self, result: SavedResult) -> None:
        self.result = result
        await self._write(self.key, partial(self._store.save_result, self.key, result))

    async def close(self) -> None:
        await asyncio.to_thread(self._writer.shutdown)
        await asyncio.to_thread(self._flush_if_deleted)

    async def _save(self, job: Job, update: dict[str, Any]) -> None:
        stored = job.model_copy(update=update | {"warning": None})
        await self._write(job.id, partial(self._store.save_job, stored))
        for name, value in update.items():
            setattr(job, name, value)

    async def _write(self, name: str | Key, write: Callable[[], None]) -> None:
        await asyncio.shield(asyncio.wrap_future(self._writer.submit(self._flush, name, write)))
        for job in self.jobs.values():
            job.warning = f"This job is not saved. {self.failure}" if job.id in self._unsaved else None

    def _flush(self, name: str | Key, write: Callable[[], None]) -> None:
        self._flush_if_deleted()
        self._unsaved[name] = write
        if len(self._unsaved) > KEPT_JOBS:
            del self._unsaved[next(each for each in self._unsaved if each != self.key)]
        self._write_unsaved()

    def _flush_if_deleted(self) -> None:
        """A new file gets all that is in memory, and not only what changes from now on."""
        if self._has_file and not os.access(self._store.path, os.F_OK):
            logger.warning("%s was deleted or moved, and is written again.", self._store.path)
            self._has_file = False
            for job in list(self.jobs.values()):
                stored = job.model_copy(update={"warning": None})
                self._unsaved.setdefault(job.id, partial(self._store.save_job, stored))
            if self.result:
                self._unsaved.setdefault(self.key, partial(self._store.save_result, self.key, self.result))
            self._write_unsaved()

    def _write_unsaved(self) -> None:
        try:
            for each in list(self._unsaved):
                self._unsaved[each]()
                del self._unsaved[each]
                self._has_file = True
        except UserError as error:
            self._note(str(error))
        else:
            self.failure = None

    def _note(self, failure: str) -> None:
        if failure != self.failure:
            logger.error("Tuning history is kept in memory only. %s", failure)
        self.failure = failure
