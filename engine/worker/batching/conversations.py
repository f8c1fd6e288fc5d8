"""What is remembered of a conversation."""

import ctypes
from dataclasses import dataclass, field

from expertd.engine.worker.batching.segments import NO_SEGMENTS, Segments

MAX_CHECKPOINTS = 8  # for one conversation

State = bytearray  # never changed once saved, so conversations that branched from one another share it

# `State(size)` would fill gigabytes with zeros while it holds the GIL, and so stop the steps.
unfilled = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)


def shared_length(a: list[int], b: list[int]) -> int:
    """The length of the common prefix. Bisects, so that the comparing is done in C."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


@dataclass(eq=False, kw_only=True)
class Conversation:
    tokens: list[int] = field(default_factory=list)  # those whose state has been computed
    owner: str = ""  # as in `Generate`
    used_at: int = 0  # time.time_ns() when its last request ended
    # By length: the part of the state that cannot be rewound.
    checkpoints: dict[int, State] = field(default_factory=dict)
    # Whatever shares this many tokens is a later turn and replaces it. Whatever shares fewer is a branch.
    anchor: int = 0
    background: bool = False  # a tuning job's
    paused: int | None = None  # the id of the request that will go on from it
    on_disk: int | None = None  # how many of its tokens a file would bring back; None until that is looked up

    @property
    def stem(self) -> list[int]:
        return self.tokens[: self.anchor]

    def is_replaced_by(self, owner: str, tokens: list[int]) -> bool:
        stem = self.stem
        return not stem or (owner == self.owner and stem == tokens[: len(stem)])

    def add_checkpoint(self, state: State, length: int | None = None) -> None:
        """By default at the current length. One too many costs the one that saves the least prefill."""
        self.checkpoints[length or len(self.tokens)] = state
        if len(self.checkpoints) > MAX_CHECKPOINTS:
            lengths = sorted(self.checkpoints)
            gaps = {length: length - below for below, length in zip([0, *lengths], lengths, strict=False)}
            # One of the first two usually ends the system prompt, and the next turn starts from the last.
            del self.checkpoints[min(lengths[2:-1], key=gaps.__getitem__)]


@dataclass(eq=False, kw_only=True)
class Slot(Conversation):
    """A sequence of the KV pool."""

    id: int
    reserved: int = 0  # cells promised to the request that runs here; 0 when idle
    stops: set[int] = field(default_factory=set)  # lengths at which to take a checkpoint
    marks: set[int] = field(default_factory=set)  # each gets one where the last batch before it ends
    idle_steps: int = 0  # that others have decoded since its request ended
    segments: Segments = NO_SEGMENTS  # of the request that runs here

    def until_stop(self, wanted: int) -> int:
        """How many of `wanted` more tokens one batch may add."""
        return min([wanted, *(stop - len(self.tokens) for stop in self.stops)])


@dataclass(eq=False, kw_only=True)
class Parked(Conversation):
    """A conversation that left the pool."""

    state: State
