"""The host RAM that holds conversations outside the KV pool."""

from collections import Counter, OrderedDict

from expertd.engine.worker.batching.conversations import Parked, Slot, State
from expertd.engine.worker.batching.prefix_index import PrefixIndex


class HostRam:
    """One budget for parked conversations and for every checkpoint, the slots' included."""

    def __init__(self, budget_bytes: int, slots: list[Slot]) -> None:
        self.budget_bytes = budget_bytes
        self.parked = OrderedDict[Parked, None]()  # least recently used first, like the slots
        self.paused: dict[int, Parked] = {}  # by request id. Nothing pushes these out.
        self.index = PrefixIndex[Parked]()
        self._slots = slots
        self._holders = Counter[int]()  # by a state's id: the parked conversations that share it
        self._parked_bytes = 0
        self._watchers: list[dict[Parked, None]] = []

    @property
    def used_bytes(self) -> int:
        sizes = {id(state): len(state) for slot in self._slots for state in slot.checkpoints.values()}
        return self._parked_bytes + sum(size for key, size in sizes.items() if key not in self._holders)

    @property
    def paused_bytes(self) -> int:
        return sum(
            {id(state): len(state) for each in self.paused.values() for state in _states(each)}.values()
        )

    def add(self, parked: Parked) -> None:
        if parked.paused is not None:
            self.paused[parked.paused] = parked
        self.index.add(parked)
        for each in (self.parked, *self._watchers):
            each[parked] = None
        for state in _states(parked):
            self._parked_bytes += 0 if id(state) in self._holders else len(state)
            self._holders[id(state)] += 1

    def remove(self, parked: Parked) -> None:
        if parked.paused is not None:
            del self.paused[parked.paused]
        self.index.remove(parked)
        for each in (self.parked, *self._watchers):
            each.pop(parked, None)
        for state in _states(parked):
            self._holders[id(state)] -= 1
            if not self._holders[id(state)]:
                del self._holders[id(state)]
                self._parked_bytes -= len(state)

    def watch(self) -> dict[Parked, None]:
        """A copy of `parked` that is kept up to date. The caller takes out those that it is done with."""
        self._watchers.append(dict(self.parked))
        return self._watchers[-1]

    def make_room(self, size: int) -> bool:
        """Forgets the oldest conversations, then checkpoints. False if even that would not be enough."""
        if size + self.paused_bytes > self.budget_bytes:
            return False
        while self.used_bytes + size > self.budget_bytes:
            if oldest := next((each for each in self.parked if each.paused is None), None):
                self.remove(oldest)
            else:
                checkpoints = next(slot.checkpoints for slot in self._slots if slot.checkpoints)
                del checkpoints[min(checkpoints)]
        return True


def _states(parked: Parked) -> list[State]:
    return [parked.state, *parked.checkpoints.values()]
