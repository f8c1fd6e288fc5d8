"""What the tuner is asked, and what it answers. `dataclasses.asdict` turns any answer into JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import TypeAdapter

from expertd.engine.protocol.config import CONTENTION_LIMIT, CacheSettings
from expertd.tuning.reports.change import Change
from expertd.tuning.reports.figures import Findings
from expertd.tuning.reports.rendering import (
    llama_flags,
    render_grid,
    render_prediction,
    render_speeds,
    render_workload,
)
from expertd.tuning.reports.summary import summarize


@dataclass(frozen=True)
class AnalysisRequest:
    folder: Path
    fingerprint: str
    current: CacheSettings
    max_size_mib: int
    fixed_size: bool = False
    fixed_share: bool = False
    fixed_policy: bool = False
    # For advice alone:
    room_mib: int | None = None  # the largest cache that fits the devices, if that is above max_size_mib
    pinned: bool = True  # the experts in RAM are
    fresh_steps: int | None = None  # trust the times of only this many decode steps, at the log's end
    older_times: bool = True  # an older engine's may stand in, while this one has logged none
    contention_limit: float = CONTENTION_LIMIT


@dataclass(frozen=True)
class NeedsProbes:
    """The traffic cannot tell. Log `tokens` warm decode steps at each of `probes`, and ask again."""

    reason: str
    probes: tuple[CacheSettings, ...] = ()
    tokens: int = 0


@dataclass(frozen=True)
class Report(Findings):
    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return TypeAdapter(cls).validate_python(data)

    def render(self, markdown: bool = False, change: Change | None = None) -> str:
        summary = summarize(self, change)
        lost = change is not None and change.outcome == "rolled_back" and change.new == self.classlru
        parts = [
            summary.render(markdown),
            *(f"Needs a restart: {advice}" for advice in self.advice),
            "Speeds are generated tokens a second, for all streams together, with a warm cache.\n"
            "They include the time spent on prompts, so one reply's own speed is another figure.",
            *_predictions(self, summary.measured, markdown),
            *[f"For llama-server, the best flags beside `-cmoe` are `{llama_flags(self.classlru)}`."]
            * (not lost),
            render_workload(self.workload),
            render_speeds(self.speeds, markdown),
            *(f"Left out: {warning}" for warning in self.warnings),
        ]
        text = "\n\n".join(parts) + "\n"
        return text if markdown else text.replace("`", "")


@dataclass(frozen=True)
class Comparison:
    """A change of setting, judged on the warm steps since. Speeds are generated tokens a second."""

    verdict: Literal["better", "worse", "same"]
    measured: float  # under the new setting
    predicted: float | None  # for those steps, from what was known before; None if that could not tell
    baseline: float  # for those steps, at the pace measured under the old setting
    uncertainty: float  # of measured / baseline, as a fraction
    tokens: int
    step_error: float = 0.0  # a step's typical distance from what was expected, as a fraction
    stalled: float = 0.0  # the fraction of the time that something else took
    core_wait: float = 0.0  # the highest among the compared steps


def _predictions(report: Report, measured: bool, markdown: bool) -> Iterator[str]:
    """A trial ran on other traffic than the log's, so beside its speeds these show only as gains."""
    best, current = report.recommendation, report.current
    if measured:
        yield "The trial ran on new traffic: your clients', or else the tuner's own short questions."
    what = f"gain over {current.settings}" if measured else "tokens/s"
    yield f"Predicted {what} on the logged traffic, by cache size and CPU share:"
    yield render_grid(report.table, best.settings, markdown, current if measured else None)
    lines = [f"Recommended ({'bold' if markdown else '*'}): {render_prediction(best, not measured)}."]
    if current.settings != best.settings:
        lines.append(f"Compared with: {render_prediction(current, not measured)}.")
    if any(each.tokens_per_second > best.tokens_per_second for each in report.table):
        lines.append("The faster cells are too close to call, so the smallest change is preferred.")
    if report.size_limit_mib is not None:
        lines.append(f"The size limit ruled out caches above {report.size_limit_mib} MiB.")
    yield "\n".join(lines)
