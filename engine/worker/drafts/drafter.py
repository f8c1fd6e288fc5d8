"""Drafts for speculative decoding: n-grams, a draft model or a head. For the engine process alone."""

import ctypes
from dataclasses import dataclass, field

from expertd.engine.llama import bridge
from expertd.engine.llama.library import llama
from expertd.engine.protocol.config import DraftConfig
from expertd.engine.protocol.counters import MAX_CACHED_BATCH
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import Drafting, Failed, Token
from expertd.engine.worker.batching.pool import Memory
from expertd.engine.worker.batching.requests import PADDING, Batch, Chunk
from expertd.engine.worker.batching.sequences import Sequences
from expertd.engine.worker.drafts.costs import StepCosts
from expertd.engine.worker.drafts.length import DraftLength, Plan
from expertd.engine.worker.drafts.memory import Paired
from expertd.engine.worker.drafts.source import Source
from expertd.engine.worker.loading.loader import Loaded
from expertd.engine.worker.loading.params import MODEL_DRAFT_TOKENS, longest_draft

NEW_WEIGHT = 0.2  # of one step, in the times that are reported


@dataclass(slots=True)
class _Draft:
    chunk: Chunk
    limit: int
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)  # of a head's guesses, with one that was dropped
    made_by: DraftLength | None = None


