"""The one budget: what each model takes, who must leave for another, and how large the caches may be."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from expertd.engine.client.process import measure_footprint
from expertd.engine.placement.planner import DEFAULT_CACHE_RAM_MIB
from expertd.engine.placement.sharing import cache_limits, fit_together, spare_ram
from expertd.engine.protocol.config import MIB, UNLIMITED_MIB
from expertd.engine.protocol.placement import Footprint
from expertd.engine.system.files import write_whole
from expertd.server.router.entry import Entry
from expertd.server.served_model import ServedModel

CONVERSATIONS_TAKE = 0.25  # of the spare RAM, where --cache-ram is not set: later models need some too


class SharedMemory:
    """One call at a time."""

    def __init__(self, most_models: int) -> None:
        self._most_models = most_models
        self._claims: dict[Entry, Footprint] = {}  # of the models that are loaded or loading
        self._emulated: tempfile.TemporaryDirectory[str] | None = None

    async def measure(self, entry: Entry, model: ServedModel) -> None:
        """Raises UserError. What is free is looked at again whenever no model is loaded."""
        model.engine.config = config = replace(model.engine.config, shares_memory=True)
        free = {place: size for claim in self._claims.values() for place, size in claim.free.items()}
        known = entry.footprint
        if not known or any(free.get(place) != size for place, size in known.free.items()):
            entry.footprint = await measure_footprint(config, free)

    def must_leave(self, entry: Entry) -> list[Entry]:
        """The models that are in use stay if they can, and then those that were used last."""
        assert entry.footprint
        staying, leaving = [_with_patch(entry.footprint, entry)], []
        for other in sorted(
            self._claims, key=lambda each: (not each.is_open, each.idle.is_set(), -each.used_at)
        ):
            together = [*staying, self._claim(other)]
            if fit_together(together) and not 0 < self._most_models < len(together):
                staying = together
            else:
                leaving.append(other)
        return leaving

    async def enter(self, entry: Entry) -> None:
        """Makes the room for its model, and has that load into no more than its part."""
        assert entry.model and entry.footprint
        engine, claim = entry.model.engine, entry.footprint
        cache_ram = engine.config.cache_ram
        if cache_ram in (None, UNLIMITED_MIB):
            spare_mib = max(0, spare_ram([*self._claims.values(), claim])) // MIB
            most_mib = DEFAULT_CACHE_RAM_MIB if cache_ram is None else spare_mib
            cache_ram = min(int(CONVERSATIONS_TAKE * spare_mib), most_mib)
            claim = replace(claim, ram=claim.ram + cache_ram * MIB)
        emulation = replace(engine.config.emulation, taken_file=self._taken_file(entry))
        engine.config = replace(
            engine.config, promised_ctx=claim.n_ctx, cache_ram=cache_ram, emulation=emulation
        )
        engine.cache_owner.automatic_mib = claim.cache_mib or None
        self._claims[entry] = claim
        await self.divide()

    def leave(self, entry: Entry) -> None:
        """Once its engine has ended. The caches grow at the next `divide`."""
        self._claims.pop(entry, None)

    async def divide(self) -> None:
        """What shrinks goes before what grows."""
        entries = list(self._claims)
        limits = zip(entries, cache_limits([self._claim(entry) for entry in entries]), strict=True)
        changes = [(entry.model.engine.cache_owner, mib) for entry, mib in limits if entry.model]
        changes.sort(key=lambda each: each[1] is None or each[1] > (each[0].limit_mib or UNLIMITED_MIB))
        for owner, mib in changes:
            self._tell_emulated_cards(entries)
            await owner.limit(mib)
        self._tell_emulated_cards(entries)

    def close(self) -> None:
        if self._emulated:
            self._emulated.cleanup()

    def _claim(self, entry: Entry) -> Footprint:
        return _with_patch(self._claims[entry], entry)

    def _tell_emulated_cards(self, entries: Sequence[Entry]) -> None:
        """Each process emulates the card by itself, so it must be told what the others hold."""
        held = {
            entry: entry.model.engine.vram.total / len(devices)
            for entry in entries
            if entry.model and (devices := [d for d in self._claims[entry].fixed if d.startswith("Emulated")])
        }
        for entry, own in held.items():
            write_whole(self._taken_file(entry), b"%d" % (int(sum(held.values()) - own) // MIB))

    def _taken_file(self, entry: Entry) -> Path:
        self._emulated = self._emulated or tempfile.TemporaryDirectory(prefix="expertd-")
        return Path(self._emulated.name, str(id(entry)))


def _with_patch(claim: Footprint, entry: Entry) -> Footprint:
    """A size that the operator has set is kept, as a flag's is, at the model's next load too."""
    engine = entry.model.engine if entry.model else None
    wanted = engine.cache_owner.target if engine else entry.wanted
    if not wanted or "size_mib" not in wanted.patched:
        return claim
    mib = wanted.choices["size_mib"].value
    if engine and engine.loaded:
        mib = engine.cache_owner.settled.size_mib
    return replace(claim, least_mib=max(claim.least_mib, mib - claim.lent_mib))
