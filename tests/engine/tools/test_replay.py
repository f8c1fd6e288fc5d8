"""Replay against three oracles: a stock engine's counts, upstream's script, and our own engine."""

import asyncio
import itertools
import json
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.harness.oracle import load_script
from bench.harness.servers import expertd
from expertd.engine.client.supervisor import Engine
from expertd.engine.protocol.config import MIB, CacheSettings, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import Generate
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.engine.tools.replay import total
from expertd.server.cli.program import parse
from expertd.tuning.analysis.loops import find_loops
from expertd.tuning.routing_log.trace import convert, read_trace
from expertd.tuning.routing_log.writer import RoutingLog
from tests.engine.engines import finish, set_cache, text
from tests.tools import paused
from tests.tuning.simulation import SMALL, Machine, Router, Simulation

TRACES = Path(__file__).resolve().parents[4] / "shared" / "traces"
GRANITE = "granite-384mib-share0.95"


def real_trace(name):
    if not (path := TRACES / f"{name}.mct").exists():
        pytest.skip(f"{path} is absent: the real traces are not part of this repository")
    return path


@pytest.fixture(scope="module")
def upstream():
    return load_script()


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    server, router = Simulation(SMALL, Machine(10, 20)), Router(SMALL)
    for settings in (CacheSettings(1000, 0.0), CacheSettings(1000, 0.5), CacheSettings(0, 0.0)):
        server.run(settings, router.chat(64, prompt=100))
    server.write(folder := tmp_path_factory.mktemp("log"))
    return folder


@pytest.fixture(scope="module")
def exported(log, tmp_path_factory):
    convert(log, path := tmp_path_factory.mktemp("mct") / "log.MCT")
    return path


@pytest.fixture
def cli(capsys):
    def run(*words):
        args = parse(list(map(str, words)))
        assert args.run(args) == 0
        return capsys.readouterr().out

    return run


def test_granite_gives_the_stock_engines_counts():
    flags = ["--moe-cache-mib", 384, "--moe-cache-cpu-share", 0.95, "--json"]
    totals = json.loads(subprocess.check_output(expertd("replay", real_trace(GRANITE), *flags)))
    assert " ".join(totals) == "tokens hits misses cpu_misses uploaded_bytes cpu_bytes lookups replay_seconds"
    assert (totals["hits"], totals["misses"], totals["cpu_misses"]) == (19_227, 5_975, 5_278)
    # The engine prints two rounded figures, for batches up to 8 tokens and above. Their sum is 631.01.
    records = list(read_trace(real_trace(GRANITE)))
    so_far = [
        total(records[:count], CacheSettings(384, 0.95)).uploaded_bytes
        for count in range(1, len(records) + 1)
    ]
    large = sum(
        b - a for a, b, step in zip(so_far, so_far[1:], records[1:], strict=False) if step.n_tokens > 8
    )
    assert round(large / MIB, 2) + round((totals["uploaded_bytes"] - large) / MIB, 2) == pytest.approx(631.01)


@pytest.mark.parametrize(
    ("name", "part", "share"),
    [
        ("gpt-oss-120b", 0.1, 0.5),
        ("dsv2-lite", 0.2, 0.95),
        ("olmoe", 0.3, 0),
        ("gpt-oss-20b", 0.4, 0.8),
        ("mixtral", 0.5, 0.3),
    ],
)
def test_agrees_with_upstreams_script(upstream, name, part, share):
    records = list(read_trace(real_trace(name)))
    size_mib = int(part * records[0].layout.host_bytes / MIB)
    ours = total(records, CacheSettings(size_mib, share), skip_tokens=100)
    theirs = upstream.replay(upstream.read_trace(real_trace(name)), size_mib, share, 100)
    assert (ours.uploaded_bytes / 2**30 / ours.tokens, ours.cpu_bytes / 2**30 / ours.tokens) == theirs


