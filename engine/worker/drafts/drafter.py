"""Drafts for speculative decoding: n-grams, a draft model or a head. For the engine process alone."""

import ctypes

from expertd.engine.llama import bridge
from expertd.engine.protocol.config import DraftConfig
from expertd.engine.protocol.counters import MAX_CACHED_BATCH
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import Drafting, Failed, Token
from expertd.engine.worker.batching.pool import Memory
from expertd.engine.worker.batching.scheduler import Batch, Chunk
from expertd.engine.worker.batching.sequences import Sequences
from expertd.engine.worker.drafts.length import DraftLength, rung_below
from expertd.engine.worker.drafts.memory import Paired
from expertd.engine.worker.loading.loader import Loaded
from expertd.engine.worker.loading.params import MODEL_DRAFT_TOKENS, longest_draft


class Drafter:
    memory: Memory  # for the pool, which so keeps a draft context in step with the model's

    def __init__(self, config: DraftConfig, loaded: Loaded) -> None:
        draft = loaded.draft
        self.memory = target = Sequences(loaded.model, loaded.context)
        self._source = draft and Sequences(draft.model, draft.context, is_head=config.uses_head)
        if self._source:
            self.memory = Paired(target, self._source)
        # Uneven drafts split a recurrent model's batch, and a later part can displace what rolls back.
        self._even = target.recurrent or bool(self._source and self._source.recurrent)
        self._fixed = config.fixed
        models = [loaded.model, draft.model] if draft else [loaded.model]
        batch_tokens = min(loaded.placement.n_ubatch, loaded.placement.plan.n_ctx)
        self._longest = min(longest_draft(config, model, batch_tokens) for model in models)
        self._from_model = min(self._longest, config.n_max or MODEL_DRAFT_TOKENS) if draft else 0
        self._has_ngrams = bool(config.ngram_types)
        try:
            self._native = bridge.call(
                "drafts_open",
                loaded.context,
                draft and draft.context,
                ngram_types=config.ngram_types,
                model_types=[name for name in config.types if name not in config.ngram_types],
                longest=self._longest,
                n_max=self._from_model,
                n_min=config.n_min,
                p_min=config.p_min,
                ngram_size=config.ngram_size or 0,
            )
        except bridge.NativeError as error:
            raise UserError(f"Drafts cannot start ({error}): change --spec-type or -md.") from None
        self._accept = bridge.function("drafts_accept", None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
        self._lengths = DraftLength()
        self._told: dict[int, tuple[int, int]] = {}  # by sequence: the request, and how much of its history
        self._followed: dict[int, tuple[int, int]] = {}  # the same, for what the draft context saw last
        self._length = self._drafted = self._accepted = 0
        self._began = 0.0

    @property
    def drafting(self) -> Drafting:
        lengths = self._lengths
        return Drafting(self._drafted, self._accepted, self._length, lengths.acceptance, lengths.step_seconds)

    def propose(self, chunks: list[Chunk], limits: list[int]) -> list[list[int]]:
        """A draft for each stream of a decode batch, within its limit."""
        self._began = bridge.clock()
        limit = max(0, min(max(limits), self._longest, MAX_CACHED_BATCH // len(chunks) - 1))
        # Looking for an n-gram takes less time than choosing a length, and mostly finds none.
        choose_first = self._source and not self._fixed
        self._length = self._choose(len(chunks), limit) if choose_first else limit
        wanted = [
            (chunk, length)
            for chunk, most in zip(chunks, limits, strict=True)
            if (length := min(most, self._length)) and (not self._source or self._continues(chunk))
        ]
        found = self._draft(wanted) if wanted else {}
        drafts = [found.get(chunk.sequence, []) for chunk in chunks]
        if not self._fixed:
            if not choose_first:
                self._length = self._choose(len(chunks), limit) if any(drafts) else 0
            drafts = [draft[: rung_below(len(draft), self._length)] for draft in drafts]
        return [draft[: min(map(len, drafts))] for draft in drafts] if self._even else drafts

    def observe(self, batch: Batch, results: list[list[Token | Failed]]) -> None:
        """Every batch, as soon as it has run: a head reads what it left in the model's context."""
        if self._source:
            chunks = [
                {
                    "sequence": chunk.sequence,
                    "start": chunk.position,
                    "tokens": tokens,
                    "continues": self._continues(chunk),
                }
                for chunk in batch.chunks
                if (tokens := _as_text(chunk))
            ]
            bridge.call("drafts_follow", self._native, chunks=chunks)
            for chunk, sampled in zip(batch.chunks, results, strict=True):
                end = chunk.start + len(chunk.tokens) + len(sampled[1:])
                self._followed[chunk.sequence] = chunk.request.id, end
        if batch.phase == "prefill":
            return
        outcomes = []
        for chunk, sampled in zip(batch.chunks, results, strict=True):
            outcomes.append((len(chunk.draft), accepted := len(sampled) - 1))
            if chunk.draft:
                self._accept(self._native, chunk.sequence, accepted)
                self._drafted += len(chunk.draft)
                self._accepted += accepted
        self._lengths.record(outcomes, bridge.clock() - self._began)

    def _choose(self, streams: int, limit: int) -> int:
        """Only n-grams go beyond a model's short drafts, so those must not be priced as long ones."""
        short = min(limit, self._from_model)
        length = self._lengths.choose(streams, short) if short else 0
        if length == short and self._has_ngrams:
            return max(length, self._lengths.choose(streams, limit))
        return length

    def _continues(self, chunk: Chunk) -> bool:
        """A head carries a hidden state from one batch to the next, which is no part of a saved one."""
        return self._followed.get(chunk.sequence) == (chunk.request.id, chunk.start)

    def _draft(self, wanted: list[tuple[Chunk, int]]) -> dict[int, list[int]]:
        source, sequences = self._source, [chunk.sequence for chunk, _ in wanted]
        # Drafting goes a token at a time, which a recurrent state cannot take back.
        saved = {id: source.save(id, partial=True) for id in sequences} if source and source.recurrent else {}
        drafts = bridge.call("drafts_propose", self._native, streams=[self._stream(*each) for each in wanted])
        for chunk, _ in wanted:
            if source and saved:
                source.restore(chunk.sequence, saved[chunk.sequence], partial=True)
            if source and not source.cut(chunk.sequence, chunk.position):
                raise RuntimeError("the draft context could not take back a draft")
        return dict(zip(sequences, drafts, strict=True))

    def _stream(self, chunk: Chunk, length: int) -> dict[str, object]:
        """Only the history that is new, so that a step's cost does not grow with the text."""
        request = chunk.request
        last, told = self._told.get(chunk.sequence, (None, 0))
        start = told if last == request.id else 0
        self._told[chunk.sequence] = request.id, chunk.start
        return {
            "sequence": chunk.sequence,
            "owner": request.generate.owner,
            "start": request.segments.position(start),
            "history": request.segments.by_position(request.tokens, start, chunk.start),
            "last": request.tokens[chunk.start],
            "length": length,
        }


def _as_text(chunk: Chunk) -> list[int]:
    """Drafts see an image as plain tokens, one for each of its positions, whatever their own model takes."""
    request, end = chunk.request, chunk.start + len(chunk.tokens)
    return [*request.segments.by_position(request.tokens, chunk.start, end), *chunk.draft]
