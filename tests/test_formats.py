"""What earlier releases stored. The files never change: every later release must open them."""

import json
import math
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

from expertd.engine.models.digests import Digest, digest_of, stamp_of
from expertd.engine.models.files import resolve
from expertd.engine.protocol.config import VALUE, CacheSettings
from expertd.engine.protocol.hot_set import HotSetFile
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.engine.tools.replay import count_slots, replay, total
from expertd.engine.worker.saving.folder import SaveFolder
from expertd.engine.worker.saving.identity import Identity
from expertd.server.api.core.owners import Owners
from expertd.server.api.openai.responses.session import StoreSession
from expertd.server.api.openai.responses.store import ResponseStore
from expertd.server.cli.program import parse
from expertd.server.engine_config import engine_config
from expertd.server.limits import Limits
from expertd.server.settings.sources import load_settings
from expertd.server.state import identify
from expertd.tuning.analysis.answers import analyse
from expertd.tuning.jobs.store import Key, Store
from expertd.tuning.reports.report import AnalysisRequest, NeedsProbes, Report
from expertd.tuning.routing_log.trace import find_segments, read_trace
from expertd.tuning.routing_log.writer import RoutingLog, digest_flags
from tests.tuning.simulation import Machine, Router, Simulation

FINGERPRINT = "92dab58f32679792"  # of the tiny model that they were written for


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("formats") / "1", tmp_path / "state")


def test_a_stored_response_is_found_by_its_key_alone(folder):
    with closing(ResponseStore(folder / "responses.sqlite", 1 << 20, math.inf)) as store:
        question, answer = StoreSession(store, "a-key", Limits()).recall("resp_1")
        assert (question["content"], answer["content"][0]["text"]) == ("Hi", "Hello.")
        assert store.get("another-key", "resp_1") is None


def test_the_routing_log_replays_to_the_counts_that_it_holds(folder):
    records = list(read_trace(folder / "routing"))
    tallies = [record.stats for record in records if not isinstance(record, CacheCheckpoint)]
    assert {record.settings.policy for record in records if isinstance(record, CacheCheckpoint)} == {
        "value",
        "classlru",
    }
    replayed = total(records)
    assert replayed.tokens == 71
    assert replayed.hits == sum(stats.hits for stats in tallies) > 0
    assert replayed.cpu_misses == sum(stats.cpu_misses for stats in tallies) > 0


@pytest.fixture
def second_log(tmp_path):
    """Eight streams under `value`, on an emulated GPU with a link of 0.1 GiB/s and a CPU of 0.5."""
    return shutil.copytree(Path(__file__).with_name("formats") / "2" / "routing", tmp_path / "routing")


def tune(log, **options):
    question = AnalysisRequest(
        log, FINGERPRINT, CacheSettings(4, 0.0, VALUE), 4, fixed_size=True, fixed_policy=True, **options
    )
    return analyse(question, lambda _: None)


def test_a_log_of_version_2_replays_to_its_counts_by_the_rules_of_its_time(second_log):
    records = list(read_trace(second_log))
    tallies = [record.stats for record in records if isinstance(record, Step)]
    replayed = total(records)
    assert replayed.hits == sum(stats.hits for stats in tallies) > 0
    assert replayed.cpu_misses == sum(stats.cpu_misses for stats in tallies) > 0
    assert replayed.uploaded_bytes == sum(stats.decode_upload_bytes for stats in tallies) > 0

    # Today's rules give it more slots, and even in as few, they upload no miss for lack of a zero slot.
    today = replace(records[0], older_engine=False)
    assert total([today, *records[1:]]).hits > replayed.hits
    (group,) = today.layout.groups
    as_few = replace(today.layout, groups=(replace(group, split=0.9 * group.split),))
    assert count_slots(as_few, today.settings) == [37]
    assert total([replace(today, layout=as_few), *records[1:]]).cpu_misses > replayed.cpu_misses


