"""Routing from wherever it is kept: a log's folder, one of its segments, or an MCT1 file."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BufferedWriter
from pathlib import Path

from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.tuning.routing_log import mct, segment
from expertd.tuning.routing_log.segment import SegmentHeader

log = logging.getLogger(__name__)

_WHAT_TO_NAME = f"name a model, a state folder, a {segment.SUFFIX} file or its folder, or an MCT1 file."
IMPORTED = "unknown"  # the fingerprint: MCT1 does not name its model

OnError = Callable[[UserError], None]  # told of each file that cannot be used; it may raise


def fail(error: UserError) -> None:
    raise error


def is_mct(path: Path) -> bool:
    """Of any version."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(3) == mct.MAGIC[:3]
    return False


def read_trace(path: Path) -> Iterator[CacheCheckpoint | Step]:
    """Starts with a checkpoint."""
    if is_mct(path):
        return mct.read_mct(path)
    if not (segments := find_segments(path, on_error=_pass_over_foreign)):
        raise UserError(f"{path} holds no routing: {_WHAT_TO_NAME}")
    return read_segments(segments)


def _pass_over_foreign(error: UserError) -> None:
    if not isinstance(error, segment.ForeignFile):
        raise error
    log.warning("%s", error)


def convert(source: Path, target: Path) -> None:
    """To the format that the target's name says. It is written whole or not at all, and over nothing."""
    suffix = target.suffix.lower()
    if suffix not in (mct.SUFFIX, segment.SUFFIX):
        raise UserError(f"{target} names no format: end it with {mct.SUFFIX} or {segment.SUFFIX}.")
    if suffix == segment.SUFFIX and not is_mct(source):
        raise UserError(f"{source} is not an MCT1 file: to export a log, end {target} with {mct.SUFFIX}.")
    records = read_trace(source)
    try:
        with segment.create(target) as raw, BufferedWriter(raw) as file:
            try:
                if suffix == mct.SUFFIX:
                    mct.write_mct(file, records)
                else:
                    file.write(segment.encode_header(SegmentHeader(IMPORTED)))
                    file.writelines(map(segment.encode, records))
                file.flush()
            except BaseException:
                target.unlink()
                raise
    except OSError as error:
        raise UserError(
            f"{target} cannot be written ({error.strerror}): choose another name or place."
        ) from None


def find_segments(
    path: Path, fingerprint: str | None = None, on_error: OnError = fail
) -> dict[Path, SegmentHeader]:
    """One model's segments, oldest first. Without a fingerprint, the newest segment names the model."""
    found = {}
    for file in reversed(segment.list_segments(path) if path.is_dir() else [path]):
        try:
            if header := segment.read_header(file):
                fingerprint = fingerprint or header.fingerprint
                if header.fingerprint != fingerprint:
                    raise UserError(f"{file} is the log of another model: move it out of this folder.")
                found[file] = header
        except UserError as error:
            if file == path and isinstance(error, segment.ForeignFile):
                raise UserError(f"{path} is not a routing log: {_WHAT_TO_NAME}") from None
            if file == path or file.exists():  # else the server has just deleted it, to make room
                on_error(error)
    return dict(reversed(found.items()))


def read_segments(
    segments: dict[Path, SegmentHeader], on_error: OnError = fail
) -> Iterator[CacheCheckpoint | Step]:
    last = None
    for path, header in segments.items():
        try:
            for index, record in enumerate(segment.read_segment(path)):
                if isinstance(record, CacheCheckpoint):
                    if index == 0 and header.repeats and record == last:
                        continue  # the steps run on from the last segment
                    last = record
                yield record
        except UserError as error:
            if path.exists():
                on_error(error)
