from collections import OrderedDict
from dataclasses import replace

import pytest

from bench.models.shapes import SHAPES
from bench.turns.hit_curves import HIT_CURVES


def warm_lru_hit_rate(chosen, slots):
    held, hits = OrderedDict(), []
    for token in chosen.tolist():
        for key in ((layer, expert) for layer, experts in enumerate(token) for expert in experts):
            hits.append(held.pop(key, False))
            held[key] = True
            if len(held) > slots:
                held.popitem(last=False)
    return sum(warm := hits[len(hits) // 4 :]) / len(warm)


@pytest.mark.parametrize("curve", HIT_CURVES.values(), ids=HIT_CURVES)
def test_generated_routing_has_the_published_hit_rates(curve):
    shape = replace(SHAPES["qwen3.8-flash-next"], layers=16, mtp_heads=0)
    chosen = curve.choose(shape, 400)
    found = {part: warm_lru_hit_rate(chosen, part * 16 * shape.experts) for part, _ in curve.published}
    assert found == pytest.approx(dict(curve.published), abs=0.015)
