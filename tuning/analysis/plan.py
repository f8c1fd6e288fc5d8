"""What a larger card, a faster link or faster RAM would give on some traffic."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from expertd.engine.protocol.config import CLASSLRU, CONTENTION_LIMIT, VALUE, CacheSettings
from expertd.engine.protocol.errors import UserError
from expertd.engine.tools.replay import count_slots
from expertd.tuning.analysis.answers import count_tokens, describe_speeds, scored_steps
from expertd.tuning.analysis.cost import BATCH_CLASSES, Costs, Work
from expertd.tuning.analysis.fit import Fit, fit
from expertd.tuning.analysis.recording import Recording, load_log, record
from expertd.tuning.analysis.search import SHARES, Sample, price
from expertd.tuning.reports.figures import FittedSpeeds, Prediction
from expertd.tuning.reports.forecast import Forecast, Upgrade
from expertd.tuning.reports.summary import warnings_on
from expertd.tuning.routing_log.trace import is_mct, read_trace

# For a trace with no timings: about a desktop with a PCIe 4 card and unpinned memory.
ASSUMED = {"upload_gibs": 10.0, "cpu_gibs": 40.0, "step_ms": 12.0}
PARTS = (0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1.0)  # of the experts
FIRST_CACHE = 0.2  # of the experts: the step up from no cache
AS_FAST = 0.003  # a wider tie would show a larger cache as slower than a smaller one
AS_IT_IS = "as it is"
MACHINES = {AS_IT_IS: (1, 1), "link x2": (2, 1), "RAM x2": (1, 2), "both x2": (2, 2)}
FASTER = {"link x2": "a link that is twice as fast", "RAM x2": "RAM that is twice as fast"}


def make_plan(path: Path, sizes_mib: Sequence[int], given: dict[str, float], policy: str | None) -> Forecast:
    """`given` has some of the keys of ASSUMED. With no `policy`, each cell has the better one."""
    recording, warnings = _load(path)
    traffic = scored_steps(recording)
    workload = count_tokens(recording, traffic)
    if not workload.decode_tokens:
        raise UserError(f"{path} has no generated tokens but looping ones: record some ordinary traffic.")
    sample = Sample(recording, traffic)
    measured = fit(recording, recording.core_wait <= CONTENTION_LIMIT) or fit(recording, recording.warm)
    speeds = describe_speeds(sample, measured) if measured else None
    assumed = {
        key: value for key, value in ASSUMED.items() if key not in given and not getattr(speeds, key, None)
    }
    model = _with_speeds(measured, speeds, given | assumed)

    machines = {
        name: replace(
            model, costs=model.costs._replace(upload=model.costs.upload / link, cpu=model.costs.cpu / ram)
        )
        for name, (link, ram) in MACHINES.items()
    }
    logged, full = recording.spans[-1].start.settings, sample.roomy.size_mib

    @cache
    def row(size: int) -> dict[str, Prediction]:
        """By machine. Empty for a size that is too small."""
        options = _options(sample, CacheSettings(size, 0.0, terms=logged.terms), policy)
        # What `value` does depends on the machine, so its replay cannot be shared between them.
        works = {option: None if option.policy == VALUE else sample.work(option) for option in options}
        return {name: _first_good(sample, machine, works) for name, machine in machines.items() if works}

    if small := [size for size in sizes_mib if not row(size)]:
        raise UserError(
            f"A cache of {small[0]} MiB cannot hold the experts of one token: give a larger size."
        )
    start = min(sizes_mib, default=0) if is_mct(path) else logged.size_mib
    start = start if row(start) else 0
    larger = min(2 * start, full) if start else round(FIRST_CACHE * full)
    sizes = sorted({0, *(sizes_mib or {start, larger, *(round(part * full) for part in PARTS)})})
    best = {name: [row(size)[name] for size in sizes if row(size)] for name in machines}

    baseline = row(start)[AS_IT_IS]
    changes = {change: row(start)[name] for name, change in FASTER.items()}
    if larger > start and row(larger):
        changes[f"a cache of {larger} MiB"] = row(larger)[AS_IT_IS]
    upgrades = [Upgrade(change, each, _gain(baseline, each)) for change, each in changes.items()]
    upgrades.sort(key=lambda upgrade: upgrade.gain, reverse=True)
    tuning_gain = 0.0
    if start and not (given or assumed):  # else it is not this machine's
        tuning_gain = _gain(_first_good(sample, model, {replace(logged, room_mib=None): None}), baseline)
    hit_rate = max(each.hit_rate for each in [*best[AS_IT_IS], *changes.values()])
    cautions = tuple(warnings_on(workload, speeds, hit_rate, CONTENTION_LIMIT))
    return Forecast(
        workload,
        speeds,
        given,
        assumed,
        best,
        warnings,
        str(path),
        baseline,
        tuple(upgrades),
        tuning_gain,
        cautions,
    )


def _load(path: Path) -> tuple[Recording, tuple[str, ...]]:
    recording, errors = (None, []) if is_mct(path) else load_log(path, None)
    if not (recording := recording or record(read_trace(path))):
        raise UserError(f"{path} has no steps: serve some requests first.")
    return recording, tuple(map(str, errors))


def _options(sample: Sample, plain: CacheSettings, policy: str | None) -> list[CacheSettings]:
    """Those at the size of `plain` that hold a token's experts, with the simplest to run first."""
    if not plain.size_mib:
        return [replace(plain, policy=policy or CLASSLRU)]
    options = [plain, replace(plain, policy=VALUE), *(replace(plain, cpu_share=each) for each in SHARES[1:])]
    return [
        each for each in options if policy in (None, each.policy) and any(count_slots(sample.layout, each))
    ]


def _with_speeds(measured: Fit | None, speeds: FittedSpeeds | None, values: dict[str, float]) -> Fit:
    model = measured or Fit(Costs(step=0.0), (), np.ones(BATCH_CLASSES), 0.0, True, True)
    costs = model.costs
    if "upload_gibs" in values:
        costs = costs._replace(upload=1 / values["upload_gibs"])
    if "cpu_gibs" in values:
        costs = costs._replace(cpu=1 / values["cpu_gibs"])
    if "step_ms" in values and speeds:
        # Another card: all that it computes changes in proportion.
        scale = values["step_ms"] / (speeds.step_ms + speeds.device_ms)
        terms = ("step", "stream", "depth", "prompt", "prompt_token", "prompt_depth", "device")
        costs = costs._replace(**{term: scale * getattr(costs, term) for term in terms})
    elif "step_ms" in values:
        costs = costs._replace(step=values["step_ms"] / 1e3)
    return replace(model, costs=costs, knows_upload=True, knows_cpu=True)


def _first_good(sample: Sample, model: Fit, works: dict[CacheSettings, Work | None]) -> Prediction:
    table = [price(sample, replace(model, others=()), settings, work) for settings, work in works.items()]
    least = min(priced.seconds for priced in table)
    return next(priced.prediction for priced in table if priced.seconds <= least * (1 + AS_FAST))


def _gain(old: Prediction, new: Prediction) -> float:
    return new.tokens_per_second / old.tokens_per_second - 1
