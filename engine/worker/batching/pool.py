"""The KV pool: which conversation is in which slot, and how a request comes by the longest known prefix."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import NamedTuple, Protocol, TypeVar

from expertd.engine.protocol.messages import Generate
from expertd.engine.worker.batching.conversations import Conversation, Parked, Slot, State, shared_length
from expertd.engine.worker.batching.host_ram import HostRam
from expertd.engine.worker.batching.prefix_index import PrefixIndex
from expertd.engine.worker.batching.segments import NO_SEGMENTS, Segments
from expertd.engine.worker.batching.space import MemoryRequest, Space

TAIL = 8  # tokens at the end of a prompt that a chat template may write differently in the next turn
MIN_GAP = 32  # tokens that a checkpoint within a prompt must save, since it costs a batch
LONG_MESSAGE = 1024  # tokens
LAST_LINES = 256  # tokens at the end of a long message, where a time or a question is apt to change
RESTORE_SPEEDUP = 64  # a low guess at how much faster a token is restored than prefilled
READ_SPEEDUP = 32  # the same, from disk
IDLE_STEPS = 256  # of others, in which an idle conversation's memory would have paid for its trip to host RAM
LEAST_PARKED = 256  # tokens: a shorter one stays, and comes back in no time to speak of


class Memory(Protocol):
    """The model's state, by sequence. `partial` is the part of it that cannot be rewound.

    Its lengths count positions, of which an image may have fewer than it has tokens.
    """

    needs_checkpoints: bool

    def shortest(self, sequence: int) -> int:
        """The least length that `cut` reaches without a checkpoint."""

    def prepare_to_save(self, sequence: int) -> bool:
        """Gets host memory for all of its state, in the background. True once that is there."""

    def cut(self, sequence: int, length: int) -> bool: ...
    def clear(self, sequence: int) -> None: ...
    def share(self, source: int, target: int) -> None: ...
    def size(self, sequence: int, *, partial: bool) -> int: ...
    def save(self, sequence: int, *, partial: bool) -> State: ...
    def restore(self, sequence: int, state: State, *, partial: bool) -> bool: ...


Rewind = Callable[[int, int], AbstractContextManager[None]]  # shows a sequence's state at an earlier length


C = TypeVar("C", bound=Conversation)


class _Match(NamedTuple):
    source: Conversation
    shared: int  # tokens in common
    length: int  # of those, how many the state can be brought back to
    checkpoint: State | None


class Pool:
    """Cells that sequences share are counted once for each, so whatever is reserved can always be had."""

    def __init__(
        self,
        memory: Memory,
        n_slots: int,
        capacity: int,
        host_bytes: int,
        space: Space | None = None,
        *,
        parks_idle: bool = False,
        rewind: Rewind | None = None,
        costly_batches: bool = False,
    ) -> None:
        """Without a `space`, all of the capacity is there from the start.

        Without `rewind`, a batch must end wherever a checkpoint is to be taken. With `costly_batches`, even a
        short one reads most of the experts from RAM or disk again.
        """
        self.capacity = capacity  # tokens
        self.limit = capacity  # less, once the KV cache could not grow
        self.space, self._parks_idle, self._rewind = space, parks_idle, rewind
        self.slots = [Slot(id=index) for index in range(n_slots)]  # least recently used first
        self.host = HostRam(host_bytes, self.slots)
        self._memory, self._stops_cost = memory, costly_batches and not rewind

    @property
    def room(self) -> int:
        """Cells that are free, or hold only idle prefixes."""
        return self.limit - sum(slot.reserved for slot in self.slots)

    def open(
        self,
        tokens: list[int],
        generate: Generate,
        most: int | None = None,
        segments: Segments = NO_SEGMENTS,
        read: Parked | None = None,
    ) -> Slot:
        """A slot that holds as much of `tokens` as is known, up to `most` or else bar the last.

        Only the owner's own conversations count as known.
        Needs an idle slot and room. `read` is one more conversation to choose from, fresh from the disk.
        """
        owner = generate.owner
        matches = self._matches(owner, tokens if most is None else tokens[: most + 1], segments, read)
        match = max(matches, key=lambda match: self._worth(match, owner, tokens))
        source, replaced = match.source, match.source.is_replaced_by(owner, tokens)
        kept = {at: state for at, state in source.checkpoints.items() if at <= match.length}
        if isinstance(source, Parked) and source is not read:
            self.host.remove(source)
            if not replaced:
                source.used_at = time.time_ns()
                self.host.add(source)

        if isinstance(source, Slot) and replaced and not source.reserved:
            slot = source
        else:
            slot = min(self._idle(), key=lambda slot: bool(slot.tokens))
            self._park(slot)
        slot.segments, slot.paused = segments, None
        found = self._load(slot, match)
        if not found:
            self._memory.clear(slot.id)
            if isinstance(source, Parked) and source is not read and replaced and self.limit < self.capacity:
                self.host.add(source)  # there may be room for it later
        slot.tokens, slot.checkpoints = (tokens[: match.length], kept) if found else ([], {})
        self.host.make_room(0)  # `kept` may have been forgotten meanwhile, and now counts again
        # Anything replaces a background conversation, so that it pushes no user's out of host RAM.
        length = 0 if generate.background else len(generate.prompt)
        slot.anchor = max(length - TAIL, (length + 1) // 2)
        slot.owner, slot.background, slot.on_disk = owner, generate.background, None
        self.reserve(slot, len(tokens))
        if self._takes_checkpoints and not generate.background:
            self._plan_checkpoints(slot, generate, branch=max(each.shared for each in matches))
            self._plan_last_lines(slot, generate, is_next_turn=replaced and bool(slot.tokens))
        return slot

    def worth_reading(
        self, saved: PrefixIndex[C], owner: str, tokens: list[int], most: int, segments: Segments
    ) -> C | None:
        """The conversation on disk that would serve `open` best, if it beats all that is in memory."""
        wanted = tokens[: most + 1]
        worths = {
            each: self._match(each, wanted, segments).length - len(each.tokens) // READ_SPEEDUP - TAIL
            for each in saved.candidates(owner, wanted)
            if len(each.tokens) <= self.room
        }
        best = max(worths, key=worths.__getitem__, default=None)
        known = (self._worth(match, owner, tokens)[0] for match in self._matches(owner, wanted, segments))
        return best if best and worths[best] > max(known) else None

    def resumes_at(self, source: Conversation, tokens: list[int]) -> int:
        """How many of `tokens` the source would spare a prompt that goes on from them."""
        return self._match(source, [*tokens, 0], NO_SEGMENTS).length

    def size(self, slot: Slot) -> int:
        return self._memory.size(slot.id, partial=False)

    def copy(self, source: Conversation) -> Parked:
        """A slot's conversation or a parked one, as it is now."""
        assert isinstance(source, Slot | Parked)
        state = self._memory.save(source.id, partial=False) if isinstance(source, Slot) else source.state
        return Parked(
            tokens=list(source.tokens),
            owner=source.owner,
            used_at=source.used_at,
            checkpoints=dict(source.checkpoints),
            anchor=source.anchor,
            background=source.background,
            paused=source.paused,
            on_disk=source.on_disk,
            state=state,
        )

    def reserve(self, slot: Slot, cells: int) -> None:
        """Evicts idle prefixes until the slot can grow to `cells`. Needs the room."""
        slot.reserved = cells
        self.keep_within(self.limit)

    def keep_within(self, limit: int) -> None:
        """Evicts idle prefixes until all fits in this many cells, or none is left."""
        self.limit = limit
        while sum(each.reserved or len(each.tokens) for each in self.slots) > limit:
            if not (idle := next((each for each in self._idle() if each.tokens), None)):
                break
            self._evict(idle)

    def age(self) -> None:
        """Notes a decode step. A conversation that sat through many leaves, if none is forgotten for it."""
        for slot in self._idle() if self._parks_idle else ():
            slot.idle_steps += 1
            is_due = slot.idle_steps % IDLE_STEPS == 0 and len(slot.tokens) >= LEAST_PARKED
            if is_due and self.host.used_bytes + self.size(slot) <= self.host.budget_bytes:
                if self._memory.prepare_to_save(slot.id):
                    self._evict(slot)
                else:
                    slot.idle_steps -= 1  # due again at the next step

    def advance(self, slot: Slot, tokens: list[int]) -> None:
        """Notes that `tokens` have been computed."""
        slot.tokens += tokens
        for stop in sorted(stop for stop in slot.stops if stop <= len(slot.tokens)):
            slot.stops.remove(stop)
            with self._rewind(slot.id, slot.segments.position(stop)) if self._rewind else nullcontext():
                self._checkpoint(slot, stop)

    def until_stop(self, slot: Slot, wanted: int) -> int:
        """How many of `wanted` more tokens one batch may add."""
        return slot.segments.run(len(slot.tokens), wanted if self._rewind else slot.until_stop(wanted))

    def before_batch(self, slot: Slot, count: int) -> None:
        """Notes that a batch is about to add `count` tokens."""
        length = len(slot.tokens)
        passed = {mark for mark in slot.marks if mark < length + count}
        slot.marks -= passed
        saves = length - max(slot.checkpoints, default=0)
        if passed and saves >= LAST_LINES and slot.segments.floor(length) == length:
            self._checkpoint(slot)

    def stages(self, slot: Slot, length: int) -> list[int]:
        """The tokens up to `length`, in the runs that may each be one batch."""
        ends = slot.segments.edges if self._rewind else slot.segments.edges | slot.stops
        stops = sorted(end for end in ends if len(slot.tokens) < end < length)
        return [end - start for start, end in pairwise([len(slot.tokens), *stops, length])]

    def take_back(self, slot: Slot) -> None:
        """Drops what was computed beyond the slot's tokens: the rejected part of a draft."""
        if not self._memory.cut(slot.id, slot.segments.position(len(slot.tokens))):
            raise RuntimeError("the model's state could not be rolled back after a draft")
        slot.reserved = len(slot.tokens)

    def expect_branch(self, slot: Slot, length: int) -> None:
        if self._takes_checkpoints and length > len(slot.tokens):
            slot.stops.add(slot.segments.ceiling(length))

    def release(self, slot: Slot, *, to_resume: bool = False) -> None:
        """The slot's tokens stay, as an idle prefix."""
        slot.reserved = slot.idle_steps = 0
        slot.used_at = time.time_ns()
        slot.stops.clear()
        slot.marks.clear()
        if to_resume:
            slot.anchor = len(slot.tokens)
        self.slots.remove(slot)
        self.slots.append(slot)

    def can_keep(self, leaving: list[Slot]) -> bool:
        """Whether host RAM would hold these beside the requests that are paused already."""
        slots = [each for each in self.slots if each.tokens and (each in leaving or each.paused is not None)]
        size = sum(self.size(each) + sum(map(len, each.checkpoints.values())) for each in slots)
        return self.host.paused_bytes + size <= self.host.budget_bytes

    def let_go(self, request_id: int) -> None:
        """What was kept for a paused request becomes a prefix like any other."""
        for each in (*self.slots, self.host.paused.pop(request_id, None)):
            if each and each.paused == request_id:
                each.paused = None

    def discard(self, slot: Slot) -> None:
        self._memory.clear(slot.id)
        slot.tokens, slot.checkpoints, slot.paused = [], {}, None

    @property
    def _takes_checkpoints(self) -> bool:
        return self._memory.needs_checkpoints and self.host.budget_bytes > 0

    def _idle(self) -> list[Slot]:
        return [slot for slot in self.slots if not slot.reserved]

    def _matches(
        self, owner: str, tokens: list[int], segments: Segments, read: Parked | None = None
    ) -> list[_Match]:
        """Another owner's slot shares nothing, whatever it holds."""
        parked = (*self.host.index.candidates(owner, tokens), read)
        # A parked conversation comes back whole before it is cut.
        sources = (*self.slots, *(each for each in parked if each and len(each.tokens) <= self.room))
        return [
            self._match(source, tokens, segments) if source.owner == owner else _Match(source, 0, 0, None)
            for source in sources
        ]

    def _match(self, source: Conversation, tokens: list[int], segments: Segments) -> _Match:
        shared = min(shared_length(source.tokens, tokens), len(tokens) - 1)  # the last one yields the logits
        shared = segments.floor(shared)
        if isinstance(source, Slot):
            can_cut = segments.position(shared) >= self._memory.shortest(source.id)
        else:
            can_cut = shared == len(source.tokens) or not self._memory.needs_checkpoints
        if can_cut:
            return _Match(source, shared, shared, None)
        length = max((length for length in source.checkpoints if length <= shared), default=0)
        return _Match(source, shared, length, source.checkpoints.get(length))

    @staticmethod
    def _worth(match: _Match, owner: str, tokens: list[int]) -> tuple[int, bool, bool]:
        source, length = match.source, len(match.source.tokens)
        cost = 1 + length // RESTORE_SPEEDUP if isinstance(source, Parked) and length >= LEAST_PARKED else 0
        in_place = isinstance(source, Slot) and not source.reserved and source.is_replaced_by(owner, tokens)
        return match.length - cost, in_place, isinstance(source, Slot)

    def _load(self, slot: Slot, match: _Match) -> bool:
        """Brings the slot's sequence to the match. False when there is nothing to bring, or it failed."""
        memory, source, checkpoint = self._memory, match.source, match.checkpoint
        if not match.length:
            return False
        end = slot.segments.position(match.length)
        if source is not slot:
            self.discard(slot)
        if isinstance(source, Parked):
            self.reserve(slot, len(source.tokens))
            if self.space:
                needs = MemoryRequest(len(source.tokens), self.limit, stages=(1,))  # a prompt follows
                self.keep_within(self.space.provide(needs).limit)
            if self.room < 0 or not memory.restore(slot.id, source.state, partial=False):
                return False
        elif isinstance(source, Slot) and source is not slot:
            memory.share(source.id, slot.id)
            if memory.needs_checkpoints and checkpoint is None:
                # A sliding window never frees cells that two sequences share, so this one gets its own.
                if not memory.cut(slot.id, end):
                    return False
                checkpoint = memory.save(slot.id, partial=True)
        if checkpoint is not None and not memory.restore(slot.id, checkpoint, partial=True):
            return False
        return memory.cut(slot.id, end)

    def _evict(self, slot: Slot) -> None:
        self._park(slot)
        self.discard(slot)

    def _park(self, slot: Slot) -> None:
        """Copies the slot's conversation to host RAM, where it fits."""
        size = self.size(slot)
        if not slot.tokens or size + self.host.paused_bytes > self.host.budget_bytes:
            return
        for replaced in list(self.host.index.continued_by(slot.owner, slot.tokens)):
            if replaced.paused is None:
                self.host.remove(replaced)
        self.host.make_room(size)
        self.host.add(self.copy(slot))

    def _plan_checkpoints(self, slot: Slot, generate: Generate, branch: int) -> None:
        """Where this request starts and branches, its first and last turns, and just short of its end."""
        last, end = len(slot.tokens), len(generate.prompt) - TAIL
        if last - max(slot.checkpoints, default=0) >= MIN_GAP and last < len(generate.prompt):
            self._checkpoint(slot)
        stops = {branch, *generate.turn_starts[:2], *generate.turn_starts[-2:]}
        for stop in sorted(map(slot.segments.floor, stops)):
            if last + MIN_GAP <= stop < end:
                slot.stops.add(last := stop)
        self.expect_branch(slot, end)

    def _plan_last_lines(self, slot: Slot, generate: Generate, is_next_turn: bool) -> None:
        """For each long message. Where a stop costs, all but a new conversation's last get a mark."""
        known, starts = len(slot.tokens), generate.turn_starts
        for start, end in pairwise([0, *starts, len(generate.prompt)]):
            is_tools_result = is_next_turn and start < known
            if end - max(start, known) >= LONG_MESSAGE and not is_tools_result:
                pays = not self._stops_cost or (not is_next_turn and starts and end >= starts[-1])
                if (length := slot.segments.floor(end - LAST_LINES)) > known:
                    (slot.stops if pays else slot.marks).add(length)

    def _checkpoint(self, slot: Slot, length: int | None = None) -> None:
        if self.host.make_room(self._memory.size(slot.id, partial=True)):
            slot.add_checkpoint(self._memory.save(slot.id, partial=True), length)
