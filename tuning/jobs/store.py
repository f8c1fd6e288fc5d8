"""Job history and saved results, in SQLite. Its calls block."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from expertd.engine.protocol.errors import UserError, set_aside
from expertd.engine.system.paths import make_private_folder
from expertd.tuning.jobs.job import AUTO, Job, SavedResult

logger = logging.getLogger(__name__)

VERSION = 2
FILE_NAME = "tuning.sqlite"  # in a model's folder
KEPT_JOBS = 200

_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (id TEXT PRIMARY KEY, created_at REAL NOT NULL, job TEXT NOT NULL);
CREATE TABLE results (
    model TEXT, device TEXT, load_mode TEXT, result TEXT NOT NULL, PRIMARY KEY (model, device, load_mode)
);
PRAGMA user_version = {VERSION};
COMMIT;
"""

_SAVE_RESULT = "REPLACE INTO results VALUES (?, ?, ?, ?)"


class Key(NamedTuple):
    """What a saved result holds for."""

    model: str
    device: str
    load_mode: str


class _Damaged(Exception):
    pass


class Store:
    """Every call raises UserError when the file cannot be used, and then leaves it as it was."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def load(self, key: Key) -> tuple[list[Job], SavedResult | None]:
        """The jobs, oldest first, and the saved result. A damaged file is set aside."""
        try:
            return self._read(key)
        except _Damaged as error:
            self._set_aside(error)
            return [], None

    def peek(self, key: Key) -> tuple[list[Job], SavedResult | None]:
        """As `load`, for another process than the server's: it makes, changes and moves no file."""
        if not os.path.exists(self.path):  # noqa: PTH110  (Path's raises where a folder may not be entered)
            return [], None
        try:
            return self._read(key, read_only=True)
        except _Damaged as error:
            raise UserError(f"{self.path} is damaged ({error}): the next start sets it aside.") from None

    def save_job(self, job: Job) -> None:
        self._write(
            ("REPLACE INTO jobs VALUES (?, ?, ?)", job.id, job.created_at, job.model_dump_json()),
            (
                "DELETE FROM jobs WHERE id NOT IN (SELECT id FROM jobs ORDER BY created_at DESC LIMIT ?)",
                KEPT_JOBS,
            ),
        )

    def save_result(self, key: Key, result: SavedResult) -> None:
        self._write((_SAVE_RESULT, *key, result.model_dump_json()))

    def _read(self, key: Key, read_only: bool = False) -> tuple[list[Job], SavedResult | None]:
        with self._open(read_only) as db:
            (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise _Damaged("it fails SQLite's check")
            jobs, results = _contents(db)
            return jobs, results.get(key)

    def _write(self, *statements: tuple[str, *tuple[object, ...]]) -> None:
        try:
            with self._open() as db, db:
                db.execute("BEGIN")
                if _version(db) < VERSION:  # now, while the jobs that explain its results are still there
                    for key, result in _contents(db)[1].items():
                        db.execute(_SAVE_RESULT, (*key, result.model_dump_json()))
                    db.execute(f"PRAGMA user_version = {VERSION}")
                for sql, *values in statements:
                    db.execute(sql, values)
        except _Damaged as error:
            raise UserError(f"{self.path} is damaged ({error}): restart to set it aside.") from None

    @contextmanager
    def _open(self, read_only: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            if not (read_only or self.path.exists()):
                make_private_folder(self.path.parent)
                self.path.touch(mode=0o600)
            uri = f"{self.path.absolute().as_uri()}?mode={'ro' if read_only else 'rwc'}"
            with closing(sqlite3.connect(uri, uri=True)) as db:
                db.text_factory = bytes.decode  # bad UTF-8 is then an error that can be told from the others
                self._check_version(db)
                yield db
        except (ValidationError, UnicodeDecodeError):
            raise _Damaged("a record cannot be read") from None
        except sqlite3.DatabaseError as error:
            # SQLITE_ERROR is a table or a column that is not as the version says.
            damage = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
            if error.sqlite_errorcode & 0xFF in damage:
                raise _Damaged(error) from None
            raise self._unusable(error) from None
        except OSError as error:
            raise self._unusable(error.strerror) from None

    def _check_version(self, db: sqlite3.Connection) -> None:
        if (version := _version(db)) > VERSION:
            raise UserError(
                f"{self.path} has version {version} and this expertd reads up to {VERSION}: "
                "upgrade expertd, or use another --state-dir."
            )
        if version == 0:
            db.executescript(_SCHEMA)

    def _set_aside(self, cause: Exception) -> None:
        try:
            aside = set_aside(self.path)
        except OSError as error:
            raise self._unusable(error.strerror) from None
        logger.error(
            "%s is damaged (%s): it is now %s, and history starts anew.", self.path, cause, aside.name
        )

    def _unusable(self, cause: object) -> UserError:
        return UserError(
            f"{self.path} cannot be used ({cause}): check the disk's free space and the file's owner."
        )


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _contents(db: sqlite3.Connection) -> tuple[list[Job], dict[Key, SavedResult]]:
    jobs = [Job.model_validate_json(row[0]) for row in db.execute("SELECT job FROM jobs ORDER BY created_at")]
    rows = db.execute("SELECT model, device, load_mode, result FROM results")
    results = {Key(*key): SavedResult.model_validate_json(text) for *key, text in rows}
    if _version(db) == 1:  # it had no automatic size, and saved the number of that day
        for key, result in results.items():
            if _was_automatic(result, key, jobs):
                result.size_mib = AUTO
    return jobs, results


def _was_automatic(result: SavedResult, key: Key, jobs: list[Job]) -> bool:
    """A later job may only have confirmed the size, on a card that by then had room for more."""
    for job in reversed(jobs):
        if change := job.confirmed(key):
            if change.new.size_mib != result.size_mib:
                break
            if job.chose_all_the_room:
                return True
            if change.old.size_mib != result.size_mib:
                break
    return False
