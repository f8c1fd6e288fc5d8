"""The engine's measurements. The build makes the C++ structs from `CacheStats` and `Totals`."""

import ctypes
import mmap
import os
import struct
import weakref
from typing import NamedTuple

MAX_LAYERS = 512
MAX_CACHED_BATCH = 32  # tokens: the policy looks up no larger batch


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


class CacheStats(NamedTuple):
    """What expert lookups cost, over a step, a request, a layer or the server's life."""

    lookups: int = 0  # layers served from the cache
    filling_lookups: int = 0  # of those, while it had empty slots, so that the share did nothing
    hits: int = 0
    upload_misses: int = 0
    cpu_misses: int = 0
    decode_upload_bytes: int = 0
    prefill_upload_bytes: int = 0
    timed_bytes: int = 0
    timed_ns: int = 0
    share_splits: int = 0  # times that the CPU's part ran; where it has no miss it is skipped
    share_bytes: int = 0
    share_ns: int = 0
    uncached_bytes: int = 0  # experts computed on the CPU because the cache did not serve their layer
    uncached_ns: int = 0
    prefill_share_bytes: int = 0  # the CPU's part of a prompt's split batches; in neither sum below
    prefill_share_ns: int = 0
    prefill_timed_bytes: int = 0  # uploads of those batches that ran alone, and so time the link
    prefill_timed_ns: int = 0
    restored_bytes: int = 0  # cached experts that were uploaded again, because those batches borrowed slots
    quiet_splits: int = 0  # of share_splits, those with no upload beside them
    quiet_bytes: int = 0
    quiet_ns: int = 0

    @property
    def misses(self) -> int:
        return self.upload_misses + self.cpu_misses

    @property
    def hit_rate(self) -> float | None:
        return ratio(self.hits, self.hits + self.misses)

    @property
    def cpu_bytes(self) -> int:
        """Of experts: the share, and layers outside the cache."""
        return self.share_bytes + self.uncached_bytes

    @property
    def cpu_ns(self) -> int:
        return self.share_ns + self.uncached_ns

    def plus(self, other: "CacheStats") -> "CacheStats":
        return CacheStats._make(map(int.__add__, self, other))

    def minus(self, other: "CacheStats") -> "CacheStats":
        return CacheStats._make(map(int.__sub__, self, other))


class Totals(NamedTuple):
    """What belongs to no layer."""

    slots: int = 0
    slots_filled: int = 0
    reload_bytes: int = 0  # the hot set, uploaded again after a change of size
    reload_ns: int = 0
    meter_ns: int = 0  # spent on counting, timing and recording
    staged_bytes: int = 0  # pageable, and uploaded through the pinned ring
    pipelined_bytes: int = 0  # uploaded ahead of the layer that reads them
    prompt_wait_ns: int = 0  # for which the device stood still in a large batch, until its experts came
    prompt_timed_bytes: int = 0  # of a prompt's uploads; over prompt_timed_ns, the link's speed
    prompt_timed_ns: int = 0
    prefetched_bytes: int = 0  # of decode_upload_bytes, those of CPU misses, uploaded in the background
    prefetch_wait_ns: int = 0  # for which a lookup waited for such an upload
    contended_bytes: int = 0  # of share_bytes, those computed while one was under way
    contended_ns: int = 0
    divided_bytes: int = 0  # of decode_upload_bytes, the device's parts of misses that the CPU had too
    divided_wait_ns: int = 0  # for which the CPU's rows then waited for the device; estimated from a sample
    overlapped_bytes: int = 0  # of share_bytes, others that were computed beside their own layer's uploads
    overlapped_ns: int = 0
    overlapping_bytes: int = 0  # those uploads
    timed_device_bytes: int = 0  # experts that the device computed in the lookups that were timed
    timed_device_ns: int = 0
    disk_decode_bytes: int = 0  # experts that the disk tier read, for batches of up to 32 tokens
    disk_decode_wait_ns: int = 0  # for which those batches stood still
    disk_prefill_bytes: int = 0  # the same for larger ones, and for filling the cache again
    disk_prefill_wait_ns: int = 0
    ram_held_bytes: int = 0  # of experts, by the disk tier
    ram_room_bytes: int = 0  # the most that it may hold just now


class Decoding(NamedTuple):
    """What decode steps cost, without prefill."""

    tokens: int = 0
    ns: int = 0
    cpu_ns: int = 0  # on experts: the share, and layers outside the cache
    upload_bytes: int = 0


class Prefilling(NamedTuple):
    """What prefill steps cost, whatever the size of their batches."""

    tokens: int = 0
    ns: int = 0
    cpu_ns: int = 0  # on experts
    cpu_bytes: int = 0
    upload_bytes: int = 0


