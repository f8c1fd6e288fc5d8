"""Judges a change of setting. Traffic differs from minute to minute, so both are priced on the same steps."""

from dataclasses import replace

import numpy as np

from expertd.engine.protocol.config import CacheSettings
from expertd.tuning.analysis.cost import Floats, step_seconds
from expertd.tuning.analysis.fit import BLOCK, fit, pace, stalled, typical_error, without_stalls
from expertd.tuning.analysis.probes import MIN_STEPS
from expertd.tuning.analysis.recording import Recording
from expertd.tuning.analysis.search import MODEL_ERROR
from expertd.tuning.reports.report import Comparison, NeedsProbes

RECENT_STEPS = 256  # under the old setting
PACING_STEPS = 128  # of decode among them: what a job has just measured, on the machine as it is now
MIN_ALIKE = 2  # of those, in a batch class, for it to be compared


def judge(recording: Recording, old: CacheSettings, new: CacheSettings) -> Comparison | NeedsProbes:
    spans = recording.spans
    change = len(spans)
    while change > 0 and spans[change - 1].start.settings == new:
        change -= 1
    since = np.arange(len(recording.steps)) >= recording.first[change]
    usable = recording.warm & ~recording.looping
    before = np.flatnonzero(recording.warm & ~since & recording.under(old))[-RECENT_STEPS:]
    before = np.setdiff1d(before, before[recording.decode[before]][:-PACING_STEPS])
    model = fit(recording, ~since)
    if model is None or np.count_nonzero(recording.decode[before]) < MIN_STEPS:
        return NeedsProbes("Too few warm steps ran under the old setting.", (old,), 2 * MIN_STEPS)
    too_few = NeedsProbes(
        "Too few warm steps like those before the change, and not looping, have run under the new setting.",
        (new,),
        2 * MIN_STEPS,
    )
    if not since.any():
        return too_few

    # What the old setting would have asked for the steps since the change, at the pace it last kept.
    old_work = recording.work(before)
    old_seconds, old_modelled = recording.seconds[before], step_seconds(model.costs, old_work)
    old_pace = pace(old_work, old_seconds, old_modelled)
    after = np.flatnonzero(since)
    unchanged = recording.work_under(replace(spans[change].start, settings=old), after)
    baseline = step_seconds(model.costs, unchanged) * old_pace[unchanged.batch_class]

    alike = np.bincount(old_work.batch_class, minlength=len(old_pace))[unchanged.batch_class] >= MIN_ALIKE
    kept = usable[after] & alike
    if np.count_nonzero(kept & unchanged.decode) < MIN_STEPS:
        return too_few
    baseline = baseline[kept]
    new_work = recording.work(after[kept])
    predicted = model.seconds(new_work)
    timed = recording.seconds[after[kept]]
    measured = predicted * pace(new_work, timed, predicted)[new_work.batch_class]

    old_expected = old_modelled * old_pace[old_work.batch_class]
    scatter = np.hypot(_scatter(timed, measured), _scatter(old_seconds, old_expected))
    # No setting changes the time between batches. It counts, as it does in a prediction.
    around = float(recording.other_seconds[after[kept]].sum())
    old_total, new_total = float(baseline.sum()) + around, float(measured.sum()) + around
    uncertainty = float(np.hypot(2 * scatter, MODEL_ERROR)) * (1 - around / new_total)
    gain = np.log(old_total / new_total)
    tokens = int(recording.tokens[after[kept]][new_work.decode].sum())
    sides = (
        (timed[new_work.decode], measured[new_work.decode]),
        (old_seconds[old_work.decode], old_expected[old_work.decode]),
    )
    return Comparison(
        verdict="better" if gain > uncertainty else "worse" if gain < -uncertainty else "same",
        measured=tokens / new_total,
        predicted=tokens / (float(predicted.sum()) + around) if model.can_price(new_work) else None,
        baseline=tokens / old_total,
        uncertainty=uncertainty,
        tokens=tokens,
        step_error=max(typical_error(*side) for side in sides),
        stalled=max(stalled(*side) for side in sides),
        core_wait=float(recording.core_wait[np.concatenate([before, after[kept]])].max()),
    )


def _scatter(measured: Floats, expected: Floats) -> float:
    """The standard error of the total time, as a fraction of it."""
    block = np.arange(len(measured)) // BLOCK
    errors = np.bincount(block, without_stalls(measured, expected) - expected)
    return float(np.sqrt(len(errors)) * errors.std(ddof=1) / expected.sum())
