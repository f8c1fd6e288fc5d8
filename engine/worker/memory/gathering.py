"""Keeps idle conversations out of the attention of running ones, where it would read them too."""

from expertd.engine.protocol.placement import GRAIN
from expertd.engine.worker.batching.space import MemoryRequest
from expertd.engine.worker.memory.workspace import Workspace

SPARE_CELLS = 1024  # left free behind the running sequences, for their replies
TOLERATED = 1 / 8  # of their own cells: what they may attend to in vain


class Gathering:
    def __init__(self, workspaces: tuple[Workspace, ...]) -> None:
        self._workspaces = [each for each in workspaces if each.movable and each.attends_to_all]
        self._sequences: tuple[int, ...] = ()
        self._steps = 0  # since the last look
        for workspace in self._workspaces:
            workspace.narrow_attention()

    def follow(self, needs: MemoryRequest) -> None:
        """Looks when something other than a few more tokens has changed."""
        self._steps += 1
        if not needs.stages and needs.sequences == self._sequences and self._steps < GRAIN:
            return
        self._sequences, self._steps = needs.sequences, 0
        for workspace in self._workspaces if needs.sequences else ():
            own, attended = workspace.extent(needs.sequences, needs.cells)
            if attended - own > max(GRAIN, own * TOLERATED):
                workspace.gather(needs.sequences, needs.cells + SPARE_CELLS)
