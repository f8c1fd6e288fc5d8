"""A draft model or a head, as native/bridge/text/draft_source.h runs it. For the engine process alone."""

import ctypes
from collections.abc import Callable
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.protocol.messages import Failed, Token
from expertd.engine.worker.batching.conversations import State
from expertd.engine.worker.batching.requests import Batch, Chunk
from expertd.engine.worker.batching.sequences import Sequences

_JUDGE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_float)

Judge = Callable[[int, float], int]  # from a sequence and its latest guess's confidence, its draft's length


class Source(Sequences):
    """It may put off reading what it follows, but to the pool it is always up to date."""

    def __init__(self, native: int, model: Any, context: Any, judge: Judge, *, is_head: bool) -> None:
        super().__init__(model, context, is_head=is_head)
        self._native, self._judge = native, _JUDGE(judge)
        self._catch_up = bridge.function("drafts_catch_up", None, ctypes.c_void_p, ctypes.c_int)
        self._forget = bridge.function("drafts_forget", None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
        self._followed: dict[
            int, tuple[int, int]
        ] = {}  # by sequence: the request, and how many of its tokens

    def continues(self, chunk: Chunk) -> bool:
        """A head carries a hidden state from one batch to the next, which is no part of a saved one."""
        return self._followed.get(chunk.sequence) == (chunk.request.id, chunk.start)

    def draft(self, streams: list[dict[str, object]]) -> list[list[int]]:
        return list(bridge.call("drafts_from_source", self._native, self._judge, streams=streams))

    def follow(self, batch: Batch, results: list[list[Token | Failed]]) -> None:
        """Every batch, as soon as it has run: a head reads what it left in the model's context."""
        chunks = []
        for chunk, sampled in zip(batch.chunks, results, strict=True):
            accepted = len(sampled[1:])
            if tokens := _as_text(chunk):
                chunks.append(
                    {
                        "sequence": chunk.sequence,
                        "start": chunk.position,
                        "tokens": tokens,
                        "drafted": len(chunk.draft),
                        "rejected": len(chunk.draft) - accepted,
                        "outputs": chunk.wants_token + len(chunk.draft),
                        "continues": self.continues(chunk),
                    }
                )
            self._followed[chunk.sequence] = chunk.request.id, chunk.start + len(chunk.tokens) + accepted
        bridge.call("drafts_follow", self._native, chunks=chunks)

    def shortest(self, sequence: int) -> int:
        self._catch_up(self._native, sequence)
        return super().shortest(sequence)

    def cut(self, sequence: int, length: int) -> bool:
        self._forget(self._native, sequence, length)
        return super().cut(sequence, length)

    def clear(self, sequence: int) -> None:
        self._forget(self._native, sequence, 0)
        super().clear(sequence)

    def share(self, source: int, target: int) -> None:
        self._catch_up(self._native, source)
        super().share(source, target)

    def size(self, sequence: int, *, partial: bool) -> int:
        """Saving starts here too."""
        self._catch_up(self._native, sequence)
        return super().size(sequence, partial=partial)

    def restore(self, sequence: int, state: State | memoryview, *, partial: bool) -> bool:
        self._forget(self._native, sequence, 0)
        return super().restore(sequence, state, partial=partial)


def _as_text(chunk: Chunk) -> list[int]:
    """Drafts see an image as plain tokens, one for each of its positions, whatever their own model takes."""
    request, end = chunk.request, chunk.start + len(chunk.tokens)
    text = request.segments.by_position(request.tokens, chunk.start, end)
    return [*text, *chunk.with_draft[len(chunk.tokens) :]]
