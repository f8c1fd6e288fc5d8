"""Continuous batching: which requests run, and what goes into each batch. Does no I/O."""

import time
from collections.abc import Callable
from itertools import chain, zip_longest
from typing import Protocol

from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import (
    Event,
    Failed,
    Finished,
    Generate,
    Load,
    PromptProgress,
    PromptScores,
    Started,
    Submit,
    Token,
)
from expertd.engine.worker.batching.conversations import Parked, Slot, shared_length
from expertd.engine.worker.batching.pauses import PauseLimit
from expertd.engine.worker.batching.pool import TAIL, Pool
from expertd.engine.worker.batching.requests import PADDING, Batch, Chunk, Request
from expertd.engine.worker.batching.segments import Segment, Segments
from expertd.engine.worker.batching.space import MemoryRequest
from expertd.engine.worker.batching.turns import Turns

HEADROOM = 32  # tokens of reply that must fit for a request to join others; the rest is reserved as it comes
NO_BUFFERS = "The model cannot run just now, since another program has taken its memory: close that one."
NO_MEMORY = (
    "The context cannot grow past {} tokens just now, since another program holds the memory: "
    "close it, or shorten the conversation."
)


Propose = Callable[[list[Chunk], list[int]], list[list[int]]]  # a draft for each stream, within its limit


class Disk(Protocol):
    """Saved conversations. Neither method waits."""

    def holds_back(self, request: Request) -> bool:
        """Whether a file is yet to be read for the request."""

    def take(self, request: Request) -> Parked | None:
        """What was read for it, which is then forgotten."""


class Images(Protocol):
    def lay_out(self, generate: Generate) -> Segments:
        """Raises UserError."""

    def is_ready(self, request: Request, segment: Segment) -> bool:
        """Whether the segment can go in a batch yet. It does not wait."""


