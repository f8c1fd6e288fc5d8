"""The routing log: a bounded folder of segments, written without ever blocking a step."""

import hashlib
import logging
import os
import queue
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from expertd.engine.protocol.config import EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Placement
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.engine.system.paths import make_private_folder
from expertd.tuning.routing_log import segment

QUEUE_RECORDS = 1024
QUIET_SECONDS = 600  # after a warning
SEGMENTS = 8  # the bound is met by deleting about an eighth of the log at a time

_log = logging.getLogger(__name__)


def name_machine(config: EngineConfig, placement: Placement) -> str:
    """Differs between two starts whose steps would take different times under the same cache settings.

    It is a digest of the flags and, after a hyphen, one of what they came to: `auto` may find another card.
    """
    found = placement.devices, placement.plan.n_gpu_layers, placement.load_mode, placement.pinned
    options = config.numa, config.swa_full, config.no_kv_offload, config.no_op_offload, *config.disable
    return f"{digest_flags(config)}-{_digest(found, options)}"


def digest_flags(config: EngineConfig) -> str:
    devices = config.device, config.rpc, config.emulation, config.n_gpu_layers, config.tensor_split
    return _digest(devices, (config.threads, config.threads_batch, config.load_mode, config.no_host))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class RoutingLog:
    def __init__(self, folder: Path, fingerprint: str, max_bytes: int) -> None:
        self.folder = folder
        self.failed = False  # the last write did
        self._quiet_until = 0.0
        self.machine = ""  # of the records that are appended from now on
        self._fingerprint, self._max_bytes = fingerprint, max_bytes
        self._in_force: CacheCheckpoint | None = None
        self._refused = self._lost = 0  # records: one count for each thread
        self._queue: queue.Queue[tuple[str, CacheCheckpoint, Step | None] | None] = queue.Queue(QUEUE_RECORDS)

        self.bytes_on_disk = 0
        self._file: BinaryIO | None = None
        self._head = 0  # bytes that the open segment began with: a snapshot can outweigh many steps
        self._written: CacheCheckpoint | None = None
        self._written_machine = ""
        self._segments: deque[tuple[Path, int]] = deque()  # ours and closed, with their sizes
        self._thread = threading.Thread(target=self._run, name="routing-log", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        """Records lost to a slow or failing disk."""
        return self._refused + self._lost

    def append(self, record: CacheCheckpoint | Step) -> None:
        """A step travels with its checkpoint, so no loss can put it under the wrong settings."""
        if isinstance(record, CacheCheckpoint):
            self._in_force = record
        assert self._in_force, "the engine sends a checkpoint first"
        try:
            self._queue.put_nowait(
                (self.machine, self._in_force, record if isinstance(record, Step) else None)
            )
        except queue.Full:
            self._refused += 1

    def flush(self) -> None:
        """Blocks until readers can see all that was appended."""
        if self._thread.is_alive():
            if self._in_force and self._is_deleted():  # a reader needs at least the settings in force
                self._queue.put((self.machine, self._in_force, None))
            self._queue.join()

    def close(self) -> None:
        if self._thread.is_alive():
            self._queue.put(None)
            self._thread.join()

    def _run(self) -> None:
        self._adopt()
        while item := self._queue.get():
            try:
                self._write(*item)
                self.failed = False
            except OSError as error:
                self._fail(error)
            self._queue.task_done()
        self._end_segment()
        self._queue.task_done()

    def _adopt(self) -> None:
        """Earlier runs count against the bound. Files that are not this model's log are never touched."""
        for path in segment.list_segments(self.folder):
            with suppress(UserError, OSError):
                header = segment.read_header(path)
                if header is None or header.fingerprint == self._fingerprint:
                    self._segments.append((path, path.stat().st_size))
        self.bytes_on_disk = sum(size for _, size in self._segments)

    def _write(self, machine: str, checkpoint: CacheCheckpoint, step: Step | None) -> None:
        if self._is_deleted():
            _log.warning("The routing log in %s was deleted or moved, and starts anew.", self.folder)
            self._end_segment()
            self._segments.clear()
            self._adopt()
        if machine != self._written_machine:
            self._end_segment()
            self._written_machine = machine
        fresh = checkpoint is not self._written
        # A fresh checkpoint ends a segment early, since only one that starts there replays exactly alone.
        if self._file and self._file.tell() - self._head >= self._max_bytes // SEGMENTS // (1 + fresh):
            self._end_segment()
        data = segment.encode(step) if step else b""
        if fresh or not self._file:
            data = segment.encode(checkpoint) + data
        if not self._file:
            header = segment.SegmentHeader(self._fingerprint, machine, repeats=not fresh)
            data = segment.encode_header(header) + data
            self._head = len(data)
        self._make_room(len(data))
        self._file = self._file or self._create()
        while data:
            count = self._file.write(data)
            self.bytes_on_disk += count
            data = data[count:]
        self._written = checkpoint

    def _is_deleted(self) -> bool:
        """Writing to a file that has no name succeeds, and is lost."""
        return (file := self._file) is not None and not os.access(file.name, os.F_OK)

    def _make_room(self, count: int) -> None:
        while self._segments and self.bytes_on_disk + count > self._max_bytes:
            path, size = self._segments.popleft()
            self.bytes_on_disk -= size
            path.unlink(missing_ok=True)

    def _create(self) -> BinaryIO:
        make_private_folder(self.folder)
        numbers = [int(path.stem) for path in segment.list_segments(self.folder) if path.stem.isdecimal()]
        return segment.create(self.folder / f"{max(numbers, default=0) + 1:010d}{segment.SUFFIX}")

    def _end_segment(self) -> None:
        if file := self._file:
            self._file = None
            path, size = Path(file.name), file.tell()
            with suppress(OSError):
                file.close()
                if not size:
                    path.unlink()  # else a full disk would gather one empty file for each step
            if size:
                self._segments.append((path, size))

    def _fail(self, error: OSError) -> None:
        # A disk that is nearly full takes one write and refuses the next.
        if not self.failed and time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + QUIET_SECONDS
            _log.warning(
                "The routing log cannot be written to %s (%s). Serving goes on, and so will the log "
                "once that folder has room and can be written.",
                self.folder,
                error.strerror,
            )
        self.failed = True
        self._lost += 1
        self._end_segment()  # it may be torn, and nothing may follow that
