"""Generated routing for Qwen3.8-Flash-Next, of which there is no trace: only two published hit curves."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.models.shapes import Shape
from bench.turns.timing_mode import trace_of

TOKENS = 2048
# In the traces of gpt-oss-120b and Kimi Linear, what two tokens have in common fades about this fast.
HALF_LIFE = 8  # tokens


@dataclass(frozen=True)
class HitCurve:
    """An expert's score is its lasting popularity, plus a drifting one, plus noise with a spread of 1."""

    source: str  # on GitHub
    published: tuple[tuple[float, float], ...]  # the part of the experts in a warm LRU, and its hit rate
    lasting: float  # this spread and the next are fitted to those rates
    drifting: float

    def choose(self, shape: Shape, tokens: int = TOKENS) -> NDArray[np.intp]:
        """Experts by token, layer and rank."""
        rng, size = np.random.default_rng(0), (shape.layers + shape.mtp_heads, shape.experts)
        lasting, drifting, kept = rng.normal(size=size), rng.normal(size=size), 0.5 ** (1 / HALF_LIFE)
        chosen = []
        for _ in range(tokens):
            drifting = kept * drifting + np.sqrt(1 - kept**2) * rng.normal(size=size)
            scores = self.lasting * lasting + self.drifting * drifting + rng.normal(size=size)
            chosen.append(np.argsort(-scores)[:, : shape.experts_used])
        return np.array(chosen)

    def trace(self, shape: Shape) -> Path:
        return trace_of(self.choose(shape), shape.experts)


HIT_CURVES = {
    "steep": HitCurve("davetha/r9700-lru-expert-cache", ((0.13, 0.58), (0.26, 0.82)), 0.9, 0.15),
    "flat": HitCurve("kekzl/imp, issue 2061", ((0.18, 0.44), (0.36, 0.62)), 0.35, 0.63),
}
