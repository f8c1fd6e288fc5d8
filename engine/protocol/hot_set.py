"""The cache's hot set on disk, so that the next engine starts warm."""

import logging
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

from expertd.engine.protocol.errors import UserError, set_aside

log = logging.getLogger(__name__)

MAGIC, VERSION = b"EXHS", 1
_HEAD = struct.Struct("<4sI32sI")  # magic, version, the model's fingerprint, CRC-32 of the snapshot


@dataclass(frozen=True)
class HotSetFile:
    path: Path
    fingerprint: str

    def read(self) -> bytes:
        """The snapshot, empty if none was saved. Raises UserError for one that cannot be used."""
        try:
            data = self.path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return b""
        except OSError as error:
            raise UserError(f"it cannot be read ({error.strerror})") from None
        magic, version, fingerprint, crc = _HEAD.unpack_from(data.ljust(_HEAD.size))
        if magic == MAGIC and version > VERSION:
            raise UserError("it is from a newer expertd")
        if (magic, version) != (MAGIC, VERSION) or zlib.crc32(snapshot := data[_HEAD.size :]) != crc:
            raise UserError("it is damaged")
        if fingerprint.rstrip(b"\0") != self.fingerprint.encode():
            raise UserError("it is from another model")
        return snapshot

    def encode(self, snapshot: bytes) -> bytes:
        return _HEAD.pack(MAGIC, VERSION, self.fingerprint.encode(), zlib.crc32(snapshot)) + snapshot

    def reject(self, cause: Exception) -> None:
        try:
            fate = f"It is kept as {set_aside(self.path).name}"
        except OSError:
            fate = "It stays where it is"
        log.warning("The cache starts cold: %s is not used, because %s. %s.", self.path, cause, fate)
