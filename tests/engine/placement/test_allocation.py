import math

from expertd.engine.placement.allocation import Target, Use, divide, whole_mib
from expertd.engine.protocol.config import MIB

PARTS = {0: 0.75, 1: 0.25}


def test_the_device_with_the_least_room_for_its_part_limits_the_cache():
    assert divide([100, 100], Target(math.inf, PARTS), [40, 90]) == (40, 40)
    assert divide([100, 100], Target(math.inf, PARTS), [70, 10]) == (40, 40)


def test_a_cache_takes_no_more_than_is_wanted():
    assert divide([100, 100], Target(20, PARTS), [40, 90]) == (20, 40)


def test_a_demand_that_a_device_without_cache_cannot_meet_leaves_no_room():
    assert divide([100, 100], Target(20, {0: 1}), [40, 110]) == (0, -10)


def test_the_buffers_get_room_to_grow_and_the_cache_is_no_demand():
    assert Use(weights=1, kv=2, buffers=100, cache=1000, lookahead=4, scratch=8).demand == 140


def test_a_size_comes_back_whole_from_a_devices_part():
    sizes = range(1, 3000)
    assert [whole_mib(divide([n * MIB * 0.7], Target(math.inf, {0: 0.7}), [0]).cache) for n in sizes] == [
        *sizes
    ]
