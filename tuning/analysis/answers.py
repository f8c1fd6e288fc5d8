"""The tuner's two questions of a routing log. For child processes alone."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from expertd.engine.protocol.config import CLASSLRU, CONTENTION_LIMIT, CacheSettings
from expertd.engine.tools.replay import Route
from expertd.tuning.analysis.advice import advise
from expertd.tuning.analysis.comparison import judge
from expertd.tuning.analysis.cost import device_seconds, fixed_seconds
from expertd.tuning.analysis.fit import Fit, fit
from expertd.tuning.analysis.probes import find_missing
from expertd.tuning.analysis.recording import Mask, Recording, load_log
from expertd.tuning.analysis.search import Estimate, Sample, candidates, choose, gain, price
from expertd.tuning.reports.figures import FittedSpeeds, Workload
from expertd.tuning.reports.report import AnalysisRequest, Comparison, NeedsProbes, Report
from expertd.tuning.reports.summary import explain_contention

MIN_TOKENS = 96  # of decode, for a log to stand for the traffic
OWN_TRAFFIC_BELOW = 256  # tokens from clients: with fewer, a job's own traffic is scored too


def analyse(question: AnalysisRequest, progress: Callable[[float], None]) -> Report | NeedsProbes:
    """The best setting for the logged traffic. UserError if no file of the log can be used."""
    current = replace(question.current, room_mib=None)  # of this moment, while the log has each step's
    question = replace(question, current=current)
    recording, errors = load_log(question.folder, question.fingerprint)
    if recording is None:
        return NeedsProbes("The routing log is empty.", (current,), 2 * MIN_TOKENS)
    if question.fresh_steps is not None:
        recording = recording.trusting(recording.last(question.fresh_steps))
    if not question.older_times:
        recording = recording.trusting(~recording.older)
    quiet = recording.core_wait <= question.contention_limit
    answer = _search(question, recording.trusting(quiet), progress)
    if isinstance(answer, NeedsProbes) and not quiet[-1]:
        # The CPU is still contended, so no probe would count either. The report says what it rests on.
        answer = _search(question, recording, progress)
    return replace(answer, warnings=tuple(map(str, errors))) if isinstance(answer, Report) else answer


def _search(
    question: AnalysisRequest, recording: Recording, progress: Callable[[float], None]
) -> Report | NeedsProbes:
    progress(0.1)
    current, traffic = question.current, scored_steps(recording)
    workload = count_tokens(recording, traffic)
    if workload.decode_tokens < MIN_TOKENS:
        looping = f", apart from {workload.looping_tokens} of looping output" * bool(workload.looping_tokens)
        reason = (
            f"The routing log has {workload.decode_tokens} generated tokens{looping}. It needs {MIN_TOKENS}."
        )
        return NeedsProbes(reason, (current,), 2 * MIN_TOKENS)
    if (model := fit(recording, recording.warm)) is None:
        reason = "Every logged step ran while the cache filled, beside busy programs or before an upgrade."
        return NeedsProbes(reason, (current,), MIN_TOKENS)

    sample, allowed = Sample(recording, traffic, in_rooms=True), candidates(recording.layout, question)
    table: list[Estimate] = []
    for settings in allowed:
        progress(0.3 + 0.7 * len(table) / len(allowed))
        table.append(price(sample, model, settings))
    if missing := find_missing(recording, model, table, current):
        return missing
    now = table[allowed.index(current)] if current in allowed else price(sample, model, current)
    table = [priced for priced in table if priced.known]
    best = choose(table, now)
    upstream = [priced for priced in table if priced.settings.policy == CLASSLRU]
    if not any(priced.settings.size_mib for priced in upstream):
        as_upstream = replace(question, current=replace(current, policy=CLASSLRU))
        upstream = [price(sample, model, each) for each in candidates(recording.layout, as_upstream)]
    upstream += [priced for priced in table if not priced.settings.size_mib]
    benefit, doubt = gain(now, best)
    report = Report(
        recommendation=best.prediction,
        current=now.prediction,
        gain=benefit,
        gain_uncertainty=doubt,
        table=tuple(priced.prediction for priced in table),
        classlru=choose(upstream, now).settings,
        speeds=describe_speeds(sample, model),
        workload=workload,
        advice=tuple(advise(question, sample, model, best)),
        contention_limit=question.contention_limit,
        size_limit_mib=question.max_size_mib if question.max_size_mib < (question.room_mib or 0) else None,
    )
    progress(1.0)
    return report


def compare(
    folder: Path,
    fingerprint: str,
    old: CacheSettings,
    new: CacheSettings,
    contention_limit: float = CONTENTION_LIMIT,
) -> Comparison | NeedsProbes:
    """Judges the log's last change, from `old` to `new`, once both have enough warm steps."""
    recording, _ = load_log(folder, fingerprint)
    if recording is None:
        return NeedsProbes("The routing log is empty.")
    answer = judge(recording.trusting(recording.core_wait <= contention_limit), old, new)
    if isinstance(answer, NeedsProbes) and isinstance(busy := judge(recording, old, new), Comparison):
        return replace(answer, reason=explain_contention(busy.core_wait))
    return answer


def scored_steps(recording: Recording) -> Mask:
    """Routing does not depend on the cache, so steps that ran while it filled still show the traffic."""
    from_clients = ~recording.looping & ~recording.background
    enough = recording.tokens[from_clients & recording.decode].sum() >= OWN_TRAFFIC_BELOW
    return from_clients if enough else ~recording.looping


def count_tokens(recording: Recording, traffic: Mask) -> Workload:
    generated, prefilled = traffic & recording.decode, traffic & ~recording.decode
    masks = generated, prefilled, recording.looping, recording.filling, generated & recording.background
    return Workload(*(int(recording.tokens[mask].sum()) for mask in masks))


def describe_speeds(sample: Sample, model: Fit) -> FittedSpeeds:
    costs, work = model.costs, sample.work(sample.roomy)
    batch = int(np.bincount(work.tokens[work.decode].astype(int)).argmax())
    usual = work.decode & (work.tokens == batch)
    lookups = work.by_step(work.route == Route.CACHED)[usual].mean()
    rows = work.by_step(work.extra_rows)[usual].mean() / max(lookups, 1)
    return FittedSpeeds(
        upload_gibs=1 / costs.upload if model.knows_upload else None,
        cpu_gibs=float(1 / costs.cpu / (1 + costs.cpu_row * rows)) if model.knows_cpu else None,
        batch_tokens=batch,
        step_ms=1e3 * float(fixed_seconds(costs, work)[usual].mean()),
        device_ms=1e3 * float(work.by_step(device_seconds(costs, work))[usual].mean()),
        cpu_part_ms=1e3 * float(costs.cpu_part * lookups),
        overlap=costs.overlap,
        fit_error=model.error,
        stalled=model.stalled,
        core_wait=model.core_wait,
    )
