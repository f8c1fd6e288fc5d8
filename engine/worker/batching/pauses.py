"""How large a prefill batch may be while streams wait for it."""

from expertd.engine.protocol.counters import MAX_CACHED_BATCH

DEFAULT_TOKENS = 4096  # with no limit in seconds: on a slow link even a small batch takes several


class PauseLimit:
    def __init__(self, seconds: float | None = None, first_tokens: int = 512) -> None:
        self.seconds = seconds
        self.tokens = first_tokens if seconds else DEFAULT_TOKENS

    def observe(self, tokens: int, seconds: float) -> None:
        """Takes any prefill batch. Twice the tokens take at most twice the time, so a rise is safe."""
        if self.seconds and seconds > 0:
            in_time = max(MAX_CACHED_BATCH, int(tokens * self.seconds / seconds))
            self.tokens = in_time if seconds > self.seconds else max(self.tokens, in_time)
