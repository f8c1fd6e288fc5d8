"""What `expertd plan` finds, and how a person reads it."""

from dataclasses import dataclass

from expertd.engine.protocol.config import VALUE
from expertd.tuning.reports.figures import FittedSpeeds, Prediction, Workload
from expertd.tuning.reports.rendering import render_speeds, render_table, render_workload

WORTHWHILE = 0.05  # a smaller gain is within the error of a prediction

_HEADINGS = {"as it is": "This machine", "link x2": "2x link", "RAM x2": "2x RAM speed", "both x2": "2x both"}


@dataclass(frozen=True)
class Upgrade:
    """One change to the machine, with the best share or policy for it."""

    change: str
    prediction: Prediction
    gain: float  # over `Forecast.baseline`, as a fraction


@dataclass(frozen=True)
class Forecast:
    workload: Workload
    speeds: FittedSpeeds | None  # as measured
    given: dict[str, float]  # in place of measured speeds
    assumed: dict[str, float]  # where they were neither measured nor given
    best: dict[str, list[Prediction]]  # by machine, for each size
    warnings: tuple[str, ...]  # files that were left out
    trace: str  # the path that was read
    baseline: Prediction | None  # the machine as it is, at the size that upgrades start from
    upgrades: tuple[Upgrade, ...]  # the best first
    tuning_gain: float  # of `baseline` over the logged share and policy
    cautions: tuple[str, ...]  # why the log may mislead

    def render(self, markdown: bool) -> str:
        parts = [
            self._advice(),
            "\n".join(f"Warning: {caution}" for caution in self.cautions),
            self.assumed
            and f"This trace does not hold every speed, so these were assumed: {_flags(self.assumed)}. "
            "Give your own machine's with those flags.",
            render_table(self._rows(), markdown),
            "Each cell has the predicted tokens a second (t/s), and what gives them: a fixed CPU share, or\n"
            "the value policy. The speeds include the time spent on prompts, and are for a warm cache.\n"
            "A difference of a few percent is within the error of a prediction.",
            f"This plan is made from {self.trace}.",
            render_workload(self.workload),
            self.speeds and render_speeds(self.speeds, markdown),
            self.given and f"These replace the measured speeds: {_flags(self.given)}.",
            *(f"Left out: {warning}" for warning in self.warnings),
        ]
        return "\n\n".join(str(part) for part in parts if part)

    def _advice(self) -> str:
        if not self.baseline:
            return ""
        (best, *others), start = self.upgrades, self.baseline
        size = start.settings.size_mib
        cache = f"a cache of {size} MiB at its best setting" if size else "no cache"
        if best.gain < WORTHWHILE:
            verdict = "No step up in cache size, link or RAM speed gains much on this traffic."
        else:
            verdict = (
                f"The best step up is {best.change}: {best.gain:+.0%}, from "
                f"{start.tokens_per_second:.1f} to {best.prediction.tokens_per_second:.1f} tokens a second."
            )
        listed = self.upgrades if best.gain < WORTHWHILE else others
        lines = [
            verdict,
            "By comparison: "
            + "; ".join(f"{each.change}, {round(100 * each.gain):+d}%" for each in listed)
            + ".",
            f"These gains are over this machine with {cache}.",
        ]
        uncached = next(iter(self.best.values()))[0].tokens_per_second
        if uncached >= (1 + WORTHWHILE) * start.tokens_per_second:
            lines.append(f"No cache at all is faster than that, at {uncached:.1f} tokens a second.")
        if self.tuning_gain >= WORTHWHILE:
            lines.append(
                f"That setting is {self.tuning_gain:.0%} faster than the logged one, and costs nothing: "
                "run `expertd tune` first."
            )
        return "\n".join(lines)

    def _rows(self) -> list[list[str]]:
        rows = [["Cache size", "Hit rate", *(_HEADINGS.get(name, name) for name in self.best)]]
        for row in zip(*self.best.values(), strict=True):
            size = row[0].settings.size_mib
            hits = f"{row[0].hit_rate:.0%}" if size else "-"
            rows.append([f"{size} MiB" if size else "no cache", hits, *map(_cell, row)])
        return rows


def _cell(prediction: Prediction) -> str:
    settings = prediction.settings
    how = VALUE if settings.policy == VALUE else f"share {settings.cpu_share:g}"
    return f"{prediction.tokens_per_second:.1f} t/s, {how if settings.size_mib else 'CPU only':<10}"


def _flags(values: dict[str, float]) -> str:
    return " ".join(f"--{key.replace('_', '-')} {value:g}" for key, value in values.items())