def test_finds_the_loops_in_real_routing():
    start, *steps = read_trace(real_trace("gpt-oss-120b"))
    looping = find_loops(start.layout, steps)
    assert looping[:399].mean() > 0.9 and looping[798:1197].mean() > 0.9
    assert looping[399:798].mean() < 0.1


@pytest.mark.anyio
@pytest.mark.parametrize("shape", ["tiny", "tiny-hybrid"])
async def test_our_log_replays_to_our_counters(synthetic, tmp_path, shape):
    log = RoutingLog(tmp_path, "model", 4 * MIB)
    config = EngineConfig(
        (synthetic(shape),),
        device="emulated",
        moe_cache_mib=2,
        moe_cache_cpu_share=0.5,
        threads=1,
        ctx_size=2048,
        batch_reports=True,
    )
    engine = Engine(config, log.append)
    await engine.start()
    try:
        host_mib = engine.layout.host_bytes / MIB
        sizes = itertools.cycle([round(part * host_mib) for part in (0.5, 0.5, 0, 0.3, 0.8)])
        shares = itertools.cycle([0.9, 0.3, 0.0])

        def stream(seed, length, max_tokens):
            sampling = {"temperature": 2, "seed": seed, "ignore_eos": True}
            return engine.submit(Generate(text(seed, length), max_tokens, sampling))

        # One stream runs through the changes. Each setting also serves three of its own, side by side.
        lasting = stream(0, 5, 1500)
        for turn in range(15):
            await set_cache(engine, CacheSettings(next(sizes), next(shares)))
            with paused(engine.pid):
                brief = [stream(turn + length, length, 8) for length in (20, 32, 90)]
            await asyncio.gather(*map(finish, brief))
        lasting.cancel()
        await finish(lasting)
    finally:
        await engine.stop()
        log.close()

    records, counted = list(read_trace(tmp_path)), engine.counters.stats()
    assert len({record.settings for record in records if isinstance(record, CacheCheckpoint)}) > 8
    assert max(record.n_sequences for record in records if isinstance(record, Step)) > 1
    assert min(counted.hits, counted.upload_misses, counted.cpu_misses, counted.uncached_bytes) > 0
    replayed = total(records)
    assert (
        replayed.hits,
        replayed.misses,
        replayed.cpu_misses,
        replayed.uploaded_bytes,
        replayed.cpu_bytes,
    ) == (
        counted.hits,
        counted.upload_misses + counted.cpu_misses,
        counted.cpu_misses,
        counted.decode_upload_bytes,
        counted.share_bytes + counted.uncached_bytes,
    )


def test_mct_survives_import_and_export(cli, tmp_path):
    cli("convert-trace", real_trace(GRANITE), tmp_path / "in.routing")
    cli("convert-trace", tmp_path / "in.routing", tmp_path / "out.mct")
    assert (tmp_path / "out.mct").read_bytes() == real_trace(GRANITE).read_bytes()


def test_upstream_reads_our_export(upstream, log, exported):
    ours = total(read_trace(log), CacheSettings(1500, 0.7))
    theirs = upstream.replay(upstream.read_trace(exported), 1500, 0.7, 0)
    assert theirs == (ours.uploaded_bytes / 2**30 / 192, ours.cpu_bytes / 2**30 / 192)


def test_a_failed_conversion_harms_nothing(exported, tmp_path):
    (kept := tmp_path / "kept.routing").write_bytes(b"mine")
    with pytest.raises(UserError, match="File exists"):
        convert(exported, kept)
    (bad := tmp_path / "bad.mct").write_bytes(exported.read_bytes() + b"\xff" * 40)
    with pytest.raises(UserError, match="damaged"):
        convert(bad, tmp_path / "new.routing")
    assert kept.read_bytes() == b"mine" and sorted(tmp_path.iterdir()) == [bad, kept]


