"""What a cache of some size costs or saves, in seconds, at the machine's speeds."""

from collections.abc import Iterable
from dataclasses import dataclass

from expertd.engine.protocol.config import GIB
from expertd.engine.protocol.placement import Speeds

MISS_EXPONENT = 3  # in real routing, a cache with a part p of the experts misses about (1 - p)³ of them
HALF_COVERAGE = 2.5  # in real routing, a batch uses half of the experts at this many choices for each
PROMPT_GAIN = (
    6  # until a prompt has been timed: a card takes so many of its tokens in the time to read one's experts
)
LAYER_SECONDS = 0.5e-3  # of a move, to lay out each layer's graph again
UPLOADED_AGAIN = 1 / 3  # of a cache that changes size: one of its three banks makes room for the others


@dataclass(frozen=True)
class Costs:
    """They count the waiting for experts, which is what memory saves. A `cache` is in bytes."""

    n_layer: int
    all_bytes: int  # of the experts on the host
    token_bytes: int  # of those that one token uses
    speeds: Speeds
    cpu_share: float  # of the misses of decoding
    pipeline_from: int = 0  # tokens in a batch; it matters only with lookahead

    def compute(self, tokens: int) -> float:
        """The device's own time for so many of a prompt's tokens."""
        speeds = self.speeds
        gibs = speeds.prompt_device_gibs or PROMPT_GAIN * (speeds.device_gibs or speeds.cpu_gibs)
        return tokens * self.token_bytes / GIB / gibs

    def batch(self, tokens: int, cache: float, lookahead: bool) -> float:
        """What the device waits for its experts."""
        whole = self._upload(self._uncached(cache) * self.all_bytes)
        if lookahead and tokens >= self.pipeline_from:
            return max(0.0, whole - self.compute(tokens))
        choices = tokens * self.token_bytes / self.all_bytes
        return whole * choices / (choices + HALF_COVERAGE)

    def prompts(self, lengths: Iterable[int], chunk: int, cache: float, lookahead: bool = False) -> float:
        full = self.batch(chunk, cache, lookahead)
        return sum(
            tokens // chunk * full + self.batch(tokens % chunk, cache, lookahead) for tokens in lengths
        )

    def decode(self, tokens: int, cache: float) -> float:
        """The CPU and the link work side by side."""
        missed = tokens * self._uncached(cache) ** MISS_EXPONENT * self.token_bytes
        speeds, share = self.speeds, self.cpu_share
        return missed / GIB * max(share / speeds.cpu_gibs, (1 - share) / speeds.upload_gibs)

    def move(self, before: float, after: float) -> float:
        kept = min(before, after)
        return self.n_layer * LAYER_SECONDS + self._upload(
            after - kept + UPLOADED_AGAIN * kept * (before != after)
        )

    def _upload(self, size: float) -> float:
        return size / GIB / (self.speeds.prompt_upload_gibs or self.speeds.upload_gibs)

    def _uncached(self, cache: float) -> float:
        return max(0.0, 1 - cache / self.all_bytes)
