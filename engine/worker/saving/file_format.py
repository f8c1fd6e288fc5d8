"""One conversation's file, as docs/dev/formats.md describes it."""

import json
import os
import struct
import zlib
from dataclasses import dataclass
from typing import Any, BinaryIO

from expertd.engine.worker.batching.conversations import Conversation, Parked, State, unfilled
from expertd.engine.worker.drafts.memory import PART_SIZE

MAGIC, VERSION = b"EXCV", 2
_START = struct.Struct("<4sIII")  # magic, version, the header's length, and its CRC-32


class DamagedFile(Exception):
    """The message says how."""


class StaleFile(Exception):
    """Whole for all that is known, but not for this engine. The message says why."""


@dataclass(eq=False, kw_only=True)
class Saved(Conversation):
    """What is known of a file without its states. Its checkpoints have their lengths, and are empty."""

    name: str
    size: int
    is_old: bool = False  # of version 1, which names no owner


def outline(conversation: Conversation, name: str, size: int) -> Saved:
    checkpoints = dict.fromkeys(conversation.checkpoints, State())
    return Saved(
        tokens=list(conversation.tokens),
        owner=conversation.owner,
        used_at=conversation.used_at,
        checkpoints=checkpoints,
        anchor=conversation.anchor,
        name=name,
        size=size,
    )


def encode(parked: Parked, identity: str) -> list[bytes | State]:
    """The file's pieces, in order. The states are not copied."""
    states = [parked.state, *parked.checkpoints.values()]
    fields = {
        "identity": identity,
        "owner": parked.owner,
        "tokens": parked.tokens,
        "anchor": parked.anchor,
        "checkpoints": list(parked.checkpoints),
        "states": [[len(state), zlib.crc32(state)] for state in states],
    }
    header = json.dumps(fields, separators=(",", ":")).encode()
    return [_START.pack(MAGIC, VERSION, len(header), zlib.crc32(header)), header, *states]


def read_outline(file: BinaryIO, identity: str, name: str) -> Saved:
    """Raises DamagedFile and StaleFile."""
    header = _read_header(file, identity)
    checkpoints = dict.fromkeys(header["checkpoints"], State())
    status = os.fstat(file.fileno())
    return Saved(
        tokens=header["tokens"],
        owner=header.get("owner", ""),
        used_at=status.st_mtime_ns,
        checkpoints=checkpoints,
        anchor=header["anchor"],
        name=name,
        size=status.st_size,
        is_old="owner" not in header,
    )


def read_whole(file: BinaryIO, identity: str, *, as_parts: bool = False) -> Parked:
    """`as_parts` makes each state the first part of a `Paired` one. Raises DamagedFile and StaleFile."""
    header = _read_header(file, identity)
    state, *others = (_read_state(file, size, crc, as_parts) for size, crc in header["states"])
    checkpoints = dict(zip(header["checkpoints"], others, strict=True))
    tokens, owner, anchor = header["tokens"], header.get("owner", ""), header["anchor"]
    return Parked(tokens=tokens, owner=owner, checkpoints=checkpoints, anchor=anchor, state=state)


def _read_header(file: BinaryIO, identity: str) -> Any:
    magic, version, length, crc = _START.unpack(file.read(_START.size).ljust(_START.size, b"\0"))
    if magic == MAGIC and version > VERSION:
        raise StaleFile("it is from a newer expertd")
    rest = os.fstat(file.fileno()).st_size - _START.size - length
    if magic != MAGIC or not version or rest < 0 or zlib.crc32(data := file.read(length)) != crc or not data:
        raise DamagedFile("its header is damaged")
    header = json.loads(data)
    if header["identity"] != identity:
        raise StaleFile("it is from another model, or other settings")
    if sum(size for size, _ in header["states"]) != rest:
        raise DamagedFile("it has the wrong length")
    return header


def _read_state(file: Any, size: int, crc: int, as_part: bool) -> State:
    before = PART_SIZE.pack(size) if as_part else b""
    state: State = unfilled(None, len(before) + size)
    state[: len(before)] = before
    with memoryview(state)[len(before) :] as data:
        if file.readinto(data) != size or zlib.crc32(data) != crc:
            raise DamagedFile("its checksum is wrong")
    return state
