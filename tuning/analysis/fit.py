"""Fits the cost model to the logged step times and to the timers inside the steps."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from expertd.engine.protocol.config import GIB
from expertd.engine.tools.replay import Route
from expertd.tuning.analysis.cost import BATCH_CLASSES, Costs, Floats, Work, cpu_seconds, step_seconds
from expertd.tuning.analysis.recording import Indices, Mask, Recording

SETTINGS = 12  # the most recent ones, and of each the most recent steps:
DECODE_STEPS = 256
PREFILL_STEPS = 32
MIN_TIMINGS = 4  # for a speed to count as measured
MAX_GUESSED = 0.03  # of a prediction
BLOCK = 16  # steps. A busy moment slows neighbouring steps together, so they are resampled together
RESAMPLES = 16
MIN_NOISE = 0.02
TAILS = 3.0  # degrees of freedom of the noise, which has many outliers

# How far each term may stray from its first guess before the data must insist, as a natural logarithm.
SPREAD = Costs(
    step=1.0,
    stream=1.5,
    depth=1.5,
    prompt=1.5,
    prompt_token=2.0,
    prompt_depth=1.5,
    upload=1.0,
    cpu=1.0,
    device=1.0,
    cpu_row=1.0,
    device_row=1.0,
    dropped_row=0.3,
    cpu_start=1.5,
    cpu_part=1.2,
    handoff=1.2,
    overlap=1.5,
    contention=1.5,
    admission=1.0,
    split_part=1.5,
    bulk=0.3,
)
_OVERLAP = Costs._fields.index("overlap")


@dataclass(frozen=True)
class Fit:
    costs: Costs
    others: tuple[Costs, ...]  # that explain the timings as well, given their noise
    pace: Floats  # by batch class: the measured time over the model's
    error: float  # a step's typical distance from the model, as a fraction
    knows_upload: bool
    knows_cpu: bool
    stalled: float = 0.0  # the fraction of the time that something else took
    core_wait: float = 0.0  # the highest among the fitted steps

    def seconds(self, work: Work, costs: Costs | None = None) -> Floats:
        return step_seconds(costs or self.costs, work) * self.pace[work.batch_class]

    @property
    def hopeful(self) -> Costs:
        """With no cost for a speed that was never measured."""
        costs = self.costs
        return costs._replace(upload=costs.upload * self.knows_upload, cpu=costs.cpu * self.knows_cpu)

    def can_price(self, work: Work) -> bool:
        """Whether decoding hardly depends on a speed that was never measured."""
        least, guessed = (
            self.seconds(work, costs)[work.decode].sum() for costs in (self.hopeful, self.costs)
        )
        return bool(least >= (1 - MAX_GUESSED) * guessed)


class TimerSamples:
    """Five clocks: whole steps, their CPU parts, the sampled uploads, large batches', and the CPU alone."""

    def __init__(self, recording: Recording, indices: Indices) -> None:
        self.work = work = recording.work(indices)
        counted = [step.stats for step in recording.select(indices)]
        self.seconds = recording.seconds[indices]
        self.timed_gib = np.array([stats.timed_bytes / GIB for stats in counted])
        self.upload = np.array([stats.timed_ns / 1e9 for stats in counted]) * (self.timed_gib > 0)
        self.bulk_gib = np.array([stats.prefill_timed_bytes / GIB for stats in counted])
        self.bulk = np.array([stats.prefill_timed_ns / 1e9 for stats in counted]) * (self.bulk_gib > 0)
        self.cpu_gib = work.by_step(work.cpu_gib)

        # Layers that live on the CPU share the uncached timer. Where they do, it says nothing of ours.
        uncached_gib = work.by_step(work.cpu_gib * (work.route == Route.ON_CPU))
        ours = np.isclose(uncached_gib, [stats.uncached_bytes / GIB for stats in counted], rtol=0.01)
        cpu_ns = np.array([t.share_ns + t.prefill_share_ns for t in counted]) + ours * [
            t.uncached_ns for t in counted
        ]
        self.cpu = cpu_ns / 1e9 * (self.cpu_gib > 0) * (ours | (uncached_gib == 0))

        # Of one token, so that no expert has a second row.
        self.quiet_gib = np.array([stats.quiet_bytes / GIB for stats in counted])
        self.quiet_jobs = np.array([stats.quiet_splits for stats in counted])
        quiet = np.array([stats.quiet_ns / 1e9 for stats in counted]) * (work.tokens == 1)

        measured = np.stack([self.seconds, self.cpu, self.upload, self.bulk, quiet])
        self._taken = measured > 0
        self._measured = measured[self._taken]
        self.clock, self.step = np.nonzero(self._taken)

    def residuals(self, costs: Costs) -> Floats:
        work = self.work
        clocks = [
            step_seconds(costs, work),
            work.by_step(cpu_seconds(costs, work)),
            costs.upload * self.timed_gib,
            costs.upload * costs.bulk * self.bulk_gib,
            costs.cpu_start * self.quiet_jobs + costs.cpu * self.quiet_gib,
        ]
        residuals: Floats = np.log(np.stack(clocks)[self._taken] / self._measured)
        return residuals

    def noise(self, residuals: Floats) -> Floats:
        """For each residual, the scatter of its clock."""
        scatter = [1.48 * _median(np.abs(residuals[self.clock == clock]), 0) for clock in range(5)]
        noise: Floats = np.maximum(scatter, MIN_NOISE)[self.clock]
        return noise


