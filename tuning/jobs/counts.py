"""The engine's running counts, and what they were when the cache's settings last changed."""

from collections.abc import Callable

from expertd.engine.client.supervisor import Engine
from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.text import Json


class Counts:
    """What was counted since `at_change` is of the settings in force, and of no others."""

    def __init__(self, engine: Engine, jobs_ended: Callable[[], int]) -> None:
        self._engine, self._jobs_ended = engine, jobs_ended
        self._settings: CacheSettings | None = None
        self._changes = -1  # the first settings are no change
        self._at_change: Json = {}

    def note_change(self) -> None:
        """Does nothing unless the settings are new. Called late, it only leaves out some of their counts."""
        if self._settings != self._engine.cache:
            self._settings, self._changes = self._engine.cache, self._changes + 1
            self._at_change = self._now()

    def read(self) -> Json:
        self.note_change()
        return self._now() | {"at_change": self._at_change}

    def _now(self) -> Json:
        counters = self._engine.counters
        totals, large = counters.totals(), counters.large_batches()
        from_disk = {"disk_bytes": totals.disk_decode_bytes, "disk_ns": totals.disk_decode_wait_ns}
        in_prompts = {
            "wait_ns": totals.prompt_wait_ns,
            "move_ns": counters.moving().ns,
            "timed_bytes": large.timed_bytes,
            "timed_ns": large.timed_ns,
        }
        return {
            "changes": self._changes,
            "jobs_ended": self._jobs_ended(),
            "totals": counters.stats()._asdict() | counters.decoding()._asdict() | from_disk,
            "prefill": counters.prefilling()._asdict() | in_prompts,
        }
