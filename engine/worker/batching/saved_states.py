"""Host memory for the states that are saved. New memory costs more than the copy into it."""

import ctypes
from abc import ABC, abstractmethod
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from expertd.engine.worker.batching.conversations import State, unfilled

PREPARED_FROM = 16 << 20  # bytes of a state
SPARE_CHECKPOINTS = 2  # a turn takes so many


class SavesStates(ABC):
    """The saving half of the pool's `Memory`."""

    def __init__(self) -> None:
        self._preparer = ThreadPoolExecutor(1)
        self._prepared: dict[int, Future[State]] = {}  # by sequence; drop one whose sequence gets shorter
        self._spares = deque[Future[State]]()  # for checkpoints, which are seldom larger than the last

    @abstractmethod
    def size(self, sequence: int, *, partial: bool) -> int: ...

    @abstractmethod
    def write(self, sequence: int, into: memoryview, *, partial: bool) -> None:
        """`into` has just that size."""

    def prepare_to_save(self, sequence: int) -> bool:
        if sequence not in self._prepared:
            if (size := self.size(sequence, partial=False)) < PREPARED_FROM:
                return True
            self._prepared[sequence] = self._preparer.submit(_touched, size)
        return self._prepared[sequence].done()

    def save(self, sequence: int, *, partial: bool) -> State:
        size = self.size(sequence, partial=partial)
        prepared = self._take_spare(size) if partial else self._prepared.pop(sequence, None)
        state = prepared.result() if prepared and len(prepared.result()) == size else State(size)
        self.write(sequence, memoryview(state), partial=partial)
        return state

    def _take_spare(self, size: int) -> Future[State] | None:
        while size >= PREPARED_FROM and len(self._spares) <= SPARE_CHECKPOINTS:
            self._spares.append(self._preparer.submit(_touched, size))
        return self._spares.popleft() if self._spares else None


def pointer_to(state: State | memoryview) -> Any:
    # Not an array: ctypes would keep a new type for every length.
    return ctypes.byref(ctypes.c_uint8.from_buffer(state))


def _touched(size: int) -> State:
    state: State = unfilled(None, size)
    ctypes.memset(pointer_to(state), 0, size)  # without the GIL
    return state
