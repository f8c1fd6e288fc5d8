"""Finds looping output from its routing alone. A loop hits any cache, so it would flatter every setting."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from expertd.engine.protocol.routing import LOOKUP, Layout, Step

LAYERS = 6  # enough to tell, spread over the model
MAX_PERIOD = 96  # tokens
RUN = 32  # tokens
THRESHOLD = 0.62  # of the way from chance to choosing the very same experts

_HEAD = LOOKUP.size // 2  # in ids


def find_loops(layout: Layout, steps: Sequence[Step]) -> NDArray[np.bool_]:
    """For each step, whether one of its streams is repeating itself."""
    n_layers = sum(len(group.layers) for group in layout.groups) - len(layout.head_layers)
    n_expert = max(group.n_expert for group in layout.groups)
    layers = np.unique(np.linspace(0, n_layers - 1, LAYERS).round().astype(int))
    # A stream keeps its row of the batch for as long as the batch keeps its members.
    streams: dict[int, list[tuple[int, NDArray[np.uint16]]]] = {}  # each token's step and experts
    for index, step in enumerate(steps):
        width = _HEAD + step.n_tokens * layout.n_used
        lookups = _after_drafts(layout, step.lookups)
        n_lookups, rest = divmod(len(lookups), 2 * width)  # a looped model has more than layers
        if step.phase == "decode" and n_lookups >= n_layers > 0 and not rest:
            ids = np.frombuffer(lookups, "<u2").reshape(n_lookups, width)[layers, _HEAD:]
            for row, stream in enumerate(_streams_by_row(step)):
                experts = ids[:, row * layout.n_used : (row + 1) * layout.n_used]
                streams.setdefault(stream, []).append((index, experts))

    looping = np.zeros(len(steps), bool)
    if layout.n_used < n_expert:
        for tokens in streams.values():
            indices, chosen = zip(*tokens, strict=True)
            looping[np.array(indices)[_repeats(np.stack(chosen), n_expert)]] = True
    return looping


def _after_drafts(layout: Layout, lookups: bytes) -> bytes:
    """A head's lookups come before the model's own."""
    at = 0
    while at < len(lookups) and (header := LOOKUP.unpack_from(lookups, at))[0] in layout.head_layers:
        at += LOOKUP.size + 2 * header[2]
    return lookups[at:]


def _streams_by_row(step: Step) -> Sequence[int]:
    """A draft follows its stream's token. The log does not say where one of several drafts ends."""
    if step.n_sequences == 1:
        return [0] * step.kept
    return range(step.n_tokens) if step.n_tokens == step.n_sequences else ()


def _repeats(ids: NDArray[np.uint16], n_expert: int) -> NDArray[np.bool_]:
    """Marks each run of tokens whose experts are those of one period earlier. `ids`: token, layer, rank."""
    n_tokens, n_layers, n_used = ids.shape
    width = n_layers * n_expert
    cells = (np.arange(n_tokens * n_layers).reshape(n_tokens, n_layers, 1) * n_expert + ids).reshape(
        n_tokens, -1
    )
    chosen = np.zeros(n_tokens * width, bool)
    chosen[cells] = True

    chance = n_used / n_expert
    enough = (chance + THRESHOLD * (1 - chance)) * RUN * n_layers * n_used
    starts = np.zeros(n_tokens, bool)
    for period in range(1, min(MAX_PERIOD, n_tokens - RUN) + 1):
        same = np.count_nonzero(chosen[cells[period:] - period * width], axis=1)
        starts[period : n_tokens - RUN + 1] |= np.convolve(same, np.ones(RUN), "valid") >= enough
    return np.convolve(starts, np.ones(RUN))[:n_tokens] > 0