def fit(recording: Recording, among: Mask) -> Fit | None:
    """From the warm steps `among` those given. None if no decode step is."""
    indices = _recent(recording, among & recording.warm)
    if not recording.decode[indices].any():
        return None
    timings = TimerSamples(recording, indices)
    guess = _to_free(_first_guess(timings))
    # Neighbours share their noise, so a step is worth less than an independent measurement.
    weights = np.full(len(timings.step), 1 / 4)

    # Whether the CPU or the device ends a layer makes a kink, so start on each side of it.
    starts = [guess + shift * np.eye(len(guess))[Costs._fields.index("device")] for shift in (-1, 0, 0.7)]
    found = [_descend(timings, start, guess, weights, 12) for start in starts]
    noise = np.min([timings.noise(timings.residuals(_to_costs(free))) for free in found], axis=0)
    best = min(found, key=_objective(timings, guess, weights, noise))

    random = np.random.default_rng(0)
    others = []
    for _ in range(RESAMPLES):
        resampled = weights * random.exponential(size=len(indices) // BLOCK + 1)[timings.step // BLOCK]
        others.append(_to_costs(_descend(timings, best, random.normal(guess, SPREAD), resampled, 4)))

    costs = _to_costs(best)
    modelled, decode = step_seconds(costs, timings.work), timings.work.decode
    return Fit(
        costs=costs,
        others=tuple(others),
        pace=pace(timings.work, timings.seconds, modelled),
        error=typical_error(timings.seconds, modelled),
        knows_upload=int(np.count_nonzero(timings.upload)) >= MIN_TIMINGS,
        knows_cpu=int(np.count_nonzero(timings.cpu)) >= MIN_TIMINGS,
        stalled=stalled(timings.seconds[decode], modelled[decode]),
        core_wait=float(recording.core_wait[indices].max()),
    )


def pace(work: Work, measured: Floats, modelled: Floats) -> Floats:
    """By batch class, and 1 where there is no step. Speed follows the mean, which slow steps raise."""
    classes, paces = work.batch_class, np.ones(BATCH_CLASSES)
    for batch_class in np.unique(classes):
        chosen = classes == batch_class
        paces[batch_class] = without_stalls(measured[chosen], modelled[chosen]).sum() / modelled[chosen].sum()
    return paces


def without_stalls(measured: Floats, expected: Floats) -> Floats:
    """Caps the steps that something else held up."""
    return np.minimum(measured, 1.5 * np.median(measured / expected) * expected)


def stalled(measured: Floats, expected: Floats) -> float:
    """The fraction of the time that `without_stalls` leaves out."""
    return float(1 - without_stalls(measured, expected).sum() / measured.sum())


def typical_error(measured: Floats, expected: Floats) -> float:
    return float(np.median(np.abs(measured / expected - 1)))


def _recent(recording: Recording, usable: Mask) -> Indices:
    chosen = [np.empty(0, np.intp)]
    for settings in recording.settings[:SETTINGS]:
        steps = usable & recording.under(settings)
        chosen.append(np.flatnonzero(steps & recording.decode)[-DECODE_STEPS:])
        chosen.append(np.flatnonzero(steps & ~recording.decode)[-PREFILL_STEPS:])
    return np.sort(np.concatenate(chosen))


def _median(values: Floats, otherwise: float) -> float:
    return float(np.median(values)) if len(values) else otherwise


def _first_guess(timings: TimerSamples) -> Costs:
    """The speeds that the timers show, and the rest of a decode step in ordinary proportions."""
    work, decode = timings.work, timings.work.decode
    gib = float(np.median(work.by_step(work.hit_gib + work.upload_gib + work.cpu_gib)[decode])) or 1.0
    unknown = float(np.median(timings.seconds[decode])) / gib / 2
    timed, computed, in_bulk = timings.upload > 0, timings.cpu > 0, timings.bulk > 0
    upload = _median(timings.upload[timed] / timings.timed_gib[timed], unknown)
    cpu = _median(timings.cpu[computed] / timings.cpu_gib[computed], unknown)
    moving = np.maximum(upload * work.by_step(work.upload_gib), cpu * timings.cpu_gib)
    rest = float(np.median(np.maximum(timings.seconds - moving, timings.seconds / 10)[decode]))
    single = rest / float(np.median(work.tokens[decode])) ** 0.5
    layer = single * len(work.tokens) / max(len(work.step), 1)
    return Costs(
        step=0.6 * single,
        stream=0.15 * single,
        depth=single / 20_000,
        prompt=0.2 * single,
        prompt_token=0.05 * single,
        prompt_depth=single / 400_000,
        upload=upload,
        cpu=cpu,
        device=0.35 * rest / gib,
        cpu_row=0.2,
        device_row=0.3,
        dropped_row=0.9,
        cpu_start=0.02 * layer,
        cpu_part=0.06 * layer,
        handoff=0.06 * layer,
        overlap=0.85,
        contention=0.1,
        admission=0.3 * cpu,
        split_part=0.005 * layer,
        bulk=_median(timings.bulk[in_bulk] / timings.bulk_gib[in_bulk], upload) / upload,
    )


def _to_free(costs: Costs) -> Floats:
    """Any values of these stand for positive costs and an overlap below 1."""
    values: Floats = np.array(costs)
    values[_OVERLAP] /= 1 - values[_OVERLAP]
    return np.log(values)


def _to_costs(free: Floats) -> Costs:
    values = np.exp(free)
    values[_OVERLAP] /= 1 + values[_OVERLAP]
    return Costs._make(values.tolist())


def _objective(
    timings: TimerSamples, guess: Floats, weights: Floats, noise: Floats
) -> Callable[[Floats], float]:
    def improbability(free: Floats) -> float:
        misfit = (TAILS + 1) * np.log1p((timings.residuals(_to_costs(free)) / noise) ** 2 / TAILS)
        return float(weights @ misfit + (((free - guess) / SPREAD) ** 2).sum())

    return improbability


def _descend(timings: TimerSamples, free: Floats, guess: Floats, weights: Floats, rounds: int) -> Floats:
    """Gauss-Newton, with each residual weighted down by how much it looks like an outlier."""
    nudge, stiffness = 1e-3, np.array(SPREAD) ** -2
    for _ in range(rounds):
        residuals = timings.residuals(_to_costs(free))
        noise = timings.noise(residuals)
        nudged = [timings.residuals(_to_costs(free + shift)) for shift in nudge * np.eye(len(free))]
        slopes = (np.array(nudged) - residuals) / nudge
        weighted = slopes * weights * (TAILS + 1) / (TAILS * noise**2 + residuals**2)
        curvature = weighted @ slopes.T + np.diag(stiffness)
        move = np.linalg.solve(curvature, weighted @ residuals + stiffness * (free - guess))
        move /= max(1, np.abs(move).max())
        tries = [free - length * move for length in (0, 0.1, 0.4, 1)]
        free = min(tries, key=_objective(timings, guess, weights, noise))
    return free
