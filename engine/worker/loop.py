"""The engine process: loads the model, then takes steps until the front end hangs up."""

import logging
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from expertd.engine.llama.bridge import clock
from expertd.engine.llama.library import llama, quiet
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.counters import CacheStats, Counters
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import (
    Cancel,
    ChangeCache,
    Failed,
    Peek,
    Ready,
    Setup,
    Snapshot,
    Submit,
    Token,
)
from expertd.engine.system.parent import Parent
from expertd.engine.worker.batching.encoder import ImageEncoder
from expertd.engine.worker.batching.pauses import PauseLimit
from expertd.engine.worker.batching.pool import Memory, Pool
from expertd.engine.worker.batching.requests import Batch, Chunk
from expertd.engine.worker.batching.runner import BuffersRefused, Runner
from expertd.engine.worker.batching.scheduler import Scheduler
from expertd.engine.worker.batching.sequences import Sequences, is_recurrent
from expertd.engine.worker.batching.space import MemoryRequest
from expertd.engine.worker.cache.hot_set_saver import HotSetSaver
from expertd.engine.worker.cache.live import ExpertCache
from expertd.engine.worker.compiler import Compiler
from expertd.engine.worker.drafts.drafter import Drafter
from expertd.engine.worker.embedding.worker import EmbeddingWorker
from expertd.engine.worker.loading import loader
from expertd.engine.worker.loading.failures import aborts_reported
from expertd.engine.worker.loading.loader import Loaded
from expertd.engine.worker.memory.changes import CacheChanges
from expertd.engine.worker.memory.manager import MemoryManager
from expertd.engine.worker.outbox import Outbox
from expertd.engine.worker.reporter import Reporter, StepCost
from expertd.engine.worker.saving.archive import open_archive
from expertd.engine.worker.saving.folder import make_folder

DECODING_POLL_SECONDS = 0.005


class _Drafting(NamedTuple):
    """A head's lookups count towards the step that checks its drafts."""

    before: CacheStats | None = None
    seconds: float = 0.0