class Drafter:
    memory: Memory  # for the pool, which so keeps a draft context in step with the model's

    def __init__(self, config: DraftConfig, loaded: Loaded) -> None:
        draft = loaded.draft
        self._config, self._context = config, loaded.context
        models = [loaded.model, draft.model] if draft else [loaded.model]
        batch_tokens = min(loaded.placement.n_ubatch, loaded.placement.plan.n_ctx)
        self._longest = min(longest_draft(config, model, batch_tokens) for model in models)
        self._from_source = min(self._longest, config.n_max or MODEL_DRAFT_TOKENS) if draft else 0
        try:
            self._native = bridge.call(
                "drafts_open",
                loaded.context,
                draft and draft.context,
                ngram_types=config.ngram_types,
                model_types=[name for name in config.types if name not in config.ngram_types],
                longest=self._longest,
                n_max=self._from_source,
                p_min=config.p_min,
                ngram_size=config.ngram_size or 0,
            )
        except bridge.NativeError as error:
            raise UserError(f"Drafts cannot start ({error}): change --spec-type or -md.") from None
        self._accept = bridge.function(
            "drafts_accept_ngrams", None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int
        )
        self.memory = target = Sequences(loaded.model, loaded.context)
        self._source = draft and Source(
            self._native, draft.model, draft.context, self._judge, is_head=config.uses_head
        )
        if self._source:
            self.memory = Paired(target, self._source)
        # Uneven drafts would split a recurrent model's batch, and a later part can displace what rolls back.
        self._pads = target.recurrent
        self._most = bridge.function("drafts_most_in_batch", ctypes.c_int, ctypes.c_void_p)(loaded.context)

        self._costs = StepCosts()
        self._ngram_lengths = DraftLength(self._costs)
        self._source_lengths = DraftLength(
            self._costs, config.n_min, by_token=config.reads_layers != "dflash"
        )
        self._last_used = self._source_lengths if draft else self._ngram_lengths
        self._told: dict[int, tuple[int, int]] = {}  # by sequence: the request, and how much of its history
        self._step_seconds: dict[tuple[int, int], float] = {}
        self._length = self._drafted = self._accepted = self._graphs_reused = 0

        # Of the step that is running.
        self._drafts: dict[int, _Draft] = {}  # by sequence
        self._plan = Plan(0)  # the source's
        self._began = self._proposed = 0.0

    @property
    def drafting(self) -> Drafting:
        acceptance = self._last_used.acceptance.overall
        return Drafting(self._drafted, self._accepted, self._length, acceptance, self._step_seconds)

    def propose(self, chunks: list[Chunk], limits: list[int]) -> list[list[int]]:
        """A draft for each stream of a decode batch, within its limit. N-grams go first."""
        self._began, self._length = bridge.clock(), 0
        most = min(self._longest, MAX_CACHED_BATCH // len(chunks) - 1, self._most // len(chunks))
        drafts = [_Draft(chunk, min(limit, most)) for chunk, limit in zip(chunks, limits, strict=True)]
        self._drafts = {draft.chunk.sequence: draft for draft in drafts}
        wanted = [draft for draft in drafts if draft.limit > 0]
        if self._config.ngram_types and wanted:
            self._ask_ngrams(wanted)
        if source := self._source:
            wanted = [draft for draft in wanted if not draft.tokens and source.continues(draft.chunk)]
            if wanted:
                self._ask_source(source, wanted)
        padded = max(len(draft.tokens) for draft in drafts) if self._pads else 0
        self._proposed = bridge.clock()
        return [draft.tokens + [PADDING] * (padded - len(draft.tokens)) for draft in drafts]

    def observe(self, batch: Batch, results: list[list[Token | Failed]]) -> None:
        """Every batch, as soon as it has run."""
        seconds, reused = bridge.clock() - self._proposed, llama.llama_perf_context(self._context).n_reused
        built, self._graphs_reused = reused == self._graphs_reused, reused
        if self._source:
            self._source.follow(batch, results)
        if batch.phase == "prefill":
            self._costs.note_prompt()
            return
        self._ngram_lengths.acceptance.fade()
        self._source_lengths.acceptance.fade()
        for draft, sampled in zip(self._drafts.values(), results, strict=True):
            self._record(draft, len(sampled) - 1)
        streams, drafted = len(results), sum(len(draft.tokens) for draft in self._drafts.values())
        self._costs.record(streams, drafted, seconds, built=built)
        size, whole = (streams, streams + drafted), bridge.clock() - self._began
        old = self._step_seconds.get(size, whole)
        self._step_seconds[size] = old + NEW_WEIGHT * (whole - old)

    def _record(self, draft: _Draft, accepted: int) -> None:
        if draft.made_by:
            self._last_used = draft.made_by
            draft.made_by.acceptance.record(len(draft.tokens), accepted, draft.confidences)
            self._drafted += len(draft.tokens)
            self._accepted += accepted
        if draft.made_by is self._ngram_lengths:
            self._accept(self._native, draft.chunk.sequence, accepted)

    def _choose(self, lengths: DraftLength, limit: int) -> Plan:
        plan = Plan(limit) if self._config.fixed else lengths.plan(len(self._drafts), limit)
        self._length = max(self._length, plan.length)
        return plan

    def _ask_ngrams(self, drafts: list[_Draft]) -> None:
        """Looking for an n-gram takes less time than choosing a length, and mostly finds none."""
        streams = [_stream(draft.chunk, draft.limit) | self._history(draft.chunk) for draft in drafts]
        found = bridge.call("drafts_from_ngrams", self._native, streams=streams)
        if any(found) and (length := self._choose(self._ngram_lengths, max(map(len, found))).length):
            for draft, tokens in zip(drafts, found, strict=True):
                if tokens:
                    draft.tokens, draft.made_by = tokens[:length], self._ngram_lengths

    def _ask_source(self, source: Source, drafts: list[_Draft]) -> None:
        lengths = self._source_lengths
        self._plan = plan = self._choose(
            lengths, min(max(draft.limit for draft in drafts), self._from_source)
        )
        if plan.length:
            began = bridge.clock()
            found = source.draft([_stream(draft.chunk, min(draft.limit, plan.length)) for draft in drafts])
            lengths.time(
                len(self._drafts), max(len(draft.confidences) for draft in drafts), bridge.clock() - began
            )
            for draft, tokens in zip(drafts, found, strict=True):
                draft.tokens, draft.made_by = tokens if len(tokens) >= self._config.n_min else [], lengths

    def _judge(self, sequence: int, confidence: float) -> int:
        draft = self._drafts[sequence]
        draft.confidences.append(confidence)
        if confidence < self._config.p_min:
            return len(draft.confidences) - 1
        return min(self._source_lengths.judge(self._plan, draft.confidences), draft.limit)

    def _history(self, chunk: Chunk) -> dict[str, object]:
        """Only what is new, so that a step's cost does not grow with the text."""
        request = chunk.request
        last, told = self._told.get(chunk.sequence, (None, 0))
        start = told if last == request.id else 0
        self._told[chunk.sequence] = request.id, chunk.start
        return {
            "owner": request.generate.owner,
            "start": request.segments.position(start),
            "history": request.segments.by_position(request.tokens, start, chunk.start),
        }


def _stream(chunk: Chunk, length: int) -> dict[str, object]:
    return {"sequence": chunk.sequence, "position": chunk.position, "last": chunk.tokens[0], "length": length}
