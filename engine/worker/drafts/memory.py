"""A model's sequences and its draft context's, as one `Memory` for the pool."""

import struct

from expertd.engine.worker.batching.conversations import State
from expertd.engine.worker.batching.pool import Memory

_SIZE = struct.Struct("Q")  # before each part of a state


class Paired:
    def __init__(self, target: Memory, draft: Memory) -> None:
        self._both = (target, draft)
        self.needs_checkpoints = target.needs_checkpoints or draft.needs_checkpoints

    def shortest(self, sequence: int) -> int:
        return max(memory.shortest(sequence) for memory in self._both)

    def cut(self, sequence: int, length: int) -> bool:
        return all(memory.cut(sequence, length) for memory in self._both)

    def clear(self, sequence: int) -> None:
        for memory in self._both:
            memory.clear(sequence)

    def share(self, source: int, target: int) -> None:
        for memory in self._both:
            memory.share(source, target)

    def size(self, sequence: int, *, partial: bool) -> int:
        return sum(_SIZE.size + memory.size(sequence, partial=partial) for memory in self._parts(partial))

    def prepare_to_save(self, sequence: int) -> bool:
        return all([memory.prepare_to_save(sequence) for memory in self._both])  # noqa: C419

    def save(self, sequence: int, *, partial: bool) -> State:
        parts = [memory.save(sequence, partial=partial) for memory in self._parts(partial)]
        return State().join(piece for part in parts for piece in (_SIZE.pack(len(part)), part))

    def restore(self, sequence: int, state: State, *, partial: bool) -> bool:
        end = 0
        for memory in self._parts(partial):
            start = end + _SIZE.size
            end = start + _SIZE.unpack_from(state, end)[0]
            if not memory.restore(sequence, state[start:end], partial=partial):
                return False
        return True

    def _parts(self, partial: bool) -> list[Memory]:
        return [memory for memory in self._both if memory.needs_checkpoints or not partial]
