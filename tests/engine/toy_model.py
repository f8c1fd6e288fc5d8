"""A model whose next token depends on all of its state, so any slip in prefix reuse changes the answer."""

import pickle
import random
from collections import defaultdict

from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.messages import Generate, Submit, Token
from expertd.engine.worker.batching.conversations import shared_length
from expertd.engine.worker.batching.pool import Pool
from expertd.engine.worker.batching.scheduler import Scheduler

VOCABULARY = 50
END = 0


def text(seed, length):
    """Texts of nearby seeds differ from their first token."""
    return [seed % (VOCABULARY - 1) + 1, *random.Random(seed).choices(range(1, VOCABULARY), k=length - 1)]


def next_token(tokens):
    return hash(tuple(tokens)) % (VOCABULARY - 1) + 1


def answer(prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def seconds_of(batch):
    return 0.05 + 0.01 * sum(len(chunk.with_draft) for chunk in batch.chunks)


def guesser(rng):
    """Drafts of any length up to the limit, in which one token in four is wrong."""

    def guess(chunk, limit):
        right = answer(chunk.request.tokens, rng.randint(0, limit))
        return [END if rng.random() < 0.25 else token for token in right]

    return lambda chunks, limits: list(map(guess, chunks, limits))


class ToyMemory:
    """`cells` can be cut anywhere. With `rewind`, `folded` can go back only that far."""

    def __init__(self, capacity, rewind=None):
        self.capacity, self.rewind = capacity, rewind
        self.needs_checkpoints = rewind is not None
        self.cells, self.folded = defaultdict(list), defaultdict(list)
        self.drafted = {}  # the last batch's drafts can always be cut

    def compute(self, sequence, start, tokens, draft=()):
        """The next token after `tokens`, then after each drafted one."""
        self.drafted[sequence], tokens = len(draft), [*tokens, *draft]
        assert len(self.cells[sequence]) == start
        assert self.folded[sequence] == self.cells[sequence]
        self.cells[sequence] = self.cells[sequence] + tokens
        self.folded[sequence] = self.folded[sequence] + tokens
        assert self.used <= self.capacity
        cells = self.cells[sequence]
        return [next_token(cells[:length]) for length in range(len(cells) - len(draft), len(cells) + 1)]

    @property
    def used(self):
        return sum(map(len, self.cells.values()))

    def shortest(self, sequence):
        return max(0, len(self.folded[sequence]) - self.rewind) if self.needs_checkpoints else 0

    def cut(self, sequence, length):
        held = len(self.folded[sequence])
        assert min(self.shortest(sequence), held - self.drafted.pop(sequence, 0)) <= length <= held
        self.cells[sequence] = self.cells[sequence][:length]
        self.folded[sequence] = self.folded[sequence][:length]
        return True

    def clear(self, sequence):
        self.cells[sequence], self.folded[sequence] = [], []

    def share(self, source, target):
        assert not self.cells[target]
        self.cells[target], self.folded[target] = self.cells[source], self.folded[source]

    def size(self, sequence, *, partial):
        return len(self.save(sequence, partial=partial))

    def prepare_to_save(self, sequence):
        return True

    def save(self, sequence, *, partial):
        return bytearray(
            pickle.dumps((self.folded[sequence], None if partial else list(self.cells[sequence])))
        )

    def restore(self, sequence, state, *, partial):
        self.folded[sequence], cells = pickle.loads(state)
        if not partial:
            self.cells[sequence] = cells
            assert self.used <= self.capacity
        return True


class Toy:
    """The real scheduler and pool on the toy model."""

    def __init__(
        self,
        slots=4,
        capacity=1000,
        host_bytes=10**6,
        rewind=None,
        chunk=16,
        max_batch=8,
        propose=None,
        rows=0,
        images=None,
        costly_batches=False,
        pause=None,
    ):
        self.memory = ToyMemory(capacity, rewind)
        self.pool = Pool(self.memory, slots, capacity, host_bytes, costly_batches=costly_batches)
        self.scheduler = Scheduler(
            self.pool, chunk, VOCABULARY, frozenset({END}), propose, pause, logit_rows=rows, images=images
        )
        self.max_batch = max_batch
        self.now = 0.0
        self.events = {}
        self.batches = []
        self.logit_rows = []  # of each batch, drafts aside

    def add(self, prompt, max_tokens=4, **fields):
        id = len(self.events)
        self.events[id] = []
        self.scheduler.add(Submit(id, Generate(prompt, max_tokens, **fields), 0.0))
        return id

    def step(self):
        if batch := self.scheduler.schedule(self.max_batch):
            results, scores = [], []
            for chunk in batch.chunks:
                tokens = self.memory.compute(chunk.sequence, chunk.start, chunk.tokens, chunk.draft)
                accepted = shared_length(tokens, list(chunk.draft))
                results.append([Token(token) for token in tokens[: accepted + 1] if chunk.wants_token])
                cells, prompt = self.memory.cells[chunk.sequence], chunk.request.tokens
                scores.append([Token(prompt[at + 1], next_token(cells[: at + 1])) for at in chunk.unscored])
            self.logit_rows.append(sum(map(len, scores)) + sum(chunk.wants_token for chunk in batch.chunks))
            self.scheduler.deliver_scores(batch, scores)
            self.scheduler.deliver(batch, results, CacheStats(lookups=1), seconds_of(batch))
            self.now += seconds_of(batch)
            self.memory.drafted.clear()
            self.batches.append(batch)
        for id, event in self.scheduler.take_events():
            self.events[id].append(event)
        return batch

    def drain(self):
        while self.step():
            pass

    def ask(self, prompt, max_tokens=4, **fields):
        """Runs one request to its end, checks its answer, and returns its timings."""
        id = self.add(prompt, max_tokens, **fields)
        self.drain()
        assert self.reply(id) == answer(prompt, max_tokens)
        return self.events[id][-1].timings

    def reply(self, id):
        return [event.token for event in self.events[id] if isinstance(event, Token)]
