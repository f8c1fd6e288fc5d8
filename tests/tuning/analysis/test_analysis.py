"""The cost model and the search, on simulated machines whose terms are known."""

import json
import pickle
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from expertd.engine.protocol.config import GIB, CacheSettings
from expertd.engine.protocol.errors import UserError
from expertd.engine.tools.replay import OUTCOME, Route
from expertd.tuning.analysis import recording as recording_module
from expertd.tuning.analysis.answers import analyse, compare
from expertd.tuning.analysis.cost import Costs, describe, step_seconds
from expertd.tuning.analysis.loops import find_loops
from expertd.tuning.analysis.recording import load_log
from expertd.tuning.analysis.search import Estimate, choose
from expertd.tuning.reports.figures import Prediction
from expertd.tuning.reports.report import AnalysisRequest, NeedsProbes, Report
from expertd.tuning.reports.summary import looks_busy
from expertd.tuning.routing_log.writer import RoutingLog
from tests.tuning.simulation import FINGERPRINT, SMALL, Machine, Router, Simulation

SIZE = 1536  # a quarter of the experts
SHARE_0, HALF, HIGH = (CacheSettings(SIZE, share) for share in (0.0, 0.5, 0.9))
NO_CACHE = CacheSettings(0, 0.0)
SLOW_LINK = Machine(upload_gibs=5, cpu_gibs=25)
SLOW_CPU = Machine(upload_gibs=24, cpu_gibs=2)

CONTENDED = replace(SLOW_LINK, cpu_gibs=1, core_wait=0.8)
FIXED = {"fixed_size": True, "fixed_share": True}


class Served:
    def __init__(self, folder: Path, machine: Machine, **traffic):
        self.folder, self.traffic = folder, traffic
        self.server, self.router = Simulation(SMALL, machine), Router(SMALL)

    def run(self, settings, n_steps):
        self.log(settings, self.router.chat(n_steps, **self.traffic))

    def log(self, settings, steps):
        self.server.run(settings, steps)
        self.server.write(self.folder)

    def ask(self, current, **limits):
        question = AnalysisRequest(self.folder, FINGERPRINT, current, **{"max_size_mib": SIZE} | limits)
        return analyse(question, lambda _: None)

    def tune(self, current, **limits):
        """A job: serves, then probes once if it is asked to."""
        self.run(current, 400)
        if isinstance(answer := self.ask(current, **limits), NeedsProbes):
            for probe in answer.probes:
                self.run(probe, answer.tokens)
            answer = self.ask(current, **limits)
        assert isinstance(answer, Report), answer
        return answer

    def true_speeds(self, table):
        """On traffic that the tuner has not seen."""
        router = Router(SMALL, seed=7)
        warm_up, steps = router.chat(64), router.chat(400, **self.traffic)
        tokens = sum(step.n_tokens for step in steps if step.phase == "decode")
        speeds = {}
        for settings in table:
            server = deepcopy(self.server)
            server.run(CacheSettings(settings.size_mib, 0.0), warm_up)
            speeds[settings] = tokens / server.run(settings, steps)
        return speeds


@pytest.mark.parametrize(
    ("machine", "traffic"),
    [
        (SLOW_LINK, {}),
        (SLOW_CPU, {"prompt": 100}),
        (Machine(10, 12, overlap=0.5, cpu_part_ms=0.2), {"streams": 4}),
        (Machine(8, 10, device_gibs=15, noise=0.1, stalls=0.1), {"prompt": 20}),
    ],
    ids=["slow link", "slow CPU", "four streams, half overlap", "slow device, noisy"],
)
def test_finds_the_speeds_and_the_best_setting(tmp_path, machine, traffic):
    served = Served(tmp_path, machine, **traffic)
    report = served.tune(SHARE_0)

    assert report.speeds.upload_gibs == pytest.approx(machine.upload_gibs, rel=0.06)
    assert report.speeds.cpu_gibs == pytest.approx(machine.cpu_gibs, rel=0.06)
    assert report.speeds.batch_tokens == traffic.get("streams", 1)
    predicted = {p.settings: p.tokens_per_second for p in report.table if p.settings.size_mib in (0, SIZE)}
    true = served.true_speeds(predicted)
    assert true[report.recommendation.settings] > 0.95 * max(true.values())
    assert predicted == pytest.approx(true, rel=0.1)
    assert ("too busy to trust" in report.render()) == bool(machine.stalls)


