"""What version 1 of each format stored. The files never change: every later release must open them."""

import shutil
from pathlib import Path

import pytest

from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.hot_set import HotSetFile
from expertd.engine.protocol.routing import CacheCheckpoint
from expertd.engine.tools.replay import replay, total
from expertd.engine.worker.saving.folder import SaveFolder
from expertd.server.cli.program import parse
from expertd.server.engine_config import engine_config
from expertd.server.settings.sources import load_settings
from expertd.tuning.jobs.store import Key, Store
from expertd.tuning.reports.report import Report
from expertd.tuning.routing_log.trace import read_trace
from expertd.tuning.routing_log.writer import name_machine

FINGERPRINT = "92dab58f32679792"  # of the tiny model that they were written for


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("formats") / "1", tmp_path / "state")


def test_the_routing_log_replays_to_the_counts_that_it_holds(folder):
    records = list(read_trace(folder / "routing"))
    tallies = [record.tally for record in records if not isinstance(record, CacheCheckpoint)]
    assert {record.settings.policy for record in records if isinstance(record, CacheCheckpoint)} == {
        "value",
        "classlru",
    }
    replayed = total(records)
    assert replayed.tokens == 71
    assert replayed.hits == sum(tally.hits for tally in tallies) > 0
    assert replayed.cpu_misses == sum(tally.cpu_misses for tally in tallies) > 0


@pytest.mark.parametrize(
    ("flags", "stored"),
    [
        ("", "ee290e7e3c2324ad"),
        ("--device CUDA0 -t 8 -tb 12 -ngl 20", "6731e88e9933ef44"),
        ("--device CUDA0,CUDA1 -ts 3,1 --load-mode none --no-host", "41d95b75203ed4ca"),
        ("--rpc 127.0.0.1:50052 --load-mode mmap -ngl auto", "8964e3f41771a0db"),
        ("--device emulated --emulated-link-gibs 0.5 --emulated-vram-mib 600", "b87beb2852aa6c75"),
        ("--device cpu -ngl all", "58e471f67cb0da9c"),
        ("--mlock", "440d66e68573344d"),
    ],
)
def test_the_same_flags_name_the_machine_as_in_a_stored_log(flags, stored):
    """Or the tuner would pass over that log as another machine's."""
    config = engine_config(load_settings(parse(["serve", *flags.split()])), ())
    assert name_machine(config) == stored


def test_the_hot_set_fills_a_cache(folder):
    start, *steps = (record for record in read_trace(folder / "routing"))
    snapshot = HotSetFile(folder / "hot-set", FINGERPRINT).read()
    warm = replay(CacheCheckpoint(start.layout, CacheSettings(3, 0.5), snapshot), steps[:4])
    assert not warm.outcomes["filling"].any()


def test_a_conversation_opens_with_its_image_and_its_checkpoint(folder):
    conversations = SaveFolder(folder / "conversations", 10**6, f"{FINGERPRINT}-{0:016}")
    (saved,) = conversations.scan()
    parked = conversations.read(saved.name)
    assert (parked.tokens, parked.anchor) == ([7, -1 - 2**127, 9], 2)
    assert (parked.state, parked.checkpoints) == (b"cells", {2: b"window"})


def test_the_history_and_the_saved_result_open(folder):
    key = Key(FINGERPRINT, "Emulated0 (emulated GPU, computing on the CPU)", "none")
    (job,), result = Store(folder / "tuning.sqlite").load(key)
    assert (job.status, job.change.outcome) == ("succeeded", "kept")
    assert Report.from_json(job.report).recommendation.settings == job.recommendation.settings
    assert job.summary.action.endswith(f"from {job.change.old} to {job.change.new}.")
    assert f"to {job.change.measured_tokens_per_second:.1f} tokens/s" in job.summary.gain
    assert job.summary.confidence.startswith(job.change.reason)
    assert job.summary.gain in Report.from_json(job.report).render(change=job.change).splitlines()[1]
    assert (result.size_mib, result.policy) == (job.change.new.size_mib, job.change.new.policy)
