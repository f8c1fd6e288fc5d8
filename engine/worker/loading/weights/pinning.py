"""Pins the weights that llama.cpp has mapped, in the quickest way that the driver allows.

For child processes alone.
"""

import ctypes
import math
import mmap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from expertd.engine.llama import bridge
from expertd.engine.protocol.config import GIB, EngineConfig
from expertd.engine.protocol.placement import Machine, PinMethod
from expertd.engine.system.progress import Report, Tracker
from expertd.engine.worker.loading import devices

MOST_THREADS = 8  # they copy 17 GiB/s on an H100's host, where one copies 2.7
COPY_BYTES = GIB  # at a time, or one tensor: Vulkan limits a buffer's size, and a refusal wastes the copy
HEADROOM_BYTES = GIB  # of a driver's limit, for the buffers that are pinned later


class Span(NamedTuple):
    """Of whole tensors, in the mapped file. CUDA fails an upload that crosses the end of a pinned range."""

    data: int
    size: int

    @property
    def end(self) -> int:
        return self.data + self.size


class Pin(NamedTuple):
    handle: int
    size: int
    method: PinMethod


class MappedWeights:
    """Call `unpin` before the model is freed."""

    def __init__(self, model: Any, config: EngineConfig, machine: Machine) -> None:
        self._model, self._machine = model, machine
        self._threads = min(MOST_THREADS, machine.cores)
        self._pins_file = "file-pinning" not in config.disable
        self._copy_methods: list[PinMethod] = ["copy", "allocation"]  # one that is refused is dropped
        self._pins: list[Pin] = []

    @property
    def methods(self) -> tuple[PinMethod, ...]:
        return tuple(dict.fromkeys(pin.method for pin in self._pins))

    def pin(self, is_wanted: Callable[[str], bool], report: Report) -> None:
        """As many of the tensors with those names as the driver allows."""
        groups = _group(self._spans(is_wanted))
        tracker = Tracker("Pinning the experts", sum(_cover(group).size for group in groups), report)
        tracker.follow(size for group in groups for size in self._pin_group(group))
        if not self._copy_methods:
            self.unpin(HEADROOM_BYTES)

    def unpin(self, at_least_bytes: float = math.inf) -> None:
        while self._pins and at_least_bytes > 0:
            pin = self._pins.pop()
            bridge.function("unpin", None, ctypes.c_void_p)(pin.handle)
            at_least_bytes -= pin.size

    def map_pages(self, room: int) -> None:
        """Of those that are not pinned, if they fit in `room` bytes."""
        spans = [_cover(group) for group in _group(self._spans(lambda _: True))]
        if sum(span.size for span in spans) <= room:
            for span in spans:
                bridge.call("map_pages", **span._asdict(), threads=self._threads)

    def _spans(self, is_wanted: Callable[[str], bool]) -> list[Span]:
        weights = bridge.call("mapped_weights", self._model)
        return sorted({Span(each["data"], each["size"]) for each in weights if is_wanted(each["name"])})

    def _pin_group(self, group: list[Span]) -> Iterator[int]:
        """Yields the bytes that it is done with."""
        whole = _cover(group)
        if self._pins_file and self._try("file", whole):
            yield whole.size
            return
        done = whole.data
        for span in map(_cover, _group(group, COPY_BYTES)):
            while self._copy_methods and not self._try(self._copy_methods[0], span):
                del self._copy_methods[0]
            yield span.end - done
            done = span.end

    def _try(self, method: PinMethod, span: Span) -> bool:
        """llama.cpp too takes the first device's pinned memory. All of a backend's devices can use it."""
        first = next(device.name for device in self._machine.devices if device.can_pin)
        request = {"method": method, "threads": self._threads, **span._asdict()}
        if handle := bridge.call("pin", self._model, devices.handles("device")[first], **request):
            self._pins.append(Pin(handle, span.size, method))
        return bool(handle)


def _group(spans: list[Span], most_bytes: float = math.inf) -> list[list[Span]]:
    """Neighbours that share a page go together, since a driver registers a page only once."""
    groups: list[list[Span]] = []
    for span in spans:
        shares_page = groups and (groups[-1][-1].end - 1) // mmap.PAGESIZE >= span.data // mmap.PAGESIZE
        if shares_page and span.end - groups[-1][0].data <= most_bytes:
            groups[-1].append(span)
        else:
            groups.append([span])
    return groups


def _cover(group: list[Span]) -> Span:
    return Span(group[0].data, group[-1].end - group[0].data)