@pytest.mark.parametrize("overlap", [0.2, 1.0])
def test_learns_how_far_the_cpu_overlaps(tmp_path, overlap):
    report = Served(tmp_path, Machine(8, 8, overlap=overlap)).tune(SHARE_0)
    assert report.speeds.overlap == pytest.approx(overlap, abs=0.15)
    assert report.speeds.step_ms + report.speeds.device_ms == pytest.approx(4.3 + 1.9, rel=0.2)


def test_says_what_is_missing_instead_of_guessing(tmp_path):
    served = Served(tmp_path, SLOW_LINK)
    assert served.ask(SHARE_0) == NeedsProbes("The routing log is empty.", (SHARE_0,), 192)
    served.run(SHARE_0, 50)
    assert "50 generated tokens" in served.ask(SHARE_0).reason
    served.run(SHARE_0, 200)
    missing = served.ask(SHARE_0)
    assert "on the CPU" in missing.reason
    assert [probe.policy for probe in missing.probes[3:]] == ["value"]
    assert served.ask(SHARE_0, fixed_policy=True).probes == (HALF, HIGH, NO_CACHE)


def test_a_slow_link_gets_a_high_share_and_the_report_travels(tmp_path):
    report = Served(tmp_path, SLOW_LINK).tune(SHARE_0)
    assert report.recommendation.settings.cpu_share >= 0.8
    assert report.gain > 1 > report.gain_uncertainty > 0
    assert (
        Report.from_json(json.loads(json.dumps(asdict(report))))
        == pickle.loads(pickle.dumps(report))
        == report
    )

    flags = f"--moe-cache-mib {SIZE} --moe-cache-cpu-share {report.classlru.cpu_share:g}"
    speed = f"{report.recommendation.tokens_per_second:.1f}"
    assert flags in report.render() and f" *{speed}" in report.render()
    assert f"`{flags}`" in report.render(markdown=True) and f"| **{speed}** |" in report.render(markdown=True)


def test_no_cache_wins_where_the_device_is_no_help(tmp_path):
    report = Served(tmp_path, Machine(2, 40, device_gibs=30)).tune(SHARE_0)
    assert report.recommendation.settings == NO_CACHE
    assert "`--moe-cache-mib 0`" in report.render(markdown=True)


def test_advises_whole_layers_where_a_cache_cannot_pay(tmp_path):
    report = Served(tmp_path, Machine(0.5, 60, cpu_part_ms=1)).tune(
        SHARE_0, max_size_mib=800, fixed_policy=True
    )
    assert report.recommendation.settings == NO_CACHE
    assert ["-ncmoe 7 " in advice for advice in report.advice] == [True]


def test_advises_residency_and_pinning(tmp_path):
    report = Served(tmp_path, SLOW_CPU).tune(SHARE_0, room_mib=8000, pinned=False)
    residency, pinning = report.advice
    assert "6144 MiB" in residency and "--load-mode none" in pinning


def test_stays_put_among_near_ties(tmp_path):
    current = CacheSettings(SIZE - 8, 0.0, "value")
    report = Served(tmp_path, Machine(24, 0.5)).tune(current)
    assert (report.recommendation.settings, report.gain, report.advice) == (current, 0, ())


@pytest.mark.parametrize(("seconds", "policy"), [(0.96, "value"), (0.9, "classlru")])
def test_gives_up_the_policy_that_adapts_only_for_a_large_gain(seconds, policy):
    def priced(settings, seconds):
        prediction = Prediction(settings, 1 / seconds, 1 / seconds, 0.0, 0.5)
        return Estimate(prediction, seconds, np.array([seconds]), seconds, known=True)

    current = priced(replace(HIGH, policy="value"), 1.0)
    assert choose([current, priced(HIGH, seconds)], current).settings.policy == policy


@pytest.mark.parametrize("fixed", ["size", "share"])
def test_leaves_a_fixed_setting_alone(tmp_path, fixed):
    current = CacheSettings(1000, 0.3)
    report = Served(tmp_path, SLOW_LINK).tune(current, **{f"fixed_{fixed}": True})
    sizes, shares = ({getattr(p.settings, name) for p in report.table} for name in ("size_mib", "cpu_share"))
    assert (sizes == {1000}, shares == {0.3}) == (fixed == "size", fixed == "share")


