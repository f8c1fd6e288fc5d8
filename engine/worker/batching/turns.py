"""How senders share the slots and the steps. Its time is the sum of the steps' seconds, so it reads no clock.

Slots go to whoever then holds the fewest. Steps go by start-time fair queueing: the next belongs to whoever
has used the least time, and a newcomer counts as having used what the last step's sender had before it. One
that asks for much is passed over for a while, so that a short exchange beside a flood runs as if alone.
"""

from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from expertd.engine.protocol.senders import Sender
from expertd.engine.worker.batching.requests import Request

TURN_SECONDS = 10.0  # where senders do not fit together. A change copies a KV cache to RAM and one back.


@dataclass
class _Line:
    since: float  # when it last had a slot, or arrived
    keeps_until: float = 0.0  # its last slot
    passed_seconds: float = 0.0  # passed over or without a slot, less the seconds that it has had since
    waiting: list[Request] = field(default_factory=list)  # both by rank
    running: list[Request] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)


class Turns:
    def __init__(self) -> None:
        self._lines: dict[Sender, _Line] = {}  # of those that have a request
        self._used: dict[Sender, float] = {}  # priced seconds. They outlast a line, or leaving would pay.
        self._leader, self._level = Sender(), 0.0  # the last step's, and what it had used before
        self._now = 0.0
        self.passed: set[Sender] = set()  # in this step. Their streams still join it.

    @property
    def queues(self) -> dict[Sender, list[Request]]:
        """Not copies."""
        return {sender: line.waiting for sender, line in self._lines.items() if line.waiting}

    def add(self, request: Request) -> None:
        line = self._lines.setdefault(request.sender, _Line(self._now))
        insort(line.waiting, request, key=attrgetter("rank"))

    def start(self, request: Request) -> None:
        """A sender that had no slot keeps one for as long as it waited, so that none can be crowded out."""
        line = self._lines[sender := request.sender]
        if not line.running:
            self._used[sender] = max(self._used.get(sender, 0), self._level)
            waited = min(self._waited(sender), TURN_SECONDS)
            line.keeps_until = max(line.keeps_until, self._now + waited)
            line.passed_seconds = min(line.passed_seconds + waited, TURN_SECONDS)
        line.waiting.remove(request)
        insort(line.running, request, key=attrgetter("rank"))

    def pause(self, request: Request) -> None:
        self.add(request)
        self.remove(request)

    def remove(self, request: Request) -> None:
        line = self._lines[request.sender]
        if request in line.running:
            line.running.remove(request)
            line.since = self._now
        else:
            line.waiting.remove(request)
        if not line:
            del self._lines[request.sender]

    def place(self, sender: Sender) -> tuple[bool, float, float]:
        """In the queue for a slot. The lowest is first."""
        return not self.is_overdue(sender), self._held(sender) + sender.price, self._lines[sender].since

    def is_overdue(self, sender: Sender) -> bool:
        return self._waited(sender) >= TURN_SECONDS

    def surplus(self, sender: Sender) -> list[Request]:
        """Others' running requests that one of this sender's may pause, in that order."""
        held, found = self._held(sender), []
        for other, line in self._lines.items():
            has_claim = not held and (self.is_overdue(sender) or self._asks_less(sender, other))
            for kept, request in enumerate(line.running if other != sender else ()):
                evens_out = kept * other.price >= held + sender.price
                if evens_out or (has_claim and (kept or self._now >= line.keeps_until)):
                    found.append((kept * other.price, request.rank, request))
        return [request for *_, request in sorted(found, reverse=True)]

    def first_to_leave(self, running: Iterable[Request]) -> Request:
        """The one that gives way when the pool is full."""

        def excess(request: Request) -> tuple[object, ...]:
            line = self._lines[request.sender]
            is_free = len(line.running) > 1 or self._now >= line.keeps_until
            return request.generate.background, is_free, self._held(request.sender), len(line), request.rank

        return max(running, key=excess)

    def lead(self, ready: Iterable[Request]) -> Sender:
        """Gives the next step to the sender of one of these. Of equals, the first has it."""
        if len(self._lines) == 1:
            (self._leader,), self.passed = self._lines, set()
            self._level = self._used[self._leader]
            return self._leader
        senders = dict.fromkeys(request.sender for request in ready)
        patient = (sender for sender in senders if self._lines[sender].passed_seconds < TURN_SECONDS)
        self.passed = {sender for sender in patient if any(self._asks_less(each, sender) for each in senders)}
        self._leader = min((each for each in senders if each not in self.passed), key=self._used.__getitem__)
        self._level = self._used[self._leader]
        for sender in self.passed:
            self._used[sender] = max(self._used[sender], self._level)
        return self._leader

    def charge(self, served: Iterable[Request], seconds: float) -> None:
        """Others' streams join a step for free. So nobody is ever more than one step ahead."""
        self._now += seconds
        for sender in self.passed:
            self._lines[sender].passed_seconds += seconds
        if len(self._lines) == 1 or any(request.sender == self._leader for request in served):
            line = self._lines[self._leader]
            line.passed_seconds = max(line.passed_seconds - seconds, 0)
            self._used[self._leader] += seconds * self._leader.price

    def _held(self, sender: Sender) -> float:
        return len(self._lines[sender].running) * sender.price

    def _waited(self, sender: Sender) -> float:
        line = self._lines[sender]
        return 0 if line.running else (self._now - line.since) / sender.price

    def _asks_less(self, sender: Sender, other: Sender) -> bool:
        """It has a better tier, or the same and at most half as many requests."""
        return (sender.tier, 2 * len(self._lines[sender])) <= (other.tier, len(self._lines[other]))
