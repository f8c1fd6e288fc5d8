"""An emulated card that takes scratch memory after loading, and that another program uses too."""

import asyncio
from typing import ClassVar

from expertd.engine.client.sleep import Sleep
from tests.engine.engines import running

MARGIN_MIB, SCRATCH_MIB = 4, 2
ON_CARD = {"device": "emulated", "cpu_moe": True, "fit_target": MARGIN_MIB, "ubatch_size": 64}


class Card:
    _empty_rooms: ClassVar = {}  # by model: measuring takes an engine's start

    def __init__(self, model, folder, monkeypatch):
        self.model, self._taken, self._empty_room = model, folder / "taken-mib", None
        self._taken.unlink(missing_ok=True)
        monkeypatch.setenv("EXPERTD_EMULATED_SCRATCH_MIB", str(SCRATCH_MIB))
        monkeypatch.setenv("EXPERTD_EMULATED_TAKEN_FILE", str(self._taken))
        # An idle engine sleeps when the test says so.
        seconds_left = property(lambda sleep: 0 if getattr(sleep, "due", False) else 0.01)
        monkeypatch.setattr(Sleep, "seconds_left", seconds_left)

    async def measure(self):
        if self.model not in self._empty_rooms:
            async with running(self.model, **ON_CARD, moe_cache_cpu_share=0) as engine:
                self._empty_rooms[self.model] = engine.placement.cache_room_mib
        self.room = self._empty_room = self._empty_rooms[self.model]

    async def leave_room(self, mib):
        """The other program takes all but what a cache of this size needs."""
        self._taken.with_suffix(".new").write_text(str(self._empty_room - mib))
        self._taken.with_suffix(".new").replace(self._taken)
        self.room = mib


async def eventually(condition):
    async with asyncio.timeout(120):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def fall_asleep(engine):
    engine.sleep.due = True
    await eventually(lambda: engine.pid is None)
    engine.sleep.due = False
