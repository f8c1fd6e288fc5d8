"""A context's KV cache and compute buffers, as native/memory/ moves them. For the engine process alone."""

import ctypes
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.llama.library import llama, quiet
from expertd.engine.placement.allocation import Use
from expertd.engine.placement.lending import Sizes

MASK_ELEMENTS = 1 << 30  # of a chunk's attention mask, whose bytes some kernels count in 31 bits


def memory_use(context: Any, devices: list[str], *, with_weights: bool = True) -> list[Use]:
    """On each device, then on the host. With a model that holds no data, it is what they would take."""
    uses = [Use(*use) for use in bridge.call("memory_use", context, devices=devices)]
    return uses if with_weights else [use._replace(weights=0) for use in uses]


class Workspace:
    def __init__(
        self,
        context: Any,
        params: Any,
        devices: list[str],
        *,
        n_ctx: int,
        n_batch: int,
        extra_cells: int = 0,
        device_cells: int = 0,
        owns_model: bool = True,
    ) -> None:
        """The context may have been made for less than `n_ctx` and `n_batch`, which are its limits from now.

        It always has `extra_cells` more than is asked for. `device_cells` is as in a `Plan`.
        """
        self._context, self._devices = context, devices
        self._extra_cells, self._owns_model = extra_cells, owns_model
        self.first_chunk: int = llama.llama_n_ubatch(context)
        limits = {"n_ctx": n_ctx + extra_cells, "n_batch": n_batch, "device_cells": device_cells}
        opened = bridge.call("workspace_open", context, ctypes.addressof(params), **limits)
        self._handle = opened["handle"]
        self.movable: bool = opened["movable"]
        self._has_streams: bool = opened["has_streams"]  # each sequence has all of the cells to itself
        self.attends_to_all: bool = opened["attends_to_all"]  # even to cells that it then masks
        self._mask_depth: int = opened["mask_depth"]
        self._used = bridge.function("workspace_used_cells", ctypes.c_uint32, ctypes.c_void_p)
        self._has_buffers = bridge.function("workspace_has_buffers", ctypes.c_bool, ctypes.c_void_p)

    @property
    def has_buffers(self) -> bool:
        """False after `release`."""
        return bool(self._has_buffers(self._handle))

    def cells_needed(self, sequences: tuple[int, ...], more: int) -> int:
        """Once these sequences have `more` between them. A cell that several share counts once."""
        used = int(self._used(self._handle))
        if not self._has_streams:
            return used + more
        memory = llama.llama_get_memory(self._context)
        longest = max((llama.llama_memory_seq_pos_max(memory, each) + 1 for each in sequences), default=0)
        return max(used, longest + more)

    def largest_chunk(self, cells: int) -> int:
        return MASK_ELEMENTS // (self._mask_depth * cells)

    def held(self) -> list[Use]:
        """On each device."""
        return memory_use(self._context, self._devices, with_weights=self._owns_model)[:-1]

    def free_bytes(self) -> list[float]:
        return list(bridge.call("free_bytes", devices=self._devices))

    def measure(self, sizes: Sizes, with_cache: bool) -> list[Use]:
        """The `kv`, `buffers`, `lookahead` and `scratch` at these sizes."""
        uses = self._call("measure", sizes, devices=self._devices, with_cache=with_cache)
        return [Use(*use) for use in uses[:-1]]

    def release(self) -> None:
        """Frees the compute buffers and what was borrowed. No batch may run until it has them again."""
        bridge.call("workspace_release", self._handle)

    def resize_kv(self, sizes: Sizes) -> None:
        """Raises NativeError if the device refuses. Every sequence keeps its state, even then."""
        if self.movable:
            self._call("resize_kv", sizes)

    def reserve(self, sizes: Sizes) -> None:
        """Raises NativeError if the device refuses."""
        self._call("reserve", sizes)

    def borrow(self, cache: int, sizes: Sizes, buffers: list[int], kept_part: float) -> int:
        """Reserves in the cache's memory. Returns the MiB left to that, or raises NativeError."""
        by_name = dict(zip(self._devices, buffers, strict=True))
        return int(self._call("borrow", sizes, cache, buffer_sizes=by_name, kept_part=kept_part))

    def keep_host_buffer(self, least: Sizes, most: Sizes, spare: int) -> None:
        """Pins one buffer for the graphs' inputs: for `least`, and for `most` if `spare` bytes allow."""
        low, high = (
            Use(*self._call("measure", sizes, devices=self._devices, with_cache=False)[-1]).grown_buffers
            for sizes in (least, most)
        )
        bridge.call("workspace_keep_host_buffer", self._handle, size=max(low, min(high, spare)))

    @contextmanager
    def rewound(self, sequence: int, length: int) -> Iterator[None]:
        """Shows the sequence's sliding window as it was at `length`, a point within the last batch."""
        bridge.call("workspace_rewind", self._handle, sequence=sequence, length=length)
        try:
            yield
        finally:
            bridge.call("workspace_unwind", self._handle)

    def narrow_attention(self) -> None:
        """From now on, a batch's attention ends at the last cell of its own sequences."""
        bridge.call("workspace_narrow_attention", self._handle)

    def extent(self, sequences: tuple[int, ...], more: int) -> tuple[int, int]:
        """With `more` cells added: how many the sequences have, and how many there are up to their last."""
        own, attended = bridge.call("workspace_extent", self._handle, sequences=sequences, more=more)
        return own, attended

    def gather(self, sequences: tuple[int, ...], free: int) -> None:
        """Brings the sequences' cells to the front, with up to `free` cells between them and any others."""
        bridge.call("workspace_gather", self._handle, sequences=sequences, free=free)

    @quiet(logging.WARNING)  # llama.cpp would repeat the load's warnings, and the caller reports a refusal
    def _call(self, name: str, sizes: Sizes, *pointers: int, **request: Any) -> Any:
        sizes = sizes._replace(cells=sizes.cells + self._extra_cells)
        return bridge.call(f"workspace_{name}", self._handle, *pointers, **sizes._asdict(), **request)


def each(workspaces: tuple[Workspace, ...], sizes: Sizes) -> Iterator[tuple[Workspace, Sizes]]:
    """The first is the model's. Any other is a draft's, whose chunk stays."""
    model, *drafts = workspaces
    yield model, sizes
    yield from ((draft, Sizes(sizes.cells, draft.first_chunk)) for draft in drafts)
