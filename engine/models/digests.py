"""A hash of all of a model's file. It is read once, and again only when the file system shows a change."""

import errno
import hashlib
import json
import logging
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from expertd.engine.models.gguf_header import Header, TensorInfo, read_header
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.files import write_whole
from expertd.engine.system.paths import cache_dir, make_private_folder
from expertd.engine.system.progress import Display, Tracker

log = logging.getLogger(__name__)

VERSION = 1
SETTLED_SECONDS = 2.0  # a write that is under way, or comes in the same tick, may not change the status again
LARGE_BYTES = 1024 * MIB  # reading it takes long enough to be worth a line in the log, and a wait
BLOCK_BYTES = 4 * MIB
THREADS = 8


class Stamp(NamedTuple):
    """A write changes it, even one that puts the file's date back. The device's number changes by itself."""

    path: str
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> Self:
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Digest(NamedTuple):
    header: str  # all that comes before the tensors
    tensors: int  # the sum of their hashes, so that splits add up to the whole
    since_ns: int  # the file is known to have held this from then on

    @property
    def content(self) -> tuple[str, int]:
        return self.header, self.tensors


_known: dict[Path, tuple[Stamp, Digest]] = {}  # by record, for a cache folder that cannot be written


def stamp_of(path: Path) -> Stamp:
    return Stamp.of(str(path.resolve()), path.stat())


def is_settled(stamp: Stamp) -> bool:
    return abs(time.time() - stamp.ctime_ns / 1e9) > SETTLED_SECONDS


def weights_of(paths: Iterable[Path]) -> str:
    """The same for any copy of the model, split or whole, whatever its metadata."""
    return hashlib.sha256(str(sum(digest_of(path).tensors for path in paths)).encode()).hexdigest()[:16]


def digest_of(path: Path) -> Digest:
    """It blocks. Raises UserError for a file that cannot be read, is damaged, or is being written."""
    try:
        stamp = stamp_of(path)
        record = cache_dir() / "digests" / f"{stamp.inode}-{stamp.size}.json"
        last = _known.get(record)
        if not last or last[0] != stamp:
            last = _recall(record)
        if last and last[0] == stamp:
            return last[1]
        header = read_header(path)
        if path.stat().st_blocks * 512 >= LARGE_BYTES:
            log.info("Reading all of %s once, since it is new here or may have changed", path)
            time.sleep(0 if is_settled(stamp) else SETTLED_SECONDS)
        settled, digest = is_settled(stamp), _read(header, stamp)
        if stamp_of(path) != stamp:
            raise UserError(f"{path} changed while it was being read: try again")
    except OSError as error:
        raise UserError(
            f"cannot read {path} ({error.strerror}): check its permissions and its disk"
        ) from None
    if last and last[1].content == digest.content:
        digest = last[1]
    if settled:
        _remember(record, stamp, digest)
    return digest


def _recall(record: Path) -> tuple[Stamp, Digest] | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        if (fields := json.loads(record.read_bytes()))["version"] == VERSION:
            _known[record] = Stamp(**fields["stamp"]), Digest(**fields["digest"])
    return _known.get(record)


def _remember(record: Path, stamp: Stamp, digest: Digest) -> None:
    _known[record] = stamp, digest
    try:
        make_private_folder(record.parent)
        fields = {"version": VERSION, "stamp": stamp._asdict(), "digest": digest._asdict()}
        write_whole(record, json.dumps(fields).encode())
    except OSError as error:
        message = "Cannot write to %s (%s), so each start reads all of %s. Set XDG_CACHE_HOME."
        log.warning(message, record.parent, error.strerror, stamp.path)


def _read(header: Header, stamp: Stamp) -> Digest:
    tensors = sorted(header.tensors, key=lambda tensor: tensor.offset)
    first, *ends = *(tensor.offset for tensor in tensors), stamp.size
    display = Display()
    with header.path.open("rb", buffering=0) as file, ThreadPoolExecutor(THREADS) as threads:
        hashes = {
            threads.submit(_hash_tensor, file.fileno(), tensor, end): end - tensor.offset
            for tensor, end in zip(tensors, ends, strict=True)
        }
        tracker = Tracker("Hashing the model", stamp.size - first, display.show)
        tracker.follow(hashes[each] for each in as_completed(hashes))
        total = sum(each.result() for each in hashes)
        return Digest(_hash_range(file.fileno(), 0, first).hex(), total, stamp.ctime_ns)


def _hash_tensor(fd: int, tensor: TensorInfo, next_offset: int) -> int:
    data = _hash_range(fd, tensor.offset, tensor.offset + tensor.nbytes if tensor.nbytes else next_offset)
    return int.from_bytes(
        hashlib.sha256(f"{tensor.name} {tensor.dims} {tensor.type}".encode() + data).digest()
    )


def _hash_range(fd: int, start: int, end: int) -> bytes:
    """A hash of the blocks' hashes, so that the holes of a sparse file need no reading."""
    whole = hashlib.sha256()
    for at in range(start, end, BLOCK_BYTES):
        size = min(BLOCK_BYTES, end - at)
        whole.update(
            _zeros(size) if _is_hole(fd, at, size) else hashlib.sha256(os.pread(fd, size, at)).digest()
        )
    return whole.digest()


def _is_hole(fd: int, start: int, size: int) -> bool:
    try:
        return os.lseek(fd, start, os.SEEK_DATA) >= start + size
    except OSError as error:
        return error.errno == errno.ENXIO


@cache
def _zeros(size: int) -> bytes:
    return hashlib.sha256(bytes(size)).digest()