class Scheduler:
    def __init__(
        self,
        pool: Pool,
        chunk_tokens: int,
        n_vocab: int,
        end_tokens: frozenset[int],
        propose: Propose | None = None,
        pause: PauseLimit | None = None,
        logit_rows: int = 0,
        images: Images | None = None,
        disk: Disk | None = None,
    ) -> None:
        """`chunk_tokens` is the most in a batch. The pool's space may allow fewer, and so may `pause`.

        Of those, `logit_rows` can have logits, and always one for each slot.
        """
        self._pause, self._logit_rows = pause, max(logit_rows, len(pool.slots))
        self._images, self._disk = images, disk
        self._turns = Turns()
        self.running: dict[Request, Slot] = {}
        self._pool, self._chunk_tokens = pool, chunk_tokens
        self._n_vocab, self._end_tokens, self._propose = n_vocab, end_tokens, propose
        self._events: list[tuple[int, Event]] = []
        self._turn = self._last_prefill = 0  # every chunk is a turn

    @property
    def waiting(self) -> list[Request]:
        return list(chain.from_iterable(self._turns.queues.values()))

    @property
    def load(self) -> Load:
        used, ids = 1 - self._pool.room / self._pool.capacity, tuple(each.id for each in self.running)
        return Load(len(ids), len(self.waiting), used, ids)

    def take_events(self) -> list[tuple[int, Event]]:
        events, self._events = self._events, []
        return events

    def add(self, submit: Submit) -> None:
        generate = submit.generate
        end = min(len(generate.prompt) + max(generate.max_tokens, 0), self._pool.capacity)
        request = Request(submit.id, generate, list(generate.prompt), end, submit.submitted_at)
        self._turns.add(request)
        try:
            if self._images and generate.images:
                request.segments = self._images.lay_out(generate)
            fault = self._fault(request)
        except UserError as error:
            fault = str(error)
        if fault:
            self.fail(request, fault)

    def fail(self, request: Request, message: str) -> None:
        """Its part of a batch that was scheduled must not be run."""
        self._end(request, Failed(message))

    def abandon(self, batch: Batch) -> None:
        """Ends the requests of a batch that ran out of memory, which leaves their state in doubt."""
        for chunk in batch.chunks:
            self._pool.discard(self.running[chunk.request])
            self.fail(chunk.request, NO_BUFFERS)

    def cancel(self, id: int) -> None:
        for request in (*self.running, *self.waiting):
            if request.id == id:
                self._end(request, Finished("cancelled", request.timings()))

    def schedule(self, max_batch: int, has_news: Callable[[], bool] = bool) -> Batch | None:
        """Every stream gets a token between two prefill batches, each of which is one sender's.

        None when no request can run, or if there is news after one has started: that can take a second of
        copying, and what arrived meanwhile should not have to wait for a whole batch too.
        """
        if self._admit() and has_news():
            return None
        while self.running:
            turns = sorted(self.running, key=lambda request: request.last_turn)
            streams = [request for request in turns if self._is_stream(request)]
            prompts = [request for request in turns if request not in streams]
            ready = [request for request in prompts if self._is_ready(request)]
            if not (ready or streams):
                break
            leader = self._turns.lead([*ready, *streams])
            prompts = [request for request in prompts if request.sender not in self._turns.passed]
            limit, chunk_tokens = self._pool.limit, self._make_space(prompts, streams, max_batch)
            if not chunk_tokens:
                for request in turns:
                    self.fail(request, NO_BUFFERS)
                break
            prompts = [request for request in ready if request.sender == leader]
            if prompts and (not streams or streams[0].last_turn > self._last_prefill):
                if self._pool.room >= 0:
                    return self._prefill(prompts, min(chunk_tokens, self._largest_chunk(streams)))
            else:
                streams = streams[: (most := min(max_batch, chunk_tokens))]
                if sum(len(each.tokens) - self.running[each].reserved for each in streams) <= self._pool.room:
                    return self._decode(streams, most)
            self._give_way(refused=self._pool.limit < limit)
        return None

    def deliver_scores(self, batch: Batch, scores: list[list[Token]]) -> None:
        """Takes a score for each chunk's `unscored` positions. Call it before `deliver`."""
        for chunk, tokens in zip(batch.chunks, scores, strict=True):
            if tokens:
                chunk.request.scored += len(tokens)
                self._events.append((chunk.request.id, PromptScores(tokens)))

    def deliver(
        self, batch: Batch, results: list[list[Token | Failed]], stats: CacheStats, seconds: float
    ) -> None:
        """Takes each chunk's samples, if it wanted any: the accepted part of its draft, then one more."""
        self._turns.charge((chunk.request for chunk in batch.chunks), seconds)
        for (request, _, _, tokens, draft), sampled in zip(batch.chunks, results, strict=True):
            slot, accepted = self.running[request], draft[: len(sampled) - 1]
            self._pool.advance(slot, [*tokens, *accepted])
            if len(accepted) < len(draft):
                self._pool.take_back(slot)
            request.drafted += len(draft) - draft.count(PADDING)
            request.accepted += len(accepted)
            request.stats = request.stats.plus(stats)
            if batch.phase == "prefill":
                request.prefilled += len(tokens)
                self._report_progress(request)
            for result in sampled:
                if isinstance(result, Token):
                    self._append(request, result)
                else:
                    self._end(request, result)
            if not sampled and len(slot.tokens) == request.end:
                request.first_token_at = time.monotonic()
                self._end(request, Finished("length", request.timings()))

    def _fault(self, request: Request) -> str | None:
        prompt = request.tokens
        if not prompt:
            return "The prompt is empty."
        if len(prompt) >= self._pool.capacity:
            return f"A prompt of {len(prompt)} tokens leaves no room in a context of {self._pool.capacity}."
        if min(request.segments.by_position(prompt, 0, len(prompt))) < 0 or max(prompt) >= self._n_vocab:
            return f"The prompt has a token id outside the vocabulary, 0 to {self._n_vocab - 1}."
        return None

    def _make_space(self, prompts: list[Request], streams: list[Request], max_batch: int) -> int:
        """For all that is left of the prompts, and for a decode batch. Returns the most tokens in a batch."""
        if not self._pool.space:
            return self._chunk_tokens
        runs = [self._pool.stages(self.running[request], len(request.tokens)) for request in prompts]
        stages = tuple(map(sum, zip_longest(*runs, fillvalue=0)))
        sequences = tuple(slot.id for slot in self.running.values())
        cells = sum(stages) + max(max_batch, len(streams))
        largest = self._largest_chunk(streams)
        if prompts and all(request.unscored for request in prompts):
            largest = min(largest, self._logit_rows)
        allocation = self._pool.space.provide(
            MemoryRequest(cells, self._pool.limit, sequences, stages, largest)
        )
        self._pool.keep_within(allocation.limit)
        return allocation.chunk

    def _largest_chunk(self, streams: list[Request]) -> int:
        """Streams that are passed over are spared a long pause only where the operator has set a limit."""
        if (pause := self._pause) and any(
            pause.seconds or each.sender not in self._turns.passed for each in streams
        ):
            return min(self._chunk_tokens, pause.tokens)
        return self._chunk_tokens

    def _give_way(self, *, refused: bool) -> None:
        """The pool is full. A request that is alone ends only if the KV cache just failed to grow for it."""
        request = self._turns.first_to_leave(self.running)
        if len(self.running) > 1:
            self._preempt(request)
        elif not refused:
            self._pool.limit = self._pool.capacity
        else:
            self._end(request, Failed(NO_MEMORY.format(self._pool.limit)))

    def _admit(self) -> bool:
        """A sender's requests start in order, so that its small ones never keep a large one waiting for room.

        Other senders' may pass that one until it is overdue. True if any has started.
        """
        if not self.running:
            self._pool.limit = self._pool.capacity  # what was refused may be free by now
        queues = {sender: iter(list(queue)) for sender, queue in self._turns.queues.items()}
        started = False
        if queues and self._users_wait:
            for request in [each for each in self.running if each.generate.background]:
                self._preempt(request)
        while queues:
            sender = min(queues, key=self._turns.place)
            head = next(queues[sender], None)
            if not head or (head.generate.background and (self._users_wait or self._users_run)):
                del queues[sender]
            elif (paused := self._to_pause_for(head)) is None:
                if self._turns.is_overdue(sender):
                    break
                del queues[sender]
            elif not self._should_follow(head):
                for request in paused:
                    self._preempt(request)
                    queues.pop(request.sender, None)
                if not (self._disk and self._disk.holds_back(head)):
                    self._start(head)
                    started = True
        return started

    @property
    def _users_wait(self) -> bool:
        return not all(queue[0].generate.background for queue in self._turns.queues.values())

    @property
    def _users_run(self) -> bool:
        return not all(each.generate.background for each in self.running)

    def _to_pause_for(self, request: Request) -> list[Request] | None:
        """What must leave for it to fit. None if that is not allowed, or would lose what was computed."""
        needed = min(len(request.tokens) + HEADROOM, request.end) - self._pool.room
        leaving: list[Request] = []
        surplus = iter(self._turns.surplus(request.sender))
        while needed > 0 or len(self.running) - len(leaving) >= len(self._pool.slots):
            if not (other := next(surplus, None)):
                return None
            leaving.append(other)
            needed -= self.running[other].reserved
        return (
            leaving if not leaving or self._pool.can_keep([self.running[each] for each in leaving]) else None
        )

    def _start(self, request: Request) -> None:
        self._turns.start(request)
        read = self._disk.take(request) if self._disk else None
        slot = self.running[request] = self._pool.open(
            request.tokens, request.generate, request.reusable, request.segments, read
        )
        if request.started_at is None:
            request.started_at, request.cached = time.monotonic(), len(slot.tokens)
            self._events.append((request.id, Started(request.cached)))
            self._report_progress(request)
        else:
            self._pool.let_go(request.id)

    def _report_progress(self, request: Request) -> None:
        if request.generate.reports_progress and request.first_token_at is None:
            processed, seconds = len(self.running[request].tokens), request.timings().prefill_seconds
            self._events.append((request.id, PromptProgress(request.cached, processed, seconds)))

    def _should_follow(self, request: Request) -> bool:
        """Whether another request is about to compute a prefix that this one can then take."""
        for leader, slot in self.running.items():
            if leader.generate.owner == request.generate.owner and not self._is_stream(leader):
                shared = min(shared_length(leader.tokens, request.tokens), len(leader.tokens) - TAIL)
                if min(shared, request.reusable) > len(slot.tokens) + TAIL:
                    self._pool.expect_branch(slot, shared)
                    return True
        return False

    def _is_ready(self, request: Request) -> bool:
        segment = request.segments.at(len(self.running[request].tokens))
        return self._images.is_ready(request, segment) if segment and self._images else True

    def _is_stream(self, request: Request) -> bool:
        pending = len(request.tokens) - len(self.running[request].tokens)
        return pending == 1 and request.first_token_at is not None

    def _decode(self, streams: list[Request], max_batch: int) -> Batch:
        """Drafts share what is left of the batch and of the pool, so none costs a request its place."""
        chunks = [self._chunk(request, 1) for request in streams]
        if not all(request.generate.background for request in streams):
            self._pool.age()
        if self._propose:
            share = min(max_batch - len(streams), self._pool.room) // len(streams)
            # A tuning job compares steps, so its own are all of one size.
            limits = [
                0 if each.generate.background else min(share, each.end - len(each.tokens) - 1)
                for each in streams
            ]
            drafts = self._propose(chunks, limits)
            chunks = [chunk._replace(draft=draft) for chunk, draft in zip(chunks, drafts, strict=True)]
            for request, draft in zip(streams, drafts, strict=True):
                self._pool.reserve(self.running[request], len(request.tokens) + len(draft))
        return Batch("decode", chunks)

    def _prefill(self, requests: list[Request], left: int) -> Batch:
        """Each request has a row of logits, and those that score their prompts take the spare ones."""
        at_text = [each for each in requests if not each.segments.at(len(self.running[each].tokens))]
        requests = at_text if requests[0] in at_text else requests[:1]  # an image shares no batch
        chunks, spare_rows = [], self._logit_rows - len(requests)
        for request in requests:
            if left:
                slot, most = self.running[request], left
                if request.unscored:
                    most = min(left, request.scored - len(slot.tokens) + 1 + spare_rows)
                chunks.append(chunk := self._chunk(request, self._pool.until_stop(slot, most)))
                self._pool.before_batch(slot, len(chunk.tokens))
                left -= len(chunk.tokens)
                spare_rows -= max(len(chunk.unscored) + chunk.wants_token - 1, 0)
        self._last_prefill = self._turn
        return Batch("prefill", chunks)

    def _chunk(self, request: Request, limit: int) -> Chunk:
        slot = self.running[request]
        self._pool.reserve(slot, len(request.tokens))
        self._turn += 1
        request.last_turn, start = self._turn, len(slot.tokens)
        return Chunk(request, slot.id, start, request.tokens[start : start + limit])

    def _append(self, request: Request, token: Token) -> None:
        request.tokens.append(token.token)
        request.first_token_at = request.first_token_at or time.monotonic()
        self._events.append((request.id, token))
        if token.token in self._end_tokens or token.token in request.generate.stop_tokens:
            self._end(request, Finished("stop", request.timings()))
        elif len(request.tokens) == request.end:
            self._end(request, Finished("length", request.timings()))

    def _preempt(self, request: Request) -> None:
        """Its state becomes an idle prefix, which it finds again if the pool or host RAM still has it."""
        self._pool.release(slot := self.running.pop(request), to_resume=True)
        slot.paused = None if request.generate.background else request.id
        self._turns.pause(request)

    def _end(self, request: Request, event: Finished | Failed) -> None:
        self._turns.remove(request)
        if request in self.running:
            self._pool.release(self.running.pop(request))
        else:
            self._pool.let_go(request.id)
            if self._disk:
                self._disk.take(request)
        self._events.append((request.id, event))
