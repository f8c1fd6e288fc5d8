"""Runs inputs through llama.cpp and reads their vectors. For the engine process alone."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expertd.engine.llama.library import llama, recent_errors
from expertd.engine.protocol.config import Pooling
from expertd.engine.protocol.messages import Embed

Rows = NDArray[np.float32]

_INT16_RANGE = 32760  # llama.cpp's


class Embedder:
    def __init__(self, model: Any, context: Any, pooling: Pooling) -> None:
        self._context, self._kind = context, pooling.kind
        self._batch: Any = llama.llama_batch_ext_init(context)
        self._memory: Any = llama.llama_get_memory(context)  # an encoder has none
        self._chunk: int = llama.llama_n_ubatch(context)
        self._width = 1 if pooling.kind == "rank" else llama.llama_model_n_embd_out(model)

    def run(self, inputs: list[Sequence[int]]) -> list[Rows]:
        """A row for each input, or with no pooling for each token. They share one chunk, or there is one.

        Only a causal model has inputs that are longer than a chunk.
        """
        if self._memory:
            llama.llama_memory_clear(self._memory, False)
        if len(tokens := inputs[0]) <= self._chunk:
            return self._process(inputs, 0)
        chunks = {start: tokens[start : start + self._chunk] for start in range(0, len(tokens), self._chunk)}
        rows = np.concatenate([self._process([chunk], start)[0] for start, chunk in chunks.items()])
        if self._kind == "mean":
            return [np.average(rows, axis=0, weights=list(map(len, chunks.values())), keepdims=True)]
        return [{"none": rows, "cls": rows[:1]}.get(self._kind, rows[-1:])]

    def finish(self, rows: Rows, embed: Embed) -> bytes | None:
        """Cut and scaled as was asked. None where a value is not finite."""
        rows = rows[:, : embed.dimensions]
        if not math.isfinite(largest := float(np.abs(rows).max())):
            return None
        if self._kind not in ("none", "rank") and embed.normalize >= 0 and largest:
            rows = rows / largest  # or a high power could overflow
            rows = rows / np.linalg.norm(rows[0], embed.normalize) if embed.normalize else rows * _INT16_RANGE
        return rows.astype("<f4").tobytes()

    def _process(self, inputs: list[Sequence[int]], start: int) -> list[Rows]:
        batch, position = self._batch, llama.llama_pos()
        pointer: Any = ctypes.pointer(position)
        llama.llama_batch_ext_clear(batch)
        for sequence, tokens in enumerate(inputs):
            for position.value, token in enumerate(tokens, start):
                index = llama.llama_batch_ext_add_token(batch, sequence, token)
                llama.llama_batch_ext_set_pos(batch, index, pointer)
                llama.llama_batch_ext_set_output_logits(batch, index, True)
        if status := llama.llama_process(self._context, llama.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise RuntimeError(f"llama_process returned {status}: {' '.join(recent_errors)}")
        if self._kind != "none":
            return [self._row(llama.llama_get_embeddings_seq(self._context, at)) for at in range(len(inputs))]
        rows = [self._row(llama.llama_get_embeddings_ith(self._context, at)) for at in range(index + 1)]
        return np.split(np.concatenate(rows), np.cumsum(list(map(len, inputs)))[:-1])

    def _row(self, pointer: Any) -> Rows:
        return np.frombuffer(ctypes.string_at(pointer, 4 * self._width), np.float32)[None]
