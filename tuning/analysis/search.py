"""Prices cache settings on the logged traffic, and chooses among them."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from expertd.engine.protocol.config import CLASSLRU, POLICIES, VALUE, CacheSettings
from expertd.engine.protocol.routing import CacheCheckpoint, Layout
from expertd.engine.tools.replay import Route, count_slots, replay
from expertd.tuning.analysis.cost import Floats, Work, cpu_seconds, describe
from expertd.tuning.analysis.fit import Fit
from expertd.tuning.analysis.recording import Mask, Recording
from expertd.tuning.reports.figures import Prediction
from expertd.tuning.reports.report import AnalysisRequest

SHARES = (0.0, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95)  # not 1: only uploads change what the cache holds
SIZES = 4
SAMPLE_LOOKUPS = 80_000  # replayed for each setting
SAMPLE_STRETCHES = 8
SAMPLE_PREFILLS = 64
TIE = 0.02  # settings within this of the fastest are as good
MODEL_ERROR = 0.03  # what the model's form misses, however many steps it sees
WORTH_ADAPTING = 0.05  # the gain for which `value` is given up: no fixed share follows a busy CPU


class Sample:
    """Stretches from all over the traffic, weighted to its mix of prefill and decode."""

    def __init__(self, recording: Recording, traffic: Mask, in_rooms: bool = False) -> None:
        """`in_rooms` keeps a cache within the room that each step left it, as on the logged card."""
        self.layout = layout = recording.layout
        decode, prefill = (np.flatnonzero(traffic & phase) for phase in (recording.decode, ~recording.decode))
        length = -(-SAMPLE_LOOKUPS // layout.n_layer // SAMPLE_STRETCHES)
        stretches = [stretch[:length] for stretch in np.array_split(decode, SAMPLE_STRETCHES)]
        indices = np.sort(np.concatenate([*stretches, prefill[:: len(prefill) // SAMPLE_PREFILLS + 1]]))
        self.steps = recording.select(indices)
        self._in_rooms = partial(recording.work_under, indices=indices) if in_rooms else None
        self.decode = recording.decode[indices]
        self.decode_tokens = int(recording.tokens[decode].sum())

        tokens = recording.tokens[indices]
        prefill_weight = recording.tokens[prefill].sum() / max(tokens[~self.decode].sum(), 1)
        self.weights: Floats = np.where(
            self.decode, self.decode_tokens / tokens[self.decode].sum(), prefill_weight
        )
        # No setting changes these.
        self.other_seconds = recording.other_seconds[indices] * self.weights

        # Every setting starts from the best experts that fit, as it would after a live change.
        self.roomy = CacheSettings(full_mib(layout), 0.0)
        self._hot = replay(CacheCheckpoint(layout, self.roomy, b""), self.steps).end.snapshot

    def work(self, settings: CacheSettings) -> Work:
        start = CacheCheckpoint(self.layout, settings, self._hot)
        if self._in_rooms and settings is not self.roomy:
            return self._in_rooms(start)
        replayed = replay(start, self.steps)
        return describe(self.layout, self.steps, replayed.outcomes, replayed.step)


@dataclass(frozen=True)
class Estimate:
    """Seconds are for all of the traffic."""

    prediction: Prediction
    seconds: float
    others: Floats  # the same, by each of the fit's other costs
    least_seconds: float  # if all that is unknown turns out well
    known: bool  # it does not rest on a speed that was never measured

    @property
    def settings(self) -> CacheSettings:
        return self.prediction.settings


def price(sample: Sample, fit: Fit, settings: CacheSettings, work: Work | None = None) -> Estimate:
    if settings.policy == VALUE and fit.knows_cpu and fit.knows_upload:  # as the engine's timers will have it
        settings = _with_cpu(settings, fit, fit.costs.cpu)
        first = work or sample.work(settings)
        shared = first.route == Route.SHARED
        if gib := first.by_step(first.cpu_gib * shared).sum():  # they time the CPU beside the uploads
            spent = first.by_step(cpu_seconds(fit.costs, first) * shared).sum()
            settings = _with_cpu(settings, fit, spent / gib)
    work = work or sample.work(settings)
    by_step = fit.seconds(work) * sample.weights + sample.other_seconds
    seconds = float(by_step.sum())
    around = float(sample.other_seconds.sum())
    others = around + np.array([fit.seconds(work, costs) @ sample.weights for costs in fit.others])
    uncertainty = _spread(others / seconds, MODEL_ERROR)
    hit, uploaded, on_cpu = (
        work.by_step(gib)[work.decode].sum() for gib in (work.hit_gib, work.upload_gib, work.cpu_gib)
    )
    missed = uploaded + on_cpu
    if settings.policy == VALUE:
        settings = replace(settings, cpu_share=round(float(on_cpu / (missed or 1)), 3))
    prediction = Prediction(
        settings,
        tokens_per_second=sample.decode_tokens / seconds,
        decode_tokens_per_second=sample.decode_tokens / float(by_step[work.decode].sum()),
        uncertainty=uncertainty,
        hit_rate=float(hit / (hit + missed or 1)),
    )
    least = (around + float(fit.seconds(work, fit.hopeful) @ sample.weights)) / (1 + uncertainty)
    return Estimate(prediction, seconds, others, least, fit.can_price(work))


def _with_cpu(settings: CacheSettings, fit: Fit, seconds_a_gib: float) -> CacheSettings:
    return replace(
        settings, terms=replace(settings.terms, upload_cost=float(fit.costs.upload / seconds_a_gib))
    )


def gain(old: Estimate, new: Estimate) -> tuple[float, float]:
    """And its uncertainty, in which the errors that both predictions share cancel."""
    ratio = old.seconds / new.seconds
    return ratio - 1, 0.0 if new is old else ratio * _spread(old.others / new.others / ratio, TIE)


def choose(table: list[Estimate], current: Estimate) -> Estimate:
    """Among those as good as the fastest, the smallest change; none at all without a clear gain."""
    if current.settings.policy == VALUE:
        adapting = [
            priced for priced in table if priced.settings.policy == VALUE and priced.settings.size_mib
        ]
        good_enough = min(priced.seconds for priced in table) * (1 + WORTH_ADAPTING)
        table = adapting if any(priced.seconds <= good_enough for priced in adapting) else table
    fastest = min(table, key=lambda priced: priced.seconds)
    benefit, doubt = gain(current, fastest)
    if benefit <= doubt and any(priced is current for priced in table):
        return current
    near = [priced for priced in table if priced.seconds <= fastest.seconds * (1 + TIE)]
    return min(near, key=lambda priced: (_distance(current.settings, priced.settings), priced.seconds))


def candidates(layout: Layout, question: AnalysisRequest) -> list[CacheSettings]:
    current = question.current
    top = min(question.max_size_mib, full_mib(layout))
    sizes = {top * part // SIZES for part in range(SIZES + 1)}
    if current.size_mib <= question.max_size_mib:
        sizes.add(current.size_mib)
    shares = {current.cpu_share} if current.policy == CLASSLRU else set()
    by_policy = {
        CLASSLRU: sorted(shares if question.fixed_share else {*shares, *SHARES}),
        VALUE: [current.cpu_share],
    }
    policies = [current.policy] if question.fixed_policy or question.fixed_share else POLICIES
    found = []
    for size in [current.size_mib] if question.fixed_size else sorted(sizes):
        if size == 0:
            found.append(replace(current, size_mib=0))
            continue
        for policy in policies:
            for share in by_policy[policy]:
                settings = replace(current, size_mib=size, cpu_share=share, policy=policy)
                if settings == current or any(count_slots(layout, settings)):
                    found.append(settings)
    return found


def full_mib(layout: Layout) -> int:
    """The size from which a larger cache holds no more, at any share."""

    def slots(size_mib: int) -> list[int]:
        return count_slots(layout, CacheSettings(size_mib, 1.0))

    most = slots(1 << 24)
    return bisect_left(range(1 << 24), True, key=lambda size_mib: slots(size_mib) == most)


def _distance(old: CacheSettings, new: CacheSettings) -> float:
    resize = abs(new.size_mib - old.size_mib) / max(new.size_mib, old.size_mib, 1)
    # A new size or policy reloads the hot set, which is more than any change of share.
    reloads = new.size_mib != old.size_mib or new.policy != old.policy
    return reloads + resize + (new != old) * abs(new.cpu_share - old.cpu_share)


def _spread(ratios: Floats, floor: float) -> float:
    """Two standard deviations about 1."""
    return float(np.hypot(2 * np.sqrt(np.mean(np.log(ratios) ** 2)) if len(ratios) else 0, floor))