class Worker:
    def __init__(self, parent: Parent, setup: Setup) -> None:
        if setup.config.slot_save_path:
            make_folder(setup.config.slot_save_path)  # a mistake in it should not wait for a long load
        self._loaded = loaded = loader.load(setup.config, parent.send)
        model, context, placement = loaded.model, loaded.context, loaded.placement
        self._parent = parent
        self._counters = Counters(setup.counters_fd)
        self._cache = ExpertCache(context, placement, self._counters)
        images = ImageEncoder(loaded.projector, placement.n_ubatch) if loaded.projector else None
        self._images = images
        self._runner = runner = Runner(model, context, images)
        self._compiler = Compiler(model)
        with quiet(logging.WARNING):  # llama.cpp warns that on the CPU a head's input is in host memory
            self._drafter = drafter = Drafter(placement.drafts, loaded) if placement.drafts else None
        memory = drafter.memory if drafter else Sequences(model, context)
        config = setup.config
        self._memory = MemoryManager(loaded.workspaces, placement, self._cache, config, self._counters)
        self._changes = CacheChanges(self._memory.applier, placement, self._cache)
        pool = _make_pool(loaded, memory, self._memory)
        self._archive = open_archive(config, placement, pool)
        self._pause = None if config.ubatch_size else PauseLimit(config.max_pause_seconds)
        self._drafting = _Drafting()
        propose = partial(self._propose, drafter) if drafter else None
        chunk = placement.largest_chunk or placement.n_ubatch
        self._scheduler = Scheduler(
            pool,
            chunk,
            runner.n_vocab,
            runner.end_tokens,
            propose,
            self._pause,
            loaded.logit_rows,
            images,
            self._archive,
        )
        busy_threads = placement.threads + placement.device_threads
        self._reporter = Reporter(
            parent,
            Outbox(busy_threads if setup.config.batch_reports else 0),
            self._scheduler,
            self._cache,
            drafter,
            routing=setup.report_routing,
            overlaps=bool(placement.devices) and config.batch_reports,
            on_ended=runner.forget,
        )
        self._hot_set = HotSetSaver(self._cache, setup.config.hot_set)
        status = self._changes.answer(ChangeCache(setup.cache, False, setup.limit_mib))
        self._hot_set.restore()
        parent.send(
            Ready(placement, self._cache.layout, status._replace(checkpoint=self._reporter.checkpoint()))
        )

    def serve(self) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                idle = not (self._scheduler.running or self._scheduler.waiting)
                if idle and not self._compiler.held:
                    self._hot_set.save()
                    if not self._parent.has_message():
                        self._memory.provide(MemoryRequest(0, self._loaded.placement.n_ctx))
                        self._report_moves()
                    if self._archive:
                        self._archive.while_idle(self._parent.has_message)
                    self._handle(self._parent.receive())
                while self._parent.has_message():
                    self._handle(self._parent.receive())
                if self._compiler.held:
                    self._take_compiled(DECODING_POLL_SECONDS if idle else 0)
                self._step()
                if self._archive:
                    self._archive.after_step(self._parent.has_message)
        self._hot_set.save()
        if self._archive:
            self._archive.close()
        self._loaded.free_context()

    def _handle(self, message: Submit | Cancel | Peek | ChangeCache) -> None:
        match message:
            case Submit() if "grammar" in message.generate.sampling:
                self._compiler.hold(message)
            case Submit():
                self._scheduler.add(message)
            case Cancel(id):
                if id in self._compiler.held:
                    self._scheduler.add(self._compiler.drop(id))
                self._scheduler.cancel(id)
            case Peek():
                self._parent.send(Snapshot(self._cache.checkpoint().snapshot))
            case ChangeCache():
                self._reporter.flush()  # its checkpoint must follow the steps before it
                # After a refusal too: going back may have rebuilt the cache.
                self._parent.send(
                    self._changes.answer(message)._replace(checkpoint=self._reporter.checkpoint())
                )

    def _take_compiled(self, seconds: float) -> None:
        for submit, matcher in self._compiler.finished(seconds):
            self._runner.matchers[submit.id] = matcher
            self._scheduler.add(submit)

    def _step(self) -> None:
        began, self._drafting = clock(), _Drafting()
        batch = self._scheduler.schedule(max(1, self._cache.max_batch), self._parent.has_message)
        self._report_moves()
        self._reporter.scheduled(batch)
        if batch and self._encode(batch):
            try:
                results, cost = self._run(batch)
            except BuffersRefused:
                self._memory.applier.release()
                self._scheduler.abandon(batch)
                self._reporter.scheduled(None)
                return
            if batch.phase == "prefill":
                self._scheduler.deliver_scores(batch, self._runner.score(batch))
            self._scheduler.deliver(batch, results, cost.stats, clock() - began)
            self._hot_set.stepped()
            self._reporter.delivered(batch, cost._replace(other_seconds=clock() - began - cost.seconds))
        elif self._images and self._images.is_decoding:
            self._parent.has_message(DECODING_POLL_SECONDS)

    def _propose(self, drafter: Drafter, chunks: list[Chunk], limits: list[int]) -> list[list[int]]:
        if not (self._cache.layout and self._cache.layout.head_layers):
            return drafter.propose(chunks, limits)
        self._report_moves()  # their checkpoint must not yet have the head's lookups in it
        before, began = self._counters.stats(), clock()
        drafts = drafter.propose(chunks, limits)
        self._drafting = _Drafting(before, clock() - began)
        return drafts

    def _encode(self, batch: Batch) -> bool:
        """False where the batch's image failed, which ends its request and no other."""
        try:
            self._runner.encode(batch)
        except UserError as error:
            self._scheduler.fail(batch.chunks[0].request, str(error))
            self._reporter.scheduled(None)
            return False
        return True

    def _report_moves(self) -> None:
        if move := self._memory.applier.take_move():
            self._reporter.moved(move.vram, resized=move.resized)

    def _run(self, batch: Batch) -> tuple[list[list[Token | Failed]], StepCost]:
        before, piped = (
            self._drafting.before or self._counters.stats(),
            self._counters.totals().pipelined_bytes,
        )
        results, seconds = self._runner.run(batch, self._reporter.send_due)
        stats = self._counters.stats().minus(before)
        if batch.phase == "decode":
            self._counters.add_decode_step(sum(map(len, results)), seconds, stats)
        else:
            tokens = sum(len(chunk.tokens) for chunk in batch.chunks)
            self._counters.add_prefill_step(tokens, seconds, stats)
            if self._pause:
                self._pause.observe(tokens, seconds)
        if self._drafter:
            self._drafter.observe(batch, results)
        drafted = sum(len(chunk.draft) for chunk in batch.chunks)
        rejected = drafted - sum(len(sampled[1:]) for sampled in results)
        if not self._cache.layout:
            return results, StepCost(seconds, stats, b"", False, rejected)
        lookups, retimed = self._cache.take_lookups(), self._cache.follow_timers()
        pipelined = self._counters.totals().pipelined_bytes > piped
        return results, StepCost(
            seconds + self._drafting.seconds, stats, lookups, retimed, rejected, pipelined=pipelined
        )


def _make_pool(loaded: Loaded, memory: Memory, manager: MemoryManager) -> Pool:
    placement, workspace = loaded.placement, loaded.workspaces[0]
    has_more_cells = loaded.draft is not None and loaded.draft.has_cells
    rewinds = workspace.movable and not (has_more_cells or is_recurrent(loaded.model))
    return Pool(
        memory,
        llama.llama_n_seq_max(loaded.context),
        placement.n_ctx,
        placement.cache_ram_mib * MIB,
        manager,
        parks_idle=bool(placement.kv_step and placement.cacheable),
        rewind=workspace.rewound if rewinds else None,
        costly_batches=bool(placement.cacheable or placement.disk),
    )


def main() -> None:
    parent = Parent()
    try:
        with aborts_reported():
            setup: Setup = parent.receive()
            pooling = setup.config.pooling
            worker = EmbeddingWorker(parent, setup, pooling) if pooling else Worker(parent, setup)
    except UserError as error:
        parent.send(error)
    except (EOFError, ConnectionError):
        pass  # stopped while loading
    else:
        worker.serve()