class Moving(NamedTuple):
    """How often VRAM changed its use, and how long that took."""

    moves: int = 0
    ns: int = 0


_MOVING = struct.Struct(f"{len(Moving._fields)}Q")
_PREFILLING = struct.Struct(f"{len(Prefilling._fields)}Q")
_DECODING = struct.Struct(f"{len(Decoding._fields)}Q")
_TOTALS = struct.Struct(f"{len(Totals._fields)}Q")
_STATS = struct.Struct(f"{len(CacheStats._fields)}Q")
_FILLED = struct.Struct(f"{MAX_LAYERS}Q")
_LAYERS_AT = _TOTALS.size + _STATS.size
_FILLED_AT = _LAYERS_AT + MAX_LAYERS * _STATS.size


def _anonymous_file() -> int:
    """Through libc: a Python built against an old one, as conda's is, has no `os.memfd_create`."""
    close_on_exec = 1
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"expertd-counters", close_on_exec)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class Counters:
    """Shared memory that the engine writes and the front end reads at any moment.

    The front end owns it, so the counts outlive an engine that crashes.
    """

    size = _FILLED_AT + _FILLED.size  # of the native part, which `Decoding`, `Prefilling` and `Moving` follow

    def __init__(self, fd: int | None = None) -> None:
        self.fd = _anonymous_file() if fd is None else fd
        if fd is None:
            weakref.finalize(self, os.close, self.fd)  # a server with several models makes one for each load
        self._prefilling_at = self.size + _DECODING.size
        self._moving_at = self._prefilling_at + _PREFILLING.size
        os.ftruncate(self.fd, self._moving_at + _MOVING.size)
        self._memory = mmap.mmap(self.fd, self._moving_at + _MOVING.size)

    @property
    def address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    def totals(self) -> Totals:
        return Totals._make(_TOTALS.unpack_from(self._memory))

    def stats(self) -> CacheStats:
        return CacheStats._make(_STATS.unpack_from(self._memory, _TOTALS.size))

    def decoding(self) -> Decoding:
        return Decoding._make(_DECODING.unpack_from(self._memory, self.size))

    def add_decode_step(self, tokens: int, seconds: float, stats: CacheStats) -> None:
        uploaded = stats.decode_upload_bytes + stats.prefill_upload_bytes  # many streams make a large batch
        step = Decoding(tokens, int(seconds * 1e9), stats.cpu_ns, uploaded)
        # pack_into would show a reader zeros for a moment.
        self._memory[self.size : self._prefilling_at] = _DECODING.pack(
            *map(int.__add__, self.decoding(), step)
        )

    def large_batches(self) -> CacheStats:
        """The share and the timed uploads of batches too large for the cache's lookups."""
        stats, totals = self.stats(), self.totals()
        return CacheStats(
            share_bytes=stats.prefill_share_bytes,
            share_ns=stats.prefill_share_ns,
            timed_bytes=stats.prefill_timed_bytes + totals.prompt_timed_bytes,
            timed_ns=stats.prefill_timed_ns + totals.prompt_timed_ns,
        )

    def prefilling(self) -> Prefilling:
        return Prefilling._make(_PREFILLING.unpack_from(self._memory, self._prefilling_at))

    def add_prefill_step(self, tokens: int, seconds: float, stats: CacheStats) -> None:
        # A short prompt goes through the cache, as decoding does.
        uploaded = stats.decode_upload_bytes + stats.prefill_upload_bytes + stats.restored_bytes
        on_cpu = stats.cpu_ns + stats.prefill_share_ns, stats.cpu_bytes + stats.prefill_share_bytes
        step = Prefilling(tokens, int(seconds * 1e9), *on_cpu, uploaded)
        self._memory[self._prefilling_at : self._moving_at] = _PREFILLING.pack(
            *map(int.__add__, self.prefilling(), step)
        )

    def moving(self) -> Moving:
        return Moving._make(_MOVING.unpack_from(self._memory, self._moving_at))

    def add_move(self, seconds: float) -> None:
        moves, ns = self.moving()
        self._memory[self._moving_at :] = _MOVING.pack(moves + 1, ns + int(seconds * 1e9))

    def layers(self) -> dict[int, CacheStats]:
        """The layers whose experts have been read from the host."""
        rows = _STATS.iter_unpack(self._memory[_LAYERS_AT:_FILLED_AT])
        return {layer: CacheStats._make(row) for layer, row in enumerate(rows) if any(row)}

    def filled_by_layer(self) -> tuple[int, ...]:
        return _FILLED.unpack_from(self._memory, _FILLED_AT)
