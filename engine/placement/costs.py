"""What a cache of some size costs or saves, in seconds, at the machine's speeds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from expertd.engine.protocol.config import GIB
from expertd.engine.protocol.placement import Speeds

MISS_EXPONENT = 3  # in real routing, a cache with a part p of the experts misses about (1 - p)³ of them
HALF_COVERAGE = 2.5  # in real routing, a batch uses half of the experts at this many choices for each
CPU_CHOICES = 16  # for each expert: in a split batch with so many, the CPU's help has fallen to half
DROPPED = 1 / 3  # of a cache that gets new memory: its coldest experts make room for the others to move
NEEDED_AGAIN = 0.5  # of the experts that a move drops, before others take their slots


@dataclass(frozen=True)
class Costs:
    """They count the waiting for experts, which is what memory saves. A `cache` is in bytes."""

    all_bytes: int  # of the experts on the host
    token_bytes: int  # of those that one token uses
    speeds: Speeds
    cpu_share: float  # of the misses of decoding
    pipeline_from: int = 0  # tokens in a batch; the CPU and the link share a smaller one
    splitting_cache: float = 0  # the least with which they can
    move_seconds: float = 0  # that any move of memory takes
    filled: float = math.inf  # bytes of the cache that hold experts now; a prompt adds none

    def compute(self, tokens: int) -> float:
        """The device's own time for so many of a prompt's tokens."""
        speeds = self.speeds
        gibs = speeds.prompt_device_gibs or speeds.cpu_gibs
        return tokens * self.token_bytes / GIB / gibs

    def batch(self, tokens: int, cache: float, lookahead: bool) -> float:
        """What a batch takes beyond `compute`: the device waits for its experts, and reads them."""
        cached, choices = min(cache, self.filled), tokens * self.token_bytes / self.all_bytes
        whole, used = (
            self._upload(self._uncached(cached) * self.all_bytes),
            choices / (choices + HALF_COVERAGE),
        )
        if tokens < self.pipeline_from and cache >= self.splitting_cache:
            help_of_cpu = self._upload(GIB) * self.speeds.cpu_gibs / (1 + choices / CPU_CHOICES)
            return used * (whole / (1 + help_of_cpu) + self._on_device(self.all_bytes))
        reading = self._on_device(self.all_bytes + 2 * cached)  # the cached ones are copied first
        if lookahead and tokens >= self.pipeline_from:
            return max(reading, whole - self.compute(tokens))
        return used * (whole + reading)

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

    def refill(self, size: float) -> float:
        """Of so much of the cache's coldest part."""
        return self._upload(NEEDED_AGAIN * max(0, size))

    def resize(self, cache: float) -> float:
        """For a move that gives the cache new memory. A copy within the device reads and writes."""
        return self.move_seconds + self._on_device(2 * cache) + self.refill(DROPPED * cache)

    def _on_device(self, size: float) -> float:
        return size / GIB / (self.speeds.device_gibs or math.inf)

    def _upload(self, size: float) -> float:
        return size / GIB / (self.speeds.prompt_upload_gibs or self.speeds.upload_gibs)

    def _uncached(self, cache: float) -> float:
        return max(0.0, 1 - cache / self.all_bytes)
