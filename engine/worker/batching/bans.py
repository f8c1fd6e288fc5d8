"""A request's `allowed_token_ids` and `bad_words`."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Finite, so that a grammar or a thinking budget that leaves no other token still has one.
_UNLISTED_DROP = 1e4
_BAD_WORD_DROP = 300.0  # more than any two biases, and too little to sway top_n_sigma's deviation much


class Bans:
    def __init__(self, sampling: dict[str, Any]) -> None:
        """`sampling` is what the text helper prepares, where each bad word is a list of tokens."""
        self._allowed = np.array(sampling.get("allowed_token_ids", ()), np.intp)
        self._endings: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by the tokens before them
        for *start, last in sampling.get("bad_words", ()):
            self._endings[tuple(start)].append(last)
        self._lengths = {len(start) for start in self._endings}
        self._recent: deque[int] = deque(maxlen=max(self._lengths, default=0))

    def __bool__(self) -> bool:
        return bool(self._allowed.size or self._endings)

    @contextmanager
    def applied(self, logits: NDArray[np.float32]) -> Iterator[None]:
        """The model's own logits are back afterwards, for the logprobs."""
        own, recent = logits.copy(), tuple(self._recent)
        if self._allowed.size:
            logits -= _UNLISTED_DROP
            logits[self._allowed] = own[self._allowed]
        starts = (recent[len(recent) - length :] for length in self._lengths if length <= len(recent))
        logits[[last for start in starts for last in self._endings.get(start, ())]] -= _BAD_WORD_DROP
        try:
            yield
        finally:
            logits[:] = own

    def accept(self, token: int) -> None:
        self._recent.append(token)
