"""What the scheduler asks of the device's memory before each batch."""

from typing import NamedTuple, Protocol


class MemoryRequest(NamedTuple):
    cells: int  # that are about to be added to the KV cache
    limit: int  # the most that it need hold in all
    sequences: tuple[int, ...] = ()  # that are running
    stages: tuple[int, ...] = ()  # of the prompts that are left: tokens that may share a batch, in turn
    largest: int = 0  # of the batches that prompts may go in


class BatchLimits(NamedTuple):
    limit: int  # the request's, or less where the KV cache could not grow
    chunk: int  # tokens in the largest batch; 0 where there is no memory to run one


class Space(Protocol):
    def provide(self, needs: MemoryRequest) -> BatchLimits: ...