@given(st.data(), st.binary(max_size=4))
def test_a_damaged_mct_replays_or_gets_a_clear_error(exported, data, noise):
    whole = exported.read_bytes()[:1000]
    at = data.draw(st.integers(0, 250))
    (path := exported.with_name("damaged.mct")).write_bytes(whole[:at] + noise + whole[at + 4 :])
    with suppress(UserError):
        assert total(read_trace(path), CacheSettings(1000, 0.5)).lookups <= 1000 // 16


def test_a_torn_mct_reads_up_to_its_last_whole_record(exported, tmp_path):
    (torn := tmp_path / "torn.mct").write_bytes(exported.read_bytes()[:-3])
    assert total(read_trace(torn), CacheSettings(1000, 0.5)).lookups == 192 * SMALL.n_layer - 1


def test_replay_follows_the_log_or_the_flags(cli, log):
    def totals(*flags):
        return json.loads(cli("replay", log, "--json", *flags)) | {"replay_seconds": 0}

    tallies = [record.stats for record in read_trace(log) if isinstance(record, Step)]
    assert totals()["cpu_bytes"] == sum(stats.share_bytes + stats.uncached_bytes for stats in tallies)
    assert totals("--skip-tokens", 110)["tokens"] == 3 * 164 - 110
    machine = ("--moe-cache-policy", "classlru", "--upload-gibs", 5, "--cpu-gibs", 20)
    auto = totals("--moe-cache-mib", 900, "--moe-cache-cpu-share", "AUTO", *machine)
    assert (
        auto == totals("--moe-cache-mib", 900, "--moe-cache-cpu-share", 0.8) != totals("--moe-cache-mib", 900)
    )


def test_plan_measures_a_log_and_assumes_for_an_mct(cli, log, exported):
    measured = json.loads(cli("plan", log, "--json", "--moe-cache-mib", "1000,3000"))
    assert measured["assumed"] == {} and measured["speeds"]["cpu_gibs"] == pytest.approx(20, rel=0.05)
    speeds = {name: [p["tokens_per_second"] for p in column] for name, column in measured["best"].items()}
    assert speeds["as it is"][1] < speeds["as it is"][2] < speeds["link x2"][2] < speeds["both x2"][2]

    # With no cache, a token is its fixed cost and 32 experts of 12 MiB on the CPU.
    given_speeds = json.loads(cli("plan", exported, "--json", "--cpu-gibs", 15, "--step-ms", 5))
    assert given_speeds["best"]["as it is"][0]["tokens_per_second"] == pytest.approx(1 / (0.005 + 0.375 / 15))
    assert "assumed: --upload-gibs 10." in cli(
        "plan", exported, "--markdown", "--cpu-gibs", 15, "--step-ms", 5
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("replay {mct}", "add --moe-cache-mib"),
        ("replay {mct} --moe-cache-mib -1", "'-1' is not a whole number"),
        ("replay {mct} --moe-cache-mib 900 --moe-cache-cpu-share nan", "not a number from 0 to 1"),
        ("replay {mct} --moe-cache-mib 900 --moe-cache-cpu-share auto", "add --upload-gibs"),
        ("replay {mct} --moe-cache-mib 900 --moe-cache-policy fifo", "classlru"),
        ("replay {mct}.gone --moe-cache-mib 900", "No such file"),
        ("plan {mct} --moe-cache-mib 5", "cannot hold the experts of one token"),
        ("plan {mct} --upload-gibs 0", "not a number of 0.001 or more"),
        ("plan {mct}.gone", "No such file"),
        ("convert-trace {mct} {mct}.txt", "names no format"),
    ],
)
def test_a_wrong_value_gets_a_clear_error(cli, exported, words, message):
    with pytest.raises(UserError, match=message):
        cli(*(word.format(mct=exported) for word in words.split()))


def test_an_unknown_policy_in_a_log_is_named(log):
    start, *steps = itertools.islice(read_trace(log), 3)
    with pytest.raises(UserError, match="no cache policy named later"):
        total([replace(start, settings=CacheSettings(1000, 0, "later")), *steps])
