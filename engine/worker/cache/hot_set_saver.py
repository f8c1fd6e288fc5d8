"""Keeps the saved hot set up to date, and starts the cache from it. For the engine process alone."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor

from expertd.engine.llama.bridge import NativeError
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.hot_set import HotSetFile
from expertd.engine.system.files import write_whole
from expertd.engine.system.paths import make_private_folder
from expertd.engine.worker.cache.live import ExpertCache

log = logging.getLogger(__name__)

BUSY_SAVE_SECONDS = 30


class HotSetSaver:
    def __init__(self, cache: ExpertCache, file: HotSetFile | None) -> None:
        self._cache, self._file = cache, file if cache.layout else None
        self._writer = ThreadPoolExecutor(1)  # a slow disk must not hold up a step
        self._writing: Future[None] | None = None
        self._unsaved_since: float | None = None
        self._failing = False

    def restore(self) -> None:
        if self._file:
            try:
                if snapshot := self._file.read():
                    self._cache.apply(self._cache.settings, snapshot, refills=True)
            except (UserError, NativeError) as error:
                self._file.reject(error)

    def stepped(self) -> None:
        self._unsaved_since = self._unsaved_since or time.monotonic()
        if time.monotonic() - self._unsaved_since > BUSY_SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        """Does nothing unless a step has run since the last time."""
        if self._file and self._unsaved_since:
            self._unsaved_since = None
            if self._writing:
                self._writing.cancel()  # unless it has begun: only the newest is worth waiting for
            self._writing = self._writer.submit(self._write, self._file, self._cache.checkpoint().snapshot)

    def _write(self, file: HotSetFile, snapshot: bytes) -> None:
        try:
            make_private_folder(file.path.parent)  # it may have been deleted
            write_whole(file.path, file.encode(snapshot))
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("The hot set cannot be saved to %s (%s).", file.path, error.strerror)
            self._failing = True
