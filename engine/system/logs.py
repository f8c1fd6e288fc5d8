"""The log's two formats. In both, nothing in a message can start a new line or drive a terminal."""

import json
import logging
import math
import os
import re
import sys
import time
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from pathlib import Path
from typing import TextIO

from expertd.engine.protocol.errors import UserError

_FILE_VARIABLE = "_EXPERTD_LOG_FILE"  # tells child processes of the file
_WARNING_SECONDS = 3600  # between two warnings that the file cannot be written
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")

MODEL_VARIABLE = "_EXPERTD_LOG_MODEL"
_INHERITED = os.environ.get(MODEL_VARIABLE, "")
# Where a server has several models, the one that this task or child process works for.
model = ContextVar("model", default=_INHERITED)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        message = f"[{model.get()}] {record.message}" if model.get() else record.message
        message = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], message)
        return f"{self.formatTime(record)} {record.levelname} {record.name}: {message}"


class _Json(logging.Formatter):
    """`extra={"fields": {...}}` adds keys."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **({"model": model.get()} if model.get() else {}),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _LogFile(logging.FileHandler):
    """A file that takes no more costs one warning, where logging would print a traceback for each line."""

    def __init__(self, path: str) -> None:
        with suppress(FileExistsError):  # one that the operator made keeps its mode
            Path(path).touch(0o600, exist_ok=False)  # it can quote what clients sent
        super().__init__(path, encoding="utf-8", errors="backslashreplace")
        self._warned_at = -math.inf

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(error := sys.exception(), OSError):
            super().handleError(record)
        elif time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()  # first, since the warning comes here too
            logging.getLogger(__name__).warning(
                "Cannot write the log to %s (%s): it will lack lines until that is put right.",
                self.baseFilename,
                error.strerror,
            )


def configure(level: int, as_json: bool = False, stream: TextIO | None = None) -> None:
    handler = logging.StreamHandler(stream or sys.stderr)
    handler.setFormatter(_Json() if as_json else _Text())
    logging.basicConfig(level=level, handlers=[handler], force=True)
    logging.captureWarnings(True)
    if inherited := os.environ.get(_FILE_VARIABLE):
        with suppress(OSError):  # a log file that has gone is no reason for an engine not to restart
            _append_to(inherited)


def copy_to(path: Path) -> None:
    """Also appends the log to a file, as do the child processes that start from now on."""
    try:
        _append_to(str(path))
    except OSError as error:
        raise UserError(f"cannot write the log to {path} ({error.strerror}): change --log-file") from None
    os.environ[_FILE_VARIABLE] = str(path.absolute())


def _append_to(path: str) -> None:
    handler = _LogFile(path)
    handler.setFormatter(_Json() if is_json() else _Text())
    logging.getLogger().addHandler(handler)


def to_file_alone(message: str) -> None:
    """For a fatal error that the terminal shows in another form."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.FileHandler):
            handler.handle(logging.LogRecord("expertd", logging.CRITICAL, "", 0, message, None, None))


def is_json() -> bool:
    return any(isinstance(handler.formatter, _Json) for handler in logging.getLogger().handlers)
