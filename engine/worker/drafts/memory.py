"""A model's sequences and its draft context's, as one `Memory` for the pool."""

import struct

from expertd.engine.worker.batching.conversations import State
from expertd.engine.worker.batching.saved_states import SavesStates
from expertd.engine.worker.batching.sequences import Sequences

PART_SIZE = struct.Struct("Q")  # before each part of a state


class Paired(SavesStates):
    def __init__(self, target: Sequences, draft: Sequences) -> None:
        super().__init__()
        self._both = (target, draft)
        self.needs_checkpoints = target.needs_checkpoints or draft.needs_checkpoints

    def shortest(self, sequence: int) -> int:
        return max(memory.shortest(sequence) for memory in self._both)

    def cut(self, sequence: int, length: int) -> bool:
        self._prepared.pop(sequence, None)
        return all(memory.cut(sequence, length) for memory in self._both)

    def clear(self, sequence: int) -> None:
        self._prepared.pop(sequence, None)
        for memory in self._both:
            memory.clear(sequence)

    def share(self, source: int, target: int) -> None:
        for memory in self._both:
            memory.share(source, target)

    def size(self, sequence: int, *, partial: bool) -> int:
        return sum(PART_SIZE.size + memory.size(sequence, partial=partial) for memory in self._parts(partial))

    def write(self, sequence: int, into: memoryview, *, partial: bool) -> None:
        end = 0
        for memory in self._parts(partial):
            start = end + PART_SIZE.size
            PART_SIZE.pack_into(into, end, size := memory.size(sequence, partial=partial))
            end = start + size
            memory.write(sequence, into[start:end], partial=partial)

    def restore(self, sequence: int, state: State, *, partial: bool) -> bool:
        """Only the model's part must be there and fit. Without their own, drafts see just what follows."""
        rest = memoryview(state)
        for memory in self._parts(partial):
            end = PART_SIZE.size + PART_SIZE.unpack_from(rest)[0] if rest else 0
            if not (end and memory.restore(sequence, rest[PART_SIZE.size : end], partial=partial)):
                if memory is self._both[0]:
                    return False
                memory.clear(sequence)
            rest = rest[end:]
        return True

    def _parts(self, partial: bool) -> list[Sequences]:
        return [memory for memory in self._both if memory.needs_checkpoints or not partial]
