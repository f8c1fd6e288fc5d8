"""The three lines that open a report. Once a trial has measured two speeds, no predicted one is shown."""

from collections.abc import Iterator
from math import log1p

from pydantic import BaseModel, Field

from expertd.engine.protocol.config import CacheSettings
from expertd.tuning.reports.change import Change
from expertd.tuning.reports.figures import Findings, FittedSpeeds, Workload

BUSY_ERROR = 0.10  # a step's typical distance from the model
BUSY_STALLS = 0.10  # of the time
SHORT_LOG_TOKENS = 2000
FLATTERING_HIT_RATE = 0.9


class Summary(BaseModel):
    action: str = Field(description="What to do.")
    gain: str
    confidence: str = Field(description="How sure that is.")
    warnings: list[str] = []
    measured: bool = Field(False, description="The speeds are a trial's, and not predictions.")
    contended: bool = Field(False, description="They are from a contended CPU, so nothing is applied.")

    def render(self, markdown: bool = False) -> str:
        lines = [("What to do:", self.action), ("The gain:", self.gain), ("How sure:", self.confidence)]
        lines += [("Warning:", warning) for warning in self.warnings]
        return "\n".join(
            f"- **{label}** {text}" if markdown else f"{label:<12}{text}" for label, text in lines
        )


def summarize(report: Findings, change: Change | None = None) -> Summary:
    if change and change.gain is not None:
        summary = _measured(report, change, change.gain)
    elif change and change.outcome != "unchanged":
        summary = Summary(
            action=_after_trial(change),
            gain="Unknown, because the trial measured too little that counts.",
            confidence=f"Not sure. {change.reason}",
        )
    elif report.contended:
        summary = _contended(report, change.old if change else report.current.settings)
    elif change and change.old == change.new != report.current.settings:
        summary = Summary(
            action=f"Keep {change.new}, which was already in force.",
            gain="None, because nothing changed.",
            confidence="Nothing was measured.",
        )
    else:
        summary = _predicted(report)
        if change and change.old != change.new:
            summary.action += f" Autotune did not try it. {change.reason}"
        elif change and change.distrusted:
            summary.action += " Nothing is saved."
        elif change:
            summary.action += " The result is saved for the next start." * (not change.overridden_by)
    if change and change.overridden_by:
        summary.warnings.append(
            f"The next start will use {' and '.join(change.overridden_by)} again. "
            "Remove that from the server's settings to keep this result."
        )
    return summary


def warnings_on(
    workload: Workload, speeds: FittedSpeeds | None, hit_rate: float, contention_limit: float
) -> list[str]:
    """Why a log's predictions may mislead. `hit_rate` is the highest that the reader is shown as a goal."""
    busy = _busy(speeds.fit_error, speeds, contention_limit) if speeds else ()
    return [*busy, *_thin_traffic(workload, hit_rate)]


def looks_busy(report: Findings) -> bool:
    return any(_busy(report.speeds.fit_error, report.speeds, report.contention_limit))


def trial_looks_busy(trial: Change, contention_limit: float) -> bool:
    return any(_busy(trial.step_error, trial, contention_limit))


def explain_contention(core_wait: float) -> str:
    return (
        f"Other programs were using the CPU: the engine waited for a core for up to {core_wait:.0%} of its "
        "time. Tune again when the machine is quiet, or raise --contention-limit if it never is."
    )


def _contended(report: Findings, in_force: CacheSettings) -> Summary:
    return Summary(
        action=f"Keep {in_force} for now. Nothing that was measured on a contended CPU is applied or saved.",
        gain="Unknown, because the figures hold only while the machine is that busy.",
        confidence=f"Not sure. {explain_contention(report.speeds.core_wait)}",
        contended=True,
    )


