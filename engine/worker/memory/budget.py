"""How much the cache can have beside a KV cache and compute buffers of some sizes."""

import math
from collections.abc import Iterator
from functools import lru_cache

from expertd.engine.placement.lending import Sizes
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.routing import Group
from expertd.engine.worker.cache.live import ExpertCache
from expertd.engine.worker.memory.workspace import Use, Workspace

BUFFER_GROWTH = 0.25  # a smaller graph can pack worse than the one reserved for; needs.cpp counts the same


class Budget:
    """In bytes, by device. The first workspace is the model's. Any other is a draft's, whose chunk stays."""

    def __init__(self, workspaces: tuple[Workspace, ...], cache: ExpertCache, margin: int) -> None:
        self._workspaces, self._cache, self._margin = workspaces, cache, margin
        groups, n_used = (cache.layout.groups, cache.layout.n_used) if cache.layout else ((), 0)
        self._parts = {group.device: group.split / group.split_sum for group in groups if group.split}
        # A smaller cache serves no prompt, whose batches then copy the experts into the compute buffers.
        self._serves_from = max((_whole_layer(group, n_used) for group in groups if group.split), default=1)
        self._totals: list[float] = []  # for the cache, the KV cache, the buffers and the scratch memory
        self._ceilings: dict[int, float] = {}  # of the totals: what is free beyond is another model's
        self._scratch = [use.scratch for use in self.held()]  # as of the last count
        self._measured = lru_cache(maxsize=256)(self._measure)

    def each(self, sizes: Sizes) -> Iterator[tuple[Workspace, Sizes]]:
        model, *drafts = self._workspaces
        yield model, sizes
        yield from ((draft, Sizes(sizes.cells, draft.first_chunk)) for draft in drafts)

    def held(self) -> list[Use]:
        """On each device, then on the host."""
        model, *drafts = self._workspaces
        uses = [model.held()]
        for draft in drafts:
            shared = draft.model == model.model  # a head in the model's own file
            uses.append([use._replace(weights=0) if shared else use for use in draft.held()])
        return _added(uses)

    def measure(self, sizes: Sizes, *, with_cache: bool = True) -> list[Use]:
        """The scratch memory is at least what earlier batches have left."""
        uses = zip(self._afresh(sizes, with_cache), self._scratch, strict=True)
        return [use._replace(scratch=max(use.scratch, taken)) for use, taken in uses]

    def count(self, sizes: Sizes, cache: float) -> None:
        """Looks at the devices again, where these sizes and this much cache are in force.

        What they were promised stays ours, since a driver spends part of the margin after loading.
        """
        self.count_free()
        for device, need in enumerate(_needs(self.measure(sizes))):
            self._totals[device] = max(self._totals[device], need + cache * self._parts.get(device, 0))
        self._keep_to_limit()

    def count_free(self) -> None:
        """Only what leaves the margin free."""
        held = self.held()
        self._scratch = [use.scratch for use in held]
        self._totals = [
            use.movable + use.scratch + use.cache + free - self._margin
            for use, free in zip(held, self._workspaces[0].free_bytes(), strict=False)
        ]
        self._keep_to_limit()

    def limit(self, cache: float, full: Sizes, least: Sizes) -> float:
        """Keeps the totals to this much cache beside `full`. Returns the room that leaves beside `least`."""
        needs = _needs(self._afresh(full, with_cache=False))
        self._ceilings = {device: needs[device] + cache * part for device, part in self._parts.items()}
        self._totals = [self._ceilings.get(device, math.inf) for device in range(len(needs))]
        room = self.room(least)
        self.count_free()
        return room

    def unlimit(self) -> None:
        self._ceilings = {}

    def room(self, sizes: Sizes) -> float:
        """The largest cache of which every device can hold its part. Below 0 where the sizes do not fit."""
        room = self._room_beside(self.measure(sizes))
        return room if room >= self._serves_from else self._room_beside(self.measure(sizes, with_cache=False))

    def lent(self, sizes: Sizes, least: Sizes) -> float:
        """The size of cache that going back from `sizes` to `least` would make free."""
        now, then = self.measure(sizes), self.measure(least)
        return min((now[at].movable - then[at].movable) / part for at, part in self._parts.items())

    def not_returned(self, sizes: Sizes, least: Sizes) -> float:
        """The size of cache that going back would not make free, since the scratch memory has grown."""
        now, then = self.measure(sizes), self.measure(least)
        growths = ((now[at].scratch - then[at].scratch) / part for at, part in self._parts.items())
        return max(growths, default=0)

    def scratch_fits(self, sizes: Sizes, tokens: float = math.inf) -> bool:
        """Whether what the backends have yet to take for such a batch is free. They abort where it is not."""
        part = min(1, tokens / sizes.chunk)
        devices = zip(self.measure(sizes), self.held(), self._workspaces[0].free_bytes(), strict=False)
        return all(wanted.scratch * part - held.scratch <= free for wanted, held, free in devices)

    def _afresh(self, sizes: Sizes, with_cache: bool) -> list[Use]:
        with_cache &= self._cache.settings.held_mib * MIB >= self._serves_from
        uses = self._measured(sizes._replace(lookahead=False), with_cache)
        return uses if sizes.lookahead else [use._replace(lookahead=0) for use in uses]

    def _keep_to_limit(self) -> None:
        for device, ceiling in self._ceilings.items():
            self._totals[device] = min(self._totals[device], ceiling)

    def _room_beside(self, uses: list[Use]) -> float:
        room = math.inf
        for device, need in enumerate(_needs(uses)):
            left = self._totals[device] - need
            if (part := self._parts.get(device)) or left < 0:
                room = min(room, left / (part or 1))
        return room

    def _measure(self, sizes: Sizes, with_cache: bool) -> list[Use]:
        return _added([workspace.measure(its, with_cache) for workspace, its in self.each(sizes)])


def _whole_layer(group: Group, n_used: int) -> float:
    """The size of cache that gives the group a slot for each expert of a layer, beside its spare ones."""
    part = group.split / group.split_sum * group.host_bytes / group.device_host_bytes
    return (group.n_expert + n_used + 1) * group.expert_bytes / part


def _needs(uses: list[Use]) -> list[float]:
    return [use.movable + use.scratch + use.buffers * BUFFER_GROWTH for use in uses[:-1]]


def _added(uses: list[list[Use]]) -> list[Use]:
    return [Use(*map(sum, zip(*place, strict=True))) for place in zip(*uses, strict=True)]
