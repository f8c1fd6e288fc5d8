"""What the devices have free and what some sizes demand of them, for `divide`."""

import math
from functools import lru_cache

from expertd.engine.llama.slots import cache_shape
from expertd.engine.placement.allocation import Allocation, Target, Use, divide, together, whole_mib
from expertd.engine.placement.lending import Sizes
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.placement import Placement
from expertd.engine.protocol.routing import Layout
from expertd.engine.worker.memory.workspace import Workspace, each


class Budget:
    """In bytes, by device."""

    def __init__(
        self, workspaces: tuple[Workspace, ...], layout: Layout | None, placement: Placement
    ) -> None:
        self._workspaces, self._margin = workspaces, placement.margin_mib * MIB
        self._shape = cache_shape(layout)
        # Cutting a loan from the cache may cost a slot more than its size.
        self.splitting_cache = (self._shape.layer_mib + self._shape.one_token_mib) * MIB
        self._counts_on_cache = bool(placement.largest_chunk and layout)  # as placement did
        self._measured = lru_cache(maxsize=256)(self._measure)
        self._promised = [0.0 for _ in placement.devices]
        self._limits = [math.inf for _ in placement.devices]  # what is free beyond is another model's
        self.count()

    def held(self) -> list[Use]:
        """On each device."""
        return together(workspace.held() for workspace in self._workspaces)

    def count(self, *, is_lent: bool = False) -> None:
        """Looks at the devices again. During a loan only the scratch memory can be told.

        What was promised stays ours while it can be had: the margin is for what a driver spends after that.
        """
        self._held = self.held()
        if not is_lent:
            devices = zip(self._held, self._workspaces[0].free_bytes(), strict=True)
            self._ours = [sum(use) + free for use, free in devices]
        promises = map(min, self._promised, self._limits)
        self._free = [
            max(min(ours - self._margin, limit), promised if promised <= ours else 0)
            for ours, limit, promised in zip(self._ours, self._limits, promises, strict=True)
        ]

    def promise(self, sizes: Sizes, size_mib: int) -> None:
        """Of a cache that fits beside these sizes now."""
        whole = self._whole(sizes, size_mib, self._serves_prompts(size_mib * MIB))
        self._promised = list(map(max, self._promised, whole))
        self.count()

    def break_promise(self) -> None:
        """After a refusal."""
        self._promised = [0 for _ in self._promised]
        self.count()

    def limit(self, size_mib: int | None, least: Sizes, full: Sizes) -> float:
        """Keeps to what a cache of this size takes beside `full`. Returns its MiB beside `least`."""
        if size_mib is None:
            self._limits = [math.inf for _ in self._limits]
            return math.inf
        whole, parts = self._whole(full, size_mib, with_cache=False), self._shape.parts
        self._limits = [size if device in parts else math.inf for device, size in enumerate(whole)]
        return max(size_mib, whole_mib(self._divide(self._limits, least, math.inf, None).cache))

    def divide(self, sizes: Sizes, after: Sizes | None = None, *, size: float = math.inf) -> Allocation:
        """For a cache of `size` at most, once batches have run at the sizes `after` too."""
        return self._divide(self._free, sizes, size, after)

    def buffers(self, sizes: Sizes) -> list[int]:
        """What to set aside for the compute buffers, beside a cache."""
        return [use.grown_buffers for use in self._uses(sizes, self._counts_on_cache)]

    def scratch_fits(self, sizes: Sizes, size: float, tokens: float = math.inf) -> bool:
        """Whether what the backends have yet to take for such a batch is free. They abort where it is not."""
        part, wanted = min(1, tokens / sizes.chunk), self._uses(sizes, self._serves_prompts(size))
        devices = zip(wanted, self.held(), self._workspaces[0].free_bytes(), strict=True)
        return all(use.scratch * part - held.scratch <= free for use, held, free in devices)

    def _divide(self, free: list[float], sizes: Sizes, size: float, after: Sizes | None) -> Allocation:
        target = Target(size, self._shape.parts)
        found = divide(free, target, self._demand(sizes, self._serves_prompts(size), after))
        if self._serves_prompts(found.cache):
            return found
        return divide(free, target, self._demand(sizes, False, after))

    def _serves_prompts(self, size: float) -> bool:
        """Otherwise a prompt's batches copy the experts into the compute buffers."""
        return self._counts_on_cache and size >= self._shape.prompts_mib * MIB

    def _whole(self, sizes: Sizes, size_mib: int, with_cache: bool) -> list[float]:
        demand = self._demand(sizes, with_cache, None)
        return [size + size_mib * MIB * self._shape.parts.get(at, 0) for at, size in enumerate(demand)]

    def _demand(self, sizes: Sizes, with_cache: bool, after: Sizes | None) -> list[int]:
        """The scratch memory is at least what earlier batches have left."""
        uses = zip(
            self._uses(sizes, with_cache), self._uses(after or sizes, with_cache), self._held, strict=True
        )
        return [
            use._replace(weights=held.weights, scratch=max(use.scratch, earlier.scratch, held.scratch)).demand
            - self._left_to_margin(use)
            for use, earlier, held in uses
        ]

    def _left_to_margin(self, use: Use) -> int:
        """Of the room for growth. A pipelined chunk's buffer is large, seldom grows, and soon goes back."""
        return min((use.grown_buffers - use.buffers) // 2, self._margin // 4) if use.lookahead else 0

    def _uses(self, sizes: Sizes, with_cache: bool) -> list[Use]:
        return self._measured(sizes, with_cache) if self._held else []

    def _measure(self, sizes: Sizes, with_cache: bool) -> list[Use]:
        (model, _), *drafts = each(self._workspaces, sizes)
        return together(
            [model.measure(sizes, with_cache), *(draft.measure(its, False) for draft, its in drafts)]
        )
