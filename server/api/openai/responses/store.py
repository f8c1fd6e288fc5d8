"""Past responses, in a file that outlives the server. What the file cannot take is kept in RAM."""

import logging
import os
import sqlite3
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from expertd.engine.protocol.errors import EngineUnavailable, set_aside
from expertd.engine.system.paths import make_private_folder
from expertd.server.api.openai.responses.database import ResponseDatabase

log = logging.getLogger(__name__)

T = TypeVar("T")

_BACKLOG = 16  # responses that may wait to be written


class _Unusable(Exception):
    """The file is, for now. The log has said why."""


class ResponseStore:
    """JSON by API key and id. Threads can share it.

    One thread does the work, in order. So `put` never waits, and every later call sees it.
    """

    def __init__(self, path: Path, budget_bytes: int, max_seconds: float) -> None:
        self.budget_bytes = budget_bytes
        self._path, self._max_seconds = path, max_seconds
        self._thread = ThreadPoolExecutor(1, "responses")
        self._file: tuple[ResponseDatabase, os.stat_result] | None = None
        self._latest = deque[Future[None]](maxlen=_BACKLOG)
        self._has_warned = False

    def put(self, key: str, response: str, entries: Mapping[str, bytes]) -> None:
        def put() -> None:
            try:
                self._in_file(lambda db: db.put(key, response, entries), create=True)
                self._has_warned = False
            except _Unusable:
                self._ram.put(key, response, entries)

        if sum(map(len, entries.values())) < self.budget_bytes:
            self._latest.append(self._thread.submit(put))

    def wait_for_disk(self) -> None:
        """Call it before making a response, so that a slow disk cannot pile them up in RAM."""
        if len(self._latest) == _BACKLOG:
            wait([self._latest[0]])

    def get(self, key: str, id: str) -> bytes | None:
        return self._thread.submit(self._in_both, lambda db: db.get(key, id)).result()

    def renew(self, key: str, ids: Collection[str]) -> None:
        self._thread.submit(self._in_both, lambda db: db.renew(key, ids))

    def trim(self) -> None:
        self._thread.submit(self._in_both, ResponseDatabase.trim)

    def delete(self, key: str, response: str) -> bool:
        """Whether it was there. Raises EngineUnavailable if it may still be."""

        def delete() -> bool:
            return self._ram.delete(key, response) or bool(self._in_file(lambda db: db.delete(key, response)))

        try:
            return self._thread.submit(delete).result()
        except _Unusable:
            raise EngineUnavailable("Stored responses cannot be changed now: see the server's log.") from None

    def close(self) -> None:
        self._thread.submit(self._close_file)
        self._thread.submit(lambda: self._ram.close())
        self._thread.shutdown()

    @cached_property
    def _ram(self) -> ResponseDatabase:
        return ResponseDatabase(None, self.budget_bytes, self._max_seconds)

    def _in_both(self, work: Callable[[ResponseDatabase], T]) -> T | None:
        with suppress(_Unusable):
            if found := self._in_file(work):
                return found
        return work(self._ram)

    def _in_file(self, work: Callable[[ResponseDatabase], T], create: bool = False) -> T | None:
        """None if there is no file."""
        try:
            if create or self._path.exists():
                return work(self._open())
            self._close_file()  # one that was deleted stays on the disk while it is open
            return None
        except (OSError, sqlite3.Error) as error:
            self._close_file()
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in (
                sqlite3.SQLITE_CORRUPT,
                sqlite3.SQLITE_NOTADB,
            ):
                with suppress(OSError):
                    aside = set_aside(self._path)
                    log.error("%s is damaged (%s): it is now %s.", self._path, error, aside.name)
                    raise _Unusable from None
            if not self._has_warned:
                log.warning("Cannot use %s (%s): new responses last only until a restart.", self._path, error)
            self._has_warned = True
            raise _Unusable from None

    def _open(self) -> ResponseDatabase:
        """Anew if the file was deleted or replaced."""
        with suppress(FileNotFoundError):
            if self._file and os.path.samestat(self._file[1], self._path.stat()):
                return self._file[0]
        self._close_file()
        make_private_folder(self._path.parent)
        with suppress(FileExistsError):
            self._path.touch(mode=0o600, exist_ok=False)  # SQLite gives its journal the same mode
        stat = self._path.stat()
        self._file = ResponseDatabase(self._path, self.budget_bytes, self._max_seconds), stat
        return self._file[0]

    def _close_file(self) -> None:
        if self._file:
            self._file[0].close()
        self._file = None
