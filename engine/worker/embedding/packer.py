"""Which inputs share a batch. Does no I/O."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from expertd.engine.protocol.messages import (
    Embed,
    Event,
    Failed,
    Finished,
    Load,
    Started,
    Submit,
    Timings,
    Vectors,
)


@dataclass(eq=False)
class EmbedRequest:
    submit: Submit
    embed: Embed
    inputs: deque[Sequence[int]]  # that have yet to be packed
    vectors: list[bytes] = field(default_factory=list)
    started_at: float | None = None

    def timings(self) -> Timings:
        now = time.monotonic()
        started = self.started_at or now
        return Timings(
            prefilled_tokens=sum(self.embed.lengths[: len(self.vectors)]),
            queue_seconds=started - self.submit.submitted_at,
            prefill_seconds=now - started,
        )


class Packed(NamedTuple):
    request: EmbedRequest
    tokens: Sequence[int]


class Packer:
    """Keys take turns, and so do their requests, an input at a time: no query waits for a corpus."""

    def __init__(self, batch_tokens: int, sequences: int, max_tokens: int, n_vocab: int) -> None:
        """An input of more than `batch_tokens` has a batch to itself."""
        self._batch_tokens, self._sequences = batch_tokens, sequences
        self._max_tokens, self._n_vocab = max_tokens, n_vocab
        self.requests: dict[int, EmbedRequest] = {}  # by id
        # By key, those with inputs left. Keys and requests are in the order of their next turns.
        self._queues: dict[str, deque[EmbedRequest]] = {}
        self._events: list[tuple[int, Event]] = []

    @property
    def load(self) -> Load:
        ids = tuple(id for id, request in self.requests.items() if request.started_at is not None)
        return Load(len(ids), len(self.requests) - len(ids), running_ids=ids)

    def take_events(self) -> list[tuple[int, Event]]:
        events, self._events = self._events, []
        return events

    def add(self, submit: Submit) -> None:
        prompt, embed = submit.generate.prompt, submit.generate.embed
        if not embed:
            self._events.append((submit.id, Failed("This model gives vectors, and writes no text.")))
            return
        inputs = deque(prompt[start:end] for start, end in pairwise(accumulate(embed.lengths, initial=0)))
        if not inputs or not all(0 < len(each) <= self._max_tokens for each in inputs):
            self._events.append((submit.id, Failed(f"An input must have 1 to {self._max_tokens} tokens.")))
        elif min(prompt) < 0 or max(prompt) >= self._n_vocab:
            self._events.append((submit.id, Failed("An input has a token id outside the vocabulary.")))
        else:
            request = self.requests[submit.id] = EmbedRequest(submit, embed, inputs)
            self._queues.setdefault(submit.generate.sender.key, deque()).append(request)

    def cancel(self, id: int) -> None:
        if request := self.requests.get(id):
            self._end(request, Finished("cancelled", request.timings()))

    def pack(self) -> list[Packed]:
        """Empty when there is no request. Each batch must be delivered before the next."""
        batch: list[Packed] = []
        room = self._batch_tokens
        while len(batch) < self._sequences and self._queues:
            key, queue = next(iter(self._queues.items()))
            if batch and len(queue[0].inputs[0]) > room:
                break
            request = queue.popleft()
            batch.append(Packed(request, request.inputs.popleft()))
            room -= len(batch[-1].tokens)
            if request.started_at is None:
                request.started_at = time.monotonic()
                self._events.append((request.submit.id, Started(0)))
            if request.inputs:
                queue.append(request)
            del self._queues[key]
            if queue:
                self._queues[key] = queue
        return batch

    def deliver(self, batch: list[Packed], vectors: list[bytes | None]) -> None:
        """None is a vector that is not finite."""
        for (request, _), vector in zip(batch, vectors, strict=True):
            if request.submit.id not in self.requests:
                continue
            if vector is None:
                fix = "try -fa off, or a file of another quantization"
                self._end(request, Failed(f"Input {len(request.vectors)} overflows the model: {fix}."))
                continue
            request.vectors.append(vector)
            if len(request.vectors) == len(request.embed.lengths):
                self._events.append((request.submit.id, Vectors(request.vectors)))
                self._end(request, Finished("stop", request.timings()))

    def _end(self, request: EmbedRequest, event: Finished | Failed) -> None:
        del self.requests[request.submit.id]
        if request.inputs:
            self._queues[key := request.submit.generate.sender.key].remove(request)
            if not self._queues[key]:
                del self._queues[key]
        self._events.append((request.submit.id, event))
