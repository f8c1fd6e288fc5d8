"""A tuning job, as the routes show it and the store keeps it."""

import secrets
import time
from contextlib import suppress
from typing import Any, Final, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError, model_validator

from expertd.engine.protocol.config import CacheSettings
from expertd.tuning.reports.change import Change
from expertd.tuning.reports.report import Report
from expertd.tuning.reports.summary import Summary, summarize

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Trigger = Literal["request", "schedule", "drift"]

AUTO: Final = "auto"
NEARLY_ALL = 0.95  # of the room: the size chosen at start can be a little under what fits later


class Recommendation(BaseModel):
    """Its figures are predictions for the logged traffic."""

    size_mib: int
    cpu_share: float
    policy: str
    tokens_per_second: float
    uncertainty: float  # a fraction of that speed
    gain: float  # over the settings in force, as a fraction
    hit_rate: float

    @property
    def settings(self) -> CacheSettings:
        return CacheSettings(self.size_mib, self.cpu_share, self.policy)


class TunedFor(BaseModel):
    """What a recommendation holds for."""

    model: str  # its fingerprint
    device: str
    load_mode: str


class Job(BaseModel):
    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    status: Status = "queued"
    trigger: Trigger = "request"
    apply: bool = False
    max_size_mib: int | None = None
    created_at: float = Field(default_factory=time.time)
    finished_at: float | None = None
    stage: str = "waiting for its turn"
    progress: float = 0.0  # of the stage, 0 to 1
    error: str | None = None  # why it failed or was cancelled
    warning: str | None = None  # why it is not on disk
    recommendation: Recommendation | None = None
    change: Change | None = None
    report: dict[str, Any] | None = None  # as JSON, so that history outlives a change to its fields
    summary: Summary | None = None
    source_job: str | None = None  # whose recommendation it tries, with no search of its own
    trying: Literal["probe", "trial"] | None = None  # while it has other settings in force
    tuned_for: TunedFor | None = None  # older jobs do not say

    @model_validator(mode="after")
    def _summarize_older(self) -> Self:
        if self.summary is None:
            with suppress(ValidationError):  # a report that cannot be read must not cost the history
                self.summarize()
        return self

    @property
    def automatic(self) -> bool:
        return self.trigger != "request"

    @property
    def finished(self) -> bool:
        return self.status not in ("queued", "running")

    @property
    def contended(self) -> bool:
        """Whether its recommendation rests on times from a contended CPU."""
        return bool(self.summary and self.summary.contended)

    @property
    def chose_all_the_room(self) -> bool:
        """Whether it recommends as large a cache as the device could hold or use, and not some limit."""
        try:
            report = Report.from_json(self.report or {})
        except ValidationError:
            return False
        sizes = {each.settings.size_mib for each in report.table}
        limited = report.size_limit_mib is not None or self.max_size_mib in sizes
        is_top = report.recommendation.settings.size_mib >= NEARLY_ALL * max(sizes, default=0)
        return len(sizes) > 1 and is_top and not limited

    def confirmed(self, key: tuple[str, str, str]) -> Change | None:
        """Its change, if that became the saved result for this model, device and load mode."""
        if self.tuned_for and tuple(dict(self.tuned_for).values()) != key:
            return None
        change = self.change
        return change if change and change.confirms and not self.contended else None

    def keep_within(self, limit_mib: int | None) -> None:
        """Of two size limits, the lower holds."""
        self.max_size_mib = min(
            (each for each in (self.max_size_mib, limit_mib) if each is not None), default=None
        )

    def summarize(self) -> None:
        if self.report:
            self.summary = summarize(Report.from_json(self.report), self.change)

    def advance(self, stage: str, progress: float = 0.0) -> None:
        self.stage, self.progress = stage, min(progress, 1.0)


class SavedResult(BaseModel):
    """The settings that tuning has confirmed. None was not tuned."""

    size_mib: NonNegativeInt | Literal["auto"] | None = None  # auto is all that there is room for
    cpu_share: float | None = Field(None, ge=0, le=1)
    policy: str | None = None
    max_size_mib: NonNegativeInt | None = None  # the limit that it was tuned under, which autotune keeps to
