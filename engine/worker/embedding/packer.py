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
    """Requests take turns, an input at a time, so a query does not wait for a corpus."""

    def __init__(self, batch_tokens: int, sequences: int, max_tokens: int, n_vocab: int) -> None:
        """An input of more than `batch_tokens` has a batch to itself."""
        self._batch_tokens, self._sequences = batch_tokens, sequences
        self._max_tokens, self._n_vocab = max_tokens, n_vocab
        self.requests: deque[EmbedRequest] = deque()  # in the order of their next turns
        self._events: list[tuple[int, Event]] = []

    @property
    def load(self) -> Load:
        running = sum(request.started_at is not None for request in self.requests)
        return Load(running, len(self.requests) - running)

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
            self.requests.append(EmbedRequest(submit, embed, inputs))

    def cancel(self, id: int) -> None:
        for request in [each for each in self.requests if each.submit.id == id]:
            self._end(request, Finished("cancelled", request.timings()))

    def pack(self) -> list[Packed]:
        """Empty when there is no request. Each batch must be delivered before the next."""
        batch: list[Packed] = []
        room = self._batch_tokens
        while len(batch) < self._sequences and any(request.inputs for request in self.requests):
            if (request := self.requests[0]).inputs:
                if batch and len(request.inputs[0]) > room:
                    break
                batch.append(Packed(request, request.inputs.popleft()))
                room -= len(batch[-1].tokens)
                if request.started_at is None:
                    request.started_at = time.monotonic()
                    self._events.append((request.submit.id, Started(0)))
            self.requests.rotate(-1)
        return batch

    def deliver(self, batch: list[Packed], vectors: list[bytes | None]) -> None:
        """None is a vector that is not finite."""
        for (request, _), vector in zip(batch, vectors, strict=True):
            if request not in self.requests:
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
        self.requests.remove(request)
        self._events.append((request.submit.id, event))
