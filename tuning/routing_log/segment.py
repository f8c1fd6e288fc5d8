"""One file of the routing log, as docs/dev/formats.md describes it."""

import json
import math
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from io import FileIO
from pathlib import Path
from typing import BinaryIO, Literal

from pydantic import TypeAdapter

from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.routing import CacheCheckpoint, Layout, Step

MAGIC = b"EXRL"
VERSION = 3
SUFFIX = ".routing"

_START = struct.Struct("<4sI")  # magic, version
_FRAME = struct.Struct("<III")  # the payload's length, the CRC-32 of that length, and of the payload
# By version: kind, decode, background, tokens, sequences, depth and seconds, then the last fields of `Step`.
_STEPS = {1: struct.Struct("<c??IIQd"), 2: struct.Struct("<c??IIQdId?"), 3: struct.Struct("<c??IIQdId?d")}
_STATS = struct.Struct(f"<{len(CacheStats._fields)}Q")


class ForeignFile(UserError):
    """Not ours, whatever its name: nobody may be told to move or delete it."""


@dataclass(frozen=True)
class SegmentHeader:
    fingerprint: str
    machine: str = ""  # timings from segments that differ here do not belong together
    repeats: bool = False  # the first checkpoint is an earlier one again, since the engine sent none here
    tally: tuple[str, ...] = CacheStats._fields


_HEADER = TypeAdapter(SegmentHeader)
_CHECKPOINT = TypeAdapter(tuple[Layout, CacheSettings])


def list_segments(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob(f"*{SUFFIX}"))


def create(path: Path) -> FileIO:
    """A new file that only its owner can read: routing hints at what was said."""
    return FileIO(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))


def encode_header(header: SegmentHeader) -> bytes:
    return _START.pack(MAGIC, VERSION) + _frame(json.dumps(asdict(header)).encode())


def encode(record: CacheCheckpoint | Step) -> bytes:
    if isinstance(record, CacheCheckpoint):
        described = json.dumps([asdict(record.layout), asdict(record.settings)]).encode()
        return _frame(b"C" + described + b"\0" + record.snapshot)
    batch = (record.n_tokens, record.n_sequences, record.depth, record.seconds)
    added = (record.rejected, record.other_seconds, record.pipelined, record.core_wait)
    head = _STEPS[VERSION].pack(b"S", record.phase == "decode", record.background, *batch, *added)
    return _frame(head + _STATS.pack(*record.stats) + record.lookups)


def read_header(path: Path) -> SegmentHeader | None:
    """None if a crash left less than a header."""
    with _open(path) as file:
        return _read_header(file)


def read_segment(path: Path) -> Iterator[CacheCheckpoint | Step]:
    """A checkpoint, then the other records up to the last whole one."""
    with _open(path) as file:
        if not (header := _read_header(file)):
            return
        _, version = _START.unpack(os.pread(file.fileno(), _START.size, 0))
        stats = struct.Struct(f"<{len(header.tally)}Q")
        for index, payload in enumerate(_payloads(file)):
            try:
                if payload.startswith(b"C") or index == 0:
                    yield _decode_checkpoint(payload, version)
                else:
                    yield _decode_step(payload, _STEPS[version], stats, header.tally)
            except (ValueError, struct.error):
                raise _damaged(file) from None


def _frame(payload: bytes) -> bytes:
    return _FRAME.pack(len(payload), _length_crc(len(payload)), zlib.crc32(payload)) + payload


def _length_crc(length: int) -> int:
    """Without it, a damaged length would pass for a torn end."""
    return zlib.crc32(length.to_bytes(4, "little"))


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}): check its path and mode.") from None


def _damaged(file: BinaryIO) -> UserError:
    return UserError(f"{file.name} is damaged before byte {file.tell()}: move it away, or delete it.")


def _read_header(file: BinaryIO) -> SegmentHeader | None:
    start = file.read(_START.size)
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise ForeignFile(f"{file.name} is not a routing log, so it is not read.")
    if len(start) < _START.size:
        return None
    if not (version := _START.unpack(start)[1]):
        raise _damaged(file)
    if version > VERSION:
        raise UserError(
            f"{file.name} has log version {version}, and this expertd reads up to {VERSION}: upgrade expertd."
        )
    payload = next(_payloads(file), None)
    try:
        return None if payload is None else _HEADER.validate_json(payload)
    except ValueError:
        raise _damaged(file) from None


def _payloads(file: BinaryIO) -> Iterator[bytes]:
    while len(frame := file.read(_FRAME.size)) == _FRAME.size:
        length, length_crc, crc = _FRAME.unpack(frame)
        payload = file.read(length) if length_crc == _length_crc(length) else None
        if payload is not None and len(payload) < length:
            return
        if payload is None or zlib.crc32(payload) != crc:
            error = _damaged(file)
            # After a power cut, the end of a file can read as zeros.
            if (payload or frame).endswith(b"\0") and not file.read().strip(b"\0"):
                return
            raise error
        yield payload


def _decode_checkpoint(payload: bytes, version: int) -> CacheCheckpoint:
    described, snapshot = payload[1:].split(b"\0", 1)
    return CacheCheckpoint(*_CHECKPOINT.validate_json(described), snapshot, older_engine=version < 3)


def _decode_step(payload: bytes, head: struct.Struct, counts: struct.Struct, names: tuple[str, ...]) -> Step:
    kind, decode, background, n_tokens, n_sequences, depth, seconds, *added = head.unpack_from(payload)
    values = counts.unpack_from(payload, head.size)
    if names != CacheStats._fields:
        by_name = dict(zip(names, values, strict=True))
        values = tuple(by_name.get(name, 0) for name in CacheStats._fields)
    lookups = payload[head.size + counts.size :]
    stats = CacheStats._make(values)
    phase: Literal["prefill", "decode"] = "decode" if decode else "prefill"
    step = Step(phase, n_tokens, n_sequences, depth, seconds, stats, lookups, background, *added)
    if (
        kind != b"S"
        or step.kept < 0
        or not all(0 <= each < math.inf for each in (seconds, step.other_seconds, step.core_wait))
    ):
        raise ValueError
    return step
