"""The loop of an embedder's engine process: pack, run, deliver."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.llama.library import llama
from expertd.engine.placement.allocation import total
from expertd.engine.protocol.config import Pooling
from expertd.engine.protocol.counters import CacheStats, Counters
from expertd.engine.protocol.messages import (
    CacheStatus,
    Cancel,
    ChangeCache,
    Ready,
    Setup,
    StepUpdate,
    Submit,
    VramUse,
)
from expertd.engine.system.parent import Parent
from expertd.engine.worker.embedding.embedder import Embedder
from expertd.engine.worker.embedding.packer import Packer
from expertd.engine.worker.loading import loader
from expertd.engine.worker.loading.loader import Loaded

CPU_BATCH_TOKENS = 256  # attention spans the whole batch, so on a CPU a larger one only costs time
NO_CACHE = "A model that gives vectors has no expert cache to change."


class EmbeddingWorker:
    def __init__(self, parent: Parent, setup: Setup, pooling: Pooling) -> None:
        self._parent, self._counters = parent, Counters(setup.counters_fd)
        self._loaded = loaded = loader.load(setup.config, parent.send)
        self._embedder = Embedder(loaded.model, loaded.context, pooling)
        placement = replace(loaded.placement, n_ctx=pooling.max_tokens)
        tokens = placement.n_ubatch if placement.devices else min(placement.n_ubatch, CPU_BATCH_TOKENS)
        vocab: Any = llama.llama_model_get_vocab(loaded.model)
        sequences, n_vocab = llama.llama_n_seq_max(loaded.context), llama.llama_vocab_n_tokens(vocab)
        self._packer = Packer(tokens, sequences, pooling.max_tokens, n_vocab)
        self._status = CacheStatus(placement.cache, 0, None, None, vram=_vram_use(loaded))
        parent.send(Ready(placement, None, self._status))

    def serve(self) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                if not self._packer.requests:
                    self._handle(self._parent.receive())
                while self._parent.has_message():
                    self._handle(self._parent.receive())
                self._step()
        self._loaded.free_context()

    def _handle(self, message: object) -> None:
        match message:
            case Submit():
                self._packer.add(message)
            case Cancel(id):
                self._packer.cancel(id)
            case ChangeCache(_, exact):
                self._parent.send(self._status._replace(refusal=NO_CACHE if exact else None))

    def _step(self) -> None:
        batch = self._packer.pack()
        self._report()  # a request is known to have started before it can crash the engine
        if not batch:
            return
        began, inputs = bridge.clock(), [each.tokens for each in batch]
        results = zip(self._embedder.run(inputs), batch, strict=True)
        self._counters.add_prefill_step(sum(map(len, inputs)), bridge.clock() - began, CacheStats())
        self._packer.deliver(batch, [self._embedder.finish(rows, of.request.embed) for rows, of in results])
        if not self._packer.requests:
            self._report()

    def _report(self) -> None:
        """An empty update still shows that the engine is making progress."""
        self._parent.send(
            StepUpdate(self._packer.take_events(), self._packer.load, [], self._status.settings)
        )


def _vram_use(loaded: Loaded) -> VramUse:
    used, placement = total(loaded.workspaces[0].held()), loaded.placement
    kv_tokens = placement.n_ctx if llama.llama_get_memory(loaded.context) else 0
    return VramUse(used.weights, used.kv, used.buffers, 0, kv_tokens, placement.n_ubatch)
