"""How the cache would divide a size into slots, asked of its own code with no model loaded."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from expertd.engine.llama import bridge
from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.placement import CacheShape
from expertd.engine.protocol.routing import Group, Layout

_FEWEST_SLOTS = CacheSettings(0, 0.5)  # for a size: with a share, classlru sets some aside


def count_slots(layout: Layout, settings: CacheSettings) -> list[int]:
    """The slots that each group would get."""
    return list(bridge.call("cache_slots", layout=layout, settings=settings))


def smallest_mib(layout: Layout, settings: CacheSettings) -> int:
    """The smallest size at which some layers are cached, under this policy."""
    return _smallest_mib(layout, CacheSettings(0, float(settings.has_cpu_part), settings.policy))


@cache
def cache_shape(layout: Layout | None) -> CacheShape:
    if not layout:
        return CacheShape()

    def mib_for(wanted: Callable[[Group], int]) -> int:
        def is_enough(slots: list[int]) -> bool:
            return all(n >= wanted(each) for n, each in zip(slots, layout.groups, strict=True) if each.split)

        return _first_mib(layout, _FEWEST_SLOTS, is_enough)

    def unless_head(group: Group, slots: int) -> int:
        """A head whose experts are of their own type has few slots, and runs on the CPU with too few."""
        return 0 if group.layers[0] in layout.head_layers else slots

    layer_mib = mib_for(lambda group: unless_head(group, group.n_expert))
    return CacheShape(
        parts={group.device: group.split / group.split_sum for group in layout.groups if group.split},
        one_token_mib=max(
            mib_for(lambda group: unless_head(group, layout.n_used)), smallest_mib(layout, _FEWEST_SLOTS)
        ),
        prompts_mib=2 * layer_mib,
        complete_mib=mib_for(lambda group: group.n_expert * len(group.layers)),
        layer_mib=layer_mib,
    )


@cache
def _smallest_mib(layout: Layout, settings: CacheSettings) -> int:
    return _first_mib(layout, settings, any)


def _first_mib(layout: Layout, settings: CacheSettings, is_enough: Callable[[list[int]], bool]) -> int:
    def will_do(size_mib: int) -> bool:
        return is_enough(count_slots(layout, replace(settings, size_mib=size_mib)))

    return bisect_left(range(1 << 24), True, key=will_do)
