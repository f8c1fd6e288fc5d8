"""Runs a batch through llama.cpp and samples its tokens. For the engine process alone."""

import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expertd.engine.llama.bridge import NativeError, clock, function
from expertd.engine.llama.grammars import GrammarError, Matcher
from expertd.engine.llama.library import llama, recent_errors
from expertd.engine.llama.sampler import Sampler
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import Failed, Token
from expertd.engine.worker.batching.bans import Bans
from expertd.engine.worker.batching.encoder import ImageEncoder
from expertd.engine.worker.batching.requests import PADDING, Batch, Chunk, Request
from expertd.engine.worker.batching.segments import Segment

ALLOCATION_FAILED = -2  # of llama_process


class BuffersRefused(Exception):
    """ggml freed a compute buffer to enlarge it for a batch, and was refused."""


class Runner:
    def __init__(self, model: Any, context: Any, images: ImageEncoder | None = None) -> None:
        self._model, self._context, self._images = model, context, images
        self._batch: Any = llama.llama_batch_ext_init(context)
        self._samplers: dict[int, Sampler] = {}  # by request id
        self._bans: dict[int, Bans] = {}  # likewise
        self.matchers: dict[int, Future[Matcher]] = {}  # compiled, for the requests that have a grammar
        masks = ctypes.c_void_p, ctypes.c_int32, ctypes.c_uint32, ctypes.c_uint32
        self._begin_drafts = function("drafts_begin_batch", None, *masks)
        self._end_drafts = function("drafts_end_batch", None, *masks)
        vocab: Any = llama.llama_model_get_vocab(model)
        self.n_vocab = llama.llama_vocab_n_tokens(vocab)
        self.end_tokens = frozenset(id for id in range(self.n_vocab) if llama.llama_vocab_is_eog(vocab, id))

    def encode(self, batch: Batch) -> None:
        """Readies the batch's image, if it has one. Raises UserError."""
        if self._images and (segment := batch.chunks[0].segment):
            self._images.encode(batch.chunks[0], segment)

    def run(
        self, batch: Batch, meanwhile: Callable[[], None] = lambda: None
    ) -> tuple[list[list[Token | Failed]], float]:
        """Each chunk's next tokens where it wants any, and the seconds until the logits were ready.

        llama.cpp waits for the device at every cached layer. Only after the last is this thread free, while
        the device multiplies by the whole vocabulary. That is when `meanwhile` is called.
        """
        if not any(chunk.draft for chunk in batch.chunks):
            return self._run(batch, meanwhile)
        drafted = [is_draft for chunk in batch.chunks for is_draft in (False, *[True] * len(chunk.draft))]
        padding = [token == PADDING for chunk in batch.chunks for token in (*chunk.tokens, *chunk.draft)]
        kept: list[bool] = []
        self._begin_drafts(self._context, len(drafted), _bits(drafted), _bits(padding))
        try:
            results, seconds = self._run(batch, meanwhile)
            for chunk, sampled in zip(batch.chunks, results, strict=True):
                kept += [at < len(sampled) for at in range(1 + len(chunk.draft))]
        finally:
            self._end_drafts(self._context, len(drafted), _bits(drafted), _bits(kept))
        return results, seconds

    def _run(self, batch: Batch, meanwhile: Callable[[], None]) -> tuple[list[list[Token | Failed]], float]:
        segment = batch.chunks[0].segment
        outputs = self._fill_image(batch.chunks[0], segment) if segment else self._fill(batch)
        started = clock()
        with self._attending_both_ways() if segment and segment.whole else nullcontext():
            status = llama.llama_process(self._context, llama.LLAMA_PROCESS_TYPE_DECODE, self._batch)
        if status == ALLOCATION_FAILED:
            raise BuffersRefused
        if status:
            # The state of every sequence is in doubt now: only a restart is safe.
            raise RuntimeError(f"llama_process returned {status}: {' '.join(recent_errors)}")
        for chunk in batch.chunks:
            if (sampler := self._samplers.get(chunk.request.id)) and sampler.matcher:
                sampler.matcher.look_ahead()
        meanwhile()
        llama.llama_synchronize(self._context)
        seconds = clock() - started
        return [
            self._verify(chunk, index) if chunk.wants_token else []
            for chunk, index in zip(batch.chunks, outputs, strict=True)
        ], seconds

    def score(self, batch: Batch) -> list[list[Token]]:
        """For the batch that has just run: each chunk's scores of its prompt, where it wants any."""
        scores, first = [], 0
        for chunk in batch.chunks:
            generate, offset = chunk.request.generate, first - chunk.start
            count = generate.top_logprobs or 0
            scores.append(
                [self._with_logprobs(generate.prompt[at + 1], offset + at, count) for at in chunk.unscored]
            )
            first += len(chunk.tokens) + len(chunk.draft)
        return scores

    def forget(self, request_id: int) -> None:
        self._bans.pop(request_id, None)
        self.matchers.pop(request_id, None)
        if sampler := self._samplers.pop(request_id, None):
            sampler.close()
        if self._images:
            self._images.forget(request_id)

    @contextmanager
    def _attending_both_ways(self) -> Iterator[None]:
        llama.llama_set_causal_attn(self._context, False)
        yield
        llama.llama_set_causal_attn(self._context, True)

    def _fill_image(self, chunk: Chunk, segment: Segment) -> list[int]:
        assert self._images
        llama.llama_batch_ext_clear(self._batch)
        last = self._images.add(self._batch, chunk, segment)
        llama.llama_batch_ext_set_output_logits(self._batch, last, chunk.wants_token)
        return [last]

    def _fill(self, batch: Batch) -> list[int]:
        """Returns where each chunk's last token went. Its draft follows."""
        llama.llama_batch_ext_clear(self._batch)
        position, outputs = llama.llama_pos(), []
        pointer: Any = ctypes.byref(position)
        for chunk in batch.chunks:
            for at, token in enumerate(chunk.with_draft, chunk.position):
                index = llama.llama_batch_ext_add_token(self._batch, chunk.sequence, token)
                position.value = at
                llama.llama_batch_ext_set_pos(self._batch, index, pointer)
            outputs.append(index - len(chunk.draft))
            for output in range(outputs[-1], index + 1):
                llama.llama_batch_ext_set_output_logits(self._batch, output, chunk.wants_token)
            for at in chunk.unscored:
                llama.llama_batch_ext_set_output_logits(self._batch, index - position.value + at, True)
        return outputs

    def _verify(self, chunk: Chunk, index: int) -> list[Token | Failed]:
        """Samples as if there were no draft, for as long as the draft foresaw each sample."""
        sampled = [last := self._sample(chunk.request, index)]
        for guess in chunk.draft:
            ends = guess in self.end_tokens or guess in chunk.request.generate.stop_tokens
            if isinstance(last, Failed) or last.token != guess or ends:
                break
            sampled.append(last := self._sample(chunk.request, index + len(sampled)))
        return sampled

    def _sample(self, request: Request, index: int) -> Token | Failed:
        generate = request.generate
        try:
            if request.id not in self._samplers:
                self._samplers[request.id] = Sampler(
                    self._model,
                    generate.sampling,
                    request.segments.text(generate.prompt),
                    request.end - len(generate.prompt),
                    self.matchers[request.id].result() if request.id in self.matchers else None,
                )
                self._bans[request.id] = Bans(generate.sampling)
            bans = self._bans[request.id]
            with bans.applied(self._logits(index)) if bans else nullcontext():
                token = self._samplers[request.id].sample(self._context, index)
            bans.accept(token)
        except (NativeError, GrammarError, UserError, TypeError, ValueError) as error:
            return Failed(f"Sampling failed: {error}")
        if generate.top_logprobs is None:
            return Token(token)
        return self._with_logprobs(token, index, generate.top_logprobs)

    def _logits(self, index: int) -> NDArray[np.float32]:
        pointer: Any = llama.llama_get_logits_ith(self._context, index)
        return np.ctypeslib.as_array(pointer, (self.n_vocab,))

    def _with_logprobs(self, token: int, index: int, count: int) -> Token:
        logits = self._logits(index)
        logprobs = logits - logits.max()
        logprobs -= np.log(np.exp(logprobs).sum())
        count = min(count, self.n_vocab)
        best = np.argpartition(logprobs, -count)[-count:].tolist() if count > 0 else []
        top = sorted(((id, float(logprobs[id])) for id in best), key=lambda pair: (-pair[1], pair[0]))
        return Token(token, float(logprobs[token]), tuple(top))


def _bits(flags: list[bool]) -> int:
    return sum(flag << at for at, flag in enumerate(flags))
