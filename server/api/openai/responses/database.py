"""Stored responses in SQLite, as docs/dev/formats.md describes them, and their bounds. Its calls block."""

import sqlite3
import time
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from expertd.server.api.core.owners import stretch

VERSION = 1

_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS salt AS SELECT randomblob(16) AS salt;
CREATE TABLE IF NOT EXISTS owners (owner BLOB PRIMARY KEY, bytes INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS entries (
    id TEXT PRIMARY KEY, response TEXT NOT NULL, owner BLOB NOT NULL, used_at REAL NOT NULL,
    json BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS by_response ON entries (response);
CREATE INDEX IF NOT EXISTS by_use ON entries (owner, used_at);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries BEGIN
    INSERT INTO owners VALUES (new.owner, length(new.json))
    ON CONFLICT (owner) DO UPDATE SET bytes = bytes + length(new.json);
END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries BEGIN
    UPDATE owners SET bytes = bytes - length(old.json) WHERE owner = old.owner;
    DELETE FROM owners WHERE bytes = 0;
END;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_EXPIRE = "DELETE FROM entries WHERE owner IN (SELECT owner FROM owners) AND used_at < ?"
_EVICT = """
DELETE FROM entries WHERE response = (
    SELECT response FROM entries WHERE owner = (SELECT owner FROM owners ORDER BY bytes DESC LIMIT 1)
    ORDER BY used_at LIMIT 1
)"""
_USED_BYTES = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""


class ResponseDatabase:
    """An entry is a response or an item of its output. Raises sqlite3.Error."""

    def __init__(self, path: Path | None, budget_bytes: int, max_seconds: float) -> None:
        """With no path, it is in RAM."""
        self._budget_bytes, self._max_seconds = budget_bytes, max_seconds
        self._db = db = sqlite3.connect(path or ":memory:")
        try:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise sqlite3.NotSupportedError(f"it has version {version}, which needs a newer expertd")
            if version == 0:
                db.executescript(_SCHEMA)
            db.execute("PRAGMA secure_delete = ON")
            (self._salt,) = db.execute("SELECT salt FROM salt").fetchone()
        except sqlite3.Error:
            db.close()
            raise

    def put(self, key: str, response: str, entries: Mapping[str, bytes]) -> None:
        owner, now = _owner(key, self._salt), time.time()
        rows = [(id, response, owner, now, data) for id, data in entries.items()]
        with self._db:
            self._db.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, ?)", rows)
            self._trim()

    def get(self, key: str, id: str) -> bytes | None:
        query = "SELECT json FROM entries WHERE id = ? AND owner = ? AND used_at >= ?"
        row = self._db.execute(query, (id, _owner(key, self._salt), self._oldest())).fetchone()
        return row[0] if row else None

    def renew(self, key: str, ids: Iterable[str]) -> None:
        """Each one's whole response, since that is what is evicted."""
        owner, now = _owner(key, self._salt), time.time()
        query = "SELECT response FROM entries WHERE id = ? AND owner = ?"
        responses = {response for id in ids for (response,) in self._db.execute(query, (id, owner))}
        with self._db:
            rows = [(now, response) for response in responses]
            self._db.executemany("UPDATE entries SET used_at = ? WHERE response = ?", rows)

    def delete(self, key: str, response: str) -> bool:
        with self._db:
            query = "DELETE FROM entries WHERE response = ? AND +owner = ?"  # + keeps it off the larger index
            return self._db.execute(query, (response, _owner(key, self._salt))).rowcount > 0

    def trim(self) -> None:
        with self._db:
            self._trim()

    def close(self) -> None:
        self._db.close()

    def _trim(self) -> None:
        """Over the budget, the owner who holds the most loses the least recently used."""
        db = self._db
        db.execute(_EXPIRE, (self._oldest(),))
        while db.execute(_USED_BYTES).fetchone()[0] > self._budget_bytes and db.execute(_EVICT).rowcount:
            pass

    def _oldest(self) -> float:
        return time.time() - self._max_seconds


@cache
def _owner(key: str, salt: bytes) -> bytes:
    """Without keys, there is one owner."""
    return stretch(key, salt)[:16] if key else b""
