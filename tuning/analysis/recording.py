"""The recent end of a log, with what the cache did at each step."""

from collections import deque
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from expertd.engine.protocol.config import MIB, CacheSettings
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.engine.tools.replay import replay
from expertd.tuning.analysis.cost import Floats, Work, describe
from expertd.tuning.analysis.loops import find_loops
from expertd.tuning.routing_log import trace
from expertd.tuning.routing_log.segment import SegmentHeader

WINDOW_BYTES = 16 * MIB  # of log: older traffic says little about today's, and this bounds a job's memory
STEP_BYTES = 256  # that a step counts for, beside its lookups
SETTLING_STEPS = 2  # after a change: they rebuild the graph and touch new memory
WAIT_LAG_SECONDS = 1.0  # after which a wait for a core shows in the log

Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]


@dataclass
class Span:
    start: CacheCheckpoint
    steps: list[Step] = field(default_factory=list)
    size: int = 0


class Recording:
    """Each array has an entry for each of `steps`."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.layout = spans[-1].start.layout
        self.steps = [step for span in spans for step in span.steps]
        self.first = np.cumsum([0, *(len(span.steps) for span in spans)])  # step, of each span

        replays = [replay(span.start, span.steps) for span in spans]
        self._outcomes = np.concatenate([replayed.outcomes for replayed in replays])
        self._step = np.concatenate([r.step + first for r, first in zip(replays, self.first, strict=False)])

        self.tokens = np.array([step.kept for step in self.steps], int)  # no rejected draft is a token
        self.seconds = np.array([step.seconds for step in self.steps], float)
        self.other_seconds = np.array([step.other_seconds for step in self.steps], float)
        # What the KV cache and a prompt's buffers left to the cache.
        self.rooms = [span.start.settings.room_mib for span in spans for _ in span.steps]
        self.decode = np.array([step.phase == "decode" for step in self.steps], bool)
        self.background = np.array([step.background for step in self.steps], bool)
        self.older = np.repeat([span.start.older_engine for span in spans], np.diff(self.first))
        self.core_wait = _core_waits(self.steps)
        self.looping = find_loops(self.layout, self.steps)
        # A cache with room for more experts than are in use never fills, and is warm once it stops missing.
        self.filling = np.array(
            [bool(s.stats.filling_lookups and s.stats.upload_misses) for s in self.steps], bool
        )
        self.warm = ~self.filling & (self.seconds > 0)
        for index, span in enumerate(spans):
            if (
                index == 0
                or span.start.settings != spans[index - 1].start.settings
                or not span.start.snapshot
            ):
                self.warm[self.first[index] :][:SETTLING_STEPS] = False
        # An older engine's times say little about this one's, and stand in only until it has its own.
        if (self.warm & self.decode & ~self.older).any():
            self.warm &= ~self.older

    @property
    def settings(self) -> list[CacheSettings]:
        """Those that steps ran under, the most recent first."""
        return list(dict.fromkeys(span.start.settings for span in reversed(self.spans) if span.steps))

    def trusting(self, steps: Mask) -> Self:
        """A copy in which the other steps still show the traffic, but their times no longer count."""
        trusted = copy(self)
        trusted.warm = self.warm & steps
        return trusted

    def last(self, decode_steps: int) -> Mask:
        return np.cumsum(self.decode[::-1])[::-1] <= decode_steps

    def under(self, *settings: CacheSettings) -> Mask:
        return np.repeat([span.start.settings in settings for span in self.spans], np.diff(self.first))

    def select(self, indices: Indices) -> list[Step]:
        return [self.steps[index] for index in indices]

    def work_under(self, start: CacheCheckpoint, indices: Indices) -> Work:
        """What those steps would have done from `start`, each in the room that the cache had then."""
        outcomes, step, first = [], [], 0
        for room_mib, run in groupby(indices, self.rooms.__getitem__):
            steps = [self.steps[index] for index in run]
            replayed = replay(replace(start, settings=replace(start.settings, room_mib=room_mib)), steps)
            outcomes.append(replayed.outcomes)
            step.append(replayed.step + first)
            start, first = replayed.end, first + len(steps)
        return describe(self.layout, self.select(indices), np.concatenate(outcomes), np.concatenate(step))

    def work(self, indices: Indices) -> Work:
        """What those steps did. The indices ascend."""
        kept = np.isin(self._step, indices)
        step = np.searchsorted(indices, self._step[kept])
        return describe(self.layout, self.select(indices), self._outcomes[kept], step)


def _core_waits(steps: list[Step]) -> Floats:
    """By step, the highest that was logged from that step until WAIT_LAG_SECONDS of work later."""
    clock = np.cumsum([step.seconds for step in steps])
    ranges = np.column_stack([np.arange(len(steps)), clock.searchsorted(clock + WAIT_LAG_SECONDS, "right")])
    waits = [*(step.core_wait for step in steps), 0.0]  # one more, for the last range to end at
    return np.maximum.reduceat(waits, ranges.ravel())[::2]


def load_log(path: Path, fingerprint: str | None) -> tuple[Recording | None, list[UserError]]:
    """The steps that ran on today's machine, and why any files were left out. Raises if all were."""
    errors: list[UserError] = []
    segments = trace.find_segments(path, fingerprint, errors.append) if path.exists() else {}
    recent: dict[Path, SegmentHeader] = {}
    size, machines = 0, _todays_machines([header.machine for header in segments.values()])
    for file, header in reversed(segments.items()):
        if size < WINDOW_BYTES and header.machine in machines:
            recent = {file: header} | recent
            size += file.stat().st_size if file.exists() else 0
    recording = record(trace.read_segments(recent, errors.append))
    if errors and not recording:
        raise errors[0]
    return recording, errors


def _todays_machines(machines: list[str]) -> set[str]:
    """The newest. A name with no card in it counts as the first card that the log saw under its flags."""
    if not machines:
        return set()
    flags = machines[-1].partition("-")[0]
    first = next((name for name in machines if name.startswith(f"{flags}-")), None)
    return {machines[-1], flags} if first == machines[-1] else {machines[-1]}


def record(records: Iterable[CacheCheckpoint | Step]) -> Recording | None:
    """The last WINDOW_BYTES or so that share the newest layout. None if that has no step."""
    spans: deque[Span] = deque()
    size = 0
    for item in records:
        if isinstance(item, CacheCheckpoint):
            spans.append(Span(item, size=len(item.snapshot)))
            size += len(item.snapshot)
            continue
        if spans[-1].size >= WINDOW_BYTES // 2:
            spans.append(Span(replay(spans[-1].start, spans[-1].steps).end))
        spans[-1].steps.append(item)
        spans[-1].size += len(item.lookups) + STEP_BYTES
        size += len(item.lookups) + STEP_BYTES
        while size - spans[0].size >= WINDOW_BYTES:
            size -= spans.popleft().size
    alike = [span for span in spans if span.start.layout == spans[-1].start.layout]
    return Recording(alike) if any(span.steps for span in alike) else None
