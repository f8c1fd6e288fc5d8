"""For `expertd list`: whether a model's weights fit this machine, once nothing else runs on it."""

from dataclasses import dataclass

from expertd.engine.protocol.config import GIB, EngineConfig
from expertd.engine.system.host import total_ram

RESERVE = 2 * GIB  # of the RAM and of each card: for a short context, the buffers and the system


@dataclass(frozen=True)
class Capacity:
    """In bytes."""

    ram: int
    cards: tuple[int, ...]

    def shortfall(self, size: int) -> int:
        return max(0, size - self._for_weights(self.ram, *self.cards))

    def verdict(self, size: int) -> str:
        if short := self.shortfall(size):
            gib, part = max(short / GIB, 0.1), max(short / size, 0.01)
            return f"no, {gib:.1f} GiB short: {part:.0%} is read from disk"
        if size <= self._for_weights(*self.cards):
            return "yes, on the GPU"
        return "yes, on the GPU and in RAM" if self.cards else "yes, in RAM"

    @staticmethod
    def _for_weights(*memories: int) -> int:
        return sum(max(0, each - RESERVE) for each in memories)


def find_capacity(device: str) -> Capacity:
    from expertd.engine.worker.loading import devices  # loads llama.cpp

    machine = devices.find_machine(EngineConfig((), device))
    return Capacity(total_ram(), tuple(each.total for each in machine.devices))