def _predicted(report: Findings) -> Summary:
    now, best, doubt = report.current, report.recommendation, report.gain_uncertainty
    warnings = warnings_on(report.workload, report.speeds, best.hit_rate, report.contention_limit)
    basis = f"predicted from {report.workload.decode_tokens:,} logged tokens"
    if best.settings == now.settings:
        action = f"Keep {now.settings}."
        gain = f"None. No other setting is clearly faster than its {now.tokens_per_second:.1f} tokens/s."
        basis += f", to within {now.uncertainty:.0%}"
    else:
        action = f"Change the cache from {now.settings} to {best.settings}."
        gain = _speeds(report.gain, doubt, now.tokens_per_second, best.tokens_per_second)
        basis += " and not yet measured"
        if limit := _forcing_limit(report, now.settings):
            action = f"To stay within the {limit}, change the cache from {now.settings} to {best.settings}."
            gain += f" The {limit} is the cause." * (report.gain < 0)
    if report.advice:
        action += " A restart with other flags may gain more."
    level = "Not sure" if looks_busy(report) or abs(report.gain) < doubt else "Fairly sure"
    return Summary(action=action, gain=gain, confidence=f"{level}. It is {basis}.", warnings=warnings)


def _measured(report: Findings, change: Change, benefit: float) -> Summary:
    assert change.old_tokens_per_second and change.measured_tokens_per_second
    doubt = None if change.uncertainty is None else change.uncertainty * (1 + benefit)
    gain = _speeds(benefit, doubt, change.old_tokens_per_second, change.measured_tokens_per_second)
    action = _after_trial(change)
    if change.outcome != "kept":
        gain = f"None. The trial was {gain}"
    warnings = list(_busy(change.step_error, change, report.contention_limit))
    level = "Not sure" if warnings else "Sure"
    if change.uncertainty and abs(log1p(benefit)) <= change.uncertainty:
        level = "Not sure, as the difference is within the noise"
    if limit := _forcing_limit(report, change.old):
        gain += f" The {limit} is the cause." * (benefit < 0)
    # An older trial has its length and its verdict in words alone.
    confidence = (
        f"{level}. A trial measured it over {change.tokens:,} tokens." if change.tokens else change.reason
    )
    if change.old == report.current.settings:
        confidence += (
            f" The log had predicted a {'loss' if report.gain < 0 else 'gain'} of {abs(report.gain):.0%}."
        )
    return Summary(action=action, gain=gain, confidence=confidence, warnings=warnings, measured=True)


def _after_trial(change: Change) -> str:
    if change.outcome == "kept":
        return f"Nothing more. The cache went from {change.old} to {change.new}."
    return f"Keep {change.old}. The trial of {change.new} was undone."


def _speeds(gain: float, doubt: float | None, old: float, new: float) -> str:
    spread = "" if doubt is None else f" ± {doubt:.0%}"
    change = f"{abs(gain):.0%}{spread} {'slower' if gain < 0 else 'faster'}"
    return f"{change}, from {old:.1f} to {new:.1f} tokens/s, prompt processing included."


def _forcing_limit(report: Findings, old: CacheSettings) -> str | None:
    """The limit in words, if it rules out the old size. An older report shows that by its table alone."""
    if (limit := report.size_limit_mib) is not None:
        return f"size limit of {limit} MiB" if old.size_mib > limit else None
    sizes = [each.settings.size_mib for each in report.table]
    return "size limit" if old == report.current.settings and old.size_mib > max(sizes) else None


def _busy(step_error: float, timed: FittedSpeeds | Change, contention_limit: float) -> Iterator[str]:
    """The fit takes a steady load for a slow machine, so only the kernel can tell of that one."""
    if contention_limit >= 1:  # the operator wants a setting for a machine that is always busy
        return
    if timed.core_wait > contention_limit:
        sign = f"the engine waited for a core for {timed.core_wait:.0%} of its time"
    elif timed.stalled > BUSY_STALLS:
        sign = f"stalls took {timed.stalled:.0%} of the time"
    elif step_error > BUSY_ERROR:
        sign = f"a typical step was {step_error:.0%} off its expected time"
    else:
        return
    yield f"The machine seems too busy to trust these figures: {sign}. Tune again when it is quiet."


def _thin_traffic(workload: Workload, hit_rate: float) -> Iterator[str]:
    if 2 * workload.own_tokens > workload.decode_tokens:
        yield "Most of the traffic was the tuner's own questions. Tune again after some real use."
    elif workload.decode_tokens < SHORT_LOG_TOKENS and hit_rate > FLATTERING_HIT_RATE:
        yield "The log is short, which flatters a cache that holds most of it. Tune again after more use."
