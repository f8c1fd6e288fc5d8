"""What a race found, as --json prints it and --save stores it."""

import json
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import Annotated, Self

from pydantic import BaseModel, Field, ValidationError, computed_field, model_validator

from expertd.engine.protocol.errors import UserError
from expertd.server.bench.workloads import DECODE, Workload, total
from expertd.server.files import read_text

FORMAT = "expertd-bench"
VERSION = 1
TOTAL = "total"

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class RacePlan(BaseModel):
    """What a server is asked. Only results with equal plans compare."""

    workload: Workload
    reply_tokens: int | None = Field(None, ge=2)  # replies are cut to this, and their time is scaled up
    token_ids: bool = False


class CacheUse(BaseModel):
    hit_rate: float
    cpu_share: float  # of the misses


class ServerRun(BaseModel):
    """One server's part."""

    name: str
    command: str  # or its URL
    model: str | None = None
    placement: list[str] = []  # in expertd's words
    date: datetime = Field(default_factory=lambda: datetime.now(UTC))
    start_seconds: Seconds | None = None
    characters_per_token: float | None = Field(None, gt=0)  # the other server gets the same text by it
    rounds: list[dict[str, Seconds]] = Field(min_length=1)  # by phase
    decode_tokens_per_second: float | None = None
    cache: CacheUse | None = None
    notes: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def seconds(self) -> dict[str, float]:
        """The mean of the rounds."""
        means = mean_phases(self.rounds)
        return means | {TOTAL: total(means)}

    @model_validator(mode="after")
    def _has_times(self) -> Self:
        if not all(each.keys() == self.rounds[0].keys() and any(each.values()) for each in self.rounds):
            raise ValueError("each round needs the same phases, and a time")
        return self


class Verdict(BaseModel):
    text: str
    faster: str | None  # the server's name; None within the noise
    speedup: dict[str, float]  # the second server's time over the first's, by phase and in total
    noise: float | None  # the total's 95% interval, as a fraction of it; None if it has one round


class Result(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    expertd: str = Field(default_factory=lambda: metadata.version("expertd"))
    plan: RacePlan
    runs: list[ServerRun] = Field(min_length=1)
    verdict: Verdict | None = None


def mean_phases(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {phase: fmean(each[phase] for each in rounds) for phase in rounds[0]}


def decode_speed(workload: Workload, rounds: list[dict[str, float]]) -> float | None:
    seconds = mean_phases(rounds)[DECODE]
    return workload.decoded_tokens / seconds if seconds else None


def read_result(path: Path) -> Result:
    other = f"{path} is not a result of expertd bench: give a file that --save wrote"
    try:
        found = json.loads(read_text(path, "the saved result"))
        if found["format"] != FORMAT:
            raise UserError(other)
        if found["version"] > VERSION:
            raise UserError(
                f"{path} is of version {found['version']}, from a newer expertd: upgrade this one"
            )
        return Result.model_validate(found)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path} is damaged at {where}: run its race again") from None
    except (ValueError, LookupError, TypeError):
        raise UserError(other) from None