def test_a_size_limit_that_costs_speed_is_named(tmp_path):
    served = Served(tmp_path, Machine(10, 8))
    served.run(HALF, 200)
    served.run(NO_CACHE, 50)
    report = served.ask(HALF, max_size_mib=400, room_mib=SIZE, fixed_share=True)
    assert report.gain < 0
    assert "The size limit of 400 MiB is the cause." in report.render().splitlines()[1]


def test_a_busy_hours_times_can_be_left_behind(tmp_path):
    served = Served(tmp_path, replace(SLOW_LINK, stalls=0.3))
    served.run(HALF, 200)
    served.server.machine = SLOW_LINK
    served.run(HALF, 60)
    assert looks_busy(served.ask(HALF, **FIXED))
    fresh = served.ask(HALF, fresh_steps=60, **FIXED)
    assert (looks_busy(fresh), fresh.workload.decode_tokens) == (False, 260)


def test_times_from_a_contended_cpu_count_only_while_there_are_no_others(tmp_path):
    served = Served(tmp_path, CONTENDED)
    served.run(HALF, 200)
    busy = served.ask(HALF, **FIXED)
    assert (busy.contended, busy.speeds.cpu_gibs) == (True, pytest.approx(1, rel=0.1))
    assert not served.ask(HALF, contention_limit=1, **FIXED).contended

    served.server.machine = SLOW_LINK
    served.run(SHARE_0, 100)
    assert (
        "on the CPU" in served.ask(HALF, **FIXED).reason
    )  # so it asks for a probe, now that one would count
    served.run(HALF, 100)
    served.server.machine = CONTENDED
    served.run(HALF, 300)
    quiet = served.ask(HALF, **FIXED)
    assert (quiet.contended, quiet.speeds.cpu_gibs) == (False, pytest.approx(25, rel=0.1))
    assert quiet.workload.decode_tokens == 700


def test_the_steps_before_a_wait_shows_in_the_log_are_contended_too(tmp_path):
    served = Served(tmp_path, replace(CONTENDED, core_wait=0))
    for _ in range(30):  # requests, each of which finds the measure at rest
        for core_wait, steps in ((0, 3), (0.8, 4)):
            served.server.machine = replace(CONTENDED, core_wait=core_wait)
            served.run(HALF, steps)
    assert served.ask(HALF, **FIXED).contended


@pytest.mark.parametrize("busy", [SHARE_0, HIGH])
def test_a_trial_is_not_judged_by_times_from_a_contended_cpu(tmp_path, busy):
    served = Served(tmp_path, SLOW_LINK)
    for settings in (SHARE_0, HIGH):
        served.server.machine = CONTENDED if settings == busy else SLOW_LINK
        served.run(settings, 200)
    assert "Other programs" in compare(tmp_path, FINGERPRINT, SHARE_0, HIGH).reason
    assert compare(tmp_path, FINGERPRINT, SHARE_0, HIGH, 1).core_wait == 0.8


def test_a_trial_is_not_flattered_by_a_slower_past(tmp_path):
    served = Served(tmp_path, replace(SLOW_LINK, step_ms=12))
    served.run(HALF, 150)
    served.server.machine = SLOW_LINK
    served.run(HALF, 128)
    served.run(alike := CacheSettings(SIZE + 12, 0.5), 128)
    assert compare(tmp_path, FINGERPRINT, HALF, alike).verdict == "same"


def test_prefill_counts_in_the_speed(tmp_path):
    best = Served(tmp_path, SLOW_LINK, prompt=512).tune(SHARE_0).recommendation
    assert best.tokens_per_second < 0.6 * best.decode_tokens_per_second


def test_a_lookup_with_no_cpu_miss_pays_for_no_cpu_part(tmp_path):
    served, roomy = Served(tmp_path, Machine(10, 20, cpu_part_ms=1)), CacheSettings(4600, 0.5)
    served.run(SHARE_0, 100)
    served.run(HALF, 200)
    report = served.ask(roomy, fixed_size=True, fixed_share=True)
    assert report.current.tokens_per_second == pytest.approx(served.true_speeds([roomy])[roomy], rel=0.1)