def test_an_older_engines_times_give_advice_until_there_are_new_ones(second_log):
    older = tune(second_log)
    assert older.speeds.upload_gibs == pytest.approx(0.1, rel=0.2)
    assert isinstance(tune(second_log, older_times=False), NeedsProbes)

    layout = next(read_trace(second_log)).layout
    server = Simulation(layout, Machine(upload_gibs=0.3, cpu_gibs=0.6))
    for settings in (CacheSettings(4, 0.0), CacheSettings(4, 0.0, VALUE)):
        server.run(settings, Router(layout, seed=len(server.records)).chat(100, streams=4))
    (header,) = find_segments(second_log).values()
    log = RoutingLog(second_log, FINGERPRINT, 1 << 30)
    log.machine = header.machine
    for record in server.records:
        log.append(record)
    log.close()
    newer = tune(second_log)
    assert (newer.speeds.upload_gibs, newer.speeds.cpu_gibs) == pytest.approx((0.3, 0.6), rel=0.1)
    assert newer.workload.decode_tokens == older.workload.decode_tokens + 800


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
    assert digest_flags(config) == stored


def test_the_hot_set_fills_a_cache(folder):
    start, *steps = (record for record in read_trace(folder / "routing"))
    snapshot = HotSetFile(folder / "hot-set", FINGERPRINT).read()
    warm = replay(CacheCheckpoint(start.layout, CacheSettings(3, 0.5), snapshot), steps[:4])
    assert not warm.outcomes["filling"].any()


def test_a_conversation_opens_with_its_image_and_its_checkpoint(folder):
    conversations = SaveFolder(folder / "conversations", 10**6, Identity("new", f"{FINGERPRINT}-{0:016}"))
    (saved,) = conversations.scan()
    parked = conversations.read(saved.name)
    assert (parked.tokens, parked.anchor) == ([7, -1 - 2**127, 9], 2)
    assert (parked.state, parked.checkpoints) == (b"cells", {2: b"window"})


@pytest.mark.anyio
async def test_a_conversation_of_version_2_opens_for_its_key_and_salt(tmp_path):
    path = shutil.copytree(Path(__file__).with_name("formats") / "2" / "conversations", tmp_path / "saved")
    conversations = SaveFolder(path, 10**6, Identity(f"{FINGERPRINT}-{0:016}"))
    (saved,) = conversations.scan()
    parked = conversations.read(saved.name)
    assert (parked.tokens, parked.state, parked.checkpoints) == ([7, 8, 9], b"cells", {2: b"window"})
    assert parked.owner == await Owners(path).of("key", "salt") != await Owners(tmp_path).of("key", "salt")


def test_a_models_hashes_stay_the_same_and_their_record_opens(tmp_path, monkeypatch):
    state = shutil.copytree(Path(__file__).with_name("formats") / "1" / "hashes", tmp_path / "state")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    writer = gguf.GGUFWriter(model := tmp_path / "model.gguf", "llama")
    writer.add_tensor("weight", np.arange(100, dtype=np.float32))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        step()
    writer.close()
    files = identify(state, resolve(str(model)))
    assert (state / f"{files.fingerprint}.weights").read_text() == f"{files.weights}\n"
    record, stamp = json.loads((state / "digest.json").read_text()), stamp_of(model)
    (digests := tmp_path / "expertd" / "digests").mkdir(parents=True, exist_ok=True)
    (digests / f"{stamp.inode}-{stamp.size}.json").write_text(json.dumps(record))
    model.touch()
    assert digest_of(model) == Digest(**record["digest"])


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


def test_a_history_of_version_2_holds_an_automatic_size():
    key = Key(FINGERPRINT, "Emulated0 (emulated GPU, computing on the CPU)", "none")
    (job,), result = Store(Path(__file__).with_name("formats") / "2" / "tuning.sqlite").peek(key)
    assert (job.change.outcome, result.size_mib, result.policy) == ("kept", "auto", "value")
