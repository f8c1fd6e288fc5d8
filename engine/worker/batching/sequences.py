"""The state that llama.cpp keeps for each sequence: the pool's `Memory`. For the engine process alone."""

from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.llama.library import llama
from expertd.engine.worker.batching.conversations import State
from expertd.engine.worker.batching.saved_states import SavesStates, pointer_to


class Sequences(SavesStates):
    def __init__(self, model: Any, context: Any, *, is_head: bool = False) -> None:
        super().__init__()
        self._context = context
        self._memory: Any = llama.llama_get_memory(context)
        self._window = llama.llama_model_n_swa(model)
        self.recurrent = is_recurrent(model) and not is_head  # an MTP head's layers all attend
        self._rolls_back = self.recurrent and llama.llama_n_rs_seq(context) > 0
        self.needs_checkpoints = self.recurrent or self._window > 0

    def shortest(self, sequence: int) -> int:
        length: int = llama.llama_memory_seq_pos_max(self._memory, sequence) + 1
        if self.recurrent:
            return length
        # The next token must find its whole window.
        oldest = llama.llama_memory_seq_pos_min(self._memory, sequence)
        return min(oldest + self._window, length) if self._window and oldest > 0 else 0

    def cut(self, sequence: int, length: int) -> bool:
        self._prepared.pop(sequence, None)
        return bool(llama.llama_memory_seq_rm(self._memory, sequence, length, -1))

    def clear(self, sequence: int) -> None:
        self._prepared.pop(sequence, None)
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def share(self, source: int, target: int) -> None:
        # A rollback waits for its sequence's next batch. A saved state reflects it; a shared one does not.
        state = self.save(source, partial=True) if self._rolls_back else None
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        bridge.call("finish_copies", self._context)
        if state and not self.restore(target, state, partial=True):
            raise RuntimeError("a recurrent state could not be copied")

    def size(self, sequence: int, *, partial: bool) -> int:
        return int(llama.llama_state_seq_get_size_ext(self._context, sequence, _flags(partial)))

    def write(self, sequence: int, into: memoryview, *, partial: bool) -> None:
        llama.llama_state_seq_get_data_ext(
            self._context, pointer_to(into), len(into), sequence, _flags(partial)
        )

    def restore(self, sequence: int, state: State | memoryview, *, partial: bool) -> bool:
        data, flags = pointer_to(state), _flags(partial)
        return bool(llama.llama_state_seq_set_data_ext(self._context, data, len(state), sequence, flags))


def is_recurrent(model: Any) -> bool:
    return bool(llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model))


def _flags(partial: bool) -> int:
    return llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0