def test_a_setting_is_priced_in_the_room_that_each_step_left_it(tmp_path):
    served = Served(tmp_path, SLOW_LINK)
    served.run(replace(NO_CACHE, room_mib=SIZE // 2), 50)
    served.run(replace(HALF, room_mib=SIZE // 2), 300)
    now = replace(HALF, room_mib=10)  # as during a long prompt
    speeds = {p.settings.size_mib: p.tokens_per_second for p in served.ask(now, fixed_share=True).table}
    assert speeds[SIZE] == speeds[SIZE // 2] > speeds[SIZE // 4]


def test_the_time_around_a_step_counts_too(tmp_path):
    def token_seconds(around):
        served = Served(tmp_path / str(around), SLOW_LINK)
        served.log(HALF, [replace(step, other_seconds=around) for step in served.router.chat(200)])
        return 1 / served.ask(HALF, fixed_size=True, fixed_share=True).current.tokens_per_second

    assert token_seconds(0.005) - token_seconds(0) == pytest.approx(0.005)


@pytest.mark.parametrize(
    ("route", "pipelined", "lookup", "seconds"),
    [
        (Route.OFFLOADED, False, {"uploads": 50}, 0.2 + 0.5),
        (Route.OFFLOADED, True, {"uploads": 50}, 0.5),
        (Route.OFFLOADED, True, {"uploads": 10}, 0.2),
        (Route.SPLIT, False, {"uploads": 10, "cpu": 40, "cpu_rows": 120}, 0.2 + 40 * 0.002 * 2),
        (Route.SHARED, False, {"cpu": 4, "later": 3}, 0.2 + 4 * 0.002 * 50.5 + 3 * 0.001),
    ],
)
def test_the_price_of_each_way_through_a_batch(route, pipelined, lookup, seconds):
    expert = SMALL.groups[0].expert_bytes / GIB
    costs = Costs(0.2, upload=0.01 / expert, cpu=0.002 / expert, cpu_row=0.5, admission=0.001 / expert)
    outcomes = np.zeros(1, OUTCOME)
    for name, value in (lookup | {"path": route, "n_tokens": 100}).items():
        outcomes[name] = value
    step = replace(Router(SMALL).step(100, "prefill"), pipelined=pipelined)
    assert step_seconds(costs, describe(SMALL, [step], outcomes, np.zeros(1, int))) == pytest.approx(
        [seconds]
    )


@pytest.mark.parametrize("period", [1, 7, 60])
def test_finds_a_loop_of_any_period(period):
    router = Router(SMALL)
    before, loop = router.chat(100), router.chat(period) * (240 // period)
    looping = find_loops(SMALL, before + loop + router.chat(100))
    assert looping[100 + period : 100 + len(loop)].all()
    assert not looping[:80].any() and not looping[-80:].any()


def test_finds_a_loop_that_was_drafted():
    steps = Router(SMALL).chat(3, streams=8) * 20
    assert find_loops(SMALL, [replace(step, n_sequences=1, rejected=3) for step in steps])[10:].all()


def test_rejected_drafts_cost_time_and_count_as_no_tokens(tmp_path):
    def speed(rejected):
        served = Served(tmp_path / str(rejected), SLOW_LINK)
        steps = served.router.chat(300, streams=4)
        served.log(HALF, [replace(step, n_sequences=1, rejected=rejected) for step in steps])
        report = served.ask(HALF, fixed_size=True, fixed_share=True)
        return report.current.tokens_per_second, report.workload.decode_tokens

    (all_kept, many), (one_kept, few) = speed(0), speed(3)
    assert (many, few) == (1200, 300)
    assert all_kept == pytest.approx(4 * one_kept)


def test_neither_a_loop_nor_a_filling_cache_moves_the_prediction(tmp_path):
    plain = Served(tmp_path / "plain", SLOW_LINK).tune(SHARE_0)
    served = Served(tmp_path / "spoiled", SLOW_LINK)
    served.log(SHARE_0, Router(SMALL, seed=3).chat(3) * 400)
    spoiled = served.tune(SHARE_0)
    assert spoiled.workload.looping_tokens >= 1190 and spoiled.workload.filling_tokens > 0
    assert spoiled.current.tokens_per_second == pytest.approx(plain.current.tokens_per_second, rel=0.05)
    recording, _ = load_log(served.folder, FINGERPRINT)
    assert recording.filling[2] and not (recording.warm & recording.filling).any()


@pytest.mark.parametrize(
    ("machine", "old", "new", "verdict"),
    [
        (SLOW_LINK, SHARE_0, HIGH, "better"),
        (SLOW_CPU, SHARE_0, HIGH, "worse"),
        (SLOW_CPU, NO_CACHE, SHARE_0, "better"),
        (replace(SLOW_LINK, stalls=0.05), HALF, CacheSettings(SIZE + 12, 0.5), "same"),
    ],
)
def test_compares_a_change(tmp_path, machine, old, new, verdict):
    served = Served(tmp_path, machine, prompt=40)
    served.run(old, 200)
    assert isinstance(compare(tmp_path, FINGERPRINT, old, new), NeedsProbes)
    served.run(new, 200)
    comparison = compare(tmp_path, FINGERPRINT, old, new)
    assert comparison.verdict == verdict
    if verdict == "same":
        assert comparison.predicted == pytest.approx(comparison.measured, rel=0.05)
    else:
        assert comparison.predicted is None  # one speed had never been measured


def test_a_trial_counts_the_time_around_a_step_and_notices_stalls(tmp_path):
    def judged(around, stalls):
        served = Served(tmp_path / str(around), replace(SLOW_LINK, stalls=stalls))
        for settings in (SHARE_0, HIGH):
            served.log(settings, [replace(step, other_seconds=around) for step in served.router.chat(100)])
        return compare(served.folder, FINGERPRINT, SHARE_0, HIGH)

    quiet, busy = judged(0, 0), judged(1.0, 0.1)
    assert 0.9 < busy.baseline < busy.measured < 1 < quiet.baseline
    assert quiet.stalled < 0.01 and busy.stalled > 0.1


def test_easier_traffic_does_not_hide_a_harmful_change(tmp_path):
    served = Served(tmp_path, SLOW_LINK)
    smaller = CacheSettings(1100, 0.0)
    before = served.server.run(SHARE_0, Router(SMALL, variety=1.2).chat(200))
    after = served.server.run(smaller, Router(SMALL, variety=0.6).chat(200))
    served.server.write(tmp_path)
    assert after < before
    assert compare(tmp_path, FINGERPRINT, SHARE_0, smaller).verdict == "worse"


def test_reads_only_the_recent_steps_of_this_machine(tmp_path, monkeypatch):
    server = Simulation(SMALL, SLOW_CPU)
    server.run(HALF, Router(SMALL).chat(100))
    elsewhere = RoutingLog(tmp_path, FINGERPRINT, 1 << 30)
    elsewhere.machine = "another card"
    for record in server.records:
        elsewhere.append(record)
    elsewhere.close()
    Served(tmp_path, SLOW_LINK).run(SHARE_0, 600)
    assert load_log(tmp_path, FINGERPRINT)[0].settings == [SHARE_0]

    whole = load_log(tmp_path, FINGERPRINT)[0].steps
    monkeypatch.setattr(recording_module, "WINDOW_BYTES", 40_000)
    recent = load_log(tmp_path, FINGERPRINT)[0].steps
    assert 100 < len(recent) < 200 and recent == whole[-len(recent) :]


@pytest.mark.parametrize(
    ("machines", "pooled"),
    [(["flags", "flags-a"], 2), (["flags", "flags-a", "flags-b"], 1), (["other", "flags-a"], 1)],
)
def test_a_log_that_names_no_card_counts_as_the_first_cards(tmp_path, machines, pooled):
    server = Simulation(SMALL, SLOW_CPU)
    server.run(HALF, Router(SMALL).chat(20))
    log = RoutingLog(tmp_path, FINGERPRINT, 1 << 30)
    for log.machine in machines:
        for record in server.records:
            log.append(record)
    log.close()
    steps = sum(hasattr(record, "phase") for record in server.records)
    assert len(load_log(tmp_path, FINGERPRINT)[0].steps) == pooled * steps


def test_a_bad_file_is_named_and_does_not_stop_a_job(tmp_path):
    (bad := tmp_path / "0000000001.routing").write_bytes(b"not a log at all")
    served = Served(tmp_path, SLOW_LINK)
    with pytest.raises(UserError, match="not a routing log"):
        served.ask(SHARE_0)
    (warning,) = served.tune(SHARE_0).warnings
    assert str(bad) in warning and bad.read_bytes() == b"not a log at all"
    with pytest.raises(UserError, match="another model"):
        analyse(AnalysisRequest(tmp_path, "other", SHARE_0, SIZE), lambda _: None)
